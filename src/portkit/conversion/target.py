"""Resolves the name that the user gave (a port, a folder or a hub id) to a source, and any adapter to merge into it."""

import difflib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portkit.checkpoint.ggufs import label_of, open_gguf
from portkit.checkpoint.privacy import USUAL_FOLDER
from portkit.checkpoint.source import Source, open_source
from portkit.checkpoint.weights import is_adapter
from portkit.conversion.port import Port, PortSource, builtin_ports, find_port, open_port
from portkit.errors import InputError
from portkit.gguf_file.header import whole_name
from portkit.options import AdapterOptions, Options, PathLike, SourceOptions
from portkit.system.files import real_path
from portkit.system.text import parse_object, read_text

# What trainers call an adapter's folder, which says nothing about the model.
TRAINERS_FOLDER = re.compile(
    rf"(?:(?:{USUAL_FOLDER.pattern.removeprefix('(?i)')}|q?lora|peft|sft|final|last|best|trainer|\d+)(?:[-_.]|$))+",
    re.IGNORECASE,
)


def _stem(source: Source, name: str | None = None) -> str:
    stem = name or (real_path(source.folder).name if source.folder else str(source.repo).rpartition("/")[2])
    stem = re.sub("[\ud800-\udfff]", "_", stem)  # a folder's name may not be UTF-8, which a manifest needs
    return "-".join(filter(None, [stem, *(source.subfolder or "").split("/")]))


@dataclass(frozen=True)
class Target:
    source: Source
    port: Port | None = None
    is_adapter: bool = False  # it is to be converted as a GGUF adapter
    is_gguf: bool = False  # the source's names are a GGUF's shards
    merged: Source | None = None  # an adapter to merge into the source
    title: str | None = None  # the model's name, where the source's files would give that of another model

    @property
    def label(self) -> str:
        if self.is_gguf:
            return label_of(self.source)
        return " + ".join(each.label for each in (self.source, self.merged) if each)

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
        if self.is_gguf:
            return _stem(
                replace(self.source, subfolder=None), Path(whole_name(self.source.names[0])).name.removesuffix(".gguf")
            )
        stem = _stem(self.source, self.name)
        if not self.merged:
            return stem
        own = _stem(self.merged)
        return f"{stem}-merged" if own == stem or TRAINERS_FOLDER.fullmatch(own) else own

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


def resolve_target(target: PathLike | Port, options: Options) -> Target:
    """Return what a name stands for: a built-in port, else a port's folder, else a GGUF, a checkpoint or an adapter."""
    resolved = _resolve_name(target, options)
    if is_adapter(given := resolved.source) and not options.merge_lora:
        name = "adapter_config.json"
        base = open_base(parse_object(read_text(given.path(name), name), name), options)
        resolved = replace(resolved, source=base, merged=given)
    elif options.base or options.base_revision or options.base_subfolder:
        raise InputError(f"--base is for an adapter's base model, and {given.label} is no adapter. Leave it out.")
    elif options.merge_lora:
        resolved = replace(resolved, merged=open_source(options.merge_lora))
    return replace(resolved, title=resolved.file_stem) if resolved.merged else resolved


def open_base(adapter_config: dict[str, Any], options: AdapterOptions) -> Source:
    """Return an adapter's base model: the one that the user gave, or else the one that it names."""
    if (given := options.base) is not None:
        is_config = Path(given).name == "config.json" and Path(given).parent.expanduser().is_dir()
        return open_source(Path(given).parent if is_config else given, options.base_revision, options.base_subfolder)
    if not (name := adapter_config.get("base_model_name_or_path")):
        raise InputError("adapter_config.json names no base model. Give it with --base.")
    try:
        return open_source(str(name), options.base_revision or adapter_config.get("revision"), options.base_subfolder)
    except InputError as error:
        raise InputError(
            f"The base that the adapter names can't be opened. {error} Give the base with --base."
        ) from error


def _resolve_name(target: PathLike | Port, options: SourceOptions) -> Target:
    source, revision, subfolder = options.source, options.revision, options.subfolder
    port = target if isinstance(target, Port) else find_port(target, named=source is not None)
    if port is None:
        assert not isinstance(target, Port)
        if source is not None:
            if Path(target, "port.toml").exists():
                open_port(target)  # raises, with the reason why it isn't a port
            raise InputError(f"--source gives a port its weights, and {target} is not a port. See `portkit list`.")
        if gguf := open_gguf(target, revision):
            return Target(gguf, is_gguf=True)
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
