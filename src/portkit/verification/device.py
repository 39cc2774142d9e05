"""The device check: reads llama.cpp's scheduler log to see whether every operation ran on the device."""

import re

from portkit.checks import FAILED, PASSED, Check
from portkit.errors import list_some
from portkit.runtime.engine import is_device_missing

STAMP = re.compile(r"\d+\.\d\d\.\d{3}\.\d{3} [DIWE] ")
EVENT = re.compile(r"## SPLIT #\d+: (\S+)|node # *\d+ \( *(\w+)\): *(.*?) \( *\w+\) \[.*?\] use=[^:]*: *(\S*)")
# Input tables stay on the host by design. The log cuts names at 20 characters.
LOOKUPS = ("token_embd.", "position_embd.", "per_layer_token_embd", "token_types.")
# The lookup ends by copying its rows in among any embeddings that the caller supplied.
GATHERING, MIXED_INPUT = ("DUP", "SET_ROWS"), "inp_mixed_embd"


class Lookups:
    """Tracks which graph nodes belong to the embedding lookup. It must see the nodes in order."""

    def __init__(self) -> None:
        self.results: set[str] = set()

    def include(self, operation: str, name: str, source: str) -> bool:
        if operation == "GET_ROWS" and source.startswith(LOOKUPS):
            self.results.add(name)
            return True
        return operation in GATHERING and (source in self.results or source == MIXED_INPUT)


def _is_on(backend: str, device: str) -> bool:
    """Return whether the backend is one of the devices. It logs a device's name with or without its number."""
    return any(backend in (name, f"{name}0", name.rstrip("0123456789")) for name in device.split(","))


def check_device(device: str, log: str) -> Check:
    def failed(figure: str, detail: str) -> Check:
        return Check("device", FAILED, figure, "all on the device", detail, {"device": device})

    if is_device_missing(log):
        hint = " portkit builds one for CUDA where nvcc and nvidia-smi are on the PATH." * ("CUDA" in device.upper())
        return failed(
            "missing", f"This runtime has no device {device}. `llama-perplexity --list-devices` lists its own.{hint}"
        )
    layers = re.findall(r"offloaded (\d+)/(\d+) layers", log)
    if layers and layers[-1][0] != layers[-1][1]:
        return failed(f"{layers[-1][0]} of {layers[-1][1]} layers", f"The model is only partly offloaded to {device}.")
    backend, operations, lookups = "", set(), Lookups()
    on_host: dict[str, None] = {}
    for split, operation, name, source in EVENT.findall(STAMP.sub("", log)):
        backend = split or backend
        if operation and _is_on(backend.partition("[")[0], device):
            operations.add((operation, name))
        elif operation and not lookups.include(operation, name, source):
            on_host[f"{operation} {name} ({source}) on {backend}"] = None
    if on_host:
        return failed(f"{len(on_host)} operations on the host", f"Fell back: {list_some(on_host, 5)}.")
    if not layers or not operations:
        return failed("not shown", f"The runtime's log shows no operation running on {device}.")
    figures = {"device": device, "layers": int(layers[-1][1]), "operations_on_host": 0}
    return Check("device", PASSED, f"{layers[-1][1]} layers, every operation", "all on the device", "", figures)
