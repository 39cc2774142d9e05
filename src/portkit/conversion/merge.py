"""`--merge-lora`: a temporary checkpoint that holds base plus adapter."""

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
from portkit.conversion.destination import destination, prepare_folder
from portkit.findings import Findings
from portkit.intake.options import Options
from portkit.system.machine import require_disk
from portkit.system.workspace import workspace

REWRITTEN = ("config.json", "hf_quant_config.json")


@contextmanager
def merge(base: Checkpoint, adapter: Adapter, options: Options, findings: Findings, tree: Path) -> Iterator[Checkpoint]:
    parent = destination(options.outfile, "merged").parent  # the system's temporary folder is often small
    prepare_folder(parent)
    require_disk(parent, 4 * sum(tensor.count for tensor in base.tensors.values()))
    base = with_adapters_tokenizer(base, adapter)
    with workspace(parent) as folder:
        kept = {name: path for name, path in base.files.items() if name not in REWRITTEN}
        texts = {name: base.texts[name] for name in kept if name in base.texts}
        merged = stage(replace(base, weights={}, files=kept, texts=texts), folder / "merged", options.trust_remote_code)
        findings.reporter.step("Merging the adapter with peft")
        worker.run(
            "portkit.reference.merging:merge",
            base,
            adapter,
            merged,
            options.trust_remote_code,
            options.outtype == "f32",
            tree=tree,
            trust=options.trust_remote_code,
            listen=lambda _, text: findings.warn(text),
        )
        checkpoint = with_weights(
            read_settings(open_source(merged), findings, code=options.trust_remote_code), findings
        )
        check_tensors(checkpoint, findings)
        findings.raise_problems()
        yield checkpoint
