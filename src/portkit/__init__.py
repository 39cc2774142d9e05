"""Converts Hugging Face checkpoints to GGUF, reproducibly, and verifies each file against its source model."""

import importlib.util

from portkit.version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from portkit.atlas.verdicts import Architecture, architectures
    from portkit.checks import Check
    from portkit.errors import ConversionError, InputError, PortkitError
    from portkit.events import Reporter
    from portkit.gguf_file.diff import Diff, diff
    from portkit.pipeline.calibrating import Imatrix, imatrix
    from portkit.pipeline.converting import convert, convert_lora
    from portkit.pipeline.inspecting import Inspection, inspect
    from portkit.pipeline.inspecting_files import FileInspection, FilesInspection
    from portkit.pipeline.repairing import Repair, repair
    from portkit.pipeline.result import Conversion
    from portkit.pipeline.running import Run, run
    from portkit.pipeline.verifying import verify
    from portkit.releases.api import Released, release
    from portkit.verification.report import Report

_NAMES_BY_MODULE = {
    "atlas.verdicts": ("Architecture", "architectures"),
    "checks": ("Check",),
    "errors": ("ConversionError", "InputError", "PortkitError"),
    "events": ("Reporter",),
    "gguf_file.diff": ("Diff", "diff"),
    "pipeline.calibrating": ("Imatrix", "imatrix"),
    "pipeline.converting": ("convert", "convert_lora"),
    "pipeline.inspecting": ("Inspection", "inspect"),
    "pipeline.inspecting_files": ("FileInspection", "FilesInspection"),
    "pipeline.repairing": ("Repair", "repair"),
    "pipeline.result": ("Conversion",),
    "pipeline.running": ("Run", "run"),
    "pipeline.verifying": ("verify",),
    "releases.api": ("Released", "release"),
    "verification.report": ("Report",),
}
__all__ = [
    "Architecture",
    "Check",
    "Conversion",
    "ConversionError",
    "Diff",
    "FileInspection",
    "FilesInspection",
    "Imatrix",
    "InputError",
    "Inspection",
    "PortkitError",
    "Released",
    "Repair",
    "Report",
    "Reporter",
    "Run",
    "architectures",
    "convert",
    "convert_lora",
    "diff",
    "imatrix",
    "inspect",
    "release",
    "repair",
    "run",
    "verify",
]


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that the CLI can set up Ctrl-C handling before any slow import."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"portkit.{module}"), name)
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"portkit.{name}"):
        return importlib.import_module(f"portkit.{name}")
    raise AttributeError(f"module 'portkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
