import json
import os
import subprocess
import sys

import pytest
import torch
import transformers as tf

import portkit
from portkit.checkpoint.sentence_modules import RANK
from tests.inputs import families, kinds, reported
from tests.support import ROOT, edit_json, failed, mean_kl, metadata, published, source_tokens
from tests.verification.tasks.running import in_llama_cpp

PAIR = ("How many people live in Berlin?", "Berlin has 3,520,031 inhabitants.")
sweep = pytest.mark.sweep


def difference(gguf, folder, *texts):
    given = tf.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    if getattr(model.config, "type_vocab_size", 1) == 1:
        given.pop("token_type_ids", None)
    with torch.no_grad():
        return abs(in_llama_cpp(gguf, given["input_ids"].tolist(), RANK) - model(**given).logits.numpy()).max()


@pytest.mark.parametrize("labels", [1, pytest.param(2, marks=sweep)])
def test_berts_pooler_becomes_the_heads_first_layer(labels, convert, tmp_path):
    kinds.bert(folder := tmp_path / "model", tf.BertForSequenceClassification, type_vocab_size=1, num_labels=labels)
    result = convert(folder, strict=True)
    assert difference(result.path, folder, *PAIR) < 2e-3
    assert result.usage.kind == ("reranker" if labels == 1 else "classifier")
    if labels == 1:
        dropped = convert(folder, without=["classifier_head"])
        assert "leaves out bert.pooler" in dropped.warnings[0]
        assert "logits" in failed(portkit.verify(dropped.path, source=folder))


def test_an_xlm_roberta_as_transformers_saves_it(convert, tmp_path):
    folder = kinds.xlm_roberta(tmp_path / "model", num_labels=1)
    assert difference(convert(folder, strict=True).path, folder, *PAIR) < 2e-3


@sweep
def test_a_language_model_that_answers_yes_or_no(convert, tmp_path):
    families.build(folder := tmp_path / "model", "qwen3", tie_word_embeddings=True)
    families.write_tokenizer_with(folder, [*families.NAMED, "yes", "no"])
    (folder / "README.md").write_text("# Qwen3-Reranker\n")
    result = convert(folder, strict=True)
    assert result.usage.kind == "reranker" and result.report["logits"].figures["worst_difference"] < 2e-3


@pytest.mark.parametrize("repo", [None, pytest.param("cross-encoder/ms-marco-MiniLM-L6-v2", marks=sweep)])
def test_a_model_that_needs_its_token_types_is_refused_and_truly(repo, convert, tmp_path):
    kinds.bert(tmp_path / "model", tf.BertForSequenceClassification, num_labels=1)
    with pytest.raises(portkit.InputError, match=r"token type.*--skip-check head"):
        convert(folder := published(repo) if repo else tmp_path / "model")
    forced = convert(folder, skip_checks=["head"]).path
    assert (
        difference(forced, folder, *PAIR) > 0.05
        and "token type" in portkit.verify(forced, source=folder)["logits"].detail
    )


@sweep
def test_the_published_sentiment_classifier_keeps_its_relu(convert):
    folder = published("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert difference(convert(folder, strict=True).path, folder, "It was not what I had hoped for.") < 1e-2


@pytest.mark.parametrize("family", [tf.LlamaConfig, tf.Qwen3Config])
def test_a_reward_model_is_refused(family, convert, tmp_path):
    model = tf.AutoModelForSequenceClassification.from_config(reported.tiny(family, num_labels=1).config)
    with pytest.raises(portkit.InputError, match="head that gives scores, as a reward model"):
        convert(reported.save(tmp_path / "model", model))


CROSS_ENCODER = """
import json, sys, torch, sentence_transformers as st
from sentence_transformers.cross_encoder.modules import LogitScore
folder, true, false, *pair = sys.argv[1:]
model = st.base.modules.Transformer(folder, transformer_task="text-generation")
model.processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
modules = [model, LogitScore(int(true), json.loads(false))]
st.CrossEncoder(modules=modules, prompts={"a": "Rank."}, default_prompt_name="a").save(folder + "/saved")
print(float(st.CrossEncoder(folder + "/saved").predict([pair], activation_fn=torch.nn.Sigmoid())[0]))
"""
ROLES = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def reranks(gguf):
    prompt = metadata(gguf)["tokenizer.chat_template.rerank"]
    text = prompt.replace("{query}", PAIR[0]).replace("{document}", PAIR[1])
    return in_llama_cpp(gguf, [text])[0], text


@sweep
@pytest.mark.parametrize("false", [700, None])
def test_a_cross_encoder_that_scores_by_logits(false, convert, tmp_path):
    families.build(folder := tmp_path / "model", "qwen3")
    edit_json(
        folder / "tokenizer_config.json",
        pad_token="<|endoftext|>",
        chat_template=ROLES + "{{ 'so' * add_generation_prompt }}",
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".venv/sentence-transformers")}
    command = [sys.executable, "-c", CROSS_ENCODER, folder, "600", json.dumps(false), *PAIR]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    result = convert(folder / "saved", verify=True)
    assert result.usage.kind == "reranker" and reranks(result.path)[0][0] == pytest.approx(float(done.stdout), abs=1e-3)


@pytest.mark.parametrize(
    ("card", "kind"),
    [
        ("---\npipeline_tag: text-ranking\n---\n# Ours\nA tuned Qwen3-Reranker.", "reranker"),
        ("---\npipeline_tag: text-generation\n---\n# Qwen3-Reranker's companion", "text generation"),
        pytest.param("# A chat model\n\n# Qwen3-Reranker\nIt ranks what this finds.", "text generation", marks=sweep),
    ],
)
def test_the_cards_task_decides_what_is_a_reranker(card, kind, convert, tmp_path):
    model = families.build(folder := tmp_path / "model", "qwen3", tie_word_embeddings=False)
    families.write_tokenizer_with(folder, [*families.NAMED, "yes", "no"])
    (folder / "README.md").write_text(card)
    result = convert(folder, verify=True)
    assert result.usage.kind == kind
    if kind == "reranker":
        scores, text = reranks(result.path)
        logits = model(torch.tensor([source_tokens(folder, text)])).logits[0, -1, source_tokens(folder, "yesno")]
        assert scores == pytest.approx(logits.softmax(-1).tolist(), abs=1e-3)
    else:
        assert mean_kl(result.path, model) <= 1e-4
