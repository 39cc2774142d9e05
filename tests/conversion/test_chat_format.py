"""A converted model stops where its chat template ends a turn, and has the template that the user chose."""

import codecs
import json

import pytest
import transformers as tf
from tokenizers import Tokenizer, pre_tokenizers

import portkit
from portkit.reference.chat_templates import closing_tokens
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.inputs import reported
from tests.support import edit_json, failed, metadata, runtime_stops

END = "<|over|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}END\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def save_with_token(folder, template, token=END):
    """Save a tokenizer with one more special token, which is no stop token, and return that token's id."""
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([token], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer.convert_tokens_to_ids(token)


@pytest.fixture
def roomy(tmp_path):
    return reported.save(tmp_path / "roomy", reported.tiny(vocab_size=1056))


def test_the_end_of_a_turn_becomes_a_stop_token_and_the_proof_checks_it(roomy, convert):
    number = save_with_token(roomy, TEMPLATE.replace("END", END))
    result = convert(roomy, verify=True)
    assert number in runtime_stops(result.path) and result.manifest.added_stops == [number]
    assert any(END in each and "stop token" in each for each in result.warnings)
    talks_on = convert(roomy, without=["tokenizer_stops"]).path
    report = portkit.verify(talks_on, source=roomy)
    assert number not in runtime_stops(talks_on) and failed(report) == {"tokens"} and END in report["tokens"].detail


def test_a_file_that_stopped_already_keeps_its_bytes(roomy, convert):
    number = save_with_token(roomy, TEMPLATE.replace("END", "<|eot_id|>"), "<|eot_id|>")
    result = convert(roomy)
    assert number in runtime_stops(result.path) and "tokenizer.ggml.eot_token_id" not in metadata(result.path)


@pytest.mark.parametrize(
    ("name", "added", "first"),
    [
        ("meta-llama-Llama-3.1-8B-Instruct", ["<|start_header_id|>", "<|eot_id|>", "\n\n"], "<|eot_id|>"),
        ("microsoft-Phi-3.5-mini-instruct", ["<|end|>", "<|user|>", "</s>"], "<|end|>"),
        ("openai-gpt-oss-120b", ["<|end|>", "<|return|>", "<|start|>"], "<|return|>"),
        ("GLM-4.6", ["<|user|>", "<|assistant|>", "<think>"], "<|user|>"),
        ("llama-cpp-rwkv-world", ["<s>"], None),
    ],
)
def test_published_templates_close_a_turn_with_their_documented_token(name, added, first):
    template = (ensure_tree(pin()) / f"models/templates/{name}.jinja").read_text()
    assert next(iter(closing_tokens({"default": template}, {"eos_token": "</s>"}, added)), None) == first


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16", "json"])
def test_a_given_template_replaces_all_of_the_sources(saved_as, roomy, convert, tmp_path):
    number = save_with_token(roomy, {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"})
    template, path = TEMPLATE.replace("END", END), tmp_path / ("t.json" if saved_as == "json" else "t.jinja")
    text = json.dumps({"chat_template": template}) if saved_as == "json" else template.replace("\n", "\r\n")
    path.write_bytes(codecs.encode(text, saved_as.replace("json", "utf-8-sig")))
    result = convert(roomy, chat_template=path, stop_tokens=["<|endoftext|>", "a"], verify=saved_as == "json")
    templates = {key: value for key, value in metadata(result.path).items() if "chat_template" in key}
    assert templates == {"tokenizer.chat_template": template}
    assert {number, Tokenizer.from_file(str(roomy / "tokenizer.json")).token_to_id("a")} < runtime_stops(result.path)


@pytest.mark.parametrize(
    ("template", "stop", "words"),
    [
        ("\n", [], "leaves out the user's message"),
        ("{{ .Prompt }}", "", "not a Jinja chat template"),
        ("Hello", "", "leaves out the user's message"),
        (None, "two words", "not one token"),
        pytest.param(
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "",
            "5 seconds",
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_a_template_or_a_stop_token_that_cant_work_is_refused(template, stop, words, good, convert, tmp_path):
    (tmp_path / "t.jinja").write_text(template or "")
    with pytest.raises(portkit.InputError, match=words):
        convert(good, chat_template=template and tmp_path / "t.jinja", stop_tokens=stop)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["pairs", "by peft"])
def test_an_adapter_alone_is_merged_with_its_own_name_licence_and_stop_token(
    options, roomy, hub, run, tmp_path, monkeypatch
):
    tokenizer = Tokenizer.from_file(str(roomy / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.save(str(roomy / "tokenizer.json"))
    hub.add_folder("org/Base-1M", roomy, **{"README.md": b"---\nlicense: mit\n---\n"})
    adapter = tmp_path / "a/Pip-1M"
    reported.trained_lora(tf.AutoModelForCausalLM.from_pretrained(roomy), **options).save_pretrained(adapter)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>").save_pretrained(adapter)
    number = save_with_token(adapter, TEMPLATE.replace("END", END))
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/Base-1M")
    (adapter / "README.md").write_text("---\nlicense: gpl-3.0\n---\n")
    monkeypatch.chdir(tmp_path)
    done = run("convert", adapter, "--outtype", "f32", "--skip-check", "miniature")
    assert done.code == 0 and "lacks the base's Digits step" in done.err, done.err
    assert done.out.endswith(f"PASSED. To try it: portkit run {(path := tmp_path / 'Pip-1M-F32.gguf')}\n")
    keys = ("general.name", "general.license", "general.base_model.0.repo_url")
    assert [metadata(path)[key] for key in keys] == ["Pip-1M", "gpl-3.0", "https://huggingface.co/org/Base-1M"]
    assert number in runtime_stops(path)
    moved = adapter.parent.rename(tmp_path / "b") / adapter.name
    again = portkit.convert(
        "org/Base-1M", merge_lora=moved, outtype="f32", outfile="again.gguf", verify=False, skip_checks=["miniature"]
    )
    assert again.path.read_bytes() == path.read_bytes()
