"""Conversations are rendered by llama.cpp's engine and by transformers."""

import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors
from transformers.utils.chat_template_utils import render_jinja_template

import portkit
from portkit.checkpoint.tokenizer import templates
from tests.support import edit_json, failed, metadata

TURNS = (
    "{% for m in messages %}{{ m.role + ': ' + m.content }}END{% endfor %}{% if add_generation_prompt %}bot:{% endif %}"
)


@pytest.fixture
def chatty(llama):
    def make(start="", end="\n\n", bos=False):
        template = start + TURNS.replace("END", end)
        edit_json(llama / "tokenizer_config.json", chat_template=template, pad_token="<|endoftext|>")
        if bos:
            tokenizer = Tokenizer.from_file(str(llama / "tokenizer.json"))
            tokenizer.post_processor = processors.TemplateProcessing(
                "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
            )
            tokenizer.save(str(llama / "tokenizer.json"))
        return llama

    return make


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (dict(start="{{ bos_token }}", bos=True), "passed", "3 of 3"),
        (dict(start="{% if tools %}{{ tools | tojson }}{% endif %}"), "passed", "4 of 4"),
        (dict(start="{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"), "passed", "2 of 2"),
        (dict(end="{% generation %}{{ eos_token }}{% endgeneration %}"), "passed", "3 of 3"),
        (dict(bos=True), "limited", "adds a BOS"),
        (dict(start="{% if tools %}{{ 'a b' | wordwrap(9) }}{% endif %}"), "limited", "wordwrap"),
    ],
)
def test_the_verdict(options, status, words, chatty, convert):
    check = convert(chatty(**options), verify=True).report["chat"]
    assert check.status == status and words in check.reason


def test_a_token_that_llama_cpp_does_not_pass_is_spelled_out(chatty, convert):
    folder = chatty(end="{{ pad_token }}")
    report = portkit.verify(convert(folder, without=["tokenizer_templates"]).path, source=folder)
    assert failed(report) == {"chat"} and "pad_token" in report["chat"].detail
    mended = convert(folder, strict=True)
    chat = [{"role": "user", "content": "Hi"}]
    (rendered,), _ = render_jinja_template([chat], chat_template=metadata(mended.path)["tokenizer.chat_template"])
    assert rendered == tf.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize("end", ["{{ eos_token }}", "{% set pad_token = 'x' %}{{ pad_token }}", "pad_token"])
def test_a_template_that_needs_nothing_is_left_alone(end, chatty, convert):
    assert "tokenizer_templates" not in convert(chatty(end=end)).patches


@given(st.text('ab"\\\n%}{#é▁😀 '), st.sampled_from(["", "\n", "  {% if true %}\n{% endif %}"]))
def test_any_token_stays_text_and_the_template_can_be_had_back(token, start):
    template = start + "{{ pad_token }}"
    stored = templates.spelled_out(template, {"pad_token": token})
    assert render_jinja_template([[]], chat_template=stored) == render_jinja_template(
        [[]], chat_template=template, pad_token=token
    )
    assert templates.as_saved(stored) == template
