"""The entry point of a port's convert_wrapper.py."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from portkit.patching import Patch


def main(patches: Sequence[Patch], command: str = "convert") -> None:
    """Run `convert_wrapper.py [SOURCE] OPTIONS` as `portkit convert PORT [--source SOURCE] OPTIONS`.

    The command loads the wrapper again by its path, because hooks run in another process. It finds the patches there
    under the name PATCHES.
    """
    if patches is not getattr(sys.modules["__main__"], "PATCHES", None):
        sys.exit("error: a wrapper must keep its patches in a module-level PATCHES, and pass that to main().")
    sys.argv[1:] = [command, "--wrapper", str(Path(sys.argv[0]).absolute()), *sys.argv[1:]]
    runpy.run_module("portkit", run_name="__main__")
