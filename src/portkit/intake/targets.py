"""Resolves what the user named to a source, and reads it."""

import difflib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.mlx import in_transformers_layout
from portkit.checkpoint.read import read_settings, with_weights
from portkit.checkpoint.source import Source, open_source
from portkit.checkpoint.static import check_settings, check_tensors
from portkit.errors import InputError
from portkit.findings import Findings
from portkit.intake.options import Options, PathLike
from portkit.intake.port import Port, PortSource, builtin_ports, find_port, open_port
from portkit.intake.trainers import has_only_mistrals_layout, unwrapped, with_context_length
from portkit.system.files import real


@dataclass(frozen=True)
class Target:
    source: Source
    port: Port | None

    @property
    def name(self) -> str | None:
        """The name for the metadata, if the port or the hub id gives one."""
        if self.port and self.port.settings.source:
            return self.port.settings.source.repo.rpartition("/")[2]
        return self.source.repo.rpartition("/")[2] if self.source.repo else None

    @property
    def ports_own_source(self) -> PortSource | None:
        """The port's [source], if that is what is being converted, and not other weights from --source."""
        own = self.port.settings.source if self.port else None
        return own if own and own.repo == self.source.repo else None

    @property
    def file_stem(self) -> str:
        stem = self.name or (real(self.source.folder).name if self.source.folder else "model")
        stem = re.sub("[\ud800-\udfff]", "_", stem)  # a folder's name may not be UTF-8, and a manifest's text is
        return "-".join(filter(None, [stem, *(self.source.subfolder or "").split("/")]))

    def with_defaults(self, options: Options) -> Options:
        if has_only_mistrals_layout(self.source):
            options = options.asking("mistral_format")
        if not self.port:
            return options
        settings = self.port.settings
        if options.outtype in (None, settings.outtype.lower()):
            options = self.port.guided(options)
        return replace(
            options,
            outtype=options.outtype or settings.outtype.lower(),
            model_name=options.model_name or settings.model_name,
            pre_tokenizer=options.pre_tokenizer or settings.pre_tokenizer,
            wrapper=self.port.wrapper,
        )


def resolve(
    target: PathLike | Port, source: PathLike | None = None, revision: str | None = None, subfolder: str | None = None
) -> Target:
    """A port's name, else a port folder, a checkpoint folder or a hub id."""
    port = target if isinstance(target, Port) else find_port(target, named=source is not None)
    if port is None:
        assert not isinstance(target, Port)
        if source is not None:
            if Path(target, "port.toml").exists():
                open_port(target)  # says why it is none
            raise InputError(f"--source gives a port its weights, and {target} is not a port. See `portkit list`.")
        try:
            return Target(open_source(target, revision, subfolder), None)
        except InputError as error:
            if near := difflib.get_close_matches(str(target), builtin_ports(), 1, 0.7):
                raise InputError(f"{error} Did you mean the port {near[0]}?") from error
            raise
    if port.settings.kind == "adapter":
        raise InputError(
            f"{port.name} is a port for adapters. Run `portkit convert-lora ADAPTER`: it gets its patches."
        )
    if source is not None:
        return Target(open_source(source, revision, subfolder), port)
    if (own := port.settings.source) is None:
        raise InputError(f"The port {port.name} has no checkpoint of its own. Give yours with --source.")
    return Target(open_source(own.repo, revision or own.revision, subfolder or own.subfolder), port)


def read_target(
    target: Target,
    options: Options,
    findings: Findings,
    *,
    hollow: Path | None = None,
    stream: Path | None = None,
    adapter: Adapter | None = None,
) -> Checkpoint:
    """Problems are left in `findings`."""
    mistral = "mistral_format" in options.asked
    config = "params.json" if mistral else "config.json"
    foreign = bool(
        options.upstream
        or (options.wrapper and options.wrapper.parent not in map(Path.resolve, builtin_ports().values()))
    )
    checkpoint = read_settings(
        target.source, findings, code=options.trust_remote_code, config=config, unforeseen=foreign
    )
    check_settings(checkpoint, findings, adapter)
    if mistral and "vocab_only" not in options.asked:
        checkpoint = with_context_length(checkpoint, findings)
    elif not (mistral or options.wrapper or options.upstream or findings.problems):  # they may know other classes
        checkpoint = unwrapped(checkpoint, findings)
    if target.port and checkpoint.config and not checkpoint.model_type.startswith(target.port.settings.family):
        findings.refuse(
            f"The port {target.port.name} is for {target.port.settings.family} models, and {target.source.label} is "
            f"{checkpoint.model_type or 'of no stated model_type'}. Convert it without the port."
        )
    if "vocab_only" in options.asked:
        findings.not_run("With --vocab-only no weights are read.", "quantization", "tokenizer", "shapes")
        return checkpoint
    before = len(findings.problems)
    checkpoint = with_weights(checkpoint, findings, hollow=hollow, stream=stream, mistral=mistral)
    if len(findings.problems) == before:
        check_tensors(checkpoint, findings)
    if len(findings.problems) == before:
        with findings.collecting():
            checkpoint = in_transformers_layout(checkpoint)
    return checkpoint
