"""`portkit run` starts the right program, and its answers are transformers'."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as tf

import portkit
from portkit.events import SILENT
from portkit.gguf_file.model import GgufModel
from portkit.inference.memory import measure_memory
from portkit.inference.programs import choose_command, find_projector
from portkit.runtime.binaries import open_runtime
from tests.inputs import reported
from tests.servers import llama_server
from tests.support import PYTHIA, SMOL, published, reference, slow

GREEDY = ["--temp", "0", "-n", "24", "--threads", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one word.\\n"}]


def continuation(folder, ids, count=24):
    new = reference(folder).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)[0, len(ids) :]
    return tf.AutoTokenizer.from_pretrained(folder).decode(new, skip_special_tokens=True)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """The file, and transformers' answer to the question."""
    folder = published(SMOL)
    ids = tf.AutoTokenizer.from_pretrained(folder).apply_chat_template(QUESTION, add_generation_prompt=True)
    result = portkit.convert(folder, outtype="f32", outfile=tmp_path_factory.mktemp("smol"), verify=False)
    return result.path, continuation(folder, ids["input_ids"])


def test_a_base_model_continues_the_text(convert, run):
    result = convert(folder := published(PYTHIA))
    assert result.usage.run.endswith("--prompt 'Once upon a time'") and "llama-completion" in result.usage.command
    done = run("run", result.path, "--prompt", text := "-n is a flag, and", "--", *GREEDY)
    assert (
        done.out.rstrip()
        == (text + continuation(folder, tf.AutoTokenizer.from_pretrained(folder).encode(text))).rstrip()
    )


@pytest.mark.sweep
def test_a_chat_model_answers_once_chats_and_serves(smol, run):
    path, answer = smol
    assert json.loads(run("run", path, "--json", "-p", QUESTION[0]["content"], "--", *GREEDY).out)["output"] == answer
    command = [sys.executable, "-m", "portkit", "run", path]
    chat = subprocess.run(
        [*command, "--", *GREEDY], input=QUESTION[0]["content"] + "\n", capture_output=True, text=True
    )
    assert chat.returncode == 0 and "llama-cli" in chat.stderr and "Paris" in chat.stdout
    with llama_server(*command, "--serve", "--") as server:
        reply = server.ask("/v1/chat/completions", messages=QUESTION, temperature=0, max_tokens=24)
    assert reply["choices"][0]["message"]["content"] == answer


@pytest.mark.sweep
def test_an_embedding_model_gives_its_vector(convert):
    folder, text = published("sentence-transformers/all-MiniLM-L6-v2"), "Two\nlines."
    inputs = tf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    mean = tf.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state[0].mean(0).detach()
    output = portkit.run(path := convert(folder).path, prompt=text).output
    assert np.allclose(json.loads(output), [(mean / mean.norm()).tolist()], atol=2e-3)
    with pytest.raises(portkit.InputError, match="Give --prompt TEXT, or --serve"):
        portkit.run(path)


def test_a_projector_is_found_by_its_models_name(good_gguf, tmp_path):
    for name in ("mmproj-other-F16.gguf", "mmproj-a-b-F16.gguf", "mmproj-x.gguf"):
        (tmp_path / name).touch()
    assert find_projector(tmp_path / "a-b-Q4_K_M-00001-of-00002.gguf").name == "mmproj-a-b-F16.gguf"
    assert find_projector(tmp_path / "x.gguf") and not find_projector(tmp_path / "a-Q8_0.gguf")
    command = choose_command(GgufModel.read(good_gguf), good_gguf, tmp_path / "mmproj-x.gguf")
    assert command.program == "llama-cli" and "--mmproj" in command.words()


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["missing.gguf"], 2, "There is no file"),
        ([__file__], 2, "not a GGUF"),
        (["GOOD", "--serve", "-p", "a"], 2, "only one of them"),
        (["GOOD", "-p", "a", "--", "--no-such-flag"], 1, "invalid argument"),
    ],
)
def test_what_cant_run_gets_a_short_error(words, code, message, good_gguf, run):
    done = run("run", *(good_gguf if each == "GOOD" else each for each in words))
    assert done.code == code and message in done.err


@pytest.mark.parametrize("family", ["llama", slow("deepseek_v3")])
def test_the_cache_has_the_size_of_what_the_model_has_to_keep(family, convert, tmp_path):
    latent = dict(kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=16, q_lora_rank=32)
    latent |= dict(num_key_value_heads=4, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1)
    model = reported.tiny() if family == "llama" else reported.tiny(tf.DeepseekV3Config, **latent)
    config, path = model.config, convert(reported.save(tmp_path / "model", model)).path
    per_token = 2 * config.num_key_value_heads * config.head_dim if family == "llama" else 32 + 16
    for memory in measure_memory(open_runtime(None, SILENT), GgufModel.read(path), [256, 8192]):
        assert memory.cache == 2 * memory.context * config.num_hidden_layers * per_token
        assert memory.weights == pytest.approx(4 * model.num_parameters(), rel=0.02) and memory.compute


@pytest.mark.sweep
def test_a_projector_comes_from_the_hub_with_its_model(good_gguf, hub):
    def stop(command):
        raise InterruptedError(command)

    hub.commit("them/eye", {"a-F32.gguf": good_gguf.read_bytes(), "mmproj-F32.gguf": b"a", "mmproj-F16.gguf": b"b"})
    with pytest.raises(InterruptedError, match=r"--mmproj \S+mmproj-F16\.gguf"):
        portkit.run("them/eye:F32", prompt="a", on_start=stop)
