"""The stage that tries the architecture before the weights: a miniature with random ones, in both engines."""

import hashlib
import json
import random
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from portkit import worker
from portkit.checkpoint import Checkpoint, narrow
from portkit.checkpoint.read import read_settings, with_weights
from portkit.checkpoint.small_files import is_tokenizer_file
from portkit.checkpoint.source import open_source
from portkit.conversion.write import make_job, run_upstream
from portkit.errors import PortkitError
from portkit.findings import FAILED, LIMITED, NOT_RUN, PASSED, RESULTS, SKIPPABLE, Findings, Verdict
from portkit.gguf_file.model import Model
from portkit.intake.options import Asked, Options
from portkit.system.machine import cache_dir, library_versions
from portkit.system.workspace import workspace, write_atomically
from portkit.upstream import quirks
from portkit.upstream.runtime import Runtime
from portkit.verification import thresholds
from portkit.verification.evaluation import Passages, Scores, Trial
from portkit.verification.probe import Probe
from portkit.verification.reach import spread_out
from portkit.verification.standards import Outline

SMALL = 2 * 10**7  # parameters, up to which nothing needs narrowing
TOKENS = 96  # of which the last third is scored
RIGHT, TOLERATED = 1e-4, 1e-3  # mean KL
TOLERATED_FAR = 5e-2  # a slightly different frequency is a large angle at a far position
SECONDS_TO_EXPLAIN = 45
CODE = ("patches/*.py", "*/miniature.py", "checkpoint/narrow.py", "upstream/quirks.py")  # on which a verdict depends


class _NoVerdict(PortkitError):
    """The miniature couldn't be made or run, which says nothing about the real model."""


@dataclass(frozen=True)
class _Result:
    near: float  # mean KL
    far: float  # at spread positions, less what float32's angles account for
    window: int

    @property
    def kl(self) -> float:
        return max(self.near, self.far)

    def rank(self) -> tuple[int, float]:
        return RESULTS.index(self.result), self.near

    @property
    def result(self) -> str:
        return (
            PASSED if self.kl <= RIGHT else LIMITED if self.near <= TOLERATED and self.far <= TOLERATED_FAR else FAILED
        )


@dataclass(frozen=True)
class Miniature:
    checkpoint: Checkpoint
    options: Options
    runtime: Runtime
    tree: Path

    def verdict(self) -> Verdict:
        """It is remembered for as long as the config, the patches and the libraries stay the same."""
        memo = cache_dir("miniatures") / self._key()
        with suppress(OSError, ValueError, TypeError):
            return Verdict(**json.loads(memo.read_text()))
        self.runtime.reporter.step("Trying a miniature of it in llama.cpp and transformers (once)")
        try:
            verdict = self._judge()
        except _NoVerdict as error:
            return Verdict(NOT_RUN, str(error))
        with suppress(OSError):
            write_atomically(memo, json.dumps(asdict(verdict)))
        return verdict

    def _key(self) -> str:
        options, package = self.options, Path(__file__).parents[1]
        code = [path for pattern in CODE for path in sorted(package.glob(pattern))] + [*filter(None, [options.wrapper])]
        facts = (self.checkpoint.config, sorted(options.without), str(self.runtime.folder), library_versions())
        return hashlib.sha256(b"".join([json.dumps(facts).encode(), *map(Path.read_bytes, code)])).hexdigest()

    def _job(self, name: str, config: dict[str, Any], *arguments: Any) -> Any:
        return worker.run(name, Checkpoint(self.checkpoint.source, config), *arguments, tree=self.tree)

    def _judge(self) -> Verdict:
        real = {key: value for key, value in self.checkpoint.config.items() if key != "quantization_config"}
        outline: Outline = self._job("portkit.verification.reference:outline", real, Path(), False)
        if outline.no_reference:
            raise _NoVerdict(outline.no_reference)
        real, conceded = quirks.without_small_difference(real)
        small = 0 < sum(tensor.count for tensor in self.checkpoint.tensors.values()) <= SMALL
        faithful = real if small else narrow.narrowed(real)
        config = faithful if small else narrow.with_few_experts(faithful)
        result = None
        if (window := outline.settings.window or 0) > TOKENS // 2:
            with suppress(_NoVerdict):
                result = self._try(shortened := narrow.with_short_window(config, window), outline)
            # Some windows are fixed in the runtime, and one that it ignores is dealt with by the context's length.
            config, result = (shortened, result) if result and result.window == narrow.WINDOW else (config, None)
        result = result or self._try(config, outline)
        if result.result != PASSED:  # unless rounding chose other experts, or the runtime goes by their number
            again = self._try(config, outline, seed=1)
            result = again if again.result == PASSED else max(result, again, key=_Result.rank)
        if result.result == FAILED and narrow.with_few_experts(faithful) != faithful and not small:
            with suppress(_NoVerdict):
                result = min(result, self._try(faithful, outline), key=_Result.rank)
        far = f", and {result.far:.1e} at far positions" if result.far > max(result.near, RIGHT) else ""
        figure = (
            f"On a miniature with random weights, llama.cpp is at mean KL {result.near:.1e} from transformers{far}."
        )
        if result.result == PASSED:
            return (
                Verdict(LIMITED, f"llama.cpp doesn't follow the setting {conceded}. Apart from that: {figure}")
                if conceded
                else Verdict(PASSED, figure)
            )
        self.runtime.reporter.step("Looking for the setting that llama.cpp doesn't follow")
        cause = self._cause(config, outline)
        return Verdict(result.result, f"{figure} {cause}")

    def _cause(self, config: dict[str, Any], outline: Outline) -> str:
        deadline = time.monotonic() + SECONDS_TO_EXPLAIN
        for setting, changed in self._job("portkit.reference.miniature:alternatives", config):
            if time.monotonic() > deadline:
                return "No setting that there was time to try explains it."
            with suppress(_NoVerdict):
                if self._try(changed, outline).result == PASSED:
                    return f"llama.cpp doesn't follow the setting {setting}: without it they agree."
        return f"No setting explains it alone, so llama.cpp's {self.checkpoint.architecture} may itself differ."

    def _try(self, config: dict[str, Any], outline: Outline, seed: int = 0) -> _Result:
        findings = Findings(SKIPPABLE)
        options = replace(self.options, outtype="f32", upstream_args=(), asked=Asked(), skip_checks=SKIPPABLE)
        with workspace() as scratch:
            try:
                self._job("portkit.reference.miniature:build", config, scratch / "miniature", seed)
                source = with_weights(read_settings(open_source(scratch / "miniature"), findings), findings)
                (scratch / "out").mkdir()
                job = replace(
                    make_job(self._with_tokenizer(source), options, None, scratch, scratch / "out/m.gguf"),
                    miniature=True,
                )
                gguf = run_upstream(job, self.tree, findings).plan[0].path
            except PortkitError as error:
                raise _NoVerdict(f"No miniature of it could be converted. {error}") from error
            runs, window = self._run(gguf, outline, Probe(Trial(self.runtime), scratch), seed)
            job_name = "portkit.verification.reference:compare"
            distances = worker.run(job_name, source, None, scratch, False, runs, tree=self.tree)
        if isinstance(distances, Verdict):
            raise _NoVerdict(distances.reason)
        noise = [thresholds.KL_AT_FAR_POSITIONS * max(each.passages.positions, default=0) ** 2 for each in runs]
        near, *far = (distance.mean_kl - allowed for distance, allowed in zip(distances, noise, strict=True))
        return _Result(near, max(far, default=0), window)

    def _with_tokenizer(self, source: Checkpoint) -> Checkpoint:
        """Some converters size a tensor by it. No vocabulary is written, which would take seconds."""
        files = {name: path for name, path in self.checkpoint.files.items() if is_tokenizer_file(name)}
        texts = {name: text for name, text in self.checkpoint.texts.items() if name in files}
        return replace(source, files=source.files | files, texts=source.texts | texts)

    def _run(self, gguf: Path, outline: Outline, probe: Probe, seed: int) -> tuple[list[Scores], int]:
        model, chance = Model.read(gguf), random.Random(seed)
        if not (rows := model.header.setting("vocab_size")):
            raise _NoVerdict("Its miniature has no table of token embeddings.")
        # Ordinary tokens: the special ones lie at either end.
        count = min(TOKENS, outline.settings.context_length or TOKENS)
        near = Passages([[chance.randrange(rows // 8, rows // 2) for _ in range(count)]], None, count - count // 3)
        evaluation, _ = probe.run(gguf, near)
        if not evaluation.scores:
            raise _NoVerdict(f"Its miniature doesn't run in llama.cpp: {evaluation.failure}")
        runs, (far, room) = [evaluation.scores], spread_out(model, outline, near)
        if far:
            spread, answer = probe.run(gguf, far, room=room)
            runs += [spread.scores] if spread.scores and answer["rotated"] else []
        return runs, evaluation.window or 0
