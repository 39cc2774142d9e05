"""Runs a tiny random model in llama.cpp: does it match transformers, and where does LoRA apply? For workers only."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from portkit.atlas.agreement import Agreement, beyond_rounding, random_passage
from portkit.atlas.workbench import NotConverted, NotLoaded, NoVerdict, Workbench
from portkit.checkpoint import Checkpoint
from portkit.checkpoint.read import read_adapter, read_settings, with_weights
from portkit.checkpoint.small_files import is_tokenizer_file
from portkit.checkpoint.source import open_source
from portkit.checks import SKIPPABLE, Findings
from portkit.conversion.write import make_job
from portkit.errors import PortkitError
from portkit.gguf_file.model import GgufModel
from portkit.reference import miniature
from portkit.reference.predicting import predictions
from portkit.runtime.engine import Logits
from portkit.runtime.probe import ProbeEngine
from portkit.upstream import quirks
from portkit.verification import reference_jobs
from portkit.verification.distance import distance
from portkit.verification.long_context import spread_out
from portkit.verification.reference import SourceFacts
from portkit.wrappers.run import convert


def compare_engines(checkpoint: Checkpoint, bench: Workbench, scratch: Path, seed: int) -> Agreement:
    try:
        source = miniature.build(checkpoint, seed)
        miniature.save(source, checkpoint, scratch / "miniature")
        generates = source.can_generate()
        source = miniature.with_adapter(source, bench.adapter, scratch / "adapter") if bench.adapter else source
    except PortkitError as error:
        raise NoVerdict(str(error)) from error
    threads = torch.get_num_threads()  # the converter sets this to 1
    model = GgufModel.read(_convert(bench, scratch))
    lora = _convert(bench, scratch, scratch / "adapter") if bench.adapter else None
    torch.set_num_threads(threads)
    probe = bench.runtime.engine(scratch, lora=lora, arguments=("-t", str(threads))).probe()
    runs, window = _run(model, reference_jobs.source_facts(checkpoint, scratch, False), probe, seed, generates)
    try:
        distances = [distance(scores, predictions(source, [scores.passages])[0]) for scores in runs]
    except PortkitError as error:
        raise NoVerdict(str(error)) from error
    if not all(math.isfinite(each.reference_perplexity) for each in distances):
        raise NoVerdict("transformers gives no finite logits for a miniature of it.")
    near, *far = (beyond_rounding(gap.mean_kl, run.passages) for gap, run in zip(distances, runs, strict=True))
    graph, outputs = model.header.metadata["general.architecture"], (each.reference_perplexity for each in distances)
    return Agreement(near, max(far, default=0), window, str(graph), tuple(outputs))


def adapted_matrices(checkpoint: Checkpoint, bench: Workbench, scratch: Path) -> dict[str, bool]:
    """Return whether llama.cpp applies an adapter to each kind of matrix.

    Every matrix gets a LoRA pair. It counts as adapted if its pair appears anywhere in llama.cpp's compute graph.
    """
    import gguf

    try:
        miniature.save(miniature.build(checkpoint, 0), checkpoint, scratch / "miniature")
    except PortkitError as error:
        raise NoVerdict(str(error)) from error
    model = GgufModel.read(_convert(bench, scratch))
    writer = gguf.GGUFWriter(lora := scratch / "lora.gguf", model.header.metadata["general.architecture"])
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    shapes = {name: each.shape for name, (_, each) in model.tensors.items() if name.endswith(".weight")}
    matrices = {name: shape for name, shape in shapes.items() if len(shape) > 1}
    if "output.weight" not in shapes:  # llama.cpp would apply the embeddings' pair to the tied head too, and abort
        matrices.pop("token_embd.weight", None)
    for name, (*stack, rows, columns) in matrices.items():
        a, b = ((rows, 1), (columns, 1)) if name.endswith("token_embd.weight") else ((1, columns), (rows, 1))
        for half, shape in (("a", a), ("b", b)):
            writer.add_tensor(f"{name}.lora_{half}", torch.zeros(*stack, *shape).numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    answer, _ = bench.runtime.engine(scratch, lora=lora).probe().ask(model.first, ["-c", "256"], runs=[], leaves=True)
    if not (leaves := set(answer.get("leaves", ()))):
        raise NotLoaded(f"Its miniature doesn't take an adapter in llama.cpp: {answer.get('error')}")
    used = [(quirks.matrix_kind(name), f"{name}.lora_a" in leaves) for name in matrices if name in leaves]
    return dict(sorted(used, reverse=True))  # False sorts last, so it wins if any layer ignores the adapter


def _convert(bench: Workbench, scratch: Path, adapter: Path | None = None) -> Path:
    """Convert the miniature that is saved in `scratch`, or else an adapter for it."""
    skipped = ("tokenizer",) if bench.checked else SKIPPABLE
    context = bench.context.without_flags().with_options(skip_checks=skipped)
    findings = Findings(skipped)
    # Some converters size a tensor by the tokenizer. The vocabulary isn't written, as that would take seconds.
    files = {name: path for name, path in bench.context.checkpoint.files.items() if is_tokenizer_file(name)}
    texts = {name: text for name, text in bench.context.checkpoint.texts.items() if name in files}
    try:
        source = with_weights(read_settings(open_source(scratch / "miniature"), findings), findings)
        source = replace(source, files=source.files | files, texts=source.texts | texts)
        source = replace(source, adapter=read_adapter(open_source(adapter), findings)) if adapter else source
        folder = Path(tempfile.mkdtemp(dir=scratch))
        job = make_job(replace(context, checkpoint=source), "f32", folder, folder / "m.gguf")
        return convert(replace(job, miniature=True)).plan[0].path
    except PortkitError as error:
        raise NotConverted(f"No miniature of it could be converted. {error}", str(error)) from error


def _run(model: GgufModel, facts: SourceFacts, probe: ProbeEngine, seed: int, logits: bool) -> tuple[list[Logits], int]:
    """Run the miniature in llama.cpp, and return its outputs and window. Without `logits`, use last hidden states."""
    if not (vocab_size := model.header.setting("vocab_size")):
        raise NoVerdict("Its miniature has no table of token embeddings.")
    evaluation, _ = probe.run(
        model.first, near := random_passage(vocab_size, facts.settings.context_length, seed), states=not logits
    )
    if not evaluation.scores:
        raise NotLoaded(f"Its miniature doesn't run in llama.cpp: {evaluation.failure}", evaluation.failure)
    runs, far = [evaluation.scores], spread_out(model, facts, near)
    if far:
        spread, _ = probe.run(model.first, far, states=not logits)
        runs += [spread.scores] if spread.scores and spread.rotated else []
    return runs, evaluation.window or 0
