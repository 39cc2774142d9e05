import json
import re
from functools import cache

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from portkit.checkpoint.tokenizer import splitting
from portkit.checkpoint.tokenizer.probes import PROBES, random_texts
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.support import GPT2, SMOL, gguf_py, published, runtime_tokens

TEXT = "\n".join([*PROBES, *random_texts(7, 150)])


@cache
def telling_vocabulary():
    """Every two bytes that meet in TEXT merge, so a boundary in another place changes the ids."""
    ((spelled, _),) = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(TEXT)
    merges = sorted({(spelled[i], spelled[i + 1]) for i in range(len(spelled) - 1)})
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    return [*tokens, "the"], merges  # no merge makes the last: only a whole-word lookup finds it


def tokens_of(patterns, whole_words):
    tokens, merges = telling_vocabulary()
    document = json.loads(
        Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, ignore_merges=whole_words)).to_str()
    )
    return (
        Tokenizer.from_str(json.dumps(document | {"pre_tokenizer": splitting.pre_tokenizer(patterns)})).encode(TEXT).ids
    )


def vocabulary_gguf(path, name):
    writer, (tokens, merges) = gguf_py().GGUFWriter(path, "llama"), telling_vocabulary()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("rules", splitting.TABLE, ids=lambda rules: rules.names[0])
def test_every_name_splits_in_the_runtime_as_the_table_says(rules, tmp_path):
    for name in rules.names:
        wanted = tokens_of(rules.in_the_runtime(), name in rules.whole_words)
        assert runtime_tokens(vocabulary_gguf(tmp_path / "v.gguf", name), TEXT, "--no-bos") == wanted, name


def test_the_text_tells_the_entries_apart():
    results = {tuple(tokens_of(rules.patterns, whole)) for rules in splitting.TABLE for whole in (False, True)}
    assert len(results) == 2 * len(splitting.TABLE)


@pytest.mark.quick
def test_the_runtime_has_every_name():
    source = (ensure_tree(pin()) / "src/llama-vocab.cpp").read_text()
    assert {name for rules in splitting.TABLE for name in rules.names} <= set(
        re.findall(r'tokenizer_pre == "(.+?)"', source)
    )


@pytest.mark.parametrize("rules", splitting.TABLE, ids=lambda rules: rules.names[0])
def test_each_entry_is_identified_as_itself(rules):
    assert splitting.identify(splitting.pre_tokenizer(rules.patterns)) is rules
    assert not rules.published or splitting.identify(rules.published) is rules


@pytest.mark.parametrize(("repo", "name"), [(GPT2, "gpt-2"), (SMOL, "smollm")])
def test_published_rules_are_identified_however_they_are_spelled(repo, name):
    assert (
        splitting.identify(json.loads((published(repo) / "tokenizer.json").read_text())["pre_tokenizer"]).names[0]
        == name
    )


@pytest.mark.quick
@pytest.mark.parametrize("extra", [r"\s{512}", "<sentinel>", "ꙮ+", r"\p{N}{4}"])
def test_one_more_rule_is_no_match(extra):
    assert splitting.identify(splitting.pre_tokenizer((extra, splitting.GPT2))) is None
