"""Finds a config's known faults in the atlas, and tests in transformers whether they matter. For workers only."""

import inspect
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from portkit.atlas.agreement import TOKENS, Agreement, random_passage
from portkit.checkpoint import Checkpoint, kind, shrink
from portkit.checkpoint.model import text_level
from portkit.checkpoint.quantization import without_quantization
from portkit.checks import FAILED, LIMITED, PASSED, Check
from portkit.reference import effective_config, miniature, modeling
from portkit.reference.predicting import predictions
from portkit.runtime.metrics import kl_divergence
from portkit.upstream import quirks
from portkit.upstream.atlas import CLAMP, DEPTH, AtlasEntry, Flat, Rule, is_per_layer, shipped_atlas
from portkit.upstream.tree import pin
from portkit.verification.long_context import LEAST_POSITION

NEVER_REACHED = 1e4  # activations are taken to stay below this, so a larger clamp has no effect
FEW_TOKENS = 4096  # a small vocabulary is safe: transformers infers nothing from its size


@dataclass(frozen=True)
class Config:
    checkpoint: Checkpoint

    @cached_property
    def settings(self) -> Flat:
        return effective_config.flat(self.checkpoint)[1]

    @cached_property
    def lists(self) -> list[str]:
        """The config's keys whose values list each layer's kind."""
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
        """Return the config changed to satisfy the rule. Layer lists that transformers derived are derived again."""
        wanted = rule.wanted(self.settings, self.derived)
        if isinstance(wanted, list) and is_per_layer(self.settings.get(rule.setting), self.settings[DEPTH]):
            wanted = wanted[:1] * self.settings[DEPTH] if len(set(wanted)) == 1 else ...
        rederived = {key: ... for key in self.lists if self.settings.get(key) == self.derived.get(key)}
        return self.changed(rederived | {rule.setting: wanted})


def _look_up(checkpoint: Checkpoint) -> tuple[Config, AtlasEntry | None, str | None]:
    """Return the unquantized config, its atlas entry, and any setting that `quirks` lists as a slight difference."""
    floats, tolerated = quirks.without_small_difference(without_quantization(checkpoint.config))
    config, atlas = Config(replace(checkpoint, config=floats)), shipped_atlas()
    family, settings = effective_config.flat(config.checkpoint)
    causal = {name.lower() for name, each in atlas.architectures.items() if each in atlas.families}
    # An embedder or a classifier runs the layers of its family's language model, unless it attends both ways.
    is_causal = not settings.get("use_bidirectional_attention") and settings.get("is_causal") is not False
    same_layers = is_causal and (checkpoint.architecture.endswith("Model") or kind.has_task_head(checkpoint))
    listed = atlas.commit == pin() and (checkpoint.architecture.lower() in causal or same_layers)
    return config, atlas.entry(family, settings) if listed else None, tolerated


def is_covered(checkpoint: Checkpoint, tree: Path) -> bool:
    """Return whether the atlas already covers this config, so that running a miniature would add nothing."""
    config, entry, tolerated = _look_up(checkpoint)
    if not entry or tolerated or entry.architecture != checkpoint.architecture:
        return False
    if not (cls := modeling.model_class(checkpoint)) or shipped_atlas().transformers != modeling.VERSION:
        return False
    files = [Path(inspect.getfile(cls)), *(tree / "conversion").glob("*.py")]
    words = {word for file in files for word in re.findall(r'(?:"|config\.)(\w+)', file.read_text(encoding="utf-8"))}
    return entry.covers(config.settings, config.derived, lambda key: key.rpartition(".")[2] in words)


def known_faults(checkpoint: Checkpoint, only_clamps: bool = False, is_last_check: bool = False) -> list[Check]:
    """Return a check for each setting that llama.cpp is known not to follow, and that matters in this config.

    With `is_last_check` nothing will be run, so a setting whose right values are unknown is a fault too.
    """
    config, entry, tolerated = _look_up(checkpoint)
    if not entry:
        return []
    broken = [rule for rule in entry.rules if rule.is_broken(config.settings, config.derived)]
    clamps = [rule for rule in broken if _is_reachable_clamp(config, rule)]
    checks = [Check("settings", FAILED, detail=_describe_fault(config, rule)) for rule in clamps]
    if only_clamps:
        return checks
    if entry.silent:
        fault = f"No tiny {checkpoint.architecture} has been right: {entry.fault}"
        return [
            Check(
                "settings", FAILED, detail=f"{fault} After `portkit upstream build`, this very config is tried instead."
            )
        ]
    if tolerated:
        checks.append(Check("settings", LIMITED, detail=f"llama.cpp doesn't follow the setting {tolerated}."))
    for rule in broken:
        if rule not in clamps and (result := _rule_status(config, rule)) != PASSED:
            checks.append(Check("settings", result, detail=_describe_fault(config, rule)))
    if is_last_check and (untried := _untried_settings(config, entry)):
        values = ", ".join(f"{key} = {miniature.shown(config.settings.get(key))}" for key in untried)
        fault = f"llama.cpp's {checkpoint.architecture} is wrong for some values, and {values} has not been tried."
        checks.append(Check("settings", FAILED, detail=f"{fault} Without --no-verify, this very config is tried."))
    return checks


def _is_reachable_clamp(config: Config, rule: Rule) -> bool:
    """A clamp shows only at activations that reach it, and neither a miniature nor a short text can rule those out."""
    bounds: list[Any] = [config.settings.get(rule.setting), rule.right]
    return bool(CLAMP.search(rule.setting)) and any(
        type(each) in (int, float) and each < NEVER_REACHED for each in bounds
    )


def _untried_settings(config: Config, entry: AtlasEntry) -> list[str]:
    """Return the settings that failed in the survey for no known reason, unless all are as surveyed or all default."""
    if not entry.unexplained:
        return []
    defaults = config.changed(dict.fromkeys(entry.unexplained, ...)).settings
    if all(config.settings.get(key) == defaults.get(key) for key in entry.unexplained):
        return []
    return [key for key in entry.unexplained if config.settings.get(key) != entry.settings.get(key)]


def _describe_fault(config: Config, rule: Rule) -> str:
    setting = f"{rule.setting} = {miniature.shown(config.settings.get(rule.setting))}"
    fault = f"doesn't follow the setting {setting}" if rule.loads else f"can't run a file with the setting {setting}"
    wanted = rule.wanted(config.settings, config.derived)
    remedy = "" if isinstance(wanted, list) else f": it needs {rule.same_as or json.dumps(wanted)}"
    return f"llama.cpp {fault} in {config.checkpoint.architecture}{remedy}."


def _rule_status(config: Config, rule: Rule) -> str:
    """Return the check status for a broken rule.

    A setting may have no effect given the others, so a miniature is run in transformers with and without it.
    """
    if rule.misread and rule.loads:
        return FAILED
    effect = _measure_effect(config, rule)
    if rule.misread:  # the survey saw it fail only as a key that transformers ignores
        return FAILED if effect and effect.is_exact else PASSED
    if effect is None:  # not shown to be harmless, so it is refused
        return FAILED
    return effect.result if rule.loads else PASSED if effect.is_exact else FAILED


def _measure_effect(config: Config, rule: Rule) -> Agreement | None:
    """Measure the effect of obeying the rule. Return None if that gives other tensors, or no model at all."""
    with suppress(Exception):
        full_config = modeling.load_config(modeling.raw_config(config.checkpoint)).to_dict()
        small = shrink.miniatures(config.checkpoint.config | full_config, config.checkpoint)[0]
        if (window := modeling.attention_window(config.checkpoint) or 0) > TOKENS // 2:
            small = small if rule.setting in shrink.WINDOWS else shrink.with_short_window(small, window)
        small = shrink.with_settings(small, {"vocab_size": min(config.settings["vocab_size"], FEW_TOKENS)})
        original = config.of(small | {"architectures": [config.checkpoint.architecture]})
        fixed = original.obeying(rule)
        if rule.is_broken(original.settings, original.derived) and not rule.is_broken(fixed.settings, fixed.derived):
            return agreement(original, fixed)
    return None


def agreement(first: Config, second: Config) -> Agreement:
    """Return how closely transformers agrees with itself under two configs, with the same random weights."""
    model = miniature.build(first.checkpoint, 0)
    twin = miniature.twin(model, second.checkpoint)
    context = first.settings.get("max_position_embeddings")
    near = random_passage(len(model.get_input_embeddings().weight), context, 0)
    original = max((size for key, size in first.settings.items() if "original_max" in key and size), default=0)
    count, far = len(near.tokens[0]), min(context or 0, max(LEAST_POSITION, 2 * original))
    spread = [near.spread(far)] if far > count and "position_ids" in inspect.signature(model.forward).parameters else []
    distances = []
    for passages in (near, *spread):
        logits = (predictions(each, [passages])[0][0] for each in (model, twin))
        distances.append(float(kl_divergence(*logits).mean()))
    return Agreement(distances[0], distances[-1])
