"""The plain command writes a proven file or none. With --no-verify, it still refuses what it can see."""

import json

import pytest
import torch
import transformers as tf
from sentencepiece import SentencePieceNormalizer, sentencepiece_model_pb2
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors

import portkit
from portkit.atlas import miniature_check
from tests.inputs import families, kinds, reported
from tests.support import PYTHIA, SMOL, edit_json, edit_weights, failed, mean_kl, published, slow, tensor

GAINED = """import transformers
class {name}(transformers.{stock}):
    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda module, ids, rows: rows * {gain})
"""


@pytest.fixture
def plain(tmp_path):
    return lambda folder, **options: portkit.convert(
        folder, **dict(outtype="f32", outfile=tmp_path / "out/m.gguf") | options
    )


@pytest.fixture
def unbuilt(plain, monkeypatch):
    def convert(folder, **options):
        with monkeypatch.context() as patched:
            patched.setattr(miniature_check, "built_runtime", lambda _: None)
            return plain(folder, verify=False, **options)

    return convert


def refused(convert, folder, words, **options):
    with pytest.raises(portkit.PortkitError, match=words):
        convert(folder, **options)
    assert not list(folder.parent.glob("out/*"))


def with_code(folder, gain, file="modeling_own", name="LlamaForCausalLM", stock="LlamaForCausalLM"):
    (folder / f"{file}.py").write_text(GAINED.format(name=name, stock=stock, gain=gain))
    edit_json(folder / "config.json", architectures=[name], auto_map={"AutoModelForCausalLM": f"{file}.{name}"})
    return folder


def test_the_last_line_and_the_manifest_say_whether_it_is_proven(good, run, tmp_path):
    for flags, last, verdict in (([], "PASSED.", "proven"), (["--no-verify"], "unproven.", "unproven")):
        done = run("convert", good, "-o", tmp_path / "m.gguf", *flags)
        assert done.code == 0 and last in done.out.splitlines()[-1]
        assert json.loads((tmp_path / "m.gguf.manifest.json").read_text())["verdict"] == verdict
    assert run("convert", good, "-o", tmp_path / "m.gguf", "--no-verify", "--strict").code == 2


def test_a_release_without_the_proof_says_so_on_its_card(good, run, tmp_path):
    done = run("release", good, "--types", "q8_0", "--outdir", tmp_path, "--no-verify")
    card = (tmp_path / "README.md").read_text()
    assert done.code == 0 and done.out.rstrip().endswith("unproven.")
    assert "not all proven" in card and "--no-verify" in card and "each compared" not in card


def test_a_part_of_a_model_takes_the_flag_and_a_vocabulary_is_compared(llama, plain):
    refused(plain, llama, "--bigendian.*--no-verify", upstream_args=["--bigendian"])
    assert plain(llama, upstream_args=["--vocab-only"]).report["tokens"].status == "passed"


def test_own_code_under_a_known_name_is_refused_or_is_the_reference(llama, good_gguf, plain, unbuilt, run):
    with_code(llama, 4.0)
    for convert in (plain, unbuilt):
        refused(convert, llama, "auto_map.*modeling_own.*--trust-remote-code")
    done = run("verify", good_gguf, "--source", llama)
    assert done.code == 1 and "NOT PROVEN" in done.out and "--trust-remote-code" in done.out
    refused(plain, llama, "not the same model", trust_remote_code=True)
    twin = plain(with_code(llama, 1.0, "modeling_twin"), trust_remote_code=True)
    assert "own modeling_twin" in twin.manifest.checks["code"].reason
    edit_json(llama / "config.json", auto_map={"AutoModel": "modeling_own.Body"})
    with pytest.raises(portkit.InputError, match=r"modeling_own\.Body"):
        plain(llama, overwrite=True)


def test_an_adopted_family_goes_by_transformers_class_and_says_so(make_nemotron, plain):
    folder = make_nemotron("dense")
    (folder / "modeling_nemotron_h.py").write_text("import a_gpu_kernel_that_is_not_here")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_mine.NemotronHForCausalLM"})
    refused(plain, folder, "--trust-remote-code")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"})
    for trusted in (False, True):
        manifest = plain(folder, trust_remote_code=trusted, overwrite=True).manifest
        assert manifest.verdict == "proven" and "transformers' class stands for it" in manifest.checks["code"].reason


def test_a_class_that_transformers_lacks_needs_its_code_or_the_flag(llama, plain):
    edit_json(llama / "config.json", architectures=["VLlama3ForCausalLM"])
    refused(plain, llama, "nothing to compare with.*--no-verify")
    refused(plain, with_code(llama, 1.0, name="VLlama3ForCausalLM"), "--trust-remote-code.*--no-verify")
    assert plain(llama, verify=False).manifest.verdict == "unproven"
    assert plain(llama, trust_remote_code=True).manifest.verdict == "proven"


def test_a_decoder_that_was_saved_without_its_tied_head_is_proven(plain, tmp_path):
    folder = reported.save(tmp_path / "model", reported.tiny(tie_word_embeddings=True).model)
    assert plain(folder).report["logits"].figures["mean_kl"] < 1e-6


def test_another_model_type_switches_no_check_off(llama, plain, unbuilt):
    edit_json(llama / "config.json", model_type="my_llama", hidden_act="gelu")
    for convert in (plain, unbuilt):
        refused(convert, llama, "hidden_act")
    edit_json(llama / "config.json", hidden_act="silu")
    assert plain(llama, outfile=llama.parent / "right.gguf").report["logits"].figures["mean_kl"] < 1e-6
    edit_weights(llama / "model.safetensors", lambda stored: {k: v for k, v in stored.items() if "lm_head" not in k})
    refused(plain, llama, "lm_head")


@pytest.mark.parametrize(
    ("family", "settings", "weights"),
    [
        ("olmoe", dict(num_key_value_heads=4, clip_qkv=30.0), "v_proj"),
        slow("gpt_oss", dict(swiglu_limit=30.0, rope_parameters=dict(rope_type="default", rope_theta=1e4)), "gate_up"),
    ],
)
def test_a_clamp_that_only_large_activations_reach_is_refused(family, settings, weights, plain, unbuilt, tmp_path):
    model = families.build(folder := tmp_path / "model", family, **settings)
    with torch.no_grad():
        for each in (value for name, value in model.named_parameters() if weights in name):
            each *= 40
    model.save_pretrained(folder)
    for convert in (plain, unbuilt):
        refused(convert, folder, "clip_qkv = 30|swiglu_limit = 30")
    forced = unbuilt(folder, skip_checks=["settings"])
    assert mean_kl(forced.path, model, expand=True) > 1e-3


@pytest.mark.parametrize(
    ("family", "usual", "changed"),
    [
        ("granite_swa", {}, dict(layer_rope_theta=[1e4, 50.0])),
        slow("afmoe", dict(num_hidden_layers=4, mup_enabled=True), dict(global_attn_every_n_layers=2)),
        slow("minimax_m2", None, dict(head_dim=32)),
    ],
)
def test_without_a_runtime_a_setting_with_unknown_right_values_is_refused(family, usual, changed, unbuilt, tmp_path):
    families.build(folder := tmp_path / "model", family, **(usual or {}), **changed)
    refused(unbuilt, folder, f"{next(iter(changed))} = .* has not been tried")
    if usual is not None:
        model = families.build(folder, family, **usual)
        assert mean_kl(unbuilt(folder).path, model) < 1e-4


def test_without_a_runtime_an_embedder_is_held_to_its_familys_settings(unbuilt, tmp_path):
    folder = reported.save(tmp_path / "model", reported.tiny(tf.Qwen3Config, attention_bias=True).model)
    refused(unbuilt, kinds.with_modules(folder, "lasttoken"), "attention_bias = true")


def test_a_prompt_that_is_left_out_of_the_pooling_is_refused(unbuilt, tmp_path):
    kinds.bert(folder := tmp_path / "model")
    edit_json(kinds.with_modules(folder, "mean_tokens") / "1_Pooling/config.json", include_prompt=False)
    refused(unbuilt, folder, "include_prompt")


def with_step(folder, part, step):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sequence = {"normalizer": normalizers, "pre_tokenizer": pre_tokenizers}[part].Sequence
    setattr(tokenizer, part, sequence([step, *filter(lambda each: each is not None, [getattr(tokenizer, part)])]))
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture
def pieces(tmp_path):
    return reported.save(tmp_path / "model", reported.tiny(vocab_size=2000), reported.sentencepiece_tokenizer()[0])


@pytest.mark.parametrize(
    ("model", "part", "step"),
    [
        ("pieces", "normalizer", normalizers.Lowercase()),
        slow("pieces", "normalizer", normalizers.NFKC()),
        slow("pieces", "pre_tokenizer", pre_tokenizers.Punctuation()),
        ("llama", "normalizer", normalizers.Replace("fox", "cat")),
        slow("llama", "normalizer", normalizers.Strip()),
    ],
)
def test_a_tokenizer_step_that_llama_cpp_lacks_is_refused_and_no_limit_hides_it(model, part, step, request, unbuilt):
    gguf = unbuilt(folder := request.getfixturevalue(model), outfile=folder.parent / "before.gguf").path
    with_step(folder, part, step)
    refused(unbuilt, folder, type(step).__name__)
    assert "tokens" in failed(portkit.verify(gguf, source=folder))


def test_wordpieces_limit_hides_no_other_step(unbuilt, tmp_path):
    kinds.bert(folder := tmp_path / "model")
    gguf = unbuilt(folder).path
    with_step(folder, "normalizer", normalizers.Replace("fox", "cat"))
    assert "tokens" in failed(portkit.verify(gguf, source=folder))


def test_five_stop_tokens_or_two_start_tokens_are_refused(llama, plain, unbuilt):
    edit_json(llama / "generation_config.json", eos_token_id=[2, 100, 101, 102, 103])
    refused(unbuilt, llama, "three stop tokens.*id 102.*id 103")
    edit_json(llama / "generation_config.json", eos_token_id=2)
    tokenizer, special = Tokenizer.from_file(str(llama / "tokenizer.json")), [("<|im_start|>", 1), ("<|endoftext|>", 0)]
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> <|endoftext|> $A", special_tokens=special)
    tokenizer.save(str(llama / "tokenizer.json"))
    refused(unbuilt, llama, r"ids \[1, 0\]")
    check = plain(llama, skip_checks=["tokenizer"]).report["tokens"]
    assert check.status == "limited" and "[1, 0]" in check.detail


def test_a_vocabulary_without_tokenizer_json_is_compared_with_transformers(plain, tmp_path):
    tokenizer, proto = reported.sentencepiece_tokenizer()
    folder = reported.save(tmp_path / "model", reported.tiny(vocab_size=2000), tokenizer)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(proto)
    edit_json(folder / "tokenizer_config.json", drop=["add_bos_token"])
    assert (result := plain(folder)).report["tokens"].figures["probe_tokens"] > 500
    model = sentencepiece_model_pb2.ModelProto.FromString(proto)
    folding = SentencePieceNormalizer(rule_name="nmt_nfkc_cf").serialized_model_proto()
    model.normalizer_spec.precompiled_charsmap = type(model).FromString(folding).normalizer_spec.precompiled_charsmap
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    assert "tokens" in failed(portkit.verify(result.path, source=folder))


def test_a_template_that_llama_cpp_cannot_render_is_refused(llama, plain):
    edit_json(llama / "tokenizer_config.json", chat_template="{{ messages[0].content | wordwrap(9) }}")
    refused(plain, llama, "can't render the template.*wordwrap")


def test_a_ternary_type_is_only_for_ternary_weights(plain, unbuilt, tmp_path):
    model = reported.tiny(hidden_size=256, intermediate_size=256, head_dim=64, initializer_range=0.05)
    refused(unbuilt, folder := reported.save(tmp_path / "model", model), "tq2_0 holds only", outtype="tq2_0")
    for weight in (value for name, value in model.named_parameters() if "_proj" in name):
        weight.data = (weight / 0.05).round().clamp(-1, 1) / 16
    assert plain(reported.save(folder, model), outtype="tq2_0").report["logits"].figures["mean_kl"] < 0.01


@pytest.mark.sweep
def test_a_file_that_quantizing_made_useless_is_refused(plain, tmp_path):
    options = dict(outtype="tq2_0", skip_checks=["ternary"])
    with pytest.raises(portkit.ConversionError, match=r"useless.*--max-kl"):
        plain(published(PYTHIA), **options)
    assert plain(published(PYTHIA), max_kl=100, **options).report["logits"].figures["mean_kl"] > 3


@pytest.mark.sweep
def test_an_oracle_proves_a_quantized_file_only_by_the_locks_hashes(convert, spoil, run):
    def swap_heads(reader):
        rows = tensor(reader, "blk.12.attn_q.weight")
        rows[:128] = rows[:128].reshape(2, 64, -1)[::-1].reshape(128, -1).copy()

    gguf = convert(port := "smollm2_135m_instruct", outtype=None).path
    assert run("verify", gguf, "--port", port).code == 0
    done = run("verify", spoil(gguf, swap_heads), "--port", port)
    assert done.code == 1 and "blk.12.attn_q.weight" in done.out
    done = run("verify", convert(published(SMOL), outtype="q4_0").path, "--port", port)
    assert done.code == 1 and "NOT PROVEN" in done.out and "--source" in done.out
