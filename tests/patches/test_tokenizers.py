import io
import itertools
import json
import random
import subprocess
import unicodedata
from contextlib import suppress

import pytest
import sentencepiece
import transformers as tf
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

import portkit
from portkit.checkpoint.tokenizer.probes import PROBES, random_texts
from tests.inputs import reported
from tests.support import SMOL, edit_json, metadata, published, runtime_stops, runtime_tokens, source_tokens

TEXT = "\n".join(PROBES)
PATCHES = [
    f"tokenizer_{name}"
    for name in ("added_tokens", "bos", "class", "negative_ids", "sentencepiece", "space_prefix", "splitting", "stops")
]


def retokenize(folder, edit):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    edit(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))


def split_by(pattern):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    return lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Sequence(steps))


@pytest.mark.parametrize(
    ("name", "patch", "text"),
    [
        ("bpe_resaved", None, "a 12345"),
        ("bpe_added_emoji", "tokenizer_splitting", "a🚀b"),
        ("bpe_adds_bos", "tokenizer_bos", "a"),
        ("bpe_pad_not_resized", "embedding_rows", "a"),
        ("spm_json_only", "tokenizer_sentencepiece", "a"),
        ("gemma3_json_only", "tokenizer_sentencepiece", "a</s>b"),
        ("spm_added_tokens", "tokenizer_added_tokens", "a<turn></turn>"),
        ("pad_id_negative", "tokenizer_negative_ids", "a"),
    ],
)
def test_reported_cases_match_tokenizer_json_and_do_not_without_the_patch(name, patch, text, case, convert):
    folder = case(name) / "model"
    wanted = source_tokens(folder, TEXT + text, special=True)
    assert runtime_tokens(convert(folder).path, TEXT + text) == wanted
    if patch:
        try:
            unpatched = runtime_tokens(convert(folder, without=[patch], skip_checks=["metadata"]).path, TEXT + text)
        except portkit.PortkitError:
            unpatched = None
        assert unpatched != wanted


@pytest.mark.parametrize("name", ["smollm2", "spm_ok"])
def test_a_healthy_tokenizer_is_the_same_without_the_patches(name, case, convert):
    folder = published(SMOL) if name == "smollm2" else case(name) / "model"
    options = {"upstream_args": ["--vocab-only"]} if name == "smollm2" else {}
    without = [*PATCHES, "chat_templates", "embedding_rows"]
    assert convert(folder, **options).sha256 == convert(folder, without=without, **options).sha256


@pytest.mark.parametrize("name", ["spm_ok", "gemma2_ok"])
def test_tokenizer_json_alone_gives_the_types_and_tokens_of_tokenizer_model(name, case, convert):
    folder = case(name) / "model"
    original = convert(folder).path
    (folder / "tokenizer.model").unlink()
    rebuilt, text = convert(folder).path, " ".join(random_texts(3, 300) + reported.prose()[:200])
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        assert metadata(rebuilt)[key] == metadata(original)[key]
    assert runtime_tokens(rebuilt, "a" + text, "--no-bos") == source_tokens(folder, "a" + text)


@pytest.mark.quick
def test_a_lost_tokenizer_model_is_rebuilt_with_the_same_tokens(case, convert):
    folder = case("spm_json_only") / "model"
    result, vocabulary = convert(folder), Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    assert "tokenizer_sentencepiece" in result.patches
    assert metadata(result.path)["tokenizer.ggml.tokens"] == sorted(vocabulary, key=vocabulary.get)


def test_a_stale_tokenizer_model_is_left_out_and_not_touched(case, convert):
    folder = case("spm_json_only") / "model"
    (folder / "tokenizer.model").write_bytes(stale := reported.sentencepiece_tokenizer(dummy_prefix=False)[1])
    result = convert(folder)
    assert runtime_tokens(result.path, TEXT, "--no-bos") == source_tokens(folder, TEXT)
    assert "tokenizer.model" in result.warnings[0] and (folder / "tokenizer.model").read_bytes() == stale


def test_the_space_prefix_follows_the_file(case, convert):
    folder = case("spm_json_only") / "model"
    retokenize(
        folder, lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.Metaspace(prepend_scheme="never", split=False))
    )
    wanted = source_tokens(folder, "the end", special=True)
    assert runtime_tokens(convert(folder).path, "the end") == wanted
    assert runtime_tokens(convert(folder, without=["tokenizer_space_prefix"]).path, "the end") != wanted


@pytest.mark.parametrize("seed", range(4))
def test_random_text_with_random_added_tokens(seed, tmp_path, convert):
    generator = random.Random(seed)
    bodies = {"".join(generator.choices("abZ09_ é中🚀▁", k=generator.randint(1, 5))) for _ in range(12)}
    added = [generator.choice(["<{}>", "[{}]", "<|{}|>"]).format(body) for body in sorted(bodies)]
    folder = reported.save(tmp_path / "model", reported.tiny(vocab_size=1088))
    tokens = [AddedToken(text, special=generator.random() < 0.5, normalized=False) for text in added]
    retokenize(folder, lambda tokenizer: tokenizer.add_tokens(tokens))
    gguf, text = convert(folder).path, "".join(random_texts(seed, 300, added * 3))
    assert runtime_tokens(gguf, text) == source_tokens(folder, text)
    types = metadata(gguf)["tokenizer.ggml.token_type"]
    assert len(types) == 1088
    for number, token in enumerate(tokens, 1024):
        assert (types[number] == 3) == token.special or token.content.startswith("<|")


def test_added_tokens_in_added_tokens_json_keep_their_flags(case, convert):
    folder = case("spm_added_tokens") / "model"
    listed = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=listed[:-2])
    (folder / "added_tokens.json").write_text(json.dumps({"<turn>": 2000, "</turn>": 2001}))
    edit_json(folder / "tokenizer_config.json", drop=["extra_special_tokens"], additional_special_tokens=["</turn>"])
    found = metadata(convert(folder).path)
    assert found["tokenizer.ggml.tokens"][2000:] == ["<turn>", "</turn>"]
    assert found["tokenizer.ggml.token_type"][2000:] == [4, 3]


def test_the_file_wins_over_a_hash_that_picks_other_rules(case, convert):
    folder = case("bpe_resaved") / "model"
    retokenize(folder, split_by(r"\p{N}|" + r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"))
    with pytest.raises(portkit.InputError, match="no equivalent"):
        convert(folder)
    (folder / "tokenizer.json").write_bytes((published(SMOL) / "tokenizer.json").read_bytes())
    assert metadata(convert(folder).path)["tokenizer.ggml.pre"] == "smollm"


def test_an_unknown_rule_is_shown_and_never_guessed(llama, convert):
    retokenize(llama, split_by(r"\p{N}{1,5}|\p{L}+"))
    with pytest.raises(portkit.InputError, match=r"\{1,5\}.*--pre-tokenizer NAME"):
        convert(llama)
    with pytest.raises(portkit.InputError, match="no pre-tokenizer named nope"):
        convert(llama, pre_tokenizer="nope")
    assert metadata(convert(llama, pre_tokenizer="qwen2").path)["tokenizer.ggml.pre"] == "qwen2"


def test_a_normalizer_that_the_runtime_lacks_is_refused(llama, convert):
    retokenize(llama, lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Lowercase()))
    with pytest.raises(portkit.InputError, match="Lowercase"):
        convert(llama)


def test_bos_is_off_where_the_runtime_would_turn_it_on(llama, convert):
    assert runtime_tokens(convert(llama, pre_tokenizer="llama-bpe").path, "a") == source_tokens(
        llama, "a", special=True
    )
    template = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    retokenize(llama, lambda tokenizer: setattr(tokenizer, "post_processor", template))
    assert runtime_tokens(convert(llama).path, "a") == source_tokens(llama, "a", special=True)


def test_every_stop_token_stops_the_runtime_or_is_named(llama, convert):
    edit_json(llama / "config.json", eos_token_id=[2, 500])
    edit_json(llama / "generation_config.json", eos_token_id=[0, 501])
    result = convert(llama)
    assert runtime_stops(result.path) >= {0, 2, 500, 501} and not result.warnings
    assert not runtime_stops(convert(llama, without=["tokenizer_stops"]).path) & {500, 501}
    edit_json(llama / "generation_config.json", eos_token_id=[501, 502])
    assert "id 502" in convert(llama, skip_checks=["tokenizer"]).warnings[0]


def test_every_chat_template_survives(llama, convert):
    (llama / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag", "code"):
        (llama / f"additional_chat_templates/{name}.jinja").write_bytes(f"\ufeff{name}\r\n{{{{ x }}}}".encode())
    assert "tokenizer.chat_templates" not in metadata(convert(llama, without=["chat_templates"]).path)
    found, wanted = metadata(convert(llama).path), tf.AutoTokenizer.from_pretrained(llama).chat_template
    assert found["tokenizer.chat_templates"] == ["code", "rag", "tool_use"]
    assert "messages" in found["tokenizer.chat_template"]
    for name in found["tokenizer.chat_templates"]:
        assert found[f"tokenizer.chat_template.{name}"] == wanted[name].lstrip("\ufeff")


def test_a_vocabulary_that_is_no_multiple_of_eight_on_nemotron(make_nemotron, convert):
    assert len(metadata(convert(make_nemotron("dense", vocab_size=1027)).path)["tokenizer.ggml.tokens"]) == 1027


def with_own_pieces(folder, **options):
    """A Llama that has only a tokenizer.model, from sentencepiece's own trainer. Returns that model."""
    settings = dict(model_type="bpe", byte_fallback=True, normalization_rule_name="identity") | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(reported.prose()), model_writer=(proto := io.BytesIO()), vocab_size=1024,
        remove_extra_whitespaces=False, num_threads=1, minloglevel=2, **settings,
    )  # fmt: skip
    reported.tiny().save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(dict(tokenizer_class="LlamaTokenizer")))
    return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


@pytest.mark.parametrize(
    ("options", "words"), [(dict(model_type="unigram"), "Unigram"), (dict(byte_fallback=False), "byte fallback")]
)
def test_pieces_that_llama_cpp_cannot_run_are_refused_and_truly(options, words, convert, tmp_path):
    pieces = with_own_pieces(folder := tmp_path / "model", **options)
    with pytest.raises(portkit.InputError, match=words):
        convert(folder)
    forced = convert(folder, skip_checks=["tokenizer"]).path
    with suppress(subprocess.CalledProcessError):  # it aborts
        assert runtime_tokens(forced, TEXT, "--no-bos") != pieces.encode(TEXT)


def test_a_wrong_score_of_a_rare_piece_fails_against_sentencepiece(convert, spoil, tmp_path):
    pieces = with_own_pieces(folder := tmp_path / "model")
    right = convert(folder, verify=True).path
    rare = next(i for i in range(900, 300, -1) if pieces.id_to_piece(i).strip("▁") not in TEXT)

    def misspell(reader):
        field = reader.fields["tokenizer.ggml.tokens"]
        field.parts[field.data[rare]][-1] = ord("#")

    wrong = spoil(right, misspell)
    assert runtime_tokens(wrong, TEXT, "--no-bos") == pieces.encode(TEXT)
    assert portkit.verify(wrong, source=folder)["tokens"].status == "failed"


def test_pieces_that_no_merge_leads_to_are_refused_and_truly(convert, tmp_path):
    tokenizer, text = reported.sentencepiece_tokenizer()[0], "harbour pilots"
    pieces = tokenizer.tokenize(text)
    joined = sorted({a + b for a, b in itertools.pairwise(pieces) if b[0] != "▁"} - set(tokenizer.get_vocab()))
    folder = reported.save(tmp_path / "model", reported.tiny(vocab_size=2000 + len(joined)), tokenizer)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {piece: number for number, piece in enumerate(joined, 2000)}
    edit_json(folder / "tokenizer.json", model=model)
    with pytest.raises(portkit.InputError, match="No merges"):
        convert(folder)
    forced = convert(folder, skip_checks=["tokenizer"]).path
    assert runtime_tokens(forced, text, "--no-bos") != source_tokens(folder, text)
    assert portkit.verify(forced, source=folder)["tokens"].status == "failed"


def test_a_bare_vocabulary_and_merges_get_the_rules_of_their_class(convert, tmp_path):
    reported.tiny(tf.Qwen2Config).save_pretrained(folder := tmp_path / "model")
    Tokenizer.from_str(reported.trained_bpe()).model.save(str(folder))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}')
    text = unicodedata.normalize("NFC", TEXT)
    assert runtime_tokens(convert(folder, verify=True).path, text) == tf.AutoTokenizer.from_pretrained(folder).encode(
        text
    )


@pytest.mark.parametrize(("content", "words"), [(b"IQ== 0\nIg== 1\n", "tiktoken"), (b"\xff" * 64, "damaged")])
def test_a_tokenizer_model_of_another_format_is_refused_for_that(content, words, convert, tmp_path):
    reported.tiny().save_pretrained(tmp_path / "model")
    (tmp_path / "model/tokenizer.model").write_bytes(content)
    with pytest.raises(portkit.InputError, match=words):
        convert(tmp_path / "model")


def test_tiktokens_ranks_beside_a_tokenizer_json_change_nothing(llama, good_gguf, convert):
    (llama / "tokenizer.model").write_bytes(b"IQ== 0\nIg== 1\n")
    assert convert(llama).path.read_bytes() == good_gguf.read_bytes()
