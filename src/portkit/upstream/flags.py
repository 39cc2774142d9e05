"""Records which of its own flags llama.cpp's converter was given."""

from dataclasses import dataclass

# With these, the converter writes a part of the model or a companion to it. The first four name the file.
PARTS = ("mmproj", "mtp", "ple_only", "dspark", "no_ple", "vocab_only", "target_model_dir")


def spelled_out(name: str) -> str:
    """Return a flag as it is typed, from its name in the converter's parser."""
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class UpstreamFlags:
    """Holds the names of the options that the converter's own parser set from the arguments after `--`."""

    names: frozenset[str] = frozenset()

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def first(self, *names: str) -> str | None:
        """Return the first of these flags that is set, as it is typed."""
        return next((spelled_out(name) for name in names if name in self.names), None)
