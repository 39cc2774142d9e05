"""Convert Hugging Face checkpoints to GGUF: right, proven right, and the same every time."""

import importlib.util

from portkit.system import moved as moved

TYPE_CHECKING = False
if TYPE_CHECKING:
    from portkit.atlas.catalogue import Architecture, architectures
    from portkit.conversion.api import convert, convert_lora
    from portkit.conversion.artifact import Conversion
    from portkit.conversion.imatrix import Imatrix, imatrix
    from portkit.conversion.inspection import Inspection, inspect
    from portkit.conversion.verifying import verify
    from portkit.errors import ConversionError, InputError, PortkitError
    from portkit.events import Reporter
    from portkit.gguf_file.diff import Diff, diff
    from portkit.releases.api import Released, release
    from portkit.verification.report import Check, Report

_HOMES = {
    "atlas.catalogue": ("Architecture", "architectures"),
    "conversion.api": ("convert", "convert_lora"),
    "conversion.artifact": ("Conversion",),
    "conversion.imatrix": ("Imatrix", "imatrix"),
    "conversion.inspection": ("Inspection", "inspect"),
    "conversion.verifying": ("verify",),
    "errors": ("ConversionError", "InputError", "PortkitError"),
    "events": ("Reporter",),
    "gguf_file.diff": ("Diff", "diff"),
    "releases.api": ("Released", "release"),
    "verification.report": ("Check", "Report"),
}
__all__ = [
    "Architecture",
    "Check",
    "Conversion",
    "ConversionError",
    "Diff",
    "Imatrix",
    "InputError",
    "Inspection",
    "PortkitError",
    "Released",
    "Report",
    "Reporter",
    "architectures",
    "convert",
    "convert_lora",
    "diff",
    "imatrix",
    "inspect",
    "release",
    "verify",
]


def __getattr__(name: str) -> object:
    """Names are imported when they are first used, so that the command can see to Ctrl-C before that."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"portkit.{home}"), name)
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"portkit.{name}"):
        return importlib.import_module(f"portkit.{name}")
    raise AttributeError(f"module 'portkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
