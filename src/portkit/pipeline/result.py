"""Defines what `convert` and `convert_lora` return."""

from dataclasses import dataclass
from pathlib import Path

from portkit.conversion.manifest import Manifest
from portkit.inference.usage import Usage
from portkit.verification.report import Report


@dataclass(frozen=True)
class Conversion:
    """The result of a conversion. With the converter's --dry-run there are no files, and `printed` holds its plan."""

    files: tuple[Path, ...]
    manifest: Manifest | None
    manifest_path: Path | None
    patches: tuple[str, ...]
    warnings: tuple[str, ...]
    report: Report | None = None
    printed: tuple[str, ...] = ()
    projector: "Conversion | None" = None
    usage: Usage | None = None
    imatrix: Path | None = None  # the importance matrix, if this conversion measured one
    modelfile: Path | None = None  # for Ollama

    @property
    def path(self) -> Path:
        """The file to load: the first, if the output is split."""
        return self.files[0]

    @property
    def size(self) -> int:
        return sum(output.size for output in self.manifest.outputs) if self.manifest else 0

    @property
    def sha256(self) -> str | None:
        return self.manifest.outputs[0].sha256 if self.manifest else None
