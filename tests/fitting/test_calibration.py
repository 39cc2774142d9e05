import json

import numpy as np
import pytest
import torch
import transformers as tf

import portkit
from portkit.fitting.calibration_text import DEFAULT_TEXT, read_calibration
from portkit.system.machine import file_sha256
from tests.inputs import reported
from tests.support import ROOT, gguf_py, quantize, read_gguf, source_tokens, tensor

TURNS = [{"role": "user", "content": "héllo"}, {"role": "assistant", "content": "a\u2028b"}]


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_each_form_of_a_line(name, encoding, tmp_path):
    shared = [{"from": "human", "value": "héllo"}, {"from": "gpt", "value": "a\u2028b"}]
    lines = [{"text": "one"}, {"messages": TURNS}, TURNS, {"conversations": shared}]
    content = "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in lines)
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_calibration(tmp_path / name) == ["one", TURNS, TURNS, TURNS]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "words"),
    [("{", "line 1 is not valid JSON"), ('"a"\n{"body": 1}', "line 2 must be"), ('"too short"', "at least 1,024")],
)
def test_a_text_that_wont_do(content, words, good, run, tmp_path):
    (tmp_path / "a.jsonl").write_text(content)
    done = run(
        "imatrix", good, "--calibration", tmp_path / "a.jsonl", "-o", tmp_path / "m", "--skip-check", "miniature"
    )
    assert done.code == 2 and words in done.err and not (tmp_path / "m").exists()


@pytest.mark.quick
def test_the_default_text_shares_no_six_words_with_the_corpus():
    texts = (path.read_text("utf-8").split() for path in (DEFAULT_TEXT, ROOT / "src/portkit/verification/corpus.txt"))
    ours, theirs = ({tuple(words[i : i + 6]) for i in range(len(words) - 5)} for words in texts)
    assert ours and theirs and not ours & theirs


def test_the_matrix_is_what_transformers_sees_and_convert_uses_the_same(wide, text, convert, tmp_path):
    found = portkit.imatrix(wide, calibration=text, outfile=tmp_path / "m.gguf", skip_checks=["miniature"])
    model, inputs = tf.AutoModelForCausalLM.from_pretrained(wide, dtype=torch.float32), []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, given: inputs.extend(given))
    model(torch.tensor(source_tokens(wide, text.read_text())[: found.tokens]).view(-1, 64))
    sums = tensor(gguf_py().GGUFReader(found.path), "blk.1.ffn_down.weight.in_sum2").ravel()
    assert np.allclose(sums, inputs[0].detach().square().sum((0, 1)), rtol=0.03)

    result, lossless = convert(wide, outtype="q4_k_m", calibration=text), convert(wide, outtype="bf16").path
    assert result.manifest.imatrix_sha256 == found.sha256 == file_sha256(result.imatrix)
    (tmp_path / "imatrix").symlink_to(found.path)
    assert result.sha256 == file_sha256(quantize(lossless, tmp_path / "a", "q4_k_m", "--imatrix", tmp_path / "imatrix"))


def test_conversations_go_through_the_chat_template(llama, text, tmp_path):
    template = "{% for each in messages %}<|im_start|>{{ each.role }}: {{ each.content }}<|im_end|>{% endfor %}"
    (llama / "chat_template.jinja").write_text(template)
    turns = [{"role": "user", "content": text.read_text()}, {"role": "assistant", "content": text.read_text()}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": turns}))
    (tmp_path / "a.txt").write_text(tf.AutoTokenizer.from_pretrained(llama).apply_chat_template(turns, tokenize=False))
    ours, theirs = (
        portkit.imatrix(llama, calibration=tmp_path / name, outfile=tmp_path / "m.gguf", skip_checks=["miniature"])
        for name in ("a.jsonl", "a.txt")
    )
    assert ours.sha256 == theirs.sha256


def test_experts_that_are_never_reached_are_named_and_get_statistics(run, tmp_path):
    torch.manual_seed(0)
    model = reported.tiny(tf.MixtralConfig, num_local_experts=8, max_position_embeddings=64)
    folder = reported.save(tmp_path / "model", model)
    (tmp_path / "a.txt").write_text(" the" * 200)
    ids = torch.tensor([source_tokens(folder, " the" * 200)[:64]])
    chosen = model(ids, output_router_logits=True).router_logits[0].topk(2).indices.unique().tolist()
    flags = ["--calibration", tmp_path / "a.txt", "-o", tmp_path / "m", "--skip-check", "miniature", "--json"]
    done = run("imatrix", folder, *flags)
    assert json.loads(done.out)["unreached"]["blk.0"] == sorted({*range(8)} - {*chosen})
    sums = tensor(read_gguf(tmp_path / "m"), "blk.0.ffn_down_exps.weight.in_sum2")
    assert "never reached" in done.err and sums.all()


@pytest.mark.sweep
def test_a_type_that_needs_a_matrix_gets_the_default_text(wide, convert):
    result = convert(wide, outtype="q2_k_s")
    assert result.sha256 == convert(wide, outtype="q2_k_s", calibration=DEFAULT_TEXT).sha256 and result.imatrix.exists()


@pytest.mark.quick
def test_content_parts_are_joined_and_a_tool_call_needs_no_content(tmp_path):
    parts = [{"type": "text", "text": "hé"}, {"type": "text", "text": "llo"}]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": parts}, call]}))
    assert read_calibration(tmp_path / "a.jsonl") == [[TURNS[0], call | {"content": ""}]]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", json.dumps([{"role": "user", "text": "a"}]), 'no text in "content"'),
        ("a.jsonl", json.dumps([{"role": "user", "content": [{"type": "image_url"}]}]), "not text"),
        ("a.jsonl", json.dumps({"text": "a", "messages": TURNS}), "both text and messages"),
        ("a.txt", '{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(name, content, words, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(portkit.InputError, match=words):
        read_calibration(tmp_path / name)


def test_a_template_that_wants_parts_gets_them_and_one_that_drops_the_text_is_refused(llama, text, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps([{"role": "user", "content": 2 * text.read_text()}]))
    (tmp_path / "a.txt").write_text(2 * text.read_text())

    def measure(name):
        return portkit.imatrix(llama, calibration=tmp_path / name, outfile=tmp_path / "m", skip_checks=["miniature"])

    template = "{% for turn in messages %}{% for part in turn.content %}{{ part.text }}{% endfor %}{% endfor %}"
    (llama / "chat_template.jinja").write_text(template)
    assert measure("a.jsonl").sha256 == measure("a.txt").sha256
    (llama / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.value }}{% endfor %}")
    with pytest.raises(portkit.InputError, match="leaves out the turns' text"):
        measure("a.jsonl")
