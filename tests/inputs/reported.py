"""Small seeded checkpoints that rebuild kinds of trouble which people meet when converting to GGUF.

A case writes either model/, or base/ and adapter/. Where transformers can't load model/ as intended, reference/ holds
the healthy checkpoint that a right conversion must match.
"""

import hashlib
import io
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import peft
import sentencepiece
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support import SMOL, edit_json, published

# The wide initializer makes predictions peaked, so a wrong weight shows in the KL divergence.
TINY = dict(
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=512,
    initializer_range=0.15,
)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TURN_TOKENS = ["<turn>", "</turn>"]
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


# ---------------------------------------------------------------- building blocks


def prose():
    """English lines that ship with Python; only used to train toy tokenizers."""
    return [line.strip() for key in sorted(topics) for line in topics[key].splitlines() if line.strip()][:4000]


@cache
def trained_bpe():
    """Byte-level, with 1024 tokens: a real tokenizer's 49152 would make every test several times slower."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(prose(), trainer)
    return tokenizer.to_str()


def write_small_tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(trained_bpe(), "utf-8")
    added = {str(token.pop("id")): token for token in json.loads(trained_bpe())["added_tokens"]}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": added,
        "chat_template": "{% for m in messages %}{{ m.content }}\n{% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    return folder


def smol_tokenizer():
    return tf.AutoTokenizer.from_pretrained(published(SMOL))


def sentencepiece_tokenizer(tokenizer_class=tf.LlamaTokenizerFast, dummy_prefix=True):
    """A 2000-piece tokenizer of the Llama 2 / Mistral / Gemma sort, and its tokenizer.model."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose()),
        model_writer=proto,
        model_type="bpe",
        vocab_size=2000,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=dummy_prefix,
        pad_id=3,
        num_threads=1,
        minloglevel=2,
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(proto.getvalue())
        tokenizer = tokenizer_class.from_pretrained(
            folder,
            bos_token="<s>",
            eos_token="</s>",
            unk_token="<unk>",
            pad_token="<pad>",
            mask_token=None,
            add_bos_token=True,
        )
    return tokenizer, proto.getvalue()


def tiny(config_class=tf.LlamaConfig, **overrides):
    settings = dict(
        TINY,
        vocab_size=1024,
        num_key_value_heads=2,
        head_dim=16,
        bos_token_id=1,
        eos_token_id=2,
        tie_word_embeddings=False,
    )
    return tf.AutoModelForCausalLM.from_config(config_class(**{**settings, **overrides}))


def tiny_gemma(config_class, **overrides):
    settings = dict(vocab_size=2000, pad_token_id=3, query_pre_attn_scalar=16, tie_word_embeddings=True)
    return tiny(config_class, **{**settings, **overrides})


def save(folder, model, tokenizer=None, **options):
    """Save a model with `tokenizer`, or else with the small trained one."""
    model.save_pretrained(folder, **options)
    if tokenizer is None:
        write_small_tokenizer(folder)
    else:
        tokenizer.save_pretrained(folder)
    return folder


def with_reference(out, model):
    """Save `model` twice; return the copy to spoil and its tensors."""
    save(out / "reference", model)
    folder = save(out / "model", model)
    return folder, {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}


def write_weights(folder, tensors):
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def trained_lora(model, **options):
    """Wrap `model` in a LoRA and move every trainable weight, as training would."""
    settings = dict(r=16, lora_alpha=16, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
    wrapped = peft.get_peft_model(model, peft.LoraConfig(**{**settings, **options}))
    with torch.no_grad():
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter += 0.04 * torch.randn_like(parameter)
    return wrapped


def save_adapter(out, model, tokenizer=None, **options):
    save(out / "base", model, tokenizer)
    trained_lora(model, **options).save_pretrained(out / "adapter")


# ---------------------------------------------------------------- controls and published models


@case
def llama_ok(out):
    """Control: a healthy tiny Llama."""
    save(out / "model", tiny())


@case
def spm_ok(out):
    """Control: a tiny Llama that still has its tokenizer.model."""
    tokenizer, proto = sentencepiece_tokenizer()
    (save(out / "model", tiny(vocab_size=2000), tokenizer) / "tokenizer.model").write_bytes(proto)


@case
def gemma2_ok(out):
    """Control: a tiny Gemma 2 that still has its tokenizer.model."""
    tokenizer, proto = sentencepiece_tokenizer(tf.GemmaTokenizer, dummy_prefix=False)
    (save(out / "model", tiny_gemma(tf.Gemma2Config), tokenizer) / "tokenizer.model").write_bytes(proto)


@case
def lora_ok(out):
    """Control: a plain LoRA on every projection."""
    save_adapter(out, tiny())


# ---------------------------------------------------------------- tokenizers


@case
def bpe_resaved(out):
    """SmolLM2's tokenizer loaded and saved again; the chat template moves to its own file."""
    save(out / "model", tiny(vocab_size=49152), smol_tokenizer())


@case
def bpe_added_emoji(out):
    """One ordinary token added and the embeddings resized; the splitting rules are unchanged."""
    tokenizer = smol_tokenizer()
    tokenizer.add_tokens(["\N{ROCKET}"])
    save(out / "model", tiny(vocab_size=len(tokenizer)), tokenizer)


@case
def bpe_pad_not_resized(out):
    """A pad token added to the tokenizer, with no embedding row for it."""
    tokenizer = smol_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<|filler|>"})
    save(out / "model", tiny(vocab_size=49152), tokenizer)


@case
def bpe_adds_bos(out):
    """A tokenizer set to put BOS first, on a Llama whose vocabulary has 49152 entries."""
    tokenizer = smol_tokenizer()
    tokenizer.add_bos_token = True
    save(out / "model", tiny(vocab_size=49152), tokenizer)


@case
def spm_json_only(out):
    """A SentencePiece Llama as save_pretrained leaves it: tokenizer.json, no tokenizer.model."""
    save(out / "model", tiny(vocab_size=2000), sentencepiece_tokenizer()[0])


@case
def gemma3_json_only(out):
    """A Gemma 3 with tokenizer.json and no tokenizer.model."""
    save(out / "model", tiny_gemma(tf.Gemma3TextConfig), sentencepiece_tokenizer(tf.GemmaTokenizer, False)[0])


@case
def spm_added_tokens(out):
    """Chat markers added to a SentencePiece model, then the base's tokenizer.model copied back."""
    tokenizer, proto = sentencepiece_tokenizer()
    tokenizer.add_tokens(TURN_TOKENS, special_tokens=True)
    (save(out / "model", tiny(vocab_size=len(tokenizer)), tokenizer) / "tokenizer.model").write_bytes(proto)


@case
def eos_list(out):
    """Generation stops at either of two tokens; the second is one the fine-tune added."""
    tokenizer = smol_tokenizer()
    tokenizer.add_tokens(TURN_TOKENS, special_tokens=True)
    stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(TURN_TOKENS[1])]
    save(out / "model", tiny(vocab_size=len(tokenizer), eos_token_id=stops), tokenizer)


@case
def pad_id_negative(out):
    """config.json uses -1 for "no pad token"."""
    edit_json(save(out / "model", tiny()) / "config.json", pad_token_id=-1)


# ---------------------------------------------------------------- configs and tensors


@case
def neox_resaved(out):
    """A GPT-NeoX written by transformers 5, which keeps rotary settings in rope_parameters."""
    config = tf.GPTNeoXConfig(**TINY, vocab_size=1024, bos_token_id=1, eos_token_id=2, rotary_pct=0.5)
    save(out / "model", tf.GPTNeoXForCausalLM(config))


@case
def llama_gelu(out):
    """A Llama whose config asks for an activation other than SiLU."""
    save(out / "model", tiny(hidden_act="gelu"))


@case
def compiled_prefix(out):
    """The state dict of a torch.compile wrapper."""
    folder, tensors = with_reference(out, tiny())
    write_weights(folder, {"_orig_mod." + k: v for k, v in tensors.items()})


@case
def peft_unmerged(out):
    """A whole PEFT-wrapped model saved without merge_and_unload()."""
    model = tiny()
    folder = save(out / "model", model)
    wrapped = trained_lora(model)
    write_weights(folder, wrapped.base_model.model.state_dict())
    save(out / "reference", wrapped.merge_and_unload())


@case
def untied_head_missing(out):
    """Untied embeddings, but the checkpoint has no lm_head."""
    folder, tensors = with_reference(out, tiny())
    del tensors["lm_head.weight"]
    write_weights(folder, tensors)


@case
def gemma2_untied_head(out):
    """A Gemma 2 fine-tune with an output head of its own."""
    tokenizer, proto = sentencepiece_tokenizer(tf.GemmaTokenizer, dummy_prefix=False)
    model = tiny_gemma(tf.Gemma2Config, tie_word_embeddings=False)
    head = model.lm_head.weight.data
    head.copy_(model.get_input_embeddings().weight.data + 0.04 * torch.randn_like(head))
    (save(out / "model", model, tokenizer) / "tokenizer.model").write_bytes(proto)


@case
def bnb_int8(out):
    """The bitsandbytes 8-bit layout (int8 rows, one scale each), written by hand."""
    folder, tensors = with_reference(out, tiny())
    plain = dict(tensors)
    for name in [n for n in tensors if n.endswith("_proj.weight")]:
        scale = tensors[name].abs().amax(dim=1)
        tensors[name] = (tensors[name] * 127 / scale[:, None]).round().to(torch.int8)
        tensors[name.removesuffix("weight") + "SCB"] = scale
        plain[name] = tensors[name] * scale[:, None] / 127
    write_weights(folder, tensors)
    write_weights(out / "reference", plain)
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})


@case
def gptq_int4(out):
    """The GPTQ 4-bit layout (symmetric, groups of 32), written by hand."""

    def pack(nibbles):  # eight rows into one int32 row
        grouped = nibbles.to(torch.int64).reshape(-1, 8, nibbles.shape[1])
        return (grouped << (4 * torch.arange(8))[None, :, None]).sum(dim=1).to(torch.int32)

    folder, tensors = with_reference(out, tiny())
    plain = dict(tensors)
    for name in [n for n in tensors if n.endswith("_proj.weight")]:
        weight, stem = tensors.pop(name).T, name.removesuffix("weight")
        group = torch.arange(weight.shape[0]) // 32
        scales = (weight.reshape(-1, 32, weight.shape[1]).abs().amax(dim=1) / 7).half()
        levels = (weight / scales[group]).round().clamp(-8, 7)
        tensors.update(
            {
                stem + "qweight": pack(levels + 8),
                stem + "scales": scales,
                stem + "g_idx": group.int(),
                stem + "qzeros": pack(torch.full(scales.T.shape, 7)).T,
            }
        )
        plain[name] = (levels * scales[group]).T
    write_weights(folder, tensors)
    write_weights(out / "reference", plain)
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})


@case
def f16_overflow(out):
    """A bf16 model with one weight beyond float16's range. Convert with --outtype f16."""
    model = tiny()
    mlp = model.model.layers[0].mlp
    mlp.down_proj.weight.data[0, 0] = 1e5
    mlp.up_proj.weight.data[0] *= 1e-4  # keeps the activations ordinary
    save(out / "model", model.to(torch.bfloat16))


# ---------------------------------------------------------------- folders


@case
def lfs_pointer(out):
    """A clone made without Git LFS."""
    weights = save(out / "model", tiny()) / "model.safetensors"
    data = weights.read_bytes()
    weights.write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{hashlib.sha256(data).hexdigest()}\nsize {len(data)}\n"
    )


@case
def cut_download(out):
    """A download that stopped at nine tenths."""
    weights = save(out / "model", tiny()) / "model.safetensors"
    data = weights.read_bytes()
    weights.write_bytes(data[: len(data) * 9 // 10])


@case
def adapter_beside_weights(out):
    """Base weights and an unmerged adapter in one folder; transformers applies the adapter."""
    model = tiny()
    save(out / "model", model)
    trained_lora(model).save_pretrained(out / "model")


@case
def stale_shards(out):
    """New single-file weights copied over an older, sharded save."""
    folder = save(out / "model", tiny(), max_shard_size="300KB")
    shutil.copyfile(save(out / "reference", tiny()) / "model.safetensors", folder / "model.safetensors")


@case
def stale_index(out):
    """save_pretrained run twice into one folder: first sharded, then as one file."""
    save(out / "model", tiny(), max_shard_size="300KB")
    save(out / "model", tiny())


@case
def consolidated_beside(out):
    """A consolidated.safetensors of the same weights beside model.safetensors."""
    folder = save(out / "model", tiny())
    shutil.copyfile(folder / "model.safetensors", folder / "consolidated.safetensors")


# ---------------------------------------------------------------- adapters


@case
def lora_rslora(out):
    """Rank-stabilised LoRA: the scale is alpha / sqrt(r)."""
    save_adapter(out, tiny(), use_rslora=True)


@case
def lora_rank_pattern(out):
    """Some modules have their own rank."""
    save_adapter(out, tiny(), rank_pattern={"v_proj": 4, "down_proj": 32})


@case
def lora_pissa(out):
    """PiSSA: the adapter belongs on a base with its top singular vectors taken out."""
    save_adapter(out, tiny(), init_lora_weights="pissa")


@case
def lora_dora(out):
    """DoRA: a magnitude vector beside each pair."""
    save_adapter(out, tiny(), use_dora=True)


@case
def lora_saved_head(out):
    """modules_to_save holds the embeddings and the head."""
    save_adapter(out, tiny(), modules_to_save=["embed_tokens", "lm_head"])


@case
def lora_embedding(out):
    """LoRA on the embeddings and on an untied head."""
    save_adapter(out, tiny(), target_modules=["embed_tokens", "lm_head", "v_proj"])


@case
def lora_tied_head(out):
    """LoRA on the head of a model with tied embeddings."""
    save_adapter(out, tiny(tie_word_embeddings=True), target_modules=["lm_head", "v_proj"])


@case
def lora_fused_qkv(out):
    """LoRA on GPT-NeoX's fused query_key_value, PEFT's default target there."""
    config = tf.GPTNeoXConfig(**TINY, vocab_size=1024, bos_token_id=1, eos_token_id=2)
    save_adapter(out, tf.GPTNeoXForCausalLM(config), target_modules=None)


def build(name, out):
    torch.manual_seed(0)
    CASES[name](out)
    return out
