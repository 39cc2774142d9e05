"""Convert Hugging Face checkpoints to GGUF: right, proven right, and the same every time."""

from portkit.atlas.catalogue import Architecture, architectures
from portkit.conversion.api import convert, convert_lora
from portkit.conversion.artifact import Conversion
from portkit.conversion.imatrix import Imatrix, imatrix
from portkit.conversion.inspection import Inspection, inspect
from portkit.conversion.verifying import verify
from portkit.errors import ConversionError, InputError, PortkitError
from portkit.events import Reporter
from portkit.gguf_file.diff import Diff, diff
from portkit.verification.report import Check, Report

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
    "Report",
    "Reporter",
    "architectures",
    "convert",
    "convert_lora",
    "diff",
    "imatrix",
    "inspect",
    "verify",
]
