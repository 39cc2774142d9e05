"""llama.cpp from a text to its vector, and sentence-transformers for the right answer."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from portkit.events import SILENT
from portkit.runtime.binaries import open_runtime
from tests.support import ROOT

TEXTS = ["The Café on the corner opens at 7.", "how many people live in Berlin?"]
ENCODE = """
import json, sys, sentence_transformers
print(json.dumps(sentence_transformers.SentenceTransformer(sys.argv[1]).encode(sys.argv[2:]).tolist()))
"""


def in_llama_cpp(gguf, inputs=TEXTS, pooling=-1):
    """Of texts, or of lists of ids. By default with the file's own pooling."""
    with tempfile.TemporaryDirectory() as folder:
        probe, path = open_runtime(None, SILENT).engine(Path(folder)).probe(), f"{folder}/vectors"
        if isinstance(inputs[0], str):
            inputs = probe.vocabulary(gguf, texts=[dict(text=t, wrapped=True, specials=True) for t in inputs])["texts"]
        runs = [dict(tokens=ids, positions=[], first=0, embeddings=path) for ids in inputs]
        assert "error" not in probe.ask(gguf, ["-c", "256", "-fa", "off"], runs=runs, pooling=pooling)[0]
        return np.fromfile(path, np.float32).reshape(len(runs), -1)


def cosine_with_the_library(gguf, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".venv/sentence-transformers")}
    done = subprocess.run(
        [sys.executable, "-c", ENCODE, folder, *TEXTS], env=environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    ours, theirs = in_llama_cpp(gguf), np.array(json.loads(done.stdout))
    return min(a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True))
