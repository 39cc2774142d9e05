"""Holds a config against the atlas, which needs no runtime. For workers only."""

import inspect
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from portkit.atlas.agreement import TOKENS, Agreement, random_passage
from portkit.checkpoint import Checkpoint, shrink
from portkit.checkpoint.model import text_level
from portkit.checkpoint.quantization import without_quantization
from portkit.checks import FAILED, LIMITED, PASSED, Check
from portkit.reference import effective_config, miniature, modeling
from portkit.reference.predicting import predictions
from portkit.runtime.metrics import kl_divergence
from portkit.upstream import quirks
from portkit.upstream.atlas import DEPTH, AtlasEntry, Flat, Rule, is_per_layer, shipped_atlas
from portkit.upstream.tree import pin
from portkit.verification.long_context import LEAST_POSITION

FEW_TOKENS = 4096  # transformers guesses nothing from their number


@dataclass(frozen=True)
class Config:
    checkpoint: Checkpoint

    @cached_property
    def settings(self) -> Flat:
        return effective_config.flat(self.checkpoint)[1]

    @cached_property
    def lists(self) -> list[str]:
        """The stated ones that name each layer's kind."""
        stated = text_level(self.checkpoint.config)
        return [key for key, value in stated.items() if is_per_layer(value, self.settings[DEPTH])]

    @cached_property
    def derived(self) -> Flat:
        return self.changed(dict.fromkeys(self.lists, ...)).settings if self.lists else self.settings

    def changed(self, settings: Flat) -> "Config":
        return self.of(shrink.with_settings(self.checkpoint.config, settings))

    def of(self, config: dict[str, Any]) -> "Config":
        return Config(replace(self.checkpoint, config=config))

    def obeying(self, rule: Rule) -> "Config":
        """A list that transformers derived, and then saved, is derived again."""
        wanted = rule.wanted(self.settings, self.derived)
        if isinstance(wanted, list) and is_per_layer(self.settings.get(rule.setting), self.settings[DEPTH]):
            wanted = wanted[:1] * self.settings[DEPTH] if len(set(wanted)) == 1 else ...
        following = {key: ... for key in self.lists if self.settings.get(key) == self.derived.get(key)}
        return self.changed(following | {rule.setting: wanted})


def _look_up(checkpoint: Checkpoint) -> tuple[Config, AtlasEntry | None, str | None]:
    """The config as floats, its entry, and the setting that `quirks` concedes."""
    floats, conceded = quirks.without_small_difference(without_quantization(checkpoint.config))
    config, atlas = Config(replace(checkpoint, config=floats)), shipped_atlas()
    family, settings = effective_config.flat(config.checkpoint)
    causal = {name.lower() for name, each in atlas.architectures.items() if each in atlas.families}
    listed = atlas.commit == pin() and checkpoint.architecture.lower() in causal
    return config, atlas.entry(family, settings) if listed else None, conceded


def is_covered(checkpoint: Checkpoint, tree: Path) -> bool:
    """Whether a miniature would only repeat what the atlas has tried."""
    config, entry, conceded = _look_up(checkpoint)
    if not entry or conceded or entry.architecture != checkpoint.architecture:
        return False
    if not (cls := modeling.model_class(checkpoint)) or shipped_atlas().transformers != modeling.VERSION:
        return False
    files = [Path(inspect.getfile(cls)), *(tree / "conversion").glob("*.py")]
    words = {word for file in files for word in re.findall(r'(?:"|config\.)(\w+)', file.read_text(encoding="utf-8"))}
    return entry.covers(config.settings, config.derived, lambda key: key.rpartition(".")[2] in words)


def known_faults(checkpoint: Checkpoint) -> list[Check]:
    """One for each setting that llama.cpp is known not to follow, and that matters in this config."""
    config, entry, conceded = _look_up(checkpoint)
    if not entry:
        return []
    if entry.silent:
        fault = f"No tiny {checkpoint.architecture} has been right: {entry.fault}"
        return [
            Check(
                "settings", FAILED, detail=f"{fault} After `portkit upstream build`, this very config is tried instead."
            )
        ]
    found = [Check("settings", LIMITED, detail=f"llama.cpp doesn't follow the setting {conceded}.")] if conceded else []
    for rule in entry.rules:
        if rule.is_broken(config.settings, config.derived) and (result := _harm(config, rule)) != PASSED:
            found.append(Check("settings", result, detail=_complaint(config, rule)))
    return found


def _complaint(config: Config, rule: Rule) -> str:
    setting = f"{rule.setting} = {miniature.shown(config.settings.get(rule.setting))}"
    fault = f"doesn't follow the setting {setting}" if rule.loads else f"can't run a file with the setting {setting}"
    wanted = rule.wanted(config.settings, config.derived)
    works = "" if isinstance(wanted, list) else f": it needs {rule.same_as or json.dumps(wanted)}"
    return f"llama.cpp {fault} in {config.checkpoint.architecture}{works}."


def _harm(config: Config, rule: Rule) -> str:
    """A setting may have no effect beside the others. So a miniature is run in transformers with it, and without."""
    if rule.misread and rule.loads:
        return FAILED
    effect = _effect(config, rule)
    if rule.misread:  # it was seen to fail only as a stray key
        return FAILED if effect and effect.is_exact else PASSED
    if effect is None:  # what can't be cleared stays refused
        return FAILED
    return effect.result if rule.loads else PASSED if effect.is_exact else FAILED


def _effect(config: Config, rule: Rule) -> Agreement | None:
    """None if obeying the rule makes another model, with other tensors, or none at all."""
    with suppress(Exception):
        spelled_out = modeling.load_config(modeling.raw_config(config.checkpoint)).to_dict()
        small = shrink.miniatures(config.checkpoint.config | spelled_out, config.checkpoint)[0]
        if (window := modeling.attention_window(config.checkpoint) or 0) > TOKENS // 2:
            small = small if rule.setting in shrink.WINDOWS else shrink.with_short_window(small, window)
        small = shrink.with_settings(small, {"vocab_size": min(config.settings["vocab_size"], FEW_TOKENS)})
        ours = config.of(small | {"architectures": [config.checkpoint.architecture]})
        theirs = ours.obeying(rule)
        if rule.is_broken(ours.settings, ours.derived) and not rule.is_broken(theirs.settings, theirs.derived):
            return agreement(ours, theirs)
    return None


def agreement(ours: Config, theirs: Config) -> Agreement:
    """Of transformers with itself, under two configs."""
    model = miniature.build(ours.checkpoint, 0)
    twin = miniature.twin(model, theirs.checkpoint)
    context = ours.settings.get("max_position_embeddings")
    near = random_passage(len(model.get_input_embeddings().weight), context, 0)
    original = max((size for key, size in ours.settings.items() if "original_max" in key and size), default=0)
    count, far = len(near.tokens[0]), min(context or 0, max(LEAST_POSITION, 2 * original))
    spread = [near.spread(far)] if far > count and "position_ids" in inspect.signature(model.forward).parameters else []
    distances = []
    for passages in (near, *spread):
        logits = (next(predictions(each, passages)) for each in (model, twin))
        distances.append(float(kl_divergence(*logits).mean()))
    return Agreement(distances[0], distances[-1])
