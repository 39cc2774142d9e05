"""Proves a converted LoRA adapter: on its base model if the weights are at hand, and otherwise on a miniature."""

from dataclasses import replace
from pathlib import Path

from portkit.atlas.adapter_targets import check_on_miniature
from portkit.checks import FAILED, NOT_RUN, SKIPPABLE
from portkit.conversion.artifact import Artifact, link_shards
from portkit.conversion.context import ConversionContext, new_context
from portkit.conversion.reading import read_checkpoint
from portkit.conversion.target import Target
from portkit.conversion.write import write
from portkit.errors import Killed, PortkitError
from portkit.events import WithoutWarnings
from portkit.gguf_file.model import GgufModel
from portkit.options import Options
from portkit.runtime.binaries import Runtime
from portkit.system.files import links_folder
from portkit.system.workspace import workspace
from portkit.upstream.sync import ensure_tree
from portkit.verification.reference import from_source
from portkit.verification.report import MINIATURE, Report
from portkit.verification.run_checks import lossless_pass, verify_file

ABOUT_THE_ADAPTER = ("code", "loads", "lossless", "logits", "range", "adapter")  # the others are about its base


def verify_adapter(context: ConversionContext, artifact: Artifact, runtime: Runtime) -> Report:
    base, hashes = context.source, {each.name: each.scan.sha256 for each in artifact.shards}
    if base.tensors and not any(each.remote for each in base.tensors.values()):
        with workspace(artifact.folder) as folder, workspace(links_folder(artifact.folder)) as links:
            try:
                return _verify_on_base(context, link_shards(artifact.shards, links), runtime, folder, links)
            except Killed:
                raise
            except PortkitError as error:
                context.findings.warn(f"The base can't be converted, so a miniature of it is used. {error}")
    checks = (check_on_miniature(context, runtime),)
    return Report(artifact.shards[0].name, hashes, artifact.outtype, MINIATURE, runtime.version(), "CPU", checks)


def _verify_on_base(context: ConversionContext, lora: Path, runtime: Runtime, folder: Path, links: Path) -> Report:
    """Convert the base into `folder`, and run the adapter on it and on its lossless weights."""
    options = Options(skip_checks=SKIPPABLE, trust_remote_code=context.options.trust_remote_code)
    base = new_context(Target(context.source.source), options, WithoutWarnings(context.reporter))
    checkpoint = read_checkpoint(base)
    base.findings.raise_problems()
    base = replace(base, source=checkpoint, checkpoint=checkpoint, tree=ensure_tree(base.commit, base.reporter))
    reference = from_source(base, context.source.adapter)
    with workspace() as scratch:
        consumer = lossless_pass(runtime.engine(scratch, lora=lora), reference).as_consumer()
        written = write(base, Artifact("q8_0", folder / f"base-of-{lora.name}", folder), consumer=consumer)
        model = link_shards(written.shards, links)
        report = verify_file(model, runtime, reference, options, lora=lora, as_written=written.consumed)
    checks = [each for each in report.checks if each.name in ABOUT_THE_ADAPTER]
    checks = [each for each in checks if (each.name, each.status) != ("adapter", NOT_RUN)]  # it is for logits only
    if any(each.status == FAILED for each in checks):  # the base may be at fault
        faults = (each for each in written.checks.values() if each.status == FAILED)
        checks += [replace(each, detail=f"In the base: {each.detail}") for each in faults]
    if _is_untrained(GgufModel.read(lora)):  # then it is right that it changes nothing
        checks = [each for each in checks if (each.name, each.status) != ("adapter", FAILED)]
    return replace(report, file=lora.name, sha256={lora.name: report.sha256.get(lora.name, "")}, checks=tuple(checks))


def _is_untrained(lora: GgufModel) -> bool:
    """Return whether each pair has a half that is all zero."""
    zero = {name for name in lora.tensors if not any(any(bytes(piece)) for piece in lora.pieces(name))}
    return all({f"{name[:-1]}a", f"{name[:-1]}b"} & zero for name in lora.tensors)
