import re

import pytest
import torch
import transformers as tf

import portkit
from tests.inputs import qwen35, reported
from tests.support import (
    BEFORE_NVFP4_FIX,
    DoesNotRun,
    edit_json,
    edit_weights,
    mean_kl,
    metadata,
    reference,
    tensor_bytes,
)

BACKPORTS = ["nvfp4_prefixes", "nvfp4_scales", "nvfp4_value_heads"]
EVERYTHING = r"(_proj|in_proj_\w+|\.gate|expert_gate|embed_tokens|lm_head|\.fc)$"
OLD = {"upstream": BEFORE_NVFP4_FIX}
CT = "compressed-tensors"


def describe(value):
    return ",".join(f"{key}={item}" for key, item in value.items())[:60]


@pytest.fixture
def distance(convert):
    return lambda model, twin, **options: mean_kl(
        convert(model, mmproj=False, **options).path, reference(twin), expand=True
    )


@pytest.mark.parametrize(
    "options",
    [
        {"kv_scales": True, "vision": True},
        {"arch": "moe", "sidecar_only": True, "prefix": "language_model"},
        {"quant": CT, "kv_scales": True, "mtp": "absent"},
        {"quant": CT, "arch": "moe", "w4a16": True, "mtp": "undeclared", "prefix": "none"},
        {"fp8": "self_attn|in_proj_qkv"},
        {"quant": CT, "arch": "moe", "fp8": "linear_attn"},
        {"arch": "moe", "nvfp4": EVERYTHING},
        {"quant": CT, "nvfp4": EVERYTHING, "config": {"tie_word_embeddings": True}},
        {"config": {"intermediate_size": 208}},
        {"arch": "moe", "config": {"moe_intermediate_size": 48}},
        {"arch": "moe", "exclude": r"experts\.3\."},
    ],
    ids=describe,
)
def test_matches_the_float_twin_at_the_pin(options, make_qwen, distance):
    assert distance(*make_qwen(**options)) <= 3e-4


@pytest.mark.parametrize(
    "options",
    [
        {"kv_scales": True, "vision": True},
        {"arch": "moe", "prefix": "language_model", "w4a16": True},
        {"quant": CT, "arch": "moe", "kv_scales": True, "nvfp4": EVERYTHING},
    ],
    ids=describe,
)
@pytest.mark.sweep
def test_matches_the_float_twin_at_the_old_commit(options, make_qwen, distance):
    assert distance(*make_qwen(**options), **OLD) <= 3e-4


@pytest.mark.sweep
def test_old_commit_without_the_prefix_patch_fails(make_qwen, convert):
    with pytest.raises(portkit.InputError, match=r"Can not map tensor 'model\.language_model\.layers\.0"):
        convert(make_qwen()[0], without=["nvfp4_prefixes"], **OLD)


@pytest.mark.sweep
def test_old_commit_without_the_scales_patch_fails(make_qwen, convert):
    with pytest.raises(portkit.ConversionError, match=r"size|shape"):
        convert(make_qwen(w4a16=True)[0], without=["nvfp4_scales"], **OLD)


@pytest.mark.parametrize("module", ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"])
@pytest.mark.sweep
def test_old_commit_without_the_reorder_is_silently_wrong(module, make_qwen, distance):
    assert distance(*make_qwen(nvfp4=rf"\.{module}$"), without=["nvfp4_value_heads"], **OLD) > 4e-3


def test_old_commit_refuses_mixed_fp8_and_points_to_the_pin(make_qwen, convert):
    with pytest.raises(portkit.InputError, match=r"FP8.*the pin can"):
        convert(make_qwen(fp8="self_attn")[0], **OLD)


@pytest.mark.parametrize("quant", ["modelopt", CT])
def test_at_the_pin_a_healthy_checkpoint_is_the_same_without_the_patches(quant, make_qwen, convert):
    model, _ = make_qwen(arch="moe", quant=quant)
    result = convert(model)
    assert not set(BACKPORTS) & set(result.patches) and "nvfp4_lazy_packing" in result.patches
    others = ["nvfp4_lazy_packing", "nvfp4_float_tensors", "qwen35_absent_mtp", "kv_cache_scales", "fp8_draft_layers"]
    assert result.sha256 == convert(model, without=BACKPORTS + others).sha256


def test_lazy_packing_with_split_output(make_qwen, convert):
    model, twin = make_qwen(arch="moe")
    split = ["--split-max-tensors", "50"]
    lazy, eager = (
        convert(model, upstream_args=split),
        convert(model, upstream_args=split, without=["nvfp4_lazy_packing"]),
    )
    assert len(lazy.files) > 1
    assert [each.sha256 for each in lazy.manifest.outputs] == [each.sha256 for each in eager.manifest.outputs]
    assert mean_kl(lazy.path, reference(twin), expand=True) <= 3e-4


def test_without_decoding_a_packed_router_does_not_load(make_qwen, distance):
    with pytest.raises(DoesNotRun):
        distance(*make_qwen(arch="moe", nvfp4=r"^model.*\.gate$"), without=["nvfp4_float_tensors"])


@pytest.mark.parametrize("nvfp4", [qwen35.PROJECTIONS, "$^"])
def test_an_fp8_draft_layer_under_auto(nvfp4, make_qwen, distance):
    model, twin = make_qwen(arch="moe", nvfp4=nvfp4, fp8=r"self_attn|^mtp.*experts")
    assert distance(model, twin, outtype="auto") <= 3e-4
    with pytest.raises(DoesNotRun):
        distance(model, twin, outtype="auto", without=["fp8_draft_layers"])


def test_without_the_patch_an_absent_draft_layer_is_a_phantom_or_an_assert(make_qwen, convert):
    model, _ = make_qwen(mtp="absent")
    assert metadata(convert(model).path)["qwen35.block_count"] == 4
    assert metadata(convert(model, without=["qwen35_absent_mtp"]).path)["qwen35.block_count"] == 5
    with pytest.raises(portkit.ConversionError, match="AssertionError"):
        convert(make_qwen(mtp="undeclared")[0], without=["qwen35_absent_mtp"])


def test_kv_cache_scales_survive(make_qwen, convert):
    model, _ = make_qwen(quant=CT, kv_scales=True)
    stored = torch.tensor([0.02]).bfloat16().float().numpy().tobytes()
    assert tensor_bytes(convert(model).path)["blk.3.attn_k.k_scale"][2] == stored
    assert "blk.3.attn_k.k_scale" not in tensor_bytes(convert(model, without=["kv_cache_scales"]).path)


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({}, r"layers\.1\.mlp\.up_proj\.weight_scale_2"),
        ({}, r"layers\.1\.mlp\.up_proj\.weight_scale\b"),
        ({"quant": CT}, r"layers\.1\.mlp\.up_proj\.weight_global_scale"),
        ({"fp8": "self_attn"}, r"layers\.3\.self_attn\.q_proj\.weight_scale"),
        ({"arch": "moe"}, r"layers\.2\.mlp\.experts\.5\."),
        ({"arch": "moe", "quant": CT}, r"layers\.2\.mlp\.experts\.11\."),
    ],
)
def test_a_missing_scale_or_expert_is_refused_by_name(options, lost, make_qwen, convert):
    model, _ = make_qwen(**options)
    edit_weights(model / "model.safetensors", lambda ts: {n: t for n, t in ts.items() if not re.search(lost, n)})
    with pytest.raises(portkit.InputError, match=lost):
        convert(model)


def test_scales_without_a_quantization_config_are_refused(make_qwen, convert):
    model, _ = make_qwen(quant=CT)
    edit_json(model / "config.json", drop=["quantization_config"])
    with pytest.raises(portkit.InputError, match=r"_scale is a quantization scale"):
        convert(model)


def test_an_awq_variant_is_refused(make_qwen, convert):
    model, _ = make_qwen()
    name = "model.language_model.layers.0.mlp.up_proj.pre_quant_scale"
    edit_weights(model / "model.safetensors", lambda tensors: tensors | {name: torch.ones(128)})
    with pytest.raises(portkit.InputError, match=re.escape(name)):
        convert(model)


@pytest.mark.parametrize("family", ["llama", "olmo", "nemotron"])
def test_other_families_gain_too(family, llama, make_nemotron, convert):
    folder = make_nemotron("moe-v5") if family == "nemotron" else llama
    if family == "olmo":  # upstream permutes its q and k only when they are float
        config = tf.OlmoConfig(**reported.TINY, vocab_size=1024, eos_token_id=2)
        reported.save(folder, tf.OlmoForCausalLM(config))
    files, recipe = sorted(folder.glob("*.safetensors")), qwen35.Recipe(folder, folder)

    def quantized(tensors, keep_packed):
        for name in [name for name in tensors if re.search(r"(_proj|embed\w+|gate)\.weight$", name)]:
            parts, values = qwen35.encode(originals.setdefault(name, tensors[name]), "NVFP4", recipe)
            tensors |= {name.replace("weight", part): t for part, t in parts.items()} if keep_packed else {name: values}
        return tensors

    originals = {}
    for file in files:
        edit_weights(file, lambda tensors: quantized(tensors, False))
    twin = reference(folder)
    twin.load_state_dict({name: value.clone() for name, value in twin.state_dict().items()}, assign=True)
    for file in files:
        edit_weights(file, lambda tensors: quantized(tensors, True))
    edit_json(folder / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert mean_kl(convert(folder).path, twin, expand=True) <= 3e-4


@pytest.mark.parametrize("name", ["TokenizersBackend", "Qwen3_5Tokenizer"])
def test_a_version_5_tokenizer_class_under_transformers_4(name, make_qwen, convert, transformers_4):
    model, _ = make_qwen(tokenizer_class=name)
    edit_json(model / "tokenizer_config.json", extra_special_tokens=["<|im_start|>"])
    before, under_5 = (model / "tokenizer_config.json").read_bytes(), convert(model)
    assert under_5.sha256 == convert(model, without=["tokenizer_class"]).sha256
    transformers_4()
    with pytest.raises(portkit.ConversionError, match=f"Tokenizer class {name} does not exist"):
        convert(model, without=["tokenizer_class"])
    assert convert(model).sha256 == under_5.sha256
    assert (model / "tokenizer_config.json").read_bytes() == before


def test_the_port_takes_a_source(make_qwen, convert):
    model, twin = make_qwen()
    with pytest.raises(portkit.InputError, match="--source"):
        convert("qwen3_5_nvfp4")
    assert mean_kl(convert("qwen3_5_nvfp4", source=model, outtype=None).path, reference(twin), expand=True) <= 3e-4
