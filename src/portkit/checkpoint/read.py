"""Builds the Checkpoint and Adapter values, and refuses what their files alone show to be wrong."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from portkit.checkpoint import mlx
from portkit.checkpoint.headers import MAX_TENSORS, headers_only_copy, read_tensors, remote_tensors
from portkit.checkpoint.hub import client as hub
from portkit.checkpoint.hub.streaming import RemoteFile
from portkit.checkpoint.model import Adapter, Checkpoint, TensorInfo
from portkit.checkpoint.small_files import (
    GENERATION,
    files_the_converter_reads,
    is_extra,
    is_small,
    is_tokenizer_file,
    read_small_files,
)
from portkit.checkpoint.source import Source
from portkit.checkpoint.tokenizer.backtracking import check_expressions
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary, read_vocabulary
from portkit.checkpoint.weights import ADAPTER_WEIGHTS, LEFTOVERS, WEIGHT_SUFFIXES, NoWeights, choose_weights
from portkit.checks import Findings
from portkit.errors import InputError, list_some
from portkit.upstream import quirks

# What torch.compile, distributed training, activation checkpointing, PEFT and TRL put into names.
WRAPPERS = re.compile(
    r"^(_orig_mod\.|module\.|_forward_module\.|base_model\.model\.|pretrained_model\.)+"
    r"|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def read_settings(
    source: Source, findings: Findings, *, code: bool = False, config: str = "config.json", unforeseen: bool = False
) -> Checkpoint:
    """Read a checkpoint without its weights. `code` includes its Python files.

    Only files that the pinned converter may read are fetched and parsed, unless `unforeseen` says other code will run.
    """
    names = [name for name in source.names if is_small(name) or (code and name.endswith(".py"))]
    names = names if code or unforeseen else files_the_converter_reads(source, names)
    files, texts, documents = read_small_files(source, names, findings)
    checkpoint = Checkpoint(source, documents.get(config, {}), files=files, texts=texts)
    if config not in source.names:
        if any(name in source.names for name in (*ADAPTER_WEIGHTS, mlx.ADAPTER)):
            choose_weights(source)  # raises an error that says how to convert an adapter
        inner = [name.removesuffix(f"/{config}") for name in source.names if name.endswith(f"/{config}")]
        advice = (
            f"Did you mean its subfolder {list_some(inner)}? Give it with --subfolder."
            if inner
            else "Download it, or give the folder that has it."
        )
        if config == "config.json" and "params.json" in source.names:
            advice = (
                "Its params.json is of Mistral's own layout, which also needs consolidated.safetensors and a tokenizer."
            )
        elif "port.toml" in source.names:
            advice = "A folder with weights in it is a port only when you also give --source."
        return replace(checkpoint, unrecognised=f"{source.label} has no {config}. {advice}")
    if config == "config.json":
        with findings.collecting():
            return replace(checkpoint, vocabulary=_vocabulary(documents, texts, checkpoint))
    return checkpoint


def _vocabulary(documents: dict[str, Any], texts: dict[str, str], checkpoint: Checkpoint) -> Vocabulary:
    check_expressions((vocabulary := read_vocabulary(documents, texts, checkpoint.settings)).rules)
    return vocabulary


def with_weights(
    checkpoint: Checkpoint,
    findings: Findings,
    *,
    headers_only: Path | None = None,
    stream: Path | None = None,
    mistral: bool = False,
) -> Checkpoint:
    """Add the weights. To skip their download, give a scratch folder as `headers_only` or as `stream`."""
    source = checkpoint.source
    names: list[str] = []
    index: dict[str, str] = {}
    with findings.collecting():
        try:
            if mistral:
                names = [name for name in source.names if re.fullmatch(r"consolidated.*\.safetensors", name)]
            if not names:
                names, index = choose_weights(source, checkpoint.config.get("transformers_weights"))
        except NoWeights as error:
            checkpoint = replace(checkpoint, unrecognised=checkpoint.unrecognised or str(error))
    if checkpoint.unrecognised and (source.repo or findings.problems):
        findings.refuse(checkpoint.unrecognised)
    if source.repo and findings.problems and not headers_only:
        findings.raise_problems()  # before the long download

    weights: dict[str, Path] = {}
    tensors: dict[str, TensorInfo] = {}
    stand_ins, streamed = False, dict[str, RemoteFile]()
    if stream and (pickled := [n for n in names if not n.endswith(".safetensors") and not source.is_here(n)]):
        raise InputError(f"{pickled[0]} can't be read in parts, as safetensors can. Leave out --stream.")
    for name in names:
        with findings.collecting():
            if stream and not source.is_here(name):
                remote = RemoteFile.open(hub.HubFile.at(*source.on_hub(name)), stream)
                _add_tensors(tensors, remote_tensors(remote, name), name, index)
                streamed[name] = remote
                continue
            if headers_only and not source.is_here(name):
                stand_ins = True
                if not name.endswith(".safetensors"):
                    findings.warn(f"{name} has no header to read without downloading it, so its tensors are unchecked.")
                    continue
                path = headers_only_copy(source, name, headers_only)
            else:
                path = source.path(name)
            _add_tensors(tensors, read_tensors(path, name), name, index)
            weights[name] = path
    if len(weights) + len(streamed) == len(names):
        keys = {tensor.key for tensor in tensors.values()}
        if absent := [key for key in index if key not in keys]:
            findings.refuse(
                f"The index places {list_some(absent)} in {index[absent[0]]}, which doesn't hold it. "
                "The files come from different saves: download them again."
            )
    parsed = files_the_converter_reads(source, list(filter(is_small, source.names)))
    extras = {
        name: source.path(name)
        for name in source.names
        if _needs_extra(checkpoint, name, names, parsed, bool(headers_only))
    }
    ignored = [n for n in source.names if n.endswith(WEIGHT_SUFFIXES) and "/" not in n and n not in names]
    return replace(
        checkpoint,
        tensors=tensors,
        weights=weights,
        files=checkpoint.files | extras,
        ignored=tuple(ignored),
        headers_only=stand_ins,
        streamed=streamed,
        derived=checkpoint.derived or bool(streamed),
    )


def _needs_extra(checkpoint: Checkpoint, name: str, weights: list[str], parsed: list[str], headers_only: bool) -> bool:
    if name in weights or name in checkpoint.files:
        return False
    if checkpoint.source.repo:  # other parts of the model lie in subfolders
        if headers_only or "/" not in name or LEFTOVERS.fullmatch(name):
            return False
        folder = name.rpartition("/")[0]
        if f"{folder}/config.json" not in checkpoint.files and not quirks.FOLDERS_READ.fullmatch(folder):
            return False
        no_safetensors = name.replace("pytorch_model.bin", "model.safetensors") not in checkpoint.source.names
        return name.endswith(".safetensors") or (name.endswith("Dense/pytorch_model.bin") and no_safetensors)
    if is_small(name):  # include a file that read_settings skipped, but not one that it found damaged
        return name not in parsed and (checkpoint.source.path(name)).is_file()
    return is_extra(name) or (bool(checkpoint.unrecognised) and name.endswith((*WEIGHT_SUFFIXES, ".index.json")))


def _require_gathered(infos: list[TensorInfo], file: str) -> None:
    empty = [info.key for info in infos if info.shape == (0,) and re.search(r"weight$|_proj$|lora_embedding", info.key)]
    if empty or not infos:
        raise InputError(
            (f"In {file}, {list_some(empty, 2)} are empty" if empty else f"{file} is empty: it holds no tensors")
            + ", as after a DeepSpeed ZeRO-3 or FSDP save that didn't gather the weights. Run the zero_to_fp32.py in "
            "the trainer's checkpoint folder, or save again with stage3_gather_16bit_weights_on_model_save = true."
        )


def _add_tensors(tensors: dict[str, TensorInfo], infos: list[TensorInfo], file: str, index: dict[str, str]) -> None:
    _require_gathered(infos, file)
    for tensor in infos:
        name = WRAPPERS.sub("", tensor.key)
        if name in tensors and index.get(tensor.key) != file:
            raise InputError(f"{name} is stored twice, in {tensors[name].file.name} and {file}. Save the model again.")
        tensors[name] = tensor
    if len(tensors) > MAX_TENSORS:
        raise InputError(f"The checkpoint has more tensors than the limit of {MAX_TENSORS:,}. Check its shards.")


def read_adapter(source: Source, findings: Findings) -> Adapter:
    config = "adapter_config.json"
    weights = next((name for name in (*ADAPTER_WEIGHTS, mlx.ADAPTER) if name in source.names), None)
    if config not in source.names:
        if "config.json" in source.names and not weights:
            raise InputError(f"{source.label} holds a model, not an adapter. Convert it with `portkit convert`.")
        raise InputError(f"{source.label} has no {config}. Give the folder that PEFT's save_pretrained() wrote.")
    if not weights:
        raise InputError(f"{source.label} has no {' or '.join(ADAPTER_WEIGHTS)}. Download the adapter's weights.")
    names = [name for name in source.names if name in (config, "README.md", GENERATION) or is_tokenizer_file(name)]
    files, texts, documents = read_small_files(source, names, findings)
    path = source.path(weights)
    tensors: dict[str, Any] = {}
    with findings.collecting():
        tensors = {tensor.key: tensor for tensor in read_tensors(path, weights)}
        _require_gathered(list(tensors.values()), weights)
    findings.raise_problems()
    if weights == mlx.ADAPTER:
        documents[config], tensors = mlx.as_peft(documents[config], tensors)
        texts[config] = json.dumps(documents[config])
    return Adapter(source, documents[config], tensors, path, files | {weights: path}, texts)


def vocabulary_from(checkpoint: Checkpoint, texts: dict[str, str]) -> Vocabulary:
    """Return the vocabulary that the checkpoint would have with these text files."""
    documents = {name: json.loads(text) for name, text in texts.items() if name.endswith(".json")}
    return _vocabulary(documents, texts, checkpoint)
