import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as tf

import portkit
from tests.inputs import kinds, reported
from tests.support import edit_json, failed, published, read_gguf, runtime_tokens, setting, slow, source_tokens, tensor
from tests.verification.tasks.running import cosine_with_the_library, in_llama_cpp

sweep = pytest.mark.sweep


@pytest.fixture
def bert(tmp_path):
    kinds.bert(folder := tmp_path / "model", cased=True)
    return folder


@sweep
@pytest.mark.parametrize(
    ("repo", "tokens", "prompts"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "limited", []),
        ("intfloat/e5-small-v2", "limited", ["query: ", "passage: "]),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "passed", []),
    ],
)
def test_a_published_model_gives_the_librarys_vectors_and_is_proven(repo, tokens, prompts, convert):
    result = convert(folder := published(repo), strict=True)
    assert cosine_with_the_library(result.path, folder) > 0.9999
    assert result.report["tokens"].status == tokens and list(result.usage.prompts.values()) == prompts


@sweep
def test_the_published_cased_bert_is_proven(convert):
    result = convert(folder := published("google-bert/bert-base-cased"), strict=True)
    assert runtime_tokens(result.path, "Émile Zola", "--no-bos")[:3] == source_tokens(folder, "Émile Zola")[:3]


@pytest.mark.sweep
def test_dense_modules_are_written_where_the_runtime_has_them(convert, tmp_path):
    result = convert(folder := kinds.embedding_gemma(tmp_path / "model"), strict=True)
    assert cosine_with_the_library(result.path, folder) > 0.9999


@sweep
def test_a_decoder_with_a_dense_module_and_a_short_window(convert, tmp_path):
    folder = reported.save(tmp_path / "qwen", reported.tiny(tf.Qwen3Config).model)
    edit_json(folder / "tokenizer_config.json", pad_token=tf.AutoTokenizer.from_pretrained(folder).eos_token)
    result = convert(kinds.with_modules(folder, "lasttoken", (48, True, "linear.Identity")), strict=True)
    assert cosine_with_the_library(result.path, folder) > 0.9999
    edit_json((gemma := kinds.embedding_gemma(tmp_path / "gemma")) / "config.json", sliding_window=16)
    assert cosine_with_the_library(convert(gemma, strict=True).path, gemma) > 0.9999


@pytest.mark.parametrize(
    ("pooling", "dense", "words"),
    [
        ("mean_tokens", [(32, False, "linear.Identity")], "Dense module"),
        ("mean_tokens", [(32, True, "activation.Tanh")], "Dense module .* with Tanh"),
        ("max_tokens", [], "the pooling max"),
    ],
)
def test_a_module_that_llama_cpp_lacks_is_refused_by_name(pooling, dense, words, bert, convert):
    with pytest.raises(portkit.InputError, match=words):
        convert(kinds.with_modules(bert, pooling, *dense))
    if words == "Dense module":
        assert failed(portkit.verify(convert(bert, skip_checks=["modules"]).path, source=bert)) == {"logits"}


def test_a_wrong_pooling_or_layer_is_named(bert, convert, tmp_path):
    right = convert(kinds.with_modules(bert, "cls_token")).path

    def verified(change):
        change(reader := read_gguf(spoilt := shutil.copy(right, tmp_path / "spoilt.gguf"), "r+"))
        reader.data.flush()
        return portkit.verify(spoilt, source=bert)

    assert "pooling is mean, and the source's is cls" in verified(setting("bert.pooling_type", 1))["logits"].detail
    assert verified(setting("bert.attention.head_count", 2))["logits"].figures["first_layer"] == 0
    assert "blk.1.ffn_up" in verified(lambda file: tensor(file, "blk.1.ffn_up.weight")[3].fill(1))["tensors"].detail


@pytest.mark.sweep
def test_a_quantized_port_is_locked_and_its_oracle_catches_a_fault(bert, hub, run, convert, tmp_path):
    kinds.write_json(bert / "config_sentence_transformers.json", {"prompts": {"query": "Find: "}})
    hub.add_folder(source := "org/bert", kinds.with_modules(bert, "mean_tokens"))
    assert run("new", port := tmp_path / "port", "--source", source).code == 0
    assert (done := run("lock", port)).code == 0 and "cosine" in done.out, done.err
    assert run("reproduce", port).code == 0
    kinds.bert(other := tmp_path / "other", cased=True, initializer_range=0.3)
    assert failed(portkit.verify(convert(kinds.with_modules(other, "mean_tokens")).path, port=port)) == {"logits"}
    assert "embedding" in run("inspect", source).out
    printed = run("convert", source, "-o", tmp_path).out
    assert '"Find: " before a query' in printed and "--prompt TEXT" in printed.splitlines()[-1]


@sweep
@pytest.mark.parametrize("cls", [tf.BertForMaskedLM, tf.ModernBertModel])
def test_an_encoder_without_modules_is_proven_by_its_mean(cls, convert, tmp_path):
    ids = dict(pad_token_id=0, bos_token_id=2, eos_token_id=3)
    kinds.bert(folder := tmp_path / "model", cls, **ids)
    if cls is tf.ModernBertModel:
        config = cls.config_class(
            **reported.TINY | ids, vocab_size=1024, cls_token_id=1, sep_token_id=2, local_attention=16
        )
        kinds.with_modules(reported.save(folder := tmp_path / "modern", cls(config)), "mean_tokens")
    assert convert(folder, strict=True).report["logits"].figures["cosine"] > 0.9999


def test_a_residual_is_refused_and_the_reference_follows_it(convert, tmp_path):
    folder = kinds.with_modules(
        kinds.embedding_gemma(tmp_path / "model"), "mean_tokens", (64, False, "linear.Identity")
    )
    edit_json(folder / "2_Dense/config.json", use_residual=True)
    with pytest.raises(portkit.InputError, match=r"Dense module .* with use_residual"):
        convert(folder)
    with pytest.raises(portkit.ConversionError, match="logits: cosine"):
        convert(folder, skip_checks=["modules"], verify=True)


@sweep
@pytest.mark.parametrize("config", [dict(do_lower_case=False), dict(do_lower_case=True, strip_accents=False)])
def test_a_bare_word_list_and_a_cut_vector(config, bert, convert):
    ids = tf.AutoTokenizer.from_pretrained(bert).get_vocab()
    (bert / "tokenizer.json").unlink()
    (bert / "vocab.txt").write_text("".join(f"{word}\n" for word in sorted(ids, key=ids.get)), encoding="utf-8")
    kinds.write_json(bert / "tokenizer_config.json", config)
    result = convert(kinds.with_modules(bert, "mean_tokens"), strict=True)
    assert cosine_with_the_library(result.path, bert) > 0.9999
    kinds.write_json(bert / "config_sentence_transformers.json", {"truncate_dim": 32.0})
    assert convert(bert).usage.dimensions == 32
    (bert / "config_sentence_transformers.json").write_text("{,}")
    assert "prompts" in convert(bert).warnings[0]


@sweep
def test_the_encoder_of_a_t5_looks_both_ways(convert, tmp_path):
    encoder = tf.T5EncoderModel.from_pretrained(whole := kinds.t5(tmp_path / "whole"))
    folder = reported.save(tmp_path / "model", encoder, tf.AutoTokenizer.from_pretrained(whole))
    assert (
        cosine_with_the_library(convert(kinds.with_modules(folder, "mean_tokens"), strict=True).path, folder) > 0.9999
    )


def decoder_embedder(folder, config_class, pooling="mean"):
    windowless = dict(sliding_window=None) if config_class is tf.MistralConfig else {}
    model = reported.tiny(config_class, vocab_size=2000, **windowless).model
    reported.save(folder, model, reported.sentencepiece_tokenizer()[0])
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(dict(word_embedding_dimension=64, pooling_mode=pooling)))
    modules = {"Transformer": "", "Pooling": "1_Pooling"}
    entries = [
        dict(name=name, path=path, type=f"sentence_transformers.models.{name}") for name, path in modules.items()
    ]
    (folder / "modules.json").write_text(json.dumps(entries))
    return model


@pytest.mark.parametrize(
    "family", [tf.MistralConfig, slow(tf.GemmaConfig), slow(tf.MixtralConfig), slow(tf.Olmo2Config)]
)
def test_a_backbone_converts_as_its_language_model(family, convert, tmp_path):
    model = decoder_embedder(folder := tmp_path / "model", family)
    if family is tf.Olmo2Config:
        reported.write_small_tokenizer(folder)
    result, ids = convert(folder, verify=True), source_tokens(folder, "The ferry leaves at nine.", special=True)
    right = model(torch.tensor([ids])).last_hidden_state[0].mean(0).tolist()
    assert result.usage.kind == "embedding" and in_llama_cpp(result.path, [ids])[0] == pytest.approx(right, abs=5e-3)


@pytest.mark.sweep
def test_a_masked_language_model_converts_as_its_encoder(convert, tmp_path):
    folder = kinds.xlm_roberta(tmp_path / "model", num_labels=1)
    (model := tf.XLMRobertaForMaskedLM(tf.AutoConfig.from_pretrained(folder)).eval()).save_pretrained(folder)
    result, ids = convert(folder, verify=True), source_tokens(folder, "The ferry leaves at nine.", special=True)
    right = model.roberta(torch.tensor([ids])).last_hidden_state[0].mean(0).tolist()
    assert in_llama_cpp(result.path, [ids], pooling=1)[0] == pytest.approx(right, abs=5e-3)


def test_an_eos_that_only_the_tokenizers_config_asks_for_is_added(convert, tmp_path, transformers_4_path):
    decoder_embedder(folder := tmp_path / "model", tf.LlamaConfig, "lasttoken")
    edit_json(folder / "tokenizer_config.json", ["extra_special_tokens"], add_bos_token=True, add_eos_token=True)
    script = "import sys, transformers; print(transformers.AutoTokenizer.from_pretrained(sys.argv[1]).encode('a ship'))"
    trained = subprocess.check_output([sys.executable, "-c", script, folder], env={"PYTHONPATH": transformers_4_path})
    assert runtime_tokens(convert(folder, verify=True).path, "a ship") == json.loads(trained)
    assert json.loads(trained)[-1] == 2
