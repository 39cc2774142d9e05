"""Surveys one model family: finds a config that passes, varies each setting, and turns failures into rules."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from portkit.atlas.agreement import Agreement
from portkit.atlas.workbench import NotConverted, NotLoaded, NoVerdict, Workbench
from portkit.checkpoint import shrink
from portkit.checkpoint.model import text_level
from portkit.checks import PASSED
from portkit.errors import PortkitError
from portkit.system import worker
from portkit.system.workspace import workspace
from portkit.upstream import quirks
from portkit.upstream.atlas import BOUNDARY, DEPTH, HEAD_SIZE, NUMBER, ORDER, AtlasEntry, Flat, Rule, is_per_layer, kind

if TYPE_CHECKING:
    from portkit.atlas import tiny_configs
    from portkit.atlas import variations as setting_variations
else:
    tiny_configs = worker.module("portkit.atlas.tiny_configs")
    setting_variations = worker.module("portkit.atlas.variations")

NO_EFFECT = 2e-3  # a relative change in transformers' perplexity that is too small to reveal a fault
MAX_PARTNERS = 5
STRUCTURAL = re.compile(r"n\w*_layers?$|dense|max_position|vocab")  # these decide which parts of a model get tested
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Variation:
    setting: str
    changes: list[Flat]  # alternatives: the first that transformers accepts and that has an effect is used
    when: Flat = field(default_factory=dict)
    deeper: list["Variation"] = field(default_factory=list)  # tried on top of this one if it passes
    remedies: list["Variation"] = field(default_factory=list)  # tried on top of it, after `deeper`, if it fails
    kind: str | None = None  # the kind of value, where it can't be told from the value alone


@dataclass(frozen=True)
class SurveyResult:
    arguments: Arguments
    settings: Flat
    outcome: Agreement | NoVerdict

    @property
    def is_right(self) -> bool:
        return isinstance(self.outcome, Agreement) and self.outcome.result == PASSED

    @property
    def is_silent(self) -> bool:
        return isinstance(self.outcome, (Agreement, NotLoaded)) and not self.is_right

    def moved(self, other: "SurveyResult") -> float:
        """Return the largest relative difference between transformers' outputs here and in `other`."""
        if not isinstance(self.outcome, Agreement) or not isinstance(other.outcome, Agreement):
            return 1
        return max(abs(new / old - 1) for new, old in zip(self.outcome.outputs, other.outcome.outputs))  # noqa: B905


@dataclass
class Survey:
    bench: Workbench
    architecture: str
    usual: Flat = field(default_factory=dict)  # transformers' defaults
    followed: dict[str, list[Any]] = field(default_factory=dict)
    idle: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)
    # Each holds the variation, the result without it, and the failing result.
    failures: list[tuple[Variation, SurveyResult, SurveyResult]] = field(default_factory=list)

    def entries(self) -> list[AtlasEntry]:
        try:
            arguments = self.bench.run(tiny_configs.tiny_config, {"architectures": [self.architecture]})
            base = self._run_base(arguments)
            variations = self._variations(base)
            entry, base = self._entry(base, variations)
        except PortkitError as error:
            return [AtlasEntry(architecture=self.architecture, untried=_reason(error))]
        graph = base.outcome.graph if isinstance(base.outcome, Agreement) and base.is_right else ""
        special = quirks.RECOGNISED_BY.get(graph, [])
        return [
            entry,
            *(Survey(self.bench, self.architecture, self.usual)._entry_at(sizes, base, entry) for sizes in special),
        ]

    def _entry_at(self, sizes: dict[str, list[int]], usual: SurveyResult, entry: AtlasEntry) -> AtlasEntry:
        """Return the entry for sizes that llama.cpp special-cases. Only the settings it then assumes are retested."""
        least, text = {key: size for key, (size, _) in sizes.items()}, text_level(usual.arguments)
        lists = {key: value for key, value in text.items() if is_per_layer(value, usual.settings[DEPTH])}
        longer = {key: list(islice(cycle(value), least.get(DEPTH, len(value)))) for key, value in lists.items()}
        base = self._run_base(shrink.with_settings(usual.arguments, longer | least))
        if not base.is_right and (published := {key: self.usual[key] for key in quirks.GUESSED & self.usual.keys()}):
            lists = {key: ... for key in published if isinstance(published[key], list)}
            retry = self._run_base(shrink.with_settings(base.arguments, published | lists))
            base = retry if retry.is_right else base
        sized = self._entry(base, [each for each in self._variations(base) if each.setting in quirks.GUESSED])[0]
        rules = [*(rule for rule in entry.rules if rule.setting not in quirks.GUESSED), *sized.rules]
        return sized.model_copy(update=dict(sizes=sizes, settings={}, followed={}, idle=[], rules=rules))

    def _variations(self, base: SurveyResult) -> list[Variation]:
        variations, self.usual = self.bench.run(setting_variations.variations, base.arguments)
        return list(variations)

    def _try(self, arguments: Arguments, changes: Flat) -> SurveyResult:
        """Run the changed config. An MoE that fails gets a second seed, as rounding may route to other experts."""
        arguments = shrink.with_settings(arguments, changes)
        first = self._run_once(arguments, 0)
        if isinstance(first.outcome, Agreement) and not first.is_right and "expert" in str(first.settings):
            return again if (again := self._run_once(arguments, 1)).is_right else first
        return first

    def _run_once(self, arguments: Arguments, seed: int) -> SurveyResult:
        with workspace() as scratch:
            try:
                return SurveyResult(
                    arguments, *self.bench.run(tiny_configs.trial, arguments, self.bench.portable(), scratch, seed)
                )
            except PortkitError as error:
                return SurveyResult(arguments, {}, NoVerdict(str(error)))

    def _run_base(self, arguments: Arguments) -> SurveyResult:
        """Run the base config, with a sliding window shorter than the test passage if llama.cpp follows that."""
        plain = self._try(arguments, {})
        short = {key: shrink.WINDOW for key in shrink.WINDOWS if (plain.settings.get(key) or 0) > shrink.WINDOW}
        return windowed if short and (windowed := self._try(arguments, short)).is_right else plain

    def _entry(self, base: SurveyResult, variations: list[Variation]) -> tuple[AtlasEntry, SurveyResult]:
        if type(base.outcome) is NoVerdict:
            return AtlasEntry(architecture=self.architecture, untried=_reason(base.outcome)), base
        default = base.settings
        if not base.is_right:
            ordered = sorted(variations, key=lambda each: type(base.settings.get(each.setting)) not in (bool, str))
            trials = (
                self._try(base.arguments, each.changes[0]) for each in ordered if not STRUCTURAL.search(each.setting)
            )
            if not (passing := next((each for each in trials if each.is_right), None)):
                return AtlasEntry(
                    architecture=self.architecture, fault=_reason(base.outcome), silent=base.is_silent
                ), base
            base, tried = passing, {each.setting for each in variations}
            variations = [each for each in self._variations(base) if each.setting in tried]
        self._explore(base, variations)
        rules, unexplained = self._rules()
        entry = AtlasEntry(
            architecture=self.architecture,
            settings=base.settings,
            needs={key: value for key, value in base.settings.items() if default.get(key, value) != value},
            followed=self.followed,
            idle=sorted(self.idle),
            rules=rules,
            refused=sorted(self.refused),
            unexplained=unexplained,
        )
        return entry, base

    def _explore(self, base: SurveyResult, variations: Iterable[Variation]) -> None:
        for variation in variations:
            key, result = variation.setting, None
            for result in self._run_changes(base, variation):
                if not result.is_right or result.moved(base) > NO_EFFECT:
                    break
            if result is None:
                continue
            deeper = variation.deeper
            # It may pass only in combination with another setting.
            for needed in [*deeper, *variation.remedies] if result.is_silent else ():
                if (fixed := next(self._run_changes(result, needed), None)) and fixed.is_right:
                    self.failures.append((needed, fixed, result))
                    result, deeper = fixed, [*deeper, *needed.deeper]
                    break
            if result.is_right:
                if not variation.when:
                    self._mark_followed(key, BOUNDARY if variation.kind == BOUNDARY else kind(result.settings, key))
                    if result.moved(base) <= NO_EFFECT and kind(result.settings, key) == NUMBER:
                        self.idle.add(key)
                self._explore(result, deeper)
            elif result.is_silent:
                self.failures.append((variation, base, result))
            else:
                self.refused.add(key)

    def _mark_followed(self, key: str, value: Any) -> None:
        if value not in self.followed.setdefault(key, []):
            self.followed[key].append(value)

    def _run_changes(self, base: SurveyResult, variation: Variation) -> Iterator[SurveyResult]:
        """Yield the result of each change that transformers can run and doesn't silently revert."""
        for changes in variation.changes:
            if any(base.settings.get(key) != value for key, value in changes.items()):
                trial, key = self._try(base.arguments, changes), variation.setting
                whole = not variation.kind or kind(trial.settings | {DEPTH: len(changes[key])}, key) == kind(
                    base.settings, key
                )
                if whole and type(trial.outcome) is not NoVerdict and trial.settings.get(key) != base.settings.get(key):
                    yield trial

    def _rules(self) -> tuple[list[Rule], list[str]]:
        rules, leftover = list[Rule](), list[tuple[str, Flat]]()
        for variation, base, failed in self.failures:
            if any(rule.is_broken(failed.settings, {}) for rule in rules if rule.same_as):
                continue
            if rule := self._rule(variation, base, failed):
                rules += [rule] * (rule not in rules)
            else:
                leftover.append((variation.setting, failed.settings))
        related = [rule for rule in rules if rule.same_as]
        unexplained = {key for key, settings in leftover if not any(rule.is_broken(settings, {}) for rule in related)}
        return rules, sorted(unexplained - {rule.setting for rule in rules if ORDER in rule.wrong})

    def _rule(self, variation: Variation, base: SurveyResult, failed: SurveyResult) -> Rule | None:
        key, right = variation.setting, base.settings.get(variation.setting)
        wrong = variation.kind or kind(failed.settings, key)
        facts: Flat = dict(setting=key, when=variation.when, loads=isinstance(failed.outcome, Agreement))
        facts["misread"] = self.bench.run(tiny_configs.are_alike, failed.arguments, base.arguments)
        if wrong == ORDER and BOUNDARY in self.followed.get(key, ()):
            return Rule(**facts, wrong=[BOUNDARY], right=right)
        if wrong in (ORDER, BOUNDARY):  # the runtime's order is known only if it is the one that transformers derives
            return Rule(**facts, wrong=[ORDER]) if wrong == ORDER and key not in text_level(base.arguments) else None
        if wrong != NUMBER or kind(base.settings, key) != NUMBER:
            return Rule(**facts, wrong=[wrong], right=right)
        if STRUCTURAL.search(key):
            return None
        if partner := self._find_partner(key, base, failed):
            return Rule(**facts, wrong=[wrong], same_as=partner)
        # A size chosen for the tiny config says nothing about a published model's.
        published = right in (1, self.usual.get(key)) or variation.when
        others = NUMBER in self.followed.get(key, ()) and key not in self.idle
        return Rule(**facts, wrong=[wrong], right=right) if published and not others else None

    def _find_partner(self, key: str, base: SurveyResult, failed: SurveyResult) -> str | None:
        """Return a setting of equal value such that changing both together passes, if there is one."""
        right, value = base.settings[key], failed.settings[key]
        equal = [name for name, other in base.settings.items() if name != key and repr(other) == repr(right)]
        shared = {name: len(_words(key) & _words(name)) for name in equal}
        equal = sorted(filter(shared.get, equal), key=lambda name: (name != HEAD_SIZE, -shared[name]))
        for name in equal[:MAX_PARTNERS] if right != 1 else ():
            with suppress(KeyError, TypeError):
                width = next(each for each in (*shrink.WIDTHS, "") if not each or each in base.settings)
                changes = {width: base.settings[width] * value // right} if name == HEAD_SIZE else {name: value}
                both = self._try(failed.arguments, changes)
                if both.is_right and both.settings[key] == both.settings[name] == value:
                    for each in (key, *changes):
                        self._mark_followed(each, NUMBER)
                    return name
        return None


def _words(setting: str) -> set[str]:
    return set(re.findall(r"[a-z]{3,}", setting.replace("heads", "head"))) - {"num", "size"}


def _reason(outcome: Agreement | PortkitError) -> str:
    if isinstance(outcome, Agreement):
        return f"llama.cpp differs from transformers by {outcome.figure}."
    text = outcome.detail if isinstance(outcome, (NotConverted, NotLoaded)) else str(outcome)
    text = text.replace("Unexpected failure:", "transformers rejects a tiny config of it:")
    text = re.split(r"(?<=[.?]) (?=[A-Z-]|transformers|config)", re.sub(r"(?<![\w.])/\S*/", "", text))[0]
    return (
        f"llama.cpp doesn't load it: {text.rpartition('error loading model: ')[2]}."
        if isinstance(outcome, NotLoaded)
        else text
    )
