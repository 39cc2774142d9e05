"""Defines `portkit.run`, which runs a GGUF in the llama.cpp program that suits it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from portkit.checkpoint.ggufs import first_shard, projectors_beside, require_gguf
from portkit.errors import ConversionError, InputError
from portkit.events import SILENT, Reporter
from portkit.gguf_file.model import GgufModel
from portkit.inference.programs import choose_command, find_projector
from portkit.options import PathLike
from portkit.runtime.binaries import open_runtime
from portkit.runtime.build import SERVER
from portkit.runtime.logs import load_failure
from portkit.system.processes import capture, hand_over, shell_join
from portkit.system.signals import INTERRUPTED
from portkit.system.toolchain import LIBRARY

END_OF_TEXT = " [end of text]"  # llama-completion's mark that the model has stopped


@dataclass(frozen=True)
class Run:
    command: str  # llama.cpp's
    output: str | None  # the answer to a prompt


def run(
    gguf: PathLike,
    *,
    prompt: str | None = None,
    serve: bool = False,
    mmproj: PathLike | None = None,
    runtime: PathLike | None = None,
    runtime_args: Sequence[str] | None = None,
    on_start: Callable[[str], None] = lambda _: None,
    on_output: Callable[[str], None] = lambda _: None,
    reporter: Reporter = SILENT,
) -> Run:
    """Run a GGUF in llama.cpp. Without a prompt, the program has this process's terminal until it ends.

    Args:
        gguf: The file, or the first of its shards, whoever made it. On the hub: owner/repo:Q4_K_M.
        prompt: Answer this once, and return the answer.
        serve: Start llama-server on loopback.
        mmproj: The model's projector. The default is the one beside it that is named after it.
        runtime: A folder of llama.cpp's binaries, in place of portkit's own build.
        runtime_args: More flags for the program.
        on_start: Gets the program's command, once everything is compiled.
        on_output: Gets each piece of the answer as it is written.
        reporter: Gets the progress and the program's log.
    """
    if serve and prompt is not None:
        raise InputError("--prompt answers once, and --serve starts a server. Give only one of them.")
    if prompt is not None and (not prompt or "\0" in prompt):
        raise InputError("--prompt is empty, or is not text. Give it a text, or leave it out.")
    if mmproj and not Path(mmproj).expanduser().is_file():
        raise InputError(f"There is no file {mmproj}. Check the path given to --mmproj.")
    model = GgufModel.read(first_shard(file := require_gguf(gguf)))
    projector = Path(mmproj).expanduser().absolute() if mmproj else find_projector(model.first)
    if not projector and (names := projectors_beside(file)):
        projector = file.path(min(names, key=lambda name: ("-f16" not in name.lower(), name)))
    command = choose_command(model, model.first, projector, prompt, serve)
    if command.program != SERVER:
        command = command.with_flags(("-lv", "1"))  # only errors
    words, binaries = command.words(runtime_args or ()), open_runtime(runtime, reporter)
    program = [str(binaries.program(command.program)), *words]
    # ggml would load any backend that it finds in the working folder, which may be a stranger's download.
    cwd = binaries.folder if any(LIBRARY.fullmatch(path.name) for path in Path().glob("*ggml-*")) else None
    on_start(shown := shell_join(command.program, *words))
    if prompt is None:
        code, output, log = hand_over(program, cwd), None, ""
    else:
        code, output, log = capture(program, cwd, lambda text: on_output(text.replace(END_OF_TEXT, "")))
        output = output.rstrip().removesuffix(END_OF_TEXT).removeprefix("\n")
        for line in log.splitlines():
            reporter.log(line)
    if code and (prompt is not None or code != INTERRUPTED):
        raise ConversionError(
            f"{command.program} failed: {load_failure(log) if log else 'see its message above.'}", log
        )
    return Run(shown, output)
