"""The stage for `--merge-lora`: a temporary checkpoint that holds base plus adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from portkit import worker
from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.read import read_settings, with_adapters_tokenizer, with_weights
from portkit.checkpoint.source import open_source
from portkit.checkpoint.stage import stage
from portkit.checkpoint.static import check_tensors
from portkit.findings import Findings
from portkit.intake.options import Options
from portkit.system.machine import require_disk
from portkit.system.workspace import workspace

REWRITTEN = ("config.json", "hf_quant_config.json")


@contextmanager
def merged(
    base: Checkpoint, adapter: Adapter, options: Options, findings: Findings, tree: Path, parent: Path
) -> Iterator[Checkpoint]:
    """`parent` is the folder for it. The system's temporary one is often small."""
    require_disk(parent, 4 * sum(tensor.count for tensor in base.tensors.values()))
    base, exact, trust = with_adapters_tokenizer(base, adapter), options.outtype == "f32", options.trust_remote_code
    with workspace(parent) as scratch:
        kept = {name: path for name, path in base.files.items() if name not in REWRITTEN}
        texts = {name: base.texts[name] for name in kept if name in base.texts}
        folder = stage(replace(base, weights={}, files=kept, texts=texts), scratch / "merged", trust)
        findings.reporter.step("Merging the adapter with peft")
        job = ("portkit.reference.merging:merge", base, adapter, folder, trust, exact)
        worker.run(*job, tree=tree, trust=trust, listen=lambda _, text: findings.warn(text))
        checkpoint = with_weights(read_settings(open_source(folder), findings, code=trust), findings)
        check_tensors(checkpoint, findings)
        findings.raise_problems()
        yield checkpoint
