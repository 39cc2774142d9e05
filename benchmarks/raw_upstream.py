"""The baseline: upstream's converter, plus the least that makes a dense Nemotron-H load.

usage: raw_upstream.py LLAMA_CPP_DIR CONVERTER_ARGUMENTS...
"""

import importlib
import json
import runpy
import sys

root = sys.argv.pop(1)
sys.path[:0] = [root, f"{root}/gguf-py"]
sys.dont_write_bytecode = True
base = importlib.import_module("conversion.base").ModelBase
base.load_hparams = staticmethod(lambda folder, *_, **__: json.loads((folder / "config.json").read_text()))
runpy.run_path(f"{root}/convert_hf_to_gguf.py", run_name="__main__")
