"""`portkit.convert_lora`."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.adapter import check_adapter
from portkit.checkpoint.card import card_text, front_matter
from portkit.checkpoint.model import TEXT_CONFIGS
from portkit.checkpoint.quantization import quantization_config
from portkit.checkpoint.read import read_adapter, read_settings, with_weights
from portkit.checkpoint.source import Source, open_source
from portkit.checkpoint.static import NOT_CONVERTIBLE, check_limits
from portkit.conversion import pipeline
from portkit.conversion.hashing import Input
from portkit.errors import InputError
from portkit.events import SILENT, Reporter
from portkit.findings import Findings
from portkit.intake.options import Options, PathLike
from portkit.patching.registry import all_patches, check_names
from portkit.upstream.sync import ensure
from portkit.upstream.tree import full_commit

TYPES = ("f32", "f16", "bf16", "q8_0", "auto")


def convert_lora(
    adapter: PathLike,
    *,
    base: PathLike | None = None,
    outtype: str | None = None,
    outfile: PathLike | None = None,
    model_name: str | None = None,
    revision: str | None = None,
    base_revision: str | None = None,
    upstream: str | None = None,
    without: Iterable[str] = (),
    skip_checks: Iterable[str] = (),
    trust_remote_code: bool = False,
    upstream_args: Iterable[str] = (),
    reporter: Reporter = SILENT,
) -> pipeline.Conversion:
    """Write a GGUF adapter. The arguments are those of `portkit convert-lora`."""
    options = Options(
        outtype=outtype,
        outfile=None if outfile is None else os.fspath(outfile),
        model_name=model_name,
        upstream=upstream,
        without=tuple(without),
        skip_checks=tuple(skip_checks),
        trust_remote_code=trust_remote_code,
        upstream_args=tuple(upstream_args),
    )
    return convert_adapter(open_source(adapter, revision), base, base_revision, options, reporter)


def convert_adapter(
    source: Source, base: PathLike | None, base_revision: str | None, options: Options, reporter: Reporter
) -> pipeline.Conversion:
    options = options.settled()
    options = replace(options, outtype=options.outtype or "f32")
    if options.outtype not in TYPES:
        raise InputError(f"{options.outtype} is not a type for adapters. --outtype takes: {', '.join(TYPES)}.")
    if any(word.startswith("--base") for word in options.upstream_args):
        raise InputError("Give the base with portkit's own --base, before the `--`. It takes a hub id too.")
    findings, commit = Findings(options.skip_checks, reporter), full_commit(options.upstream)
    check_names(options.without, all_patches(options.wrapper))
    reporter.step(f"Reading {source.label}")
    adapter = read_adapter(source, findings)
    check_adapter(adapter, findings)
    findings.raise_problems()
    checkpoint = _read_base(_base_source(adapter, base, base_revision), adapter, options, findings)
    name = source.repo.rpartition("/")[2] if source.repo else None
    stem = name or (source.folder.resolve().name if source.folder else "adapter")
    inputs = (Input(checkpoint.source, checkpoint.files), Input(source, adapter.files))
    tree = ensure(commit, reporter)
    return pipeline.run(pipeline.Request(checkpoint, options, findings, commit, tree, name, f"{stem}-LoRA", inputs))


def _base_source(adapter: Adapter, base: PathLike | None, revision: str | None) -> Source:
    if base is not None:
        return open_source(Path(base).parent if Path(base).name == "config.json" else base, revision)
    if not (named := adapter.config.get("base_model_name_or_path")):
        raise InputError("adapter_config.json names no base model. Give it with --base.")
    try:
        return open_source(str(named), revision or adapter.config.get("revision"))
    except InputError as error:
        raise InputError(
            f"The base that the adapter names can't be opened. {error} Give the base with --base."
        ) from error


def _read_base(source: Source, adapter: Adapter, options: Options, findings: Findings) -> Checkpoint:
    """The base's config, and the headers of its weights if they happen to be here."""
    only_config = replace(source, names=tuple(name for name in source.names if name == "config.json"))
    base = read_settings(only_config, findings)
    if base.unrecognised:
        findings.refuse(f"The base {base.unrecognised}")
    check_limits(base, findings)
    findings.raise_problems()
    config = json.loads(base.texts["config.json"])
    # A base in a scheme that can't be converted will have been replaced by its float original.
    method = quantization_config(base).get("quant_method")
    adapter = replace(adapter, base_is_quantized=method not in (None, *NOT_CONVERTIBLE))
    for level in (config, *(config[key] for key in TEXT_CONFIGS if isinstance(config.get(key), dict))):
        level.pop("quantization_config", None)  # how the base was stored is nothing to the adapter
    base = replace(base, source=source, config=config, texts={"config.json": json.dumps(config)}, vocabulary=None)
    if source.folder:
        base = replace(base, tensors=with_weights(base, Findings()).tensors)
    if options.model_name:  # upstream's adapter script has no flag for it, but reads the card
        adapter = replace(adapter, texts=adapter.texts | {"README.md": _named_card(adapter, options.model_name)})
    return replace(base, adapter=adapter)


def _named_card(adapter: Adapter, name: str) -> str:
    fields, body = front_matter(adapter.texts.get("README.md", ""))
    return card_text(fields | {"name": name}, body)
