import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from tokenizers import Tokenizer, pre_tokenizers

import portkit
from portkit.patching import Ours, Patch, always
from portkit.patching.registry import all_patches, nesting_order
from tests.inputs import nemotron, reported
from tests.support import edit_json, edit_weights, metadata

# A wrapper is loaded in the worker too, just before the patches are installed there.
SHUFFLING = """
import dataclasses, random
from portkit.patching import registry, state
from portkit.system.worker import server

def shuffled(patches):
    names = list(patches)[::-1]
    if {seed}:
        random.Random({seed}).shuffle(names)
    loosened = {{name: dataclasses.replace(patches[name], after=()) for name in {loose}}}
    return registry.nesting_order({{name: patches[name] for name in names}} | loosened)

if server._parent:
    state.nesting_order = shuffled
PATCHES = ()
"""
REVERSED = 0


def order(**after):
    patches = {name: Patch(name=name, status=Ours(), applies=always, hooks={}, after=after[name]) for name in after}
    return "".join(patch.name for patch in nesting_order(patches))


def test_after_comes_first_and_the_given_order_breaks_ties():
    assert order(a=(), b=(), c=()) == "abc"
    assert order(a=["c"], b=(), c=(), d=()) == "bcad"


def test_after_takes_a_patch_or_a_name_alone_or_in_a_list():
    patch = Patch(name="zz", status=Ours(), applies=always, hooks={})
    assert {order(a=after, zz=()) for after in (patch, [patch], "zz", ("zz",))} == {"zza"}


def test_the_built_in_patches_nest_by_name_as_old_locks_expect():
    names = [patch.name for patch in nesting_order(all_patches()) if patch.name != "causal_reranker"]  # no lock has it
    assert names == sorted(names)


def wrapper_with(folder, **after):
    lines = [
        f"Patch(name={name!r}, status=Ours(), applies=lambda _: {name != 'idle'}, after={after[name]!r}, "
        f"hooks=editing_metadata(lambda m: m.update({{'general.author': {name!r}}})))"
        for name in after
    ]
    (folder / "convert_wrapper.py").write_text(f"from portkit.patching import *\nPATCHES = ({', '.join(lines)},)\n")
    return dict(wrapper=folder / "convert_wrapper.py", outfile=str(folder / "m.gguf"))


def test_after_holds_across_a_patch_that_is_not_selected_and_does_not_reach_the_report(good, tmp_path):
    options = wrapper_with(tmp_path, a=["idle"], b=[], idle=["b"])
    result = portkit.convert(good, **options)
    assert metadata(result.path)["general.author"] == "a" and result.patches[-2:] == ("a", "b")


@pytest.mark.parametrize(
    ("after", "words"),
    [
        ({"a": ["rope_bass"]}, r"a comes after rope_bass.*Did you mean rope_base\?"),
        ({"a": ["qq"]}, "a comes after qq.*take it out of after="),
        ({"a": ["b"], "b": ["c"], "c": ["a"]}, "circle: a after b after c after a. Take one out"),
    ],
)
def test_an_unknown_name_or_a_circle_is_refused(after, words, good, tmp_path):
    with pytest.raises(portkit.InputError, match=words):
        portkit.convert(good, **wrapper_with(tmp_path, **after))


def add_metadata_trouble(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/rag.jinja").write_text("{{ x }}")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 500]}')


def gemma(folder, good):
    tokenizer, _ = reported.sentencepiece_tokenizer()
    model = reported.tiny_gemma(tf.Gemma2Config, rope_parameters={"rope_type": "default", "rope_theta": 5e4})
    tokenizer.add_tokens(["<beyond>"])
    reported.save(folder, model, tokenizer)
    add_metadata_trouble(folder)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    weights = {f"_orig_mod.{name}": tensor for name, tensor in weights.items()}
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (folder / "model.safetensors").unlink()
    return {"chat_templates", "legacy_pickle", "rope_base", "tied_head", "tokenizer_stops", "wrapper_prefixes"}


def llama(folder, good):
    reported.save(folder, reported.tiny(vocab_size=2000), reported.sentencepiece_tokenizer()[0])
    add_metadata_trouble(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer.json", post_processor=None)
    edit_json(folder / "tokenizer_config.json", drop=["add_bos_token", "add_prefix_space"])
    scale = {"model.layers.0.self_attn.k_scale": torch.tensor(0.5)}
    edit_weights(folder / "model.safetensors", lambda tensors: tensors | scale)
    return {"kv_cache_scales", "tokenizer_bos", "tokenizer_sentencepiece", "tokenizer_space_prefix", "tokenizer_stops"}


def nemotron_h(folder, good):
    nemotron.make(folder, "dense", good, attention_head_dim=64, layer_norm_epsilon=0.25, vocab_size=1027)
    add_metadata_trouble(folder)
    return {"embedding_rows", *(f"nemotron_h_{name}" for name in ("dense", "epsilon", "head_size", "layer_kinds"))}


def gpt2_adapter(folder, good):
    model = tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=64, n_layer=1, n_head=4, vocab_size=1024, eos_token_id=2))
    reported.save_adapter(folder, model, target_modules=["c_attn"], use_rslora=True, fan_in_fan_out=True)
    return {"lora_alpha", "lora_conv1d"}


def experts_adapter(folder, good):
    options = {"target_modules": ["v_proj"], "target_parameters": ["mixer.experts.up_proj"], "use_rslora": True}
    nemotron.make_adapter(folder / "adapter", nemotron.make(folder / "base", "moe", good), **options)
    return {"lora_alpha", "lora_experts"}


@pytest.mark.parametrize(
    ("build", "bound"),
    [
        (gemma, "rope_base"),
        (llama, "tokenizer_stops"),
        (nemotron_h, None),
        (gpt2_adapter, "lora_conv1d"),
        (experts_adapter, "lora_experts"),
    ],
)
@pytest.mark.sweep
def test_no_order_that_after_allows_reaches_the_bytes(build, bound, good, tmp_path):
    folder, wrapper = tmp_path / "input", tmp_path / "convert_wrapper.py"
    torch.manual_seed(0)
    expected = build(folder, good)

    def convert(seed=None, loose=()):
        wrapper.write_text("PATCHES = ()" if seed is None else SHUFFLING.format(seed=seed, loose=loose))
        options = dict(wrapper=wrapper, outtype="f32", outfile=str(tmp_path / f"{seed}-{len(loose)}.gguf"))
        if (folder / "adapter").exists():
            return portkit.convert_lora(folder / "adapter", base=folder / "base", verify=False, **options)
        return portkit.convert(folder, verify=False, **options)

    usual = convert()
    assert set(usual.patches) >= expected
    for seed in (REVERSED, 1, 2):
        assert ((shuffled := convert(seed)).sha256, shuffled.patches) == (usual.sha256, usual.patches), seed
    if bound:  # without its `after`, the same input shows a difference
        try:
            loosened = convert(REVERSED, loose=[bound]).sha256
        except portkit.PortkitError:
            loosened = None
        assert loosened != usual.sha256
