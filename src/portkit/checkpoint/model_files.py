"""Decides which of a source's files are part of the model, and so are hashed and named in its manifest.

Any other file is still offered to the converter, because a rare architecture, a port's patch or the checkpoint's own
code may want it. It is recorded only if it was opened, which `wrappers.run` observes.
"""

import re
from collections.abc import Collection
from pathlib import Path

from portkit.checkpoint.model import Checkpoint
from portkit.checkpoint.small_files import SETTINGS_FILES, TOKENIZER_FILES
from portkit.checkpoint.weights import LEFTOVERS, WEIGHT_SUFFIXES
from portkit.upstream import quirks

# Most of these are opened by sentencepiece's or safetensors' native code, where Python can't observe it.
MODEL_FILE = re.compile(
    r"modules\.json|sentence_bert_config\.json|config_sentence_transformers\.json|video_preprocessor_config\.json"
    r"|tekken\.json|(tokenizer|spiece|sentencepiece(\.bpe)?|spm)\.model(\.v\w+)?"
)
OWN_CODE = re.compile(r"(modeling|configuration|tokenization|(image_)?processing)_\w+\.py")
WEIGHT_FILE = re.compile(r"(model|pytorch_model|consolidated)[\w.-]*\.(safetensors|bin)")


def is_model_file(name: str, modules: Collection[str] = ()) -> bool:
    """Return whether a file is part of a model by its name. `modules` are the folders that modules.json lists."""
    folder, _, file = name.rpartition("/")
    if folder and folder not in modules and not quirks.FOLDERS_READ.fullmatch(folder):
        return False
    if folder == "additional_chat_templates":
        return file.endswith(".jinja")
    is_known = file in (*TOKENIZER_FILES, *SETTINGS_FILES, *quirks.WEIGHTS_READ) or name == "README.md"
    return is_known or bool(MODEL_FILE.fullmatch(file) or WEIGHT_FILE.fullmatch(file) or OWN_CODE.fullmatch(name))


def model_files(checkpoint: Checkpoint) -> dict[str, Path]:
    """Return the files that every conversion of this checkpoint reads, by their names in the source."""
    sentence = checkpoint.sentence
    modules = {module.path for module in (*sentence.before, *sentence.after)} | {sentence.pooling_path}

    def is_read(name: str) -> bool:
        if checkpoint.unrecognised and name.endswith((*WEIGHT_SUFFIXES, ".model")):  # any of them may be the model
            return not LEFTOVERS.fullmatch(name)
        return is_model_file(name, modules)

    files = {name: path for name, path in checkpoint.files.items() if is_read(name)}
    return files | ({} if checkpoint.headers_only else checkpoint.weights)
