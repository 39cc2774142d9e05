"""The stage for `--merge-lora`: a temporary checkpoint that holds base plus adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from portkit import worker
from portkit.checkpoint.read import read_settings, with_adapters_tokenizer, with_weights
from portkit.checkpoint.source import open_source
from portkit.checkpoint.stage import stage
from portkit.checkpoint.static import check_tensors
from portkit.conversion.reading import Reading
from portkit.system.machine import require_disk
from portkit.system.workspace import workspace

REWRITTEN = ("config.json", "hf_quant_config.json")


@contextmanager
def merged(reading: Reading, parent: Path) -> Iterator[Reading]:
    """`parent` is on the output's disk, since the system's temporary folder is often small."""
    adapter, findings, trust = reading.merging, reading.findings, reading.options.trust_remote_code
    assert adapter
    require_disk(parent, 4 * sum(tensor.count for tensor in reading.source.tensors.values()))
    base, exact = with_adapters_tokenizer(reading.source, adapter), reading.options.outtype == "f32"
    with workspace(parent) as scratch:
        kept = {name: path for name, path in base.files.items() if name not in REWRITTEN}
        texts = {name: base.texts[name] for name in kept if name in base.texts}
        folder = stage(replace(base, weights={}, files=kept, texts=texts), scratch / "merged", trust)
        reading.reporter.step("Merging the adapter with peft")
        job = ("portkit.reference.merging:merge", base, adapter, folder, trust, exact)
        worker.run(*job, tree=reading.tree, trust=trust, listen=lambda _, text: findings.warn(text))
        checkpoint = with_weights(read_settings(open_source(folder), findings, code=trust), findings)
        check_tensors(checkpoint, findings)
        findings.raise_problems()
        yield replace(reading, checkpoint=checkpoint)
