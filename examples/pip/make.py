"""Writes a tiny Pip with random weights, its own code and SmolLM2's tokenizer: make.py FOLDER."""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from modeling_pip import PipConfig, PipForCausalLM

folder = Path(sys.argv[1])
torch.manual_seed(0)
PipConfig.register_for_auto_class()
PipForCausalLM.register_for_auto_class("AutoModelForCausalLM")
sizes = dict(vocab_size=49152, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
PipForCausalLM(PipConfig(**sizes, embedding_gain=8.0, initializer_range=0.1)).save_pretrained(folder)
for name in ("tokenizer.json", "tokenizer_config.json"):
    shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder / name)
