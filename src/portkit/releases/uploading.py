"""Uploads a release, and merges it with earlier uploads of the same source in the repository."""

from dataclasses import replace

from portkit.conversion.manifest import SUFFIX, OutputFile
from portkit.conversion.replacing import Folder, cannot_replace_error, read_manifest
from portkit.errors import list_some
from portkit.events import Reporter
from portkit.releases import card, descriptions
from portkit.releases.descriptions import TextRule
from portkit.releases.plan import ReleasePlan, read_record
from portkit.releases.record import CARD, RECORD, Release
from portkit.releases.repository import Destination, Repository
from portkit.releases.resume import ReleaseState
from portkit.releases.summary import summarise
from portkit.system.text import decode


def open_destination(plan: ReleasePlan, to: Destination, base_model: str | None, reporter: Reporter) -> Repository:
    """Open the repository, and fail early on no write access, an invalid card, or files that may not be replaced."""
    cards = [card.model_card(base_model or plan.target.source.repo, plan.terms.fields, "")]
    if not to.replace_card and (edited := descriptions.edited_texts(plan).get(CARD)):
        cards.append(decode(edited, CARD))
    repository = to.open(cards, reporter)
    rule = _text_rule(repository)
    rule.require_replaceable()
    if rule.earlier and rule.earlier.name != plan.name and not to.overwrite:
        raise cannot_replace_error(repository, RECORD, f"it describes another model, {rule.earlier.name}")
    for whole, names in plan.outputs(repository).items():
        local = read_manifest(Folder(plan.folder), whole)
        hashes = {each.file: each.sha256 for each in local.outputs} if local else {}
        repository.require_replaceable(whole, {name: hashes.get(name) for name in names})
    return repository


def upload(state: ReleaseState, record: Release, repository: Repository, base_model: str | None) -> str:
    """Upload the release's files, and return the last commit. An edited card or Modelfile is uploaded unchanged."""
    plan, reporter = state.plan, repository.reporter
    repository.refresh()
    for whole, outputs in record.outputs.items():
        files = {each.file: plan.folder / each.file for each in outputs}
        repository.send_output(whole, files, plan.folder / (whole + SUFFIX))
    repository.refresh()
    edited = descriptions.edited_texts(plan)
    rule = replace(_text_rule(repository), edited=edited.keys(), own_edits=record.edits)
    merged = summarise(state, base_model, _hub_only_record(rule.earlier, record, plan, repository))
    merged, texts = descriptions.generate(plan, merged)
    texts |= {name: data for name, data in edited.items() if name in texts}
    repository.send_texts(*rule.changes(texts, reporter))
    listed = {
        name for whole, outputs in merged.outputs.items() for name in (whole + SUFFIX, *(o.file for o in outputs))
    }
    if others := sorted(set(repository.names) - listed - texts.keys() - {".gitattributes"}):
        reporter.warn(
            f"{repository.repo} also holds {list_some(others, 50)}, which this release doesn't list. "
            "Remove what is outdated on the hub."
        )
    return repository.head.commit


def _text_rule(repository: Repository) -> TextRule:
    to = repository.to
    return TextRule(repository, read_record(repository), to.overwrite, to.replace_card)


def _hub_only_record(
    remote: Release | None, local: Release, plan: ReleasePlan, repository: Repository
) -> Release | None:
    """Return the hub's record with only the files that another folder has uploaded from the same source."""
    if not remote or remote.name != local.name or not local.source.is_same_as(remote.source):
        return None
    if (remote.adapter and remote.adapter.files) != (local.adapter and local.adapter.files):
        return None
    if remote.code != local.code:  # its files predate a fix, or were made with other patches
        return None

    def is_kept(outputs: list[OutputFile], manifest: str) -> bool:
        # A type that also exists locally was either just uploaded, or is known to be stale.
        is_intact = all(repository.sha256(each.file) == each.sha256 for each in outputs)
        return is_intact and not (plan.folder / manifest).exists()

    projector, imatrix = remote.projector, remote.imatrix
    return remote.model_copy(
        update={
            "files": [each for each in remote.files if is_kept(each.outputs, each.manifest)],
            "projector": projector if projector and is_kept(projector.outputs, projector.manifest) else None,
            "imatrix": imatrix if imatrix and is_kept([imatrix], imatrix.file + SUFFIX) else None,
        }
    )
