"""Convert Hugging Face checkpoints to GGUF: right, proven right, and the same every time."""

from portkit.conversion.api import convert, convert_lora
from portkit.conversion.artifact import Conversion
from portkit.conversion.inspection import Inspection, inspect
from portkit.errors import ConversionError, InputError, PortkitError
from portkit.events import Reporter
from portkit.verification.api import verify
from portkit.verification.report import Check, Report

__all__ = [
    "Check",
    "Conversion",
    "ConversionError",
    "InputError",
    "Inspection",
    "PortkitError",
    "Report",
    "Reporter",
    "convert",
    "convert_lora",
    "inspect",
    "verify",
]
