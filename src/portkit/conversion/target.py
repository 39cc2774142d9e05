"""Resolves the name that the user gave (a port, a folder or a hub id) to a source."""

import difflib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.checkpoint.source import Source, open_source
from portkit.conversion.port import Port, PortSource, builtin_ports, find_port, open_port
from portkit.errors import InputError
from portkit.options import Options, PathLike, SourceOptions
from portkit.system.files import real_path


@dataclass(frozen=True)
class Target:
    source: Source
    port: Port | None = None
    is_adapter: bool = False  # it is to be converted as a GGUF adapter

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
        stem = self.name or (real_path(self.source.folder).name if self.source.folder else "model")
        stem = re.sub("[\ud800-\udfff]", "_", stem)  # a folder's name may not be UTF-8, which a manifest needs
        return "-".join(filter(None, [stem, *(self.source.subfolder or "").split("/")]))

    def with_defaults(self, options: Options) -> Options:
        if not self.port:
            return options
        settings = self.port.settings
        if options.outtype in (None, settings.outtype.lower()):
            options = self.port.guided(options)
        return replace(
            options,
            outtype=options.outtype or settings.outtype.lower(),
            model_name=options.model_name or settings.model_name,
            architecture=options.architecture or settings.architecture,
            pre_tokenizer=options.pre_tokenizer or settings.pre_tokenizer,
            wrapper=self.port.wrapper,
        )


def resolve_target(target: PathLike | Port, options: SourceOptions) -> Target:
    """Return what a name stands for: a built-in port, else a port's folder, a checkpoint's folder or a hub id."""
    source, revision, subfolder = options.source, options.revision, options.subfolder
    port = target if isinstance(target, Port) else find_port(target, named=source is not None)
    if port is None:
        assert not isinstance(target, Port)
        if source is not None:
            if Path(target, "port.toml").exists():
                open_port(target)  # raises, with the reason why it isn't a port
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
    if (default := port.settings.source) is None:
        raise InputError(f"The port {port.name} has no checkpoint of its own. Give yours with --source.")
    return Target(open_source(default.repo, revision or default.revision, subfolder or default.subfolder), port)
