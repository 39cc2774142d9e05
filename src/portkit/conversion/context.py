"""Defines ConversionContext, the state of a run. Each stage takes it and returns a copy with more filled in."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checks import Findings
from portkit.conversion.manifest import Origin
from portkit.conversion.source_files import SourceFiles
from portkit.conversion.target import Target
from portkit.conversion.trainer_layouts import has_only_mistrals_layout
from portkit.events import SILENT, Reporter
from portkit.options import Options
from portkit.quantization.plan import FitPlan
from portkit.system import worker
from portkit.system.worker import Listener, Worker
from portkit.upstream.flags import UpstreamFlags, spelled_out
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import full_commit, location

if TYPE_CHECKING:
    from portkit.wrappers import arguments
else:
    arguments = worker.module("portkit.wrappers.arguments")


@dataclass(frozen=True)
class LockedChoices:
    """The choices that a port's lock fixes, so that any machine reproduces the same bytes."""

    plan: FitPlan | None = None  # used instead of running the --fit search
    quantizer: str | None = None  # the llama.cpp commit whose build quantizes, if not the pinned one
    keeps_levels: bool = True  # whether Q4_0 and Q4_1 keep a 4-bit source's values


@dataclass(frozen=True)
class ConversionContext:
    """Holds everything that the stages work from. With fresh `findings` it pickles, and can go to another machine."""

    target: Target
    options: Options  # with the port's defaults
    findings: Findings
    commit: str  # of llama.cpp
    tree: Path
    source: Checkpoint  # as the user gave it
    checkpoint: Checkpoint  # what the converter gets: the source, or the result of a merge
    flags: UpstreamFlags = field(default_factory=UpstreamFlags)
    adapter_to_merge: Adapter | None = None
    inputs: tuple[SourceFiles, ...] = ()  # the source's files, and then the adapter's
    locked: LockedChoices = field(default_factory=LockedChoices)
    adapted: dict[str, bool] = field(default_factory=dict)  # by kind of matrix: whether llama.cpp applies an adapter
    measured_imatrix: bool = False  # `options.imatrix` was measured in this run, and is saved with the output
    largest_file: int | None = None  # in bytes; a larger shard raises TooLarge before it is written
    shared: Path | None = None  # a folder in which the proofs of several outputs share their runs of the source
    measures_quality: bool = False  # the file's KL will be published, so it is measured on the whole text
    ranks_quality: bool = False  # a card compares its KL with other files', so it is measured on a longer text
    inspecting: bool = False  # only headers are read, and problems are collected instead of raised

    @property
    def reporter(self) -> Reporter:
        return self.findings.reporter

    def with_options(self, **changes: Any) -> "ConversionContext":
        return replace(self, options=replace(self.options, **changes))

    def with_flag(self, name: str) -> "ConversionContext":
        """Return the context with one more of the converter's flags, by its name in the converter's parser."""
        context = self.with_options(upstream_args=(*self.options.upstream_args, spelled_out(name)))
        return replace(context, flags=UpstreamFlags(self.flags.names | {name}))

    def without_flags(self) -> "ConversionContext":
        return replace(self.with_options(upstream_args=()), flags=UpstreamFlags())

    def worker(self, listen: Listener | None = None, last: bool = False) -> Worker:
        """Return a worker that has this run's converter loaded."""
        return Worker(self.tree, self.options.trust_remote_code, listen, last)

    def origins(self, as_stated: bool = False) -> list[Origin]:
        """Wait for the hashes of the source and of any adapter, and raise if a file has changed meanwhile."""
        return [each.origin(as_stated) for each in self.inputs]


def parse_flags(options: Options, reporter: Reporter, is_adapter: bool = False) -> UpstreamFlags:
    """Parse the arguments after `--` with the converter's own parser."""
    if not options.upstream_args:
        return UpstreamFlags()
    tree = ensure_tree(full_commit(options.upstream), reporter)
    return Worker(tree).run(arguments.parse, options.upstream_args, is_adapter)


def new_context(target: Target, options: Options, reporter: Reporter = SILENT) -> ConversionContext:
    """Return the context of a run that has read nothing yet."""
    options, unread = target.with_defaults(options), Checkpoint(target.source, {})
    findings, commit = Findings(options.skip_checks, reporter), full_commit(options.upstream)
    flags = parse_flags(options, reporter, target.is_adapter)
    options = replace(options, verify=False) if "dry_run" in flags and not options.strict else options  # no file
    context = ConversionContext(target, options, findings, commit, location(commit), unread, unread, flags)
    return context.with_flag("mistral_format") if has_only_mistrals_layout(target.source) else context
