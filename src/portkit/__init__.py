"""Convert Hugging Face checkpoints to GGUF: right, proven right, and the same every time."""

from portkit.conversion.adapters import convert_lora
from portkit.conversion.models import convert
from portkit.conversion.pipeline import Conversion
from portkit.errors import ConversionError, InputError, PortkitError
from portkit.events import Reporter
from portkit.inspection import Inspection, inspect
from portkit.verification.report import Check, Report
from portkit.verification.verifier import verify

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
