"""Uses a port's lock as evidence. An oracle's outputs alone can't tell a fault from a quantized file's rounding."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from portkit.checks import NOT_RUN, PASSED, Check
from portkit.errors import list_some
from portkit.gguf_file.diff import metadata_hashes, tensor_hashes
from portkit.gguf_file.model import GgufModel
from portkit.verification.tensors import IGNORED_KEYS

KL_MARGIN, KL_FLOOR = 2, 1e-4  # a right file's KL differs a little between processors
USE_THE_SOURCE = "Its outputs alone can't tell a fault from rounding. Verify it with --source."


@dataclass(frozen=True)
class LockedFile:
    """What a lock says of the file that was compared with the source. A port without a lock has none of it."""

    metadata: Mapping[str, str] = field(default_factory=dict)  # a hash of each value
    tensors: Mapping[str, str] = field(default_factory=dict)
    mean_kl: float | None = None

    def compare(self, model: GgufModel) -> Iterator[Check]:
        """Yield the metadata and tensors checks. A file that differs may still be right, so neither fails."""
        if not self.tensors:
            yield Check("tensors", NOT_RUN, detail=f"This port has no lock to compare with. {USE_THE_SOURCE}")
            return
        values = {key: value for key, value in metadata_hashes(model).items() if not key.startswith(IGNORED_KEYS)}
        locked = {key: value for key, value in self.metadata.items() if not key.startswith(IGNORED_KEYS)}
        for name, actual, expected in (("metadata", values, locked), ("tensors", tensor_hashes(model), self.tensors)):
            if differ := [key for key in {**expected, **actual} if actual.get(key) != expected.get(key)]:
                figure, detail = (
                    f"{len(differ)} of {len(expected)} differ",
                    f"Not the locked file's: {list_some(differ)}.",
                )
                yield Check(
                    name, NOT_RUN, figure, "the lock's hashes", f"{detail} {USE_THE_SOURCE}", {"differ": differ}
                )
            else:
                yield Check(name, PASSED, f"all {len(expected)} equal", "the lock's hashes")

    def max_kl(self, tensors: Check) -> float | None:
        """Return the KL threshold for a file that is mostly the locked one, and so should be about as good."""
        differ = len(tensors.figures.get("differ", ()))
        is_alike = 0 < differ < len(self.tensors) / 10
        return KL_MARGIN * self.mean_kl + KL_FLOOR if is_alike and self.mean_kl is not None else None
