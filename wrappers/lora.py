"""The entry point of an adapter port's convert_wrapper.py."""

from collections.abc import Sequence

from portkit.patching import Patch
from portkit.wrappers import hf


def main(patches: Sequence[Patch]) -> None:
    """Run `convert_wrapper.py ADAPTER OPTIONS` as `portkit convert-lora ADAPTER OPTIONS`, with these patches."""
    hf.main(patches, "convert-lora")
