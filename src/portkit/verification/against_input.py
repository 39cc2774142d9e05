"""Reports on a file that was quantized, split or joined from another GGUF."""

from collections.abc import Mapping

from portkit.checkpoint import kind
from portkit.checks import FAILED, PASSED, Check
from portkit.gguf_file.model import GgufModel
from portkit.options import Options
from portkit.runtime.binaries import Runtime
from portkit.runtime.probe import ProbeEngine
from portkit.system.workspace import workspace
from portkit.verification import quality, tensors, thresholds
from portkit.verification.report import Report
from portkit.verification.run_checks import check_header_loads, paged_if_large

RISKY_BITS = 3.5  # per weight. Below this, a file whose rows are all within their type's error may still be useless.
POSITIONS = 256
CAVEAT = "against its input, which `portkit verify` can compare with the source model"


def verify_against_input(
    model: GgufModel,
    hashes: dict[str, str],
    source: GgufModel,
    faults: Mapping[str, str],
    runtime: Runtime,
    options: Options,
) -> Report:
    """`faults` is the result of comparing every row with the input's, which was done as they were written."""
    compared = {name: tensor for name, (_, tensor) in source.tensors.items()}
    comparison = tensors.Comparison(source.header.metadata, compared, dict(faults))
    with workspace() as scratch:
        probe = runtime.engine(scratch).probe()
        checks = [check_header_loads(probe.load_header(model.first))]
        checks += [tensors.check_metadata(model, comparison), tensors.check_tensors(model, comparison)]
        is_risky = model.weight_bytes < min(RISKY_BITS * model.parameters / 8, source.weight_bytes)
        runs = checks[0].status == PASSED and kind.kind_of_file(model) == kind.GENERATION
        if runs and (is_risky or options.max_kl is not None):
            checks.append(_check_logits(probe, model, source, options.max_kl))
    file_type = thresholds.file_type((tensor for _, tensor in model.tensors.values()), False)
    return Report(
        model.first.name, hashes, file_type, source.first.name, runtime.version(), "CPU", tuple(checks), caveat=CAVEAT
    )


def _check_logits(probe: ProbeEngine, model: GgufModel, source: GgufModel, max_kl: float | None) -> Check:
    expected = quality.in_llama_cpp(paged_if_large(probe, source).probe(), source)
    scores = quality.score(paged_if_large(probe, model).probe(), model, expected, POSITIONS)
    limit, kl = thresholds.USELESS_KL if max_kl is None else max_kl, float(scores.kl.mean())
    status, detail = (PASSED, "") if kl <= limit else (FAILED, thresholds.USELESS * (max_kl is None))
    return Check("logits", status, f"mean KL {kl:.1e}", f"mean KL {limit:g}", detail, scores.figures)
