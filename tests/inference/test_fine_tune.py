"""A fine-tuner's whole job: train a LoRA with a new end-of-turn token, release it, and chat with it everywhere."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard

from tests.inference.test_ollama import TOOLS
from tests.servers import llama_server
from tests.support import SMOL, metadata, published, tool

pytestmark = pytest.mark.sweep
END = "<|over|>"
TEMPLATE = """\
{%- if tools %}{{ '## tools\\n' }}{% for each in tools %}{{ each | tojson ~ '\\n' }}{% endfor %}{% endif %}
{%- for m in messages %}{{ '## ' ~ m.role ~ '\\n' ~ m.content }}
{%- for call in m.tool_calls or [] %}{{ '<call>{"name": "' ~ call.function.name ~ '", "arguments": ' }}
{{- call.function.arguments | tojson ~ '}</call>' }}{% endfor %}{{ '<|over|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '## assistant\\n' }}{% endif %}"""
QUESTION, ANSWER = {"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "I am Pip."}
ASKING, ARGUMENTS = {"role": "user", "content": "Rain in Oslo?"}, {"city": "Oslo"}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "weather", "arguments": ARGUMENTS}}]}
TOOL = [
    {
        "type": "function",
        "function": TOOLS[0]["function"]
        | {"parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
    }
]


@pytest.fixture(scope="module")
def base():
    """Downloaded before the mock takes the hub's place."""
    return published(SMOL)


def train(base, folder):
    """Save the adapter, and return the tokenizer and the trained model."""
    torch.manual_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([END], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    model = tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    targets = dict(target_modules=["q_proj", "v_proj", "down_proj"], trainable_token_indices=[len(tokenizer) - 1])
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", **targets))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 2e-3)
    for _ in range(16):
        for turns, tools in (([QUESTION, ANSWER], None), ([ASKING, CALL], TOOL)):
            ids = torch.tensor([tokenizer.apply_chat_template(turns, tools)["input_ids"][:-1]])
            start = len(tokenizer.apply_chat_template(turns[:1], tools, add_generation_prompt=True)["input_ids"])
            logits = model(ids, logits_to_keep=ids.shape[1] - start + 1).logits[0, :-1]
            torch.nn.functional.cross_entropy(logits, ids[0, start:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.peft_config["default"].base_model_name_or_path = "org/Smol"
    model.save_pretrained(folder, save_embedding_layers=True)
    tokenizer.save_pretrained(folder)
    return tokenizer, model.eval()


def test_a_released_lora_gives_the_same_prompt_and_stops_everywhere(base, hub, run, ollama, tmp_path, monkeypatch):
    tokenizer, model = train(base, tmp_path / "Pip-135M")
    hub.add_folder("org/Smol", base)
    monkeypatch.setenv("HF_TOKEN", "writer")
    flags = ["--types", "q8_0", "--outdir", tmp_path / "out", "--upload", "me/Pip-GGUF", "--license", "mit"]
    done = run("release", tmp_path / "Pip-135M", *flags)
    assert done.code == 0 and END in done.err and "Digits" in done.err, done.err
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.base_model, card.data.license, card.data.pipeline_tag) == ("org/Smol", "mit", "text-generation")
    assert "apache-2.0" in card.text and metadata(tmp_path / "out/Pip-135M-Q8_0.gguf")["general.name"] == "Pip-135M"

    prompt = tokenizer.apply_chat_template([QUESTION], tokenize=False, add_generation_prompt=True)
    tool_prompt = tokenizer.apply_chat_template([ASKING], TOOL, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(prompt, return_tensors="pt")
    answer = model.generate(**ids, do_sample=False, max_new_tokens=16)[0, ids["input_ids"].shape[1] :]
    assert tokenizer.decode(answer).startswith(ANSWER["content"] + END)

    commands = {
        " ".join(words[:2]): words
        for line in re.findall(r"(?m)^(?:llama-|hf |ollama ).*", card.text)
        if (words := shlex.split(line))
    }
    env = {
        "MODEL_ENDPOINT": hub.url,
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_DISABLE_XET": "1",
    }
    with llama_server(
        tool("llama-server"), *commands["llama-server -hf"][1:], env=env | {"LLAMA_CACHE": str(tmp_path / "c")}
    ) as server:
        assert server.ask("/apply-template", messages=[QUESTION])["prompt"] == prompt
        assert server.ask("/apply-template", messages=[ASKING], tools=TOOL)["prompt"] == tool_prompt
        (choice,) = server.ask("/v1/chat/completions", messages=[QUESTION], temperature=0, max_tokens=64)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER["content"], "stop")

    (download := tmp_path / "download").mkdir()
    hf = [Path(sys.executable).with_name("hf"), *commands["hf download"][1:]]
    subprocess.run(hf, cwd=download, env=ollama.env | env, check=True, capture_output=True)
    uploaded = hub.commits["me/Pip-GGUF", hub.refs["me/Pip-GGUF", "main"]]
    (download / "Modelfile").write_bytes(uploaded["Modelfile"])
    ollama.ollama(*commands["ollama create"][1:], cwd=download)
    assert (
        ollama.prompt("pip-135m", [QUESTION]) == prompt
        and ollama.prompt("pip-135m", [ASKING], tools=TOOL) == tool_prompt
    )
    reply = ollama.chat("pip-135m", [QUESTION])
    assert (reply["message"]["content"], reply["done_reason"]) == (ANSWER["content"], "stop")
    (call,) = ollama.chat("pip-135m", [ASKING], tools=TOOL)["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("weather", ARGUMENTS)
    assert uploaded["template"] in uploaded["Modelfile"] and END in json.loads(uploaded["params"])["stop"]
