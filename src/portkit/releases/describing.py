"""The files that describe a release, in its folder and on the hub. None that is someone's own is replaced unasked."""

from portkit.conversion.manifest import SUFFIX
from portkit.events import Reporter
from portkit.releases import card, uploading
from portkit.releases.chart import LEGEND, chart
from portkit.releases.record import CARD, CHART, MODELFILE, RECORD, Release
from portkit.releases.stock import Stock
from portkit.system.workspace import publish, workspace


def _contents(stock: Stock, record: Release) -> dict[str, bytes]:
    """The card comes last."""
    texts: dict[str, str | None] = {RECORD: record.text()}
    if record.files:
        texts |= {CHART: chart(record), MODELFILE: card.modelfile(record), CARD: card.readme(record)}
    return stock.terms.files | {name: text.encode() for name, text in texts.items() if text}


def _is_ours(name: str, data: bytes) -> bool:
    return name == RECORD or (LEGEND.encode() in data if name == CHART else card.is_ours(data))


def describe(stock: Stock, record: Release, replace: bool) -> None:
    """A file that would stay the same is left untouched."""
    folder, files, changed = stock.plan.folder, _contents(stock, record), []
    for name in dict.fromkeys((*files, CHART, MODELFILE, CARD)):
        there = (folder / name).read_bytes() if (folder / name).is_file() else None
        if there == files.get(name):
            continue
        if name not in files:
            if there and _is_ours(name, there):  # it would list files that no longer count
                (folder / name).unlink()
        elif there and not _is_ours(name, there) and not replace:
            stock.reading.findings.warn(f"{folder / name} is not portkit's, so it stays. --replace-card replaces it.")
        else:
            changed.append(name)
    with workspace(folder) as scratch:
        for name in changed:
            (scratch / name).write_bytes(files[name])
        publish(scratch, {name: name for name in changed})


def upload(stock: Stock, record: Release, to: uploading.Destination, reporter: Reporter) -> str:
    """An edited card or Modelfile goes as it is. A stranger of that name in the folder doesn't."""
    folder, entries = stock.plan.folder, [*reversed(record.files), *filter(None, [record.projector])]
    names = [[*(each.file for each in entry.outputs), entry.manifest] for entry in entries]
    names += [[record.imatrix.file, record.imatrix.file + SUFFIX]] if record.imatrix else []
    hashes = {each.file: each.sha256 for entry in entries for each in entry.outputs}
    with workspace() as scratch:
        for name, data in (files := _contents(stock, record)).items():
            there = (folder / name).read_bytes()
            (scratch / name).write_bytes(there if card.SIGNATURE.encode() in there else data)
        sets = [{name: folder / name for name in each} for each in names]
        return uploading.upload(to, sets, {name: scratch / name for name in files}, hashes, reporter, _is_ours)
