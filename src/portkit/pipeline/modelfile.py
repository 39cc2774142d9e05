"""Writes the Modelfile of `convert --modelfile`."""

from pathlib import Path

from portkit.checkpoint import kind
from portkit.conversion.context import ConversionContext
from portkit.conversion.replacing import Folder, cannot_replace_error
from portkit.gguf_file.header import shards
from portkit.gguf_file.model import GgufModel
from portkit.inference import ollama
from portkit.runtime.binaries import open_runtime
from portkit.system import signing
from portkit.system.workspace import workspace, write_atomically


def require_own_modelfile(folder: Folder) -> None:
    """Refuse to replace a Modelfile unless it is as portkit wrote it."""
    path = folder.path(ollama.MODELFILE)
    if path.exists() and _model_of(path) is None:
        raise cannot_replace_error(folder, path.name)


def write_modelfile(context: ConversionContext, model: GgufModel, projector: Path | None) -> Path | None:
    """Write a Modelfile beside the model, or warn why Ollama would not run it rightly."""
    checkpoint, warn, path = context.checkpoint, context.findings.warn, model.first.with_name(ollama.MODELFILE)
    prompt = ollama.prompt_format(checkpoint, model, bool(checkpoint.gguf) and _adds_bos(context, model))
    names, earlier = [each.name for each in (model.first, projector) if each], _model_of(path)
    reason = ollama.IS_SPLIT if shards(model.first)[1:] else ollama.why_not_in_ollama(checkpoint, model, prompt)
    if reason := (reason if all(map(ollama.can_quote, names)) else "a Modelfile can't hold this file's name"):
        warn(f"No Modelfile is written: {reason}. `portkit run` and llama.cpp run this file as it is.")
        if earlier == model.first.name:  # its template is of the file that has just been replaced
            path.unlink()
        return None
    for limit in prompt.limits:
        warn(limit)
    if earlier not in (None, model.first.name):
        warn(f"The Modelfile here was for {earlier}, and is now for {model.first.name}.")
    if not context.options.overwrite:
        require_own_modelfile(Folder(path.parent))
    generates = kind.kind_of(checkpoint, model.tensors) == kind.GENERATION
    stops, sampling = (
        (ollama.stop_strings(checkpoint, model.header), ollama.sampling(checkpoint)) if generates else ([], {})
    )
    write_atomically(path, ollama.modelfile(names, prompt.go_template, stops, sampling))
    return path


def _model_of(path: Path) -> str | None:
    """Return the file that a Modelfile imports, if it is as portkit wrote it."""
    if not path.is_file() or not signing.is_ours(data := path.read_bytes()):
        return None
    return data.decode().partition("\n")[0].removeprefix("FROM ./")


def _adds_bos(context: ConversionContext, model: GgufModel) -> bool:
    with workspace() as scratch:
        engine = open_runtime(context.options.runtime, context.reporter).engine(scratch)
        return engine.tokenize(model.first, [])[0].bos is not None
