import pytest
import torch
from safetensors.torch import load_file

import portkit
from tests.inputs import damaged, reported
from tests.support import DoesNotRun, edit_weights, mean_kl, reference


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod.", "_fsdp_wrapped_module."])
def test_wrapper_prefixes_are_stripped(prefix, llama, good, convert):
    edit_weights(llama / "model.safetensors", lambda tensors: {prefix + name: t for name, t in tensors.items()})
    with pytest.raises(portkit.InputError, match="Can not map"):
        convert(llama, without=["wrapper_prefixes"])
    assert mean_kl(convert(llama).path, reference(good)) <= 1e-4


def test_a_tied_head_is_found_under_either_name(tmp_path, convert):
    model = reported.tiny(tie_word_embeddings=True)
    folder = reported.save(tmp_path / "tied", model)
    usual = convert(folder)
    rename = {"model.embed_tokens.weight": "lm_head.weight"}
    edit_weights(
        folder / "model.safetensors", lambda tensors: {rename.get(name, name): t for name, t in tensors.items()}
    )
    with pytest.raises(DoesNotRun):
        mean_kl(convert(folder, without=["tied_head"]).path, model)
    assert mean_kl((result := convert(folder)).path, model) <= 1e-4
    assert result.sha256 == usual.sha256


def test_bin_files_from_before_torch_1_6(llama, good, convert):
    torch.save(
        load_file(llama / "model.safetensors"), llama / "pytorch_model.bin", _use_new_zipfile_serialization=False
    )
    (llama / "model.safetensors").unlink()
    with pytest.raises(portkit.ConversionError, match="mmap"):
        convert(llama, without=["legacy_pickle"])
    assert mean_kl(convert(llama).path, reference(good)) <= 1e-4


def test_the_shard_split_does_not_reach_the_bytes(llama, good, convert):
    damaged.shard(llama)
    whole, sharded = convert(good), convert(llama)
    assert sharded.sha256 == whole.sha256 != convert(llama, without=["tensor_order"]).sha256
    assert mean_kl(sharded.path, reference(good)) <= 1e-4


def test_a_healthy_checkpoint_is_the_same_without_the_patches(good, convert):
    without = ["wrapper_prefixes", "tied_head", "legacy_pickle", "tensor_order", "kv_cache_scales"]
    assert convert(good).sha256 == convert(good, without=without).sha256
