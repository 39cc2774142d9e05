"""Defines `Runtime`, which runs the programs in a folder of llama.cpp binaries."""

import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.errors import InputError
from portkit.events import Reporter
from portkit.runtime.build import PROBE, TOOLS, add_program, backend_for, build, ggml_library
from portkit.runtime.quantize_settings import QuantizeSettings, quantize_failure
from portkit.system import toolchain
from portkit.system.processes import executable, stream
from portkit.upstream.tree import pin

if TYPE_CHECKING:
    from portkit.runtime.engine import Engine

# On a busy machine a tiny model's log is usually cut short, but retries are cheap. A large model exits slowly enough.
RERUNS, RERUN_SECONDS = 40, 20


@dataclass(frozen=True)
class Runtime:
    folder: Path
    reporter: Reporter
    commit: str | None = None  # known if portkit built them
    backend: Path | None = None  # a plug-in to load, for a device

    def program(self, name: str) -> Path:
        """Return a program's path. portkit's own runtime compiles one when it is first needed."""
        if self.commit == pin():
            return add_program(self.folder, name, self.reporter)
        if not os.access(path := self.folder / executable(name), os.X_OK):
            raise InputError(f"{self.folder} has no {path.name}. Build that target too, or leave out --runtime.")
        return path

    def run(
        self,
        tool: str,
        *arguments: str | Path,
        show: Callable[[str], None] | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stdout: Path | None = None,
        hold_until: str | None = None,
        records: str | None = None,
        reply: Callable[[str, Callable[[Any], None]], bool] | None = None,
        seconds: float | None = None,
        whole: Callable[[int, str], bool] = lambda code, log: True,
    ) -> tuple[int, str]:
        """Run one of the programs, and return its exit status and its log.

        llama.cpp's logger loses whatever it hasn't printed at exit, and no flag prevents it. A caller that reads the
        end of the log passes `whole`, a test that the log is complete, and the program is retried until it passes.
        """
        if not cwd:  # ggml loads any backend that it finds in the working folder, which may be a stranger's checkpoint
            cwd = self.folder
            arguments = tuple(each.absolute() if isinstance(each, Path) else each for each in arguments)
        command, show = [self.program(tool), *arguments], show or self.reporter.log
        env = {**(env or {}), **({"GGML_BACKEND_PATH": str(self.backend)} if self.backend else {})}
        attempt = partial(
            stream,
            command,
            show,
            cwd=cwd,
            env=env,
            stdout=stdout,
            hold_until=hold_until,
            records=records,
            reply=reply,
            seconds=seconds,
        )
        code, log = attempt()
        deadline = time.monotonic() + RERUN_SECONDS
        for _ in range(RERUNS):
            if code < 0 or whole(code, log) or time.monotonic() > deadline:  # a crash has no last line to wait for
                break
            retry = attempt()
            if code and not retry[0]:  # the retry was only for the log, and doesn't undo a failure
                break
            code, log = retry
        return code, log

    @property
    def binaries(self) -> list[Path]:
        """The libraries and programs that decide what this runtime computes, for a fingerprint."""
        programs = {PROBE} if self.commit == pin() else {PROBE, *map(executable, TOOLS)}
        files = sorted(filter(Path.is_file, self.folder.iterdir()))
        return [path for path in files if path.name in programs or toolchain.LIBRARY.fullmatch(path.name)]

    @property
    def ggml(self) -> Path | None:
        """ggml's own library, if this runtime is known to have the pinned one."""
        return ggml_library(self.folder) if (self.folder / PROBE).exists() else None

    def engine(
        self, scratch: Path, device: str | None = None, lora: Path | None = None, arguments: tuple[str, ...] = ()
    ) -> "Engine":
        """Return the engine that runs a GGUF: portkit's probe, or in a vendor's own build, llama-perplexity."""
        from portkit.runtime.perplexity import PerplexityEngine
        from portkit.runtime.probe import ProbeEngine

        engine_class = ProbeEngine if (self.folder / PROBE).exists() else PerplexityEngine
        return engine_class(self, scratch, device, lora, arguments)

    def quantize(self, source: Path, target: Path, settings: QuantizeSettings, folder: Path, split: bool) -> str | None:
        """Run llama-quantize in `folder`, and return the version that it states."""

        def show(line: str) -> None:
            self.reporter.log(line)
            if match := re.search(r"\[ *(\d+)/ *(\d+)\]", line):
                self.reporter.progress(f"Quantizing to {settings.mix.upper()}", int(match[1]), int(match[2]), "tensors")

        flags = ["--allow-requantize", *["--keep-split"] * split, *settings.arguments(folder)]
        code, log = self.run("llama-quantize", *flags, source, target, settings.mix, show=show, cwd=folder)
        if code:
            raise quantize_failure(log)
        return match[1].strip() if (match := re.search(r"(?:version:|build =) (.*)", log)) else None

    def version(self) -> str:
        command = [PROBE, "-", "-"] if (self.folder / PROBE).exists() else ["llama-perplexity"]
        _, log = self.run(*command, "--version")
        return "; ".join(re.findall(r"(?:version: |built with ).*", log)) or "unknown"


def open_runtime(
    folder: str | os.PathLike[str] | None, reporter: Reporter, commit: str | None = None, device: str | None = None
) -> Runtime:
    """Return the runtime in `folder`, or else portkit's own, of `commit` or of the pinned commit."""
    if folder is None:
        commit = commit or pin()
        return Runtime(build(commit, reporter), reporter, commit, backend_for(device, commit, reporter))
    root = Path(folder).expanduser().absolute()
    for candidate in (root, root / "bin", root / "build/bin", root / "build/bin/Release"):
        if any((candidate / executable(name)).is_file() for name in ("llama-perplexity", "llama-quantize")):
            return Runtime(candidate, reporter)
    raise InputError(f"{folder} has no llama-perplexity. Give --runtime the folder with llama.cpp's binaries.")
