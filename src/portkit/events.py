"""Defines Reporter, through which long jobs send progress, warnings and logs to their caller."""


class Reporter:
    """Receives a job's events, and ignores them all. Subclass it to show progress."""

    def step(self, text: str) -> None:
        """Report the start of a stage whose length is unknown."""

    def progress(self, text: str, done: int, total: int, unit: str = "bytes") -> None:
        """Report that `done` out of `total` units are finished. It may be called from another thread."""

    def warn(self, text: str) -> None:
        """Report a problem that doesn't stop the job."""

    def log(self, line: str) -> None:
        """Report one line of llama.cpp's own log."""


class WithoutWarnings(Reporter):
    """Passes everything but the warnings on to another reporter."""

    def __init__(self, reporter: Reporter) -> None:
        vars(self).update(step=reporter.step, progress=reporter.progress, log=reporter.log)


SILENT = Reporter()
