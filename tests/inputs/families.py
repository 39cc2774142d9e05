"""Tiny random checkpoints of any family, as transformers saves them."""

import copy
import dataclasses

import tokenizers
import torch
import transformers as tf

from tests.inputs import reported

# Each applies wherever a family's config has the key.
SIZES = dict(
    reported.TINY, vocab_size=1024, num_key_value_heads=2, head_dim=16, bos_token_id=1, eos_token_id=2, pad_token_id=0,
    num_experts=8, num_local_experts=8, n_routed_experts=8, num_experts_per_tok=2, n_group=1, topk_group=1,
    moe_intermediate_size=32, shared_expert_intermediate_size=48, first_k_dense_replace=1, num_nextn_predict_layers=0,
    kv_lora_rank=32, q_lora_rank=48, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=16,
    mamba_n_heads=8, mamba_d_head=16, mamba_d_state=16, mamba_chunk_size=32, query_pre_attn_scalar=16,
    vocab_size_per_layer_input=2000,
)  # fmt: skip
# Some families' converters look these up.
NAMED = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|startoftext|>", "<|user|>", "<|observation|>", "[gMASK]"]
S, F = "sliding_attention", "full_attention"


def build(folder, family, **settings):
    """Returns the model."""
    torch.manual_seed(0)
    cls = tf.CONFIG_MAPPING[family]
    keys = {field.name for field in dataclasses.fields(cls)}
    sizes = {key if key in keys else cls.attribute_map.get(key): value for key, value in SIZES.items()}
    sizes, tokenizer = {key: sizes[key] for key in keys & sizes.keys()}, None
    if family.startswith("gemma"):
        sizes["vocab_size"], tokenizer = 2000, reported.sentencepiece_tokenizer(tf.GemmaTokenizer, False)[0]
    elif family in ("ernie4_5_moe", "phi3"):
        sizes["vocab_size"], tokenizer = 2000, reported.sentencepiece_tokenizer()[0]
    model = tf.AutoModelForCausalLM.from_config(cls(**copy.deepcopy(sizes | settings)), attn_implementation="eager")
    for tensor in model.state_dict().values():  # constant norms, biases and gates would hide a lost tensor
        if tensor.is_floating_point() and (tensor.ndim < 2 or tensor.min() == tensor.max()):
            tensor += 0.15 * torch.randn_like(tensor)
    reported.save(folder, model.eval(), tokenizer)
    if family in ("glm", "glm4_moe", "glm4_moe_lite", "param2moe", "solar_open"):
        write_tokenizer_with(folder, NAMED)
    return model


def write_tokenizer_with(folder, special):
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(reported.prose(), SIZES["vocab_size"], special_tokens=special, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    tf.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)


def bos(model):
    return 1 if model.config.vocab_size == 2000 else None
