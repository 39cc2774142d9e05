import shutil

import pytest
import torch
import transformers as tf

import portkit
from tests.inputs import nemotron, reported
from tests.support import (
    BEFORE_LORA_RENAME,
    DoesNotRun,
    edit_json,
    edit_weights,
    failed,
    mean_kl,
    metadata,
    reference,
    runtime_stops,
    slow,
    tensor_bytes,
)

DIRECT = ["lora_ok", "lora_rslora", "lora_rank_pattern", "lora_embedding", "lora_fused_qkv"]
MERGED = {"lora_pissa": "PiSSA", "lora_dora": "DoRA", "lora_saved_head": "modules_to_save", "lora_tied_head": "tied"}
EXPERTS = ["mixer.experts.up_proj", "mixer.experts.down_proj"]


@pytest.fixture
def distance(convert, convert_lora):
    def measure(base, adapter, **options):
        lora = convert_lora(adapter, base=base, **options).path
        return mean_kl(convert(base).path, reference(base, adapter), lora=lora)

    return measure


@pytest.fixture
def adapt(tmp_path):
    def make(model=None, tokenizer=None, **options):
        torch.manual_seed(0)
        reported.save_adapter(tmp_path, model or reported.tiny(), tokenizer, **options)
        return tmp_path / "base", tmp_path / "adapter"

    return make


def test_every_reported_adapter_is_covered():
    assert {name for name in reported.CASES if name.startswith("lora_")} == {*DIRECT, *MERGED}


@pytest.mark.parametrize("name", DIRECT)
def test_matches_peft(name, case, distance):
    folder = case(name)
    assert distance(folder / "base", folder / "adapter") <= 1e-4


@pytest.mark.parametrize("name", MERGED)
def test_is_refused_by_name_and_matches_peft_when_merged(name, case, convert, convert_lora, tmp_path):
    base, adapter = case(name) / "base", tmp_path / name / "adapter"
    with pytest.raises(portkit.InputError, match=f"{MERGED[name]}.*Merge it"):
        convert_lora(adapter, base=base)
    assert not list(tmp_path.glob("lora/*"))
    assert mean_kl(convert(base, merge_lora=adapter).path, reference(base, adapter)) <= 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"alpha_pattern": {"v_proj": 64, r"layers\.1\.mlp\.down_proj": 2}},
        {"use_rslora": True, "alpha_pattern": {"up_proj": 3}, "rank_pattern": {"up_proj": 4, "o_proj": 32}},
    ],
)
def test_scales_are_folded_into_b(options, adapt, distance):
    base, adapter = adapt(**options)
    assert distance(base, adapter) <= 1e-4
    assert distance(base, adapter, without=["lora_alpha"]) > 4e-3


def test_a_plain_adapter_is_the_same_without_the_patches(adapt, convert_lora):
    base, adapter = adapt()
    without = ["lora_alpha", "lora_conv1d", "lora_experts", "lora_joined_projections", "nemotron_h_lora_names"]
    assert convert_lora(adapter, base=base).sha256 == convert_lora(adapter, base=base, without=without).sha256


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_gpt2_pairs_are_not_transposed(adapt, distance):
    config = tf.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=1024, initializer_range=0.15, eos_token_id=2)
    base, adapter = adapt(tf.GPT2LMHeadModel(config), target_modules=["c_attn", "c_proj", "c_fc"])
    assert distance(base, adapter) <= 1e-4
    with pytest.raises((DoesNotRun, portkit.PortkitError)):
        distance(base, adapter, without=["lora_conv1d"])


@pytest.mark.parametrize("commit", [None, BEFORE_LORA_RENAME])
@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_nemotron_h_at_both_commits(kind, commit, make_nemotron, distance, tmp_path):
    base = make_nemotron(kind)
    assert distance(base, nemotron.make_adapter(tmp_path / "adapter", base), upstream=commit) <= 1e-4


def test_nemotron_h_has_two_defects_one_behind_the_other(make_nemotron, convert_lora, tmp_path):
    base = make_nemotron("dense")
    adapter = nemotron.make_adapter(tmp_path / "adapter", base)
    hparams, names = ["nemotron_h_dense", "nemotron_h_layer_kinds"], ["nemotron_h_lora_names"]
    with pytest.raises(portkit.ConversionError, match=r"KeyError.*num_hidden_layers"):
        convert_lora(adapter, base=base, upstream=BEFORE_LORA_RENAME, without=hparams + names)
    with pytest.raises(portkit.InputError, match=r"Can not map tensor 'model\.layers\.0\.mixer\.in_proj\.weight'"):
        convert_lora(adapter, base=base, upstream=BEFORE_LORA_RENAME, without=names)
    at_the_pin = convert_lora(adapter, base=base)
    assert "nemotron_h_lora_names" not in at_the_pin.patches
    assert at_the_pin.sha256 == convert_lora(adapter, base=base, without=names).sha256
    assert metadata(at_the_pin.path)["general.architecture"] == "nemotron_h"
    assert metadata(convert_lora(adapter, base=base, without=hparams).path)["general.architecture"] == "nemotron_h_moe"


@pytest.mark.parametrize(
    ("targets", "options", "commit"),
    [
        (EXPERTS, {}, None),
        (EXPERTS[::-1], {"use_rslora": True, "rank_pattern": {"experts.up_proj": 2}}, BEFORE_LORA_RENAME),
        (EXPERTS[:1], {"alpha_pattern": {"experts.up_proj": 64}}, None),
        (EXPERTS[1:], {}, None),
    ],
)
def test_routed_experts(targets, options, commit, make_nemotron, distance, tmp_path):
    base = make_nemotron("moe")
    adapter = nemotron.make_adapter(
        tmp_path / "adapter", base, target_modules=["v_proj"], target_parameters=targets, **options
    )
    assert distance(base, adapter, upstream=commit) <= 1e-4
    with pytest.raises(portkit.PortkitError):
        distance(base, adapter, without=["lora_experts"])


@pytest.mark.parametrize("targets", [["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"], ["in_proj_z"]])
def test_qwen35_linear_attention(targets, make_qwen, distance, tmp_path):
    _, base = make_qwen(quant="none")
    reported.trained_lora(reference(base), target_modules=targets, r=4).save_pretrained(tmp_path / "adapter")
    assert distance(base, tmp_path / "adapter") <= 1e-4
    with pytest.raises(DoesNotRun):
        distance(base, tmp_path / "adapter", without=["lora_joined_projections"])


def test_qwen35_fused_gate_and_up_experts(make_qwen, distance, tmp_path):
    _, base = make_qwen(quant="none", arch="moe")
    options = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], "r": 2}
    reported.trained_lora(reference(base), **options).save_pretrained(tmp_path / "adapter")
    assert distance(base, tmp_path / "adapter") <= 1e-4


def test_a_target_that_the_runtime_ignores_is_refused_and_merges(make_nemotron, convert, convert_lora, tmp_path):
    base = make_nemotron("moe", moe_latent_size=64)
    adapter = nemotron.make_adapter(tmp_path / "adapter", base, target_modules=["fc1_latent_proj", "v_proj"])
    with pytest.raises(portkit.InputError, match=r"would ignore.*latent.*Merge it"):
        convert_lora(adapter, base=base)
    assert mean_kl(convert(base, merge_lora=adapter).path, reference(base, adapter)) <= 1e-4


def test_a_merged_head_that_gemma2_can_not_hold_is_refused(adapt, convert):
    tokenizer, _ = reported.sentencepiece_tokenizer(tf.GemmaTokenizer, dummy_prefix=False)
    base, adapter = adapt(reported.tiny_gemma(tf.Gemma2Config), tokenizer, target_modules=["lm_head"])
    with pytest.raises(portkit.InputError, match=r"lm_head\.weight is a trained output head"):
        convert(base, merge_lora=adapter)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"bias": "all"}, "biases"),
        ({"use_future": True}, "use_future"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"r": 8}, "rank 16"),
    ],
)
def test_other_options_are_refused_by_name(changes, word, adapt, convert_lora):
    base, adapter = adapt()
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(portkit.InputError, match=word):
        convert_lora(adapter, base=base)


@pytest.mark.parametrize(
    ("change", "tensor"), [({"intermediate_size": 96}, r"mlp\.\w+_proj"), ({"num_hidden_layers": 1}, "layers.1")]
)
def test_an_adapter_for_another_base_is_refused(change, tensor, adapt, convert, convert_lora, tmp_path):
    _, adapter = adapt()
    other = reported.save(tmp_path / "other", reported.tiny(**change))
    with pytest.raises(portkit.InputError, match=tensor):
        convert_lora(adapter, base=other)
    with pytest.raises(portkit.InputError, match=tensor):
        convert(other, merge_lora=adapter)


def test_an_untrained_adapter_gets_a_warning(adapt, convert_lora):
    base, adapter = adapt()
    assert not convert_lora(adapter, base=base).warnings
    edit_weights(adapter / "adapter_model.safetensors", lambda ts: {n: t * ("lora_A" in n) for n, t in ts.items()})
    assert "all zero" in convert_lora(adapter, base=base).warnings[0]


def test_a_bin_adapter_on_the_bare_config_that_it_names(adapt, convert_lora, tmp_path):
    base, adapter = adapt(use_rslora=True)
    usual = convert_lora(adapter, base=base)
    (tmp_path / "bare").mkdir()
    shutil.copy(base / "config.json", tmp_path / "bare")
    edit_json(tmp_path / "bare/config.json", quantization_config={"quant_method": "bitsandbytes"})
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "bare"))
    torch.save(reported.load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    assert convert_lora(adapter).sha256 == usual.sha256


@pytest.mark.quick
def test_the_wrong_command_names_the_right_one(adapt, convert, convert_lora):
    base, adapter = adapt()
    with pytest.raises(portkit.InputError, match=r"names no base model.*--base"):
        convert(adapter)
    with pytest.raises(portkit.InputError, match="`portkit convert`"):
        convert_lora(base)


def test_an_adapter_beside_its_base_merges(case, convert):
    folder = case("adapter_beside_weights") / "model"
    assert mean_kl(convert(folder, merge_lora=folder).path, reference(folder)) <= 1e-4


def test_a_merge_with_the_bases_own_code_leaves_that_code_alone(case, convert):
    base = case("lora_ok") / "base"
    (code := base / "own.py").write_text(
        "import transformers as tf\n"
        "class Config(tf.LlamaConfig):\n    model_type = 'own'\n"
        "class LLaMAForCausalLM(tf.LlamaForCausalLM):\n    config_class = Config\n"
    )
    expected = reference(base, base.parent / "adapter")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.LLaMAForCausalLM"}
    edit_json(base / "config.json", model_type="own", architectures=["LLaMAForCausalLM"], auto_map=classes)
    before = code.stat().st_mtime_ns
    assert mean_kl(convert(base, merge_lora=base.parent / "adapter", trust_remote_code=True).path, expected) <= 1e-4
    assert code.stat().st_mtime_ns == before


def test_a_merge_takes_the_fine_tunes_added_tokens(good, convert, tmp_path):
    model, tokenizer = reference(good), tf.AutoTokenizer.from_pretrained(good)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    wrapped = reported.trained_lora(model, modules_to_save=["embed_tokens", "lm_head"])
    wrapped.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    result = convert(good, merge_lora=tmp_path / "adapter", verify=True)
    assert result.report.complete and metadata(result.path)["tokenizer.ggml.tokens"][-1] == "<turn>"
    assert mean_kl(result.path, wrapped.eval()) <= 1e-4


def test_an_adapter_beside_the_base_is_not_ignored_when_another_is_merged(case, convert):
    with pytest.raises(portkit.InputError, match="unmerged adapter"):
        convert(case("adapter_beside_weights") / "model", merge_lora=case("lora_ok") / "adapter")


@pytest.mark.parametrize("start", ["nora", slow("mica")])
def test_initialisations_that_leave_the_base_alone(start, adapt, distance):
    assert distance(*adapt(init_lora_weights=start)) <= 1e-4


@pytest.mark.parametrize("outtype", ["f16", slow("bf16"), slow("q8_0")])
def test_joined_pairs_have_the_type_that_was_asked_for(outtype, make_qwen, convert, convert_lora, tmp_path):
    base, _ = make_qwen(quant="none", prefix="none", mtp="undeclared")
    adapted = reported.trained_lora(reference(base), target_modules=["in_proj_qkv", "in_proj_z"])
    adapted.save_pretrained(tmp_path / "adapter")
    lora = convert_lora(tmp_path / "adapter", base=base, outtype=outtype).path
    assert {kind for kind, *_ in tensor_bytes(lora).values()} == {outtype.upper()}
    assert mean_kl(convert(base).path, adapted.eval(), lora=lora) <= (1e-4 if outtype == "f16" else 0.02)


def test_a_new_template_or_stop_token_takes_a_merge(adapt, convert, convert_lora):
    base, adapter = adapt()
    reported.write_small_tokenizer(adapter)
    assert not convert_lora(adapter, base=base).warnings
    (adapter / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    with pytest.raises(portkit.InputError, match=r"has a stop token \(<\|endoftext.*Merge it"):
        convert_lora(adapter, base=base)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    with pytest.raises(portkit.InputError, match="chat template and a stop token"):
        convert_lora(adapter, base=base)
    merged = convert(base, merge_lora=adapter).path
    assert metadata(merged)["tokenizer.chat_template"].endswith("!") and 0 in runtime_stops(merged)


def test_an_alora_is_proven_as_switched_on_and_is_never_merged(adapt, convert, convert_lora):
    base, adapter = adapt(alora_invocation_tokens=[7, 8])
    plain, lora = convert(base).path, convert_lora(adapter, base=base).path
    assert metadata(lora)["adapter.alora.invocation_tokens"] == [7, 8]
    assert portkit.verify(plain, source=base, lora=lora, adapter=adapter, strict=True).passed
    with pytest.raises(portkit.InputError, match=r"aLoRA.*convert-lora"):
        convert(base, merge_lora=adapter)
    edit_json(adapter / "adapter_config.json", alora_invocation_tokens=[7, 9])
    assert failed(portkit.verify(plain, source=base, lora=lora, adapter=adapter)) == {"adapter"}
