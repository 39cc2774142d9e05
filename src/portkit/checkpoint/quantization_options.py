"""Lists the keys of quantization_config for each method, from the source of the libraries that write it.

A decoder follows a key, or the key is harmless: it doesn't change what the stored values mean. Any other key is refused
unless it is null, false or empty.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from portkit.checkpoint.compressed import unsupported_features


@dataclass(frozen=True)
class Keys:
    followed: str  # separated by spaces
    harmless: str


# Who wrote the checkpoint; which modules are quantized, as the tensors show too; and how activations and the KV cache
# are quantized at inference time, which llama.cpp does in its own way.
ALWAYS_HARMLESS = """
    quant_method method producer provider meta transformers_version backend dequantize
    ignore ignored_layers exclude exclude_modules modules_to_not_convert modules_to_convert lm_head
    activation activation_scheme activation_scale_ub act_per_tensor kv_cache_scheme kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported attention_input_activations
    export
"""
# AutoRound's tuning and activations. It keeps these keys when it exports to another method's format.
AUTO_ROUND = """
    autoround_version amp batch_size train_bs dataset iters lr minmax_lr nsamples n_samples nblocks n_blocks seqlen
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input gradient_accumulate_steps
    low_gpu_mem_usage model_free scale_dtype block_name_to_quantize to_quant_block_names quant_block_list regex_config
    supported_types sym act_bits act_data_type act_dynamic act_group_size act_sym static_kv_dtype
    static_kv_granularity static_attention_dtype static_attention_granularity
"""
# The calibration and the kernels of AutoGPTQ, GPTQModel and optimum.
GPTQ = """
    damp_percent damp_auto_increment true_sequential act_group_aware mse tokenizer pad_token_id model_seqlen
    max_input_length cache_block_outputs module_name_preceding_first_block modules_in_block_to_quantize
    model_name_or_path model_file_base_name pack_dtype use_cuda_fp16 use_exllama disable_exllama exllama_config
    pack_impl fallback failsafe hessian gptaq foem
"""
FP8 = Keys(
    "weight_block_size weight_scale_semantics scale_fmt expert_dtype store_dtype mxfp4_block_size moe_quant_format",
    f"""fmt bits group_size format checkpoint_format pack_dtype weight_scale_method weight_per_tensor packing_format
    is_checkpoint_fp8_serialized {AUTO_ROUND}""",
)
MODELOPT = Keys(
    "quant_algo quantized_layers config_groups group_size format",
    "has_zero_point pre_quant_scale",  # each comes with a tensor, which is refused
)
BITSANDBYTES = Keys(
    "",  # each weight's quant_state has the settings
    """load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
    bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
    llm_int8_skip_modules llm_int8_threshold""",
)
METHODS: dict[str | None, Keys] = {
    None: Keys(f"bits group_size mode {MODELOPT.followed}", BITSANDBYTES.harmless),  # MLX's, or an early config
    "auto-round": Keys("bits group_size packing_format extra_config", f"{AUTO_ROUND} fmt"),
    "awq": Keys(
        "bits group_size version format checkpoint_format dynamic extra_config",
        f"zero_point desc_act do_fuse fuse_max_seq_len modules_to_fuse {GPTQ} {AUTO_ROUND}",
    ),
    "bitnet": Keys("linear_class quantization_mode", "rms_norm_eps"),
    "bitsandbytes": BITSANDBYTES,
    "compressed-tensors": Keys(
        "config_groups format sparsity_config transform_config moe_quant_format",
        "version quantization_status global_compression_ratio run_compressed use_optimized_inference",
    ),
    "fbgemm_fp8": Keys("", ""),
    **dict.fromkeys(("fp8", "mxfp8", "bsgemm-moe"), FP8),
    "gptq": Keys(
        "bits group_size format checkpoint_format desc_act static_groups dynamic extra_config", f"{GPTQ} {AUTO_ROUND}"
    ),
    **dict.fromkeys(("modelopt", "modelopt_mixed"), MODELOPT),
    "mxfp4": Keys("", ""),
    "quark": Keys(
        "algo_config",
        """global_quant_config layer_quant_config layer_type_quant_config kv_cache_quant_config kv_cache_group
        kv_cache_post_rope min_kv_scale softmax_quant_spec quant_mode version log_severity_level""",
    ),
}
# Keys of any method that are followed only if the whole value matches: AutoRound's number format, and Quark's packing.
FOLLOWED_VALUES = {"data_type": r"int(\d*|_a?sym)|(mx_|nv_)?fp\d*\w*|b?float\d*|bf16", "pack_method": "reorder"}
PER_MODULE = ("dynamic", "extra_config")  # GPTQModel's and AutoRound's settings for the modules that differ


def module_settings(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the config, and a copy of it with each group of settings that it gives some modules."""
    tables = [table for key in PER_MODULE if isinstance(table := config.get(key), dict)]
    return [config, *(config | each for table in tables for each in table.values() if isinstance(each, dict))]


def unknown_options(config: dict[str, Any]) -> Iterator[str]:
    """Yield each option, as `key = value`, that may change what the stored values mean and that no decoder follows."""
    method = config.get("quant_method")
    known = {*ALWAYS_HARMLESS.split(), *METHODS[method].followed.split(), *METHODS[method].harmless.split()}
    for settings in module_settings(config):
        for key, value in settings.items():
            is_mlx_module = method is None and isinstance(value, (dict, bool))
            is_followed = key in FOLLOWED_VALUES and re.fullmatch(FOLLOWED_VALUES[key], str(value))
            if value and key not in known and not is_mlx_module and not is_followed:
                yield f"{key} = {json.dumps(value):.80}"
    if method == "compressed-tensors":
        yield from unsupported_features(config)
    if method == "quark" and (
        algorithm := re.search("rotation|quarot|svdquant", json.dumps(config.get("algo_config")))
    ):
        yield f"{algorithm[0]} in algo_config"
