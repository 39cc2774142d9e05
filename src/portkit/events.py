"""How long jobs tell their caller what is happening."""


class Reporter:
    """Ignores everything. Subclass it to show progress."""

    def step(self, text: str) -> None:
        """A stage of unknown length began."""

    def progress(self, text: str, done: int, total: int, unit: str = "bytes") -> None:
        """A measured stage advanced. It may be called from another thread."""

    def warn(self, text: str) -> None:
        """Something that the user should know, though the job goes on."""

    def log(self, line: str) -> None:
        """A line of llama.cpp's own log."""


class WithoutWarnings(Reporter):
    """Passes everything but the warnings on to another reporter."""

    def __init__(self, reporter: Reporter) -> None:
        vars(self).update(step=reporter.step, progress=reporter.progress, log=reporter.log)


SILENT = Reporter()
