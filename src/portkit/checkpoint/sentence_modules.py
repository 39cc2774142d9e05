"""Reads the sentence-transformers modules that follow the model (pooling, Dense, Normalize) from modules.json."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from portkit.errors import InputError

# The keys of older pooling configs, after "pooling_mode_", in the order in which their outputs are concatenated.
MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # the modes that llama.cpp supports, and their numbers
RANK = 4  # llama.cpp's pooling type for rerankers and classifiers
SETTINGS = "config_sentence_transformers.json"
PREFIX = re.compile(r"""["'`]((?:search_)?(?:query|passage|document): )""")


@dataclass(frozen=True)
class Module:
    kind: str  # its class
    path: str
    config: dict[str, Any]

    @property
    def activation(self) -> str:
        return str(self.config.get("activation_function", "Tanh")).rpartition(".")[2]

    def beyond_linear(self, pooled: bool) -> str | None:
        """Return the activation or option that makes a Dense module more than a linear layer on the embedding."""
        plain = ("in_features", "out_features", "bias", "activation_function")
        usual = (None, False, "sentence_embedding" if pooled else "token_embeddings")
        others = (key for key, value in self.config.items() if key not in plain and value not in usual)
        return self.activation if self.activation != "Identity" else next(others, None)

    def weights(self, names: Collection[str]) -> str | None:
        candidates = (f"{self.path}/{file}" for file in ("model.safetensors", "pytorch_model.bin"))
        return next((name for name in candidates if name in names), None)


@dataclass(frozen=True)
class Sentence:
    pooling: tuple[str, ...] = ()  # the modes; the outputs of several are concatenated
    pools_prompt: bool = True
    before: tuple[Module, ...] = ()  # between the model and the pooling
    after: tuple[Module, ...] = ()  # after the pooling, or all modules if there is no pooling
    max_length: int | None = None
    pooling_path: str = ""  # the folder of the pooling module

    @property
    def pooling_type(self) -> int | None:
        return POOLING_TYPES.get(self.pooling[0]) if len(self.pooling) == 1 else None

    @property
    def normalises(self) -> bool:
        return bool(self.after) and self.after[-1].kind == "Normalize"

    def of(self, kind: str) -> list[Module]:
        return [module for module in self.after if module.kind == kind]


def read_sentence(texts: Mapping[str, str], names: Collection[str]) -> Sentence:
    """Parse modules.json and its modules' configs. `names` lists all files, and `texts` holds the readable ones."""

    def document(name: str, kind: type, needed: bool = False) -> Any:
        if name not in names and not needed:
            return kind()
        if name not in texts or not isinstance(parsed := json.loads(texts[name]), kind):
            fault = "is damaged" if name in names else "is missing, and modules.json needs it"
            raise InputError(f"{name} {fault}. Download it again, or save the model with sentence-transformers.")
        return parsed

    modules: list[Module] = []
    for entry in document("modules.json", list):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("type", "path")):
            raise InputError("modules.json: each entry needs a type and a path. Download it again.")
        kind, path = entry["type"].rpartition(".")[2], entry["path"].removeprefix("./").rstrip("/")
        if path not in ("", ".") and not (kind == "Transformer" and not modules):
            modules.append(
                Module(kind, path, document(f"{path}/config.json", dict, kind in ("Pooling", "Dense", "LogitScore")))
            )
    if "modules.json" not in names:
        return Sentence()
    max_length = document("sentence_bert_config.json", dict).get("max_seq_length")
    max_length = max_length or document("tokenizer_config.json", dict).get("model_max_length")
    length = _parse_count(max_length)
    pooling_index = next((i for i, module in enumerate(modules) if module.kind == "Pooling"), None)
    if pooling_index is None:
        return Sentence(after=tuple(modules), max_length=length)
    config = modules[pooling_index].config
    modes = config.get("pooling_mode") or [mode for key, mode in MODES.items() if config.get(f"pooling_mode_{key}")]
    pooling = tuple(map(str, modes)) if isinstance(modes, list) else (str(modes),)
    pools_prompt = config.get("include_prompt") is not False
    before, after = tuple(modules[:pooling_index]), tuple(modules[pooling_index + 1 :])
    return Sentence(pooling or ("mean",), pools_prompt, before, after, length, modules[pooling_index].path)


def read_prompts(texts: Mapping[str, str]) -> dict[str, str]:
    """Return the prompt prefixes by use, such as "query". Older models give them only in their model card."""
    configured = _settings(texts).get("prompts")
    if isinstance(configured, dict) and (prompts := {use: str(text) for use, text in configured.items() if text}):
        return prompts
    return {text.removesuffix(": "): text for text in PREFIX.findall(texts.get("README.md", ""))}


def read_dimensions(texts: Mapping[str, str]) -> int | None:
    """Return the size to which sentence-transformers truncates an embedding, or None if it doesn't."""
    return _parse_count(_settings(texts).get("truncate_dim"))


def _parse_count(value: Any) -> int | None:
    """Parse a positive integer from an int, float or string. A huge value means no limit, and gives None."""
    return int(float(value)) if re.fullmatch(r"[1-9]\d{0,8}(\.0)?", str(value)) else None


def _settings(texts: Mapping[str, str]) -> dict[str, Any]:
    config = json.loads(texts.get(SETTINGS, "{}"))
    return config if isinstance(config, dict) else {}
