"""Works out what Ollama needs besides a GGUF, and writes it as a Modelfile, or as the files that the hub serves."""

import json
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.small_files import GENERATION
from portkit.conversion.chat_format import turn_end
from portkit.gguf_file.header import Header
from portkit.gguf_file.model import GgufModel
from portkit.inference.prompt_format import PromptFormat
from portkit.system import worker
from portkit.system.signing import signed
from portkit.system.worker import Worker
from portkit.upstream import quirks

if TYPE_CHECKING:
    from portkit.inference import go_template
else:
    go_template = worker.module("portkit.inference.go_template")

MODELFILE = "Modelfile"
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
OLLAMA_NAMES = {"repetition_penalty": "repeat_penalty"}
IS_SPLIT = "the file is split, and Ollama 0.24 imports no shards"


def prompt_format(checkpoint: Checkpoint, model: GgufModel, adds_bos: bool = False) -> PromptFormat:
    """`adds_bos` is whether llama.cpp was seen to add one, for a checkpoint that has no tokenizer to show it."""
    vocabulary, metadata = checkpoint.vocabulary, model.header.metadata
    if not vocabulary or not vocabulary.templates or kind.kind_of(checkpoint, model.tensors) != kind.GENERATION:
        return PromptFormat()
    by_default = adds_bos or metadata.get("tokenizer.ggml.model") == "llama" or bool(vocabulary.wrapping()[0])
    bos = (
        metadata.get("tokenizer.ggml.bos_token_id")
        if metadata.get("tokenizer.ggml.add_bos_token", by_default)
        else None
    )
    added_bos = "" if bos is None else metadata["tokenizer.ggml.tokens"][bos]
    return Worker().run(go_template.derive, vocabulary.templates, vocabulary.named, added_bos)


def why_not_in_ollama(checkpoint: Checkpoint, model: GgufModel, prompt: PromptFormat) -> str | None:
    """Return why Ollama would not give this model the right prompt, if it wouldn't."""
    architecture = model.header.metadata["general.architecture"]
    if (model_kind := kind.kind_of(checkpoint, model.tensors)) not in (kind.GENERATION, kind.EMBEDDING):
        return f"Ollama doesn't run a model of the kind {model_kind}"
    if quirks.has_ollama_renderer(architecture):
        return f"Ollama forces a prompt format of its own on every {architecture} file"
    return prompt.without_template and f"the chat template has no form in Ollama's syntax, as {prompt.without_template}"


def stop_strings(checkpoint: Checkpoint, header: Header) -> list[str]:
    """Return the stop tokens, but only those whose vocabulary entry is the text that they print as."""
    pieces, kinds = (header.metadata.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
    vocabulary = checkpoint.vocabulary
    end = turn_end(vocabulary) if vocabulary else None
    ids = [
        *(vocabulary.stops if vocabulary else ()),
        header.metadata.get("tokenizer.ggml.eos_token_id"),
        end and end[1],
    ]
    return [pieces[i] for i in dict.fromkeys(ids) if i is not None and i < len(kinds) and kinds[i] in (2, 3, 4)]


def sampling(checkpoint: Checkpoint) -> dict[str, int | float]:
    config = json.loads(checkpoint.texts.get(GENERATION, "{}"))
    settings = {
        key: config[key] for key in SAMPLING if type(config.get(key)) in (int, float) and math.isfinite(config[key])
    }
    return settings | ({"temperature": 0} if config.get("do_sample") is False else {})


def can_quote(text: str) -> bool:
    return text.isprintable() and '"' not in text


def modelfile(
    files: Sequence[str], template: str | None, stops: Sequence[str], settings: dict[str, int | float]
) -> str:
    """Return a signed Modelfile. It has no escapes, so a stop that needs one is left to the GGUF's metadata."""
    lines = [f"FROM ./{name}" for name in files]
    lines += [f'TEMPLATE """{template}"""'] * bool(template)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if can_quote(stop)]
    lines += [f"PARAMETER {OLLAMA_NAMES.get(key, key)} {value}" for key, value in settings.items()]
    return signed("\n".join(lines) + "\n", "# {}")


def params(stops: Sequence[str], settings: dict[str, int | float]) -> str:
    """Return the file `params`, which the hub gives to `ollama run hf.co/...`."""
    document = {"stop": list(stops), **{OLLAMA_NAMES.get(key, key): value for key, value in settings.items()}}
    return json.dumps(document, indent=2) + "\n"


def local_name(name: str) -> str:
    """Return a model's name as `ollama create` accepts it."""
    return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:80] or "model"
