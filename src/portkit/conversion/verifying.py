"""`portkit.verify`. It lies on this floor because a file is held against a conversion of its source."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from portkit.checkpoint.read import read_adapter
from portkit.checkpoint.source import open_source
from portkit.conversion.lossless import lossless
from portkit.errors import InputError
from portkit.events import SILENT, Reporter
from portkit.findings import Findings
from portkit.intake.options import Options, PathLike
from portkit.intake.port import Port, open_port
from portkit.intake.targets import read_target, resolve
from portkit.system.machine import file_sha256
from portkit.upstream.runtime import open_runtime
from portkit.upstream.sync import ensure
from portkit.upstream.tree import pin
from portkit.verification import standards
from portkit.verification.evaluation import Trial
from portkit.verification.examine import examine
from portkit.verification.oracle import Oracle
from portkit.verification.report import Report


def verify(
    gguf: PathLike,
    *,
    source: PathLike | None = None,
    port: PathLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    lora: PathLike | None = None,
    adapter: PathLike | None = None,
    mmproj: PathLike | None = None,
    strict: bool = False,
    max_kl: float | None = None,
    corpus: PathLike | None = None,
    device: str | None = None,
    runtime: PathLike | None = None,
    trust_remote_code: bool = False,
    runtime_args: Iterable[str] = (),
    reporter: Reporter = SILENT,
) -> Report:
    """Compare a GGUF with its source model, or with a port's oracle. The arguments are those of `portkit verify`."""
    for path in (gguf, lora, mmproj, corpus):
        if path is not None and not Path(path).is_file():
            raise InputError(f"There is no file {path}. Check the path.")
    if source is None and port is None:
        raise InputError("Say what to compare with: --source SOURCE, or --port PORT.")
    if subfolder and source is None:
        raise InputError("--subfolder is a folder of --source. Give that too, or leave it out.")
    if (lora and not adapter) or (adapter and source is None):
        raise InputError("To verify an adapter, give --source BASE, --lora FILE and --adapter DIR.")
    if max_kl is not None and not max_kl >= 0:
        raise InputError(f"--max-kl is {max_kl}. Give a number that is not negative.")
    chosen = None if port is None else open_port(port)
    corpus_path = None if corpus is None else Path(corpus)

    def trial() -> Trial:
        lora_path = None if lora is None else Path(lora)
        return Trial(
            open_runtime(runtime, reporter, device=device),
            trust_remote_code,
            max_kl,
            corpus_path,
            device,
            lora_path,
            tuple(runtime_args),
            None if mmproj is None else Path(mmproj),
        )

    def judged(report: Report) -> Report:
        return replace(report, strict=strict)

    if source is None:
        assert chosen
        standard = _port_standard(chosen, corpus_path)
        return judged(examine(Path(gguf), trial(), standard, chosen.settings.published))
    target, findings = resolve(source, None, revision, subfolder), Findings((), reporter)
    reporter.step(f"Reading {target.source.label}")
    trained = read_adapter(open_source(adapter), findings) if adapter else None
    options = target.with_defaults(Options(trust_remote_code=trust_remote_code))
    checkpoint = read_target(target, options, findings, adapter=trained)
    if checkpoint.unrecognised:
        findings.refuse(checkpoint.unrecognised)
    findings.raise_problems()
    chosen, prepared = chosen or target.port, trial()
    options = replace(options, wrapper=chosen.wrapper if chosen else None)
    exact = lossless(checkpoint, None if lora else trained, options, reporter, ensure(pin(), reporter))
    standard = standards.from_source(checkpoint, trained, prepared, exact)
    return judged(examine(Path(gguf), prepared, standard, chosen.settings.published if chosen else None))


def _port_standard(port: Port, corpus: Path | None) -> standards.Standard:
    published = port.settings.published
    if corpus and not published:
        raise InputError(
            f"{port.name} states no published perplexity, and its oracle has its own text. Leave out --corpus."
        )
    if port.oracle_path.exists():
        return standards.from_oracle(Oracle.read(port.oracle_path), port.name)
    if corpus and published and file_sha256(corpus) == published.corpus_sha256:
        return standards.Standard(f"the published perplexity of {port.name}", standards.shipped_corpus())
    raise InputError(f"{port.name} has no oracle yet. Make one with `portkit lock`, or verify with --source.")
