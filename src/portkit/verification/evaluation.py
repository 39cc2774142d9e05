"""Runs a GGUF over a text in the real runtime."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.errors import ConversionError, InputError
from portkit.system.files import link
from portkit.upstream.runtime import Runtime, load_failure

if TYPE_CHECKING:
    from portkit.verification.dump import Dump

CONTEXT, CHUNKS = 128, 4
EMPTY_DUMP = 12  # bytes: the signature and the context
# With the default f16 cache and flash attention, a right f32 file is already 2e-3 away.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
# Every way in which a run of llama-perplexity ends.
LAST_LINE = re.compile(
    r"Final estimate|negative standard deviation|you need at least|failed to (decode|open)|unable to load model"
    r"|failed to create context|error: invalid argument|error while handling argument"
)


@dataclass(frozen=True)
class Trial:
    """How a file is to be run and judged."""

    runtime: Runtime
    trust_remote_code: bool = False
    max_kl: float | None = None
    corpus: Path | None = None
    device: str | None = None
    lora: Path | None = None
    runtime_args: tuple[str, ...] = ()


@dataclass(frozen=True)
class Evaluation:
    log: str
    loaded: bool
    dump_path: Path | None  # None unless the run finished
    perplexity: float | None

    def dump(self) -> "Dump":
        from portkit.verification.dump import Dump

        assert self.dump_path
        return Dump(self.dump_path)


def _perplexity(trial: Trial, gguf: Path, corpus: Path, *flags: str | Path) -> tuple[int, str]:
    placement = ["-ngl", "999", "-v"] if trial.device else ["--device", "none", "-lv", "4"]
    # The user's words may override ours, but --rpc among them has to precede --device.
    device = ["--device", trial.device] if trial.device else []
    arguments = ["-m", gguf, "-f", corpus, "--no-warmup", *flags, *placement, *trial.runtime_args, *device]
    code, log = trial.runtime.run(
        "llama-perplexity",
        *arguments,
        env={"GGML_SCHED_DEBUG": "2"} if trial.device else None,
        whole=lambda _, log: bool(LAST_LINE.search(log)),
    )
    if code and (usage := re.search(r"error: invalid argument.*|error while handling argument \"(?!--device).*", log)):
        raise InputError(f"The runtime rejects its arguments ({usage[0]}). Check the words after `--`.", log)
    return code, log


def _stated_perplexity(log: str) -> float | None:
    """The dump can't stand in for this figure: its values are rounded and clipped."""
    stated = re.search(r"Final estimate: PPL = ([\d.]+) ", log)
    return float(stated[1]) if stated else None


def _outcome(code: int, log: str, dump: Path) -> Evaluation:
    """The dump tells how far the run got: it is opened once the model has loaded."""
    from portkit.verification.dump import Dump

    try:
        Dump(dump)
    except (OSError, ValueError):
        return Evaluation(log, dump.exists(), None, None)
    return Evaluation(log, True, None if code else dump, _stated_perplexity(log))


def evaluate(
    trial: Trial, gguf: Path, text: str, context: int, scratch: Path, name: str, only_load: bool = False
) -> Evaluation:
    corpus, dump = scratch / f"{name}.txt", scratch / f"{name}.logits"
    corpus.write_bytes(b"a" if only_load else text.encode())
    flags: list[str | Path] = ["-c", str(context), "-b", str(context), "--chunks", str(CHUNKS), "--no-escape", *EXACT]
    flags += ["--kl-divergence-base", dump, "--override-kv", "tokenizer.ggml.add_eos_token=bool:false"]
    if trial.lora:  # the flag splits its value at commas
        flags += ["--lora", link(scratch / f"{name}.lora.gguf", trial.lora)]
    code, log = _perplexity(trial, gguf, corpus, *flags)
    if not only_load and not code and dump.exists() and dump.stat().st_size <= EMPTY_DUMP:
        raise InputError(f"The corpus is too short: it needs {2 * context} tokens. Give --corpus a longer text.")
    return _outcome(code, log, dump)


def published_perplexity(trial: Trial, gguf: Path) -> float | None:
    """Measured as the leaderboard does, with the runtime's default cache and attention."""
    assert trial.corpus
    _, log = _perplexity(trial, gguf, trial.corpus, "-c", "128", "-b", "128", "-ub", "128", "--chunks", "4")
    return _stated_perplexity(log)


def expand(runtime: Runtime, gguf: Path, output: Path) -> Path:
    """The same values in F32. Run as it is, NVFP4 also quantizes the activations, and that noise would hide faults."""
    code, log = runtime.run("llama-quantize", "--allow-requantize", gguf, output, "F32")
    if code:
        raise ConversionError(f"Expanding the file to F32 failed: {load_failure(log)}. Check the space in TMPDIR.", log)
    return output
