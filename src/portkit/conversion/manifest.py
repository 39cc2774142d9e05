"""OUTFILE.manifest.json: what a file was made from. It holds no path and no time, so it is repeatable too."""

from portkit.stored import Commit, Record, Sha256, Stored

SUFFIX = ".manifest.json"


class Origin(Record):
    repo: str | None = None
    revision: Commit | None = None
    files: dict[str, Sha256]


class OutputFile(Record):
    file: str
    size: int
    sha256: Sha256


class Manifest(Stored):
    source: Origin
    adapter: Origin | None = None
    imatrix_sha256: Sha256 | None = None
    upstream_commit: Commit
    patches: list[str]
    without: list[str] = []
    skipped_checks: list[str] = []
    outtype: str
    model_name: str | None = None
    pre_tokenizer: str | None = None
    upstream_args: list[str] = []
    libraries: dict[str, str]
    outputs: list[OutputFile]
