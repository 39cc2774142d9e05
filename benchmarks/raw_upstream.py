"""The baseline: upstream's converter, plus the least that makes a dense Nemotron-H load.

usage: raw_upstream.py LLAMA_CPP_DIR BYTECODE_DIR CONVERTER_ARGUMENTS...
"""

import importlib
import json
import runpy
import sys

root, sys.pycache_prefix = sys.argv.pop(1), sys.argv.pop(1)
sys.dont_write_bytecode = False  # or every timed run would compile torch again
sys.path[:0] = [root, f"{root}/gguf-py"]
base = importlib.import_module("conversion.base").ModelBase
base.load_hparams = staticmethod(lambda folder, *_, **__: json.loads((folder / "config.json").read_text()))
runpy.run_path(f"{root}/convert_hf_to_gguf.py", run_name="__main__")
