"""Gives a config random weights, converts it, and measures how far llama.cpp is from transformers."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portkit import worker
from portkit.checkpoint import Checkpoint
from portkit.checkpoint.read import read_settings, with_weights
from portkit.checkpoint.small_files import is_tokenizer_file
from portkit.checkpoint.source import open_source
from portkit.conversion.write import make_job, run_upstream
from portkit.errors import PortkitError
from portkit.findings import FAILED, LIMITED, PASSED, RESULTS, SKIPPABLE, Findings, Verdict
from portkit.gguf_file.model import Model
from portkit.intake.options import Asked, Options
from portkit.system.workspace import workspace
from portkit.upstream.runtime import Runtime
from portkit.verification import thresholds
from portkit.verification.evaluation import Passages, Scores, Trial
from portkit.verification.probe import Probe
from portkit.verification.reach import spread_out
from portkit.verification.standards import Outline

TOKENS = 96  # of which the last third is scored
RIGHT, TOLERATED = 1e-4, 1e-3  # mean KL
TOLERATED_FAR = 5e-2  # a slightly different frequency is a large angle at a far position


class NoVerdict(PortkitError):
    """The miniature couldn't be made or run, which says nothing about the real model."""


class NotConverted(NoVerdict):
    """The converter fails on it."""


class NotLoaded(NoVerdict):
    """llama.cpp doesn't run what the converter made of it."""


@dataclass(frozen=True)
class Result:
    near: float  # mean KL
    far: float = 0  # at spread positions, less what float32's angles account for
    window: int = 0
    graph: str = ""  # the runtime's name for the architecture
    outputs: tuple[float, ...] = ()  # a digest of transformers' own

    def rank(self) -> tuple[int, float]:
        return RESULTS.index(self.result), self.near

    @property
    def result(self) -> str:
        if max(self.near, self.far) <= RIGHT:
            return PASSED
        return LIMITED if self.near <= TOLERATED and self.far <= TOLERATED_FAR else FAILED


@dataclass(frozen=True)
class Workbench:
    checkpoint: Checkpoint  # it lends its tokenizer
    options: Options
    runtime: Runtime
    tree: Path
    checked: bool = False  # a config is first put through the checks that need no runtime, and may be refused

    def job(self, name: str, config: dict[str, Any], *arguments: Any) -> Any:
        return worker.run(name, Checkpoint(self.checkpoint.source, config), *arguments, tree=self.tree)

    def outline(self, config: dict[str, Any]) -> Outline:
        found: Outline = self.job("portkit.verification.reference:outline", _as_floats(config), Path(), False)
        return found

    def confirmed(self, result: Result, config: dict[str, Any], outline: Outline) -> Result:
        """Rounding alone may have chosen other experts, so a result that doesn't pass gets a second seed."""
        if result.result == PASSED:
            return result
        again = self.attempt(config, outline, seed=1)
        return again if again.result == PASSED else max(result, again, key=Result.rank)

    def attempt(self, config: dict[str, Any], outline: Outline, seed: int = 0) -> Result:
        with workspace() as scratch:
            try:
                self.job("portkit.reference.miniature:build", _as_floats(config), scratch / "miniature", seed)
            except PortkitError as error:
                raise NoVerdict(str(error)) from error
            source, gguf = self._convert(scratch)
            model = Model.read(gguf)
            runs, window = _run(model, outline, Probe(Trial(self.runtime), scratch), seed)
            job = "portkit.verification.reference:compare"
            distances = worker.run(job, source, None, scratch, False, runs, tree=self.tree)
        if isinstance(distances, Verdict):
            raise NoVerdict(distances.reason)
        noise = [thresholds.KL_AT_FAR_POSITIONS * max(each.passages.positions, default=0) ** 2 for each in runs]
        near, *far = (distance.mean_kl - allowed for distance, allowed in zip(distances, noise, strict=True))
        graph, outputs = model.header.metadata["general.architecture"], (d.reference_perplexity for d in distances)
        return Result(near, max(far, default=0), window, str(graph), tuple(outputs))

    def _convert(self, scratch: Path) -> tuple[Checkpoint, Path]:
        skipped = ("tokenizer",) if self.checked else SKIPPABLE
        options = replace(self.options, outtype="f32", upstream_args=(), asked=Asked(), skip_checks=skipped)
        findings = Findings(skipped)
        try:
            source = with_weights(read_settings(open_source(scratch / "miniature"), findings), findings)
            (scratch / "out").mkdir()
            job = make_job(self._with_tokenizer(source), options, None, scratch, scratch / "out/m.gguf")
            return source, run_upstream(replace(job, miniature=True), self.tree, findings).plan[0].path
        except PortkitError as error:
            raise NotConverted(f"No miniature of it could be converted. {error}", str(error)) from error

    def _with_tokenizer(self, source: Checkpoint) -> Checkpoint:
        """Some converters size a tensor by it. No vocabulary is written, which would take seconds."""
        files = {name: path for name, path in self.checkpoint.files.items() if is_tokenizer_file(name)}
        texts = {name: text for name, text in self.checkpoint.texts.items() if name in files}
        return replace(source, files=source.files | files, texts=source.texts | texts)


def _as_floats(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in ("quantization_config", "quantization")}


def _run(model: Model, outline: Outline, probe: Probe, seed: int) -> tuple[list[Scores], int]:
    chance = random.Random(seed)
    if not (rows := model.header.setting("vocab_size")):
        raise NoVerdict("Its miniature has no table of token embeddings.")
    # Ordinary tokens: the special ones lie at either end.
    count = min(TOKENS, outline.settings.context_length or TOKENS)
    near = Passages([[chance.randrange(rows // 8, rows // 2) for _ in range(count)]], None, count - count // 3)
    evaluation, _ = probe.run(model.first, near)
    if not evaluation.scores:
        raise NotLoaded(f"Its miniature doesn't run in llama.cpp: {evaluation.failure}", evaluation.failure)
    runs, (far, room) = [evaluation.scores], spread_out(model, outline, near)
    if far:
        spread, answer = probe.run(model.first, far, room=room)
        runs += [spread.scores] if spread.scores and answer["rotated"] else []
    return runs, evaluation.window or 0
