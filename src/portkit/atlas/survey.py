"""Surveys one family: finds a config that is right, changes each setting in turn, and makes rules of the failures."""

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

IDLE = 2e-3  # a change in transformers' perplexity that is too small for a fault to show
PARTNERS = 5
HIDES = re.compile(r"n\w*_layers?$|dense|max_position|vocab")  # these decide which parts of a specimen are tried
Arguments = dict[str, Any]


@dataclass(frozen=True)
class Variation:
    setting: str
    changes: list[Flat]  # the first that transformers takes and that has an effect counts
    when: Flat = field(default_factory=dict)
    deeper: list["Variation"] = field(default_factory=list)  # tried on top of it, if it is right
    mends: list["Variation"] = field(default_factory=list)  # tried on top of it, as those are, if it is wrong
    kind: str | None = None  # of its value, where the value alone doesn't say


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
        """How far transformers' outputs are from the other's."""
        if not isinstance(self.outcome, Agreement) or not isinstance(other.outcome, Agreement):
            return 1
        return max(abs(ours / theirs - 1) for ours, theirs in zip(self.outcome.outputs, other.outcome.outputs))  # noqa: B905


@dataclass
class Survey:
    bench: Workbench
    architecture: str
    usual: Flat = field(default_factory=dict)  # transformers' defaults
    followed: dict[str, list[Any]] = field(default_factory=dict)
    idle: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)
    failures: list[tuple[Variation, SurveyResult, SurveyResult]] = field(
        default_factory=list
    )  # each with what it was tried on

    def entries(self) -> list[AtlasEntry]:
        try:
            arguments = self.bench.run(tiny_configs.tiny_config, {"architectures": [self.architecture]})
            base = self._start(arguments)
            variations = self._variations(base)
            entry, base = self._entry(base, variations)
        except PortkitError as error:
            return [AtlasEntry(architecture=self.architecture, untried=_reason(error))]
        graph = base.outcome.graph if isinstance(base.outcome, Agreement) and base.is_right else ""
        special = quirks.RECOGNISED_BY.get(graph, [])
        return [
            entry,
            *(Survey(self.bench, self.architecture, self.usual)._at(sizes, base, entry) for sizes in special),
        ]

    def _at(self, sizes: dict[str, list[int]], usual: SurveyResult, entry: AtlasEntry) -> AtlasEntry:
        """At sizes that the runtime recognises, only what it then assumes is tried again."""
        least, text = {key: size for key, (size, _) in sizes.items()}, text_level(usual.arguments)
        lists = {key: value for key, value in text.items() if is_per_layer(value, usual.settings[DEPTH])}
        longer = {key: list(islice(cycle(value), least.get(DEPTH, len(value)))) for key, value in lists.items()}
        base = self._start(shrink.with_settings(usual.arguments, longer | least))
        if not base.is_right and (published := {key: self.usual[key] for key in quirks.GUESSED & self.usual.keys()}):
            lists = {key: ... for key in published if isinstance(published[key], list)}
            base = (
                found
                if (found := self._start(shrink.with_settings(base.arguments, published | lists))).is_right
                else base
            )
        made = self._entry(base, [each for each in self._variations(base) if each.setting in quirks.GUESSED])[0]
        rules = [*(rule for rule in entry.rules if rule.setting not in quirks.GUESSED), *made.rules]
        return made.model_copy(update=dict(sizes=sizes, settings={}, followed={}, idle=[], rules=rules))

    def _variations(self, base: SurveyResult) -> list[Variation]:
        found, self.usual = self.bench.run(setting_variations.variations, base.arguments)
        return list(found)

    def _try(self, arguments: Arguments, changes: Flat) -> SurveyResult:
        """Rounding alone may choose other experts, so with them a failure gets a second seed."""
        arguments = shrink.with_settings(arguments, changes)
        first = self._once(arguments, 0)
        if isinstance(first.outcome, Agreement) and not first.is_right and "expert" in str(first.settings):
            return again if (again := self._once(arguments, 1)).is_right else first
        return first

    def _once(self, arguments: Arguments, seed: int) -> SurveyResult:
        with workspace() as scratch:
            try:
                return SurveyResult(
                    arguments, *self.bench.run(tiny_configs.trial, arguments, self.bench.portable(), scratch, seed)
                )
            except PortkitError as error:
                return SurveyResult(arguments, {}, NoVerdict(str(error)))

    def _start(self, arguments: Arguments) -> SurveyResult:
        """With a window that a short text reaches past, if the runtime follows it."""
        plain = self._try(arguments, {})
        short = {key: shrink.WINDOW for key in shrink.WINDOWS if (plain.settings.get(key) or 0) > shrink.WINDOW}
        return found if short and (found := self._try(arguments, short)).is_right else plain

    def _entry(self, base: SurveyResult, variations: list[Variation]) -> tuple[AtlasEntry, SurveyResult]:
        if type(base.outcome) is NoVerdict:
            return AtlasEntry(architecture=self.architecture, untried=_reason(base.outcome)), base
        if not base.is_right:
            ordered = sorted(variations, key=lambda each: type(base.settings.get(each.setting)) not in (bool, str))
            trials = (self._try(base.arguments, each.changes[0]) for each in ordered if not HIDES.search(each.setting))
            if not (mended := next((each for each in trials if each.is_right), None)):
                return AtlasEntry(
                    architecture=self.architecture, fault=_reason(base.outcome), silent=base.is_silent
                ), base
            base, tried = mended, {each.setting for each in variations}
            variations = [each for each in self._variations(base) if each.setting in tried]
        self._explore(base, variations)
        rules, unexplained = self._rules()
        entry = AtlasEntry(
            architecture=self.architecture,
            settings=base.settings,
            followed=self.followed,
            idle=sorted(self.idle),
            rules=rules,
            refused=sorted(self.refused),
            unexplained=unexplained,
        )
        return entry, base

    def _explore(self, base: SurveyResult, variations: Iterable[Variation]) -> None:
        for variation in variations:
            key, found = variation.setting, None
            for found in self._effective(base, variation):
                if not found.is_right or found.moved(base) > IDLE:
                    break
            if found is None:
                continue
            deeper = variation.deeper
            for needed in (
                [*deeper, *variation.mends] if found.is_silent else ()
            ):  # it may be right only beside another setting
                if (mended := next(self._effective(found, needed), None)) and mended.is_right:
                    self.failures.append((needed, mended, found))
                    found, deeper = mended, [*deeper, *needed.deeper]
                    break
            if found.is_right:
                if not variation.when:
                    self._follow(key, BOUNDARY if variation.kind == BOUNDARY else kind(found.settings, key))
                    self.idle |= {key} if found.moved(base) <= IDLE and kind(found.settings, key) == NUMBER else set()
                self._explore(found, deeper)
            elif found.is_silent:
                self.failures.append((variation, base, found))
            else:
                self.refused.add(key)

    def _follow(self, key: str, value: Any) -> None:
        if value not in self.followed.setdefault(key, []):
            self.followed[key].append(value)

    def _effective(self, base: SurveyResult, variation: Variation) -> Iterator[SurveyResult]:
        """Those that transformers runs, and doesn't put back by itself."""
        for changes in variation.changes:
            if any(base.settings.get(key) != value for key, value in changes.items()):
                found, key = self._try(base.arguments, changes), variation.setting
                whole = not variation.kind or kind(found.settings | {DEPTH: len(changes[key])}, key) == kind(
                    base.settings, key
                )
                if whole and type(found.outcome) is not NoVerdict and found.settings.get(key) != base.settings.get(key):
                    yield found

    def _rules(self) -> tuple[list[Rule], list[str]]:
        rules, left = list[Rule](), list[tuple[str, Flat]]()
        for variation, base, found in self.failures:
            if any(rule.is_broken(found.settings, {}) for rule in rules if rule.same_as):
                continue
            if rule := self._rule(variation, base, found):
                rules += [rule] * (rule not in rules)
            else:
                left.append((variation.setting, found.settings))
        related = [rule for rule in rules if rule.same_as]
        unexplained = {key for key, settings in left if not any(rule.is_broken(settings, {}) for rule in related)}
        return rules, sorted(unexplained - {rule.setting for rule in rules if ORDER in rule.wrong})

    def _rule(self, variation: Variation, base: SurveyResult, found: SurveyResult) -> Rule | None:
        key, right = variation.setting, base.settings.get(variation.setting)
        wrong = variation.kind or kind(found.settings, key)
        facts: Flat = dict(setting=key, when=variation.when, loads=isinstance(found.outcome, Agreement))
        facts["misread"] = self.bench.run(tiny_configs.are_alike, found.arguments, base.arguments)
        if wrong == ORDER and BOUNDARY in self.followed.get(key, ()):
            return Rule(**facts, wrong=[BOUNDARY], right=right)
        if wrong in (ORDER, BOUNDARY):  # the runtime's order is known only if it is the one that transformers derives
            return Rule(**facts, wrong=[ORDER]) if wrong == ORDER and key not in text_level(base.arguments) else None
        if wrong != NUMBER or kind(base.settings, key) != NUMBER:
            return Rule(**facts, wrong=[wrong], right=right)
        if HIDES.search(key):
            return None
        if partner := self._partner(key, base, found):
            return Rule(**facts, wrong=[wrong], same_as=partner)
        # One of our own sizes says nothing about a published model's.
        published = right in (1, self.usual.get(key)) or variation.when
        others = NUMBER in self.followed.get(key, ()) and key not in self.idle
        return Rule(**facts, wrong=[wrong], right=right) if published and not others else None

    def _partner(self, key: str, base: SurveyResult, found: SurveyResult) -> str | None:
        """A setting of equal value, with which it may change."""
        right, value = base.settings[key], found.settings[key]
        equal = [name for name, other in base.settings.items() if name != key and repr(other) == repr(right)]
        shared = {name: len(_words(key) & _words(name)) for name in equal}
        equal = sorted(filter(shared.get, equal), key=lambda name: (name != HEAD_SIZE, -shared[name]))
        for name in equal[:PARTNERS] if right != 1 else ():
            with suppress(KeyError, TypeError):
                width = next(each for each in (*shrink.WIDTHS, "") if not each or each in base.settings)
                changes = {width: base.settings[width] * value // right} if name == HEAD_SIZE else {name: value}
                both = self._try(found.arguments, changes)
                if both.is_right and both.settings[key] == both.settings[name] == value:
                    for each in (key, *changes):
                        self._follow(each, NUMBER)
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
