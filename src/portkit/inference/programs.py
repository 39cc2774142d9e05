"""Chooses the llama.cpp program that runs a GGUF, and its flags, from the file alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from portkit.checkpoint import kind
from portkit.checkpoint.ggufs import TEMPLATE
from portkit.errors import InputError
from portkit.gguf_file.header import whole_name
from portkit.gguf_file.model import GgufModel
from portkit.runtime.build import CLI, COMPLETION, EMBEDDING, SERVER
from portkit.system.processes import shell_join

CONTEXT = 4096  # tokens. Left to itself, llama.cpp allocates the whole context that the model was trained for.
CONTINUATION = 128  # tokens, for a model that doesn't stop by itself
SPELLINGS = {
    "-c": ("--ctx-size",),
    "-n": ("--predict", "--n-predict"),
    "-np": ("--parallel",),
    "-ub": ("--ubatch-size",),
    "-b": ("--batch-size",),
    "-lv": ("--verbosity", "--log-verbosity", "-v", "--verbose"),
}
Flag = tuple[str, ...]


@dataclass(frozen=True)
class Command:
    program: str
    flags: tuple[Flag, ...]  # each with its value

    def with_flags(self, *flags: Flag) -> "Command":
        """Return the command with these flags, in place of any that it has of the same names."""
        return Command(self.program, tuple({flag[0]: flag for flag in (*self.flags, *flags)}.values()))

    def words(self, extra: Sequence[str] = ()) -> list[str]:
        """Return the arguments. `extra` comes last, and replaces the flags that it repeats."""
        kept = (flag for flag in self.flags if not {flag[0], *SPELLINGS.get(flag[0], ())}.intersection(extra))
        return [*(word for flag in kept for word in flag), *extra]

    def __str__(self) -> str:
        return shell_join(self.program, *self.words())


def usual_context(model: GgufModel) -> int:
    return min(CONTEXT, model.header.count("context_length") or CONTEXT)


def _require_runnable(model_kind: str, file: Path) -> None:
    on_its_base = shell_join("portkit", "run", "BASE.gguf", "--", "--lora", file)
    cures = {
        kind.ADAPTER: f"is an adapter. Run it on its base: {on_its_base}",
        kind.PROJECTOR: "is a projector. Run its language model, and give this file with --mmproj.",
        kind.NO_MODEL: "holds no model that can run by itself. Give a model's GGUF.",
    }
    if model_kind in cures:
        raise InputError(f"{file.name} {cures[model_kind]}")


def find_projector(model: Path) -> Path | None:
    """Return the projector beside a model, if there is one that is named after it, in any type."""
    stem = whole_name(model.name).removesuffix(".gguf")
    names = {path.stem.removeprefix("mmproj-"): path for path in sorted(model.parent.glob("mmproj-*.gguf"))}
    of_other_types = (
        path for name, path in names.items() if "-" in name and name.rpartition("-")[0] == stem.rpartition("-")[0]
    )
    return names.get(stem) or next(of_other_types, None)


def choose_command(
    model: GgufModel, file: Path, projector: Path | None = None, prompt: str | None = None, serve: bool = False
) -> Command:
    """Return the command that answers `prompt`, or serves the model, or else talks with the user."""
    model_kind, context = kind.kind_of_file(model), str(usual_context(model))
    _require_runnable(model_kind, file)
    flags: list[Flag] = [("-m", str(file)), *[("--mmproj", str(projector))] * bool(projector), ("-c", context)]
    text: list[Flag] = [] if prompt is None else [("--no-escape",), ("-p", prompt)]
    if model_kind in (kind.EMBEDDING, *kind.SCORING):
        flags += [("-b", context), ("-ub", context), *_pooling(model, model_kind)]  # an encoder takes a text at once
        if serve or (model_kind == kind.RERANKER and prompt is None):
            return _server(*flags, ("--embeddings",) if model_kind == kind.EMBEDDING else ("--rerank",))
        if prompt is None:
            raise InputError(
                f"{file.name} is of the kind {model_kind}, and doesn't chat. Give --prompt TEXT, or --serve."
            )
        vector = [("--embd-output-format", "array")] * (model_kind == kind.EMBEDDING)
        return Command(EMBEDDING, (*flags, ("--embd-separator", "<#next text#>"), *vector, *text))
    if model_kind == kind.ENCODER_DECODER and prompt is None:
        raise InputError(f"{file.name} is an encoder-decoder, which llama.cpp runs on one text. Give --prompt TEXT.")
    if serve:
        return _server(*flags)
    chats = model_kind == kind.GENERATION and TEMPLATE in model.header.metadata
    if projector or (chats and prompt is None):
        return Command(CLI, (*flags, *[("--single-turn",)] * bool(text), *text))
    if chats:
        return Command(COMPLETION, (*flags, ("--jinja",), ("--single-turn",), ("--no-display-prompt",), *text))
    flags += [("-no-cnv",), ("-n", str(CONTINUATION)), *[("--no-display-prompt",)] * (model_kind != kind.GENERATION)]
    return Command(COMPLETION, (*flags, *(text or [("--interactive-first",)])))


def _pooling(model: GgufModel, model_kind: str) -> list[Flag]:
    if model_kind in kind.SCORING:
        return [("--pooling", "rank"), ("--embd-normalize", "-1")]
    return [] if model.header.setting("pooling_type") else [("--pooling", "mean")]


def _server(*flags: Flag) -> Command:
    return Command(SERVER, (*flags, ("-np", "1"), ("--host", "127.0.0.1")))
