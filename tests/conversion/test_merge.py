import peft
import pytest
import torch
import transformers as tf

import portkit
from tests.inputs import reported
from tests.support import mean_kl, metadata, reference, slow, tensor_bytes


class Steps(portkit.Reporter):
    def __init__(self):
        self.used_peft = False

    def step(self, text):
        self.used_peft |= "with peft" in text


@pytest.mark.filterwarnings("ignore:fan_in_fan_out|Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", dict(use_rslora=True, rank_pattern={"up_proj": 4}, alpha_pattern={r"0\.mlp\.down_proj": 3})),
        ("llama", dict(target_modules=["embed_tokens", "lm_head", "k_proj"])),
        slow("gpt2", dict(target_modules=["c_attn", "c_proj"])),
    ],
)
def test_plain_pairs_are_merged_without_peft_and_match_it(family, options, convert, tmp_path):
    torch.manual_seed(0)
    sizes = dict(
        n_embd=64, n_layer=2, n_head=4, vocab_size=1024, bos_token_id=1, eos_token_id=2, initializer_range=0.15
    )
    model = reported.tiny() if family == "llama" else tf.GPT2LMHeadModel(tf.GPT2Config(**sizes))
    reported.save_adapter(tmp_path, model, **options)
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    result = convert(base, merge_lora=adapter, verify=True, reporter=(steps := Steps()))
    assert not steps.used_peft and mean_kl(result.path, reference(base, adapter)) <= 1e-4


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_a_tied_head_that_the_adapter_leaves_alone_is_written_once(options, convert, tmp_path):
    reported.save_adapter(tmp_path, reported.tiny(tie_word_embeddings=True), **options)
    merged = convert(tmp_path / "base", merge_lora=tmp_path / "adapter").path
    assert "output.weight" not in tensor_bytes(merged)
    assert mean_kl(merged, reference(tmp_path / "base", tmp_path / "adapter")) <= 1e-4


@pytest.mark.parametrize(("tied", "saved"), [(True, False), slow(False, False), slow(False, True), slow(True, True)])
def test_trained_tokens_in_an_enlarged_vocabulary(tied, saved, convert, tmp_path):
    torch.manual_seed(0)
    base = reported.save(tmp_path / "base", model := reported.tiny(tie_word_embeddings=tied))
    (tokenizer := tf.AutoTokenizer.from_pretrained(base)).add_tokens(
        [*reported.TURN_TOKENS, "<x>"], special_tokens=True
    )
    model.resize_token_embeddings(len(tokenizer))
    adapted = reported.trained_lora(model, trainable_token_indices=[5, 1024, 1025]).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=saved)
    tokenizer.save_pretrained(tmp_path / "adapter")
    result = convert(base, merge_lora=tmp_path / "adapter", verify=True)
    assert metadata(result.path)["tokenizer.ggml.tokens"][1024:] == [*reported.TURN_TOKENS, "<x>"]
    assert result.report.complete and mean_kl(result.path, adapted) <= 1e-4
    assert ("output.weight" in tensor_bytes(result.path)) != tied


def test_a_pair_that_the_config_does_not_target_is_not_merged_in_silence(convert, tmp_path):
    reported.save_adapter(tmp_path, reported.tiny())
    peft.LoraConfig(r=16, target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    with pytest.raises(portkit.InputError, match="no place for"):
        convert(tmp_path / "base", merge_lora=tmp_path / "adapter")


@pytest.mark.parametrize("options", [{}, pytest.param({"use_dora": True}, marks=pytest.mark.sweep)])
def test_replicated_layers_are_written_out(options, convert, tmp_path):
    reported.save_adapter(tmp_path, reported.tiny(), layer_replication=[[0, 2], [1, 2]], **options)
    path = convert(tmp_path / "base", merge_lora=tmp_path / "adapter", verify=True).path
    assert metadata(path)["llama.block_count"] == 3
    assert mean_kl(path, reference(tmp_path / "base", tmp_path / "adapter")) <= 1e-4
