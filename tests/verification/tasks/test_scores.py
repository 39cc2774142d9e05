import pytest
import torch
import transformers as tf

import portkit
from portkit.checkpoint.sentence_modules import RANK
from tests.inputs import families, kinds, reported
from tests.support import failed, published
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
