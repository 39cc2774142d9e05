"""A tiny random Qwen3.5 checkpoint in OUT/model, and its float twin in OUT/twin.

model/ is laid out as published checkpoints are (bf16, NVFP4, FP8; wrapper prefix; nested config). twin/ is a text-only
fp32 checkpoint that holds exactly the values that model/ decodes to.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = torch.float8_e4m3fn
PREFIXES = {
    "model.language_model": "model.language_model.",
    "language_model": "language_model.model.",
    "none": "model.",
}
PROJECTIONS = r"^model\..*(_proj|in_proj_(qkv|z|a|b))$"


@dataclass
class Recipe:
    outdir: Path
    tokenizer: Path
    arch: str = "dense"  # or moe
    quant: str = "modelopt"  # or compressed-tensors, or none
    prefix: str = "model.language_model"
    mtp: str = "present"  # absent: declared in the config but not saved; undeclared: neither
    nvfp4: str = PROJECTIONS  # regular expressions for the modules in each format
    fp8: str = "$^"
    exclude: str = "$^"
    kv_scales: bool = False
    w4a16: bool = False
    vision: bool = False
    sidecar_only: bool = False
    tokenizer_class: str | None = None
    config: dict = field(default_factory=dict)
    seed: int = 0


def text_config(args):
    vocab = json.loads((args.tokenizer / "tokenizer.json").read_text(encoding="utf-8"))
    n_tokens = 1 + max([*vocab["model"]["vocab"].values(), *(t["id"] for t in vocab["added_tokens"])])
    cfg = dict(
        model_type="qwen3_5_text",
        vocab_size=-(-n_tokens // 64) * 64,
        hidden_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        attn_output_gate=True,
        full_attention_interval=4,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        linear_conv_kernel_dim=4,
        hidden_act="silu",
        rms_norm_eps=1e-6,
        max_position_embeddings=4096,
        tie_word_embeddings=False,
        mtp_num_hidden_layers=int(args.mtp != "undeclared"),
        dtype="bfloat16",
        rope_parameters=dict(
            rope_type="default",
            rope_theta=1e7,
            partial_rotary_factor=0.25,
            mrope_interleaved=True,
            mrope_section=[3, 3, 2],
        ),
    )
    if args.arch == "moe":
        cfg.update(
            model_type="qwen3_5_moe_text",
            num_experts=12,
            num_experts_per_tok=4,  # over 10: "10" sorts before "2"
            moe_intermediate_size=64,
            shared_expert_intermediate_size=128,
        )
    else:
        cfg.update(intermediate_size=256)
    cfg.update(args.config)
    cfg["layer_types"] = [
        "linear_attention" if (i + 1) % cfg["full_attention_interval"] else "full_attention"
        for i in range(cfg["num_hidden_layers"])
    ]
    return cfg


def tensor_shapes(cfg, args):
    """Names and shapes from transformers' own model, with experts one by one as quantizers save them."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**cfg))
    shapes = {}
    for name, param in model.named_parameters():
        if not (m := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            shapes[name] = tuple(param.shape)
            continue
        parts = m[2].split("_")
        for e in range(param.shape[0]):
            shapes.update(
                {f"{m[1]}.{e}.{p}_proj.weight": (param.shape[1] // len(parts), param.shape[2]) for p in parts}
            )
    if args.mtp == "present":
        block, h = f"model.layers.{cfg['layer_types'].index('full_attention')}.", cfg["hidden_size"]
        shapes.update({n.replace(block, "mtp.layers.0."): s for n, s in shapes.items() if n.startswith(block)})
        shapes.update({f"mtp.{n}.weight": (h,) for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")})
        shapes["mtp.fc.weight"] = (h, 2 * h)
    return shapes


def draw(name, shape, seed):
    """Random bf16 values: logits come out peaked, and every head and expert differs from its neighbours."""
    rng = torch.Generator().manual_seed(zlib.crc32(f"{seed}:{name}".encode()))
    x, u = torch.randn(shape, generator=rng), torch.rand((), generator=rng)
    if name.endswith("A_log"):
        x = 0.5 * x - 1.5
    elif name.endswith("linear_attn.norm.weight"):
        x = 1 + 0.1 * x
    elif len(shape) == 1:  # the other norms are stored as (weight - 1)
        x = 0.2 * x
    elif "embed_tokens" not in name:
        gain = 4.0 if name == "lm_head.weight" else 0.6 + 0.8 * u
        if re.search(r"(o|out|down)_proj", name):  # small residual updates keep rounding noise from growing
            gain = gain * 0.4
        x = x * gain / shape[-1] ** 0.5
    return x.bfloat16()


def nvfp4(weight):
    """Return (packed nibbles, E4M3 scale per 16 values, fp32 tensor scale, decoded values)."""
    blocks = weight.float().unflatten(-1, (-1, 16))
    scale2 = blocks.abs().max() / (6 * 448)
    scale = (blocks.abs().amax(-1) / (6 * scale2)).to(FP8)
    step = (scale.float() * scale2).unsqueeze(-1)
    index = ((blocks / step).abs().unsqueeze(-1) - E2M1).abs().argmin(-1)
    codes = (index + 8 * (blocks < 0)).flatten(-2).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scale, scale2, (E2M1[index] * blocks.sign() * step).flatten(-2)


def encode(weight, algo, args):
    """Return ({suffix: stored tensor}, decoded values) for one linear layer."""
    modelopt = args.quant == "modelopt"
    if algo == "FP8":  # ModelOpt: one fp32 scale; compressed-tensors: a bf16 scale per row
        amax = weight.float().abs().max() if modelopt else weight.abs().amax(-1, keepdim=True)
        scale = amax / 448
        codes = (weight.float() / scale.float()).clamp(-448, 448).to(FP8)
        stored = dict(weight=codes, weight_scale=scale, **(dict(input_scale=torch.tensor(8 / 448)) if modelopt else {}))
        return stored, codes.float() * scale.float()
    packed, scale, scale2, decoded = nvfp4(weight)
    act = torch.tensor(8 / (6 * 448))
    if modelopt:
        stored = dict(weight=packed, weight_scale=scale, weight_scale_2=scale2, input_scale=act)
    else:
        stored = dict(
            weight_packed=packed,
            weight_scale=scale,
            weight_global_scale=1 / scale2[None],
            input_global_scale=1 / act[None],
        )
    return {k: v for k, v in stored.items() if not (args.w4a16 and k.startswith("input"))}, decoded


def quant_configs(algos, ignored, args):
    """Return (quantization_config for config.json, hf_quant_config.json or None)."""
    fp4 = "W4A16_NVFP4" if args.w4a16 else "NVFP4"
    mixed = "FP8" in algos.values()
    kv = dict(dynamic=False, num_bits=8, type="float") if args.kv_scales else None
    if args.quant == "compressed-tensors":
        kinds = {
            "NVFP4": ("nvfp4-pack-quantized", dict(num_bits=4, strategy="tensor_group", group_size=16), "local"),
            "FP8": ("float-quantized", dict(num_bits=8, strategy="channel"), True),
        }
        groups = {}
        for i, algo in enumerate(sorted(set(algos.values()))):
            fmt, spec, dynamic = kinds[algo]
            spec = dict(spec, type="float", symmetric=True, dynamic=False)
            acts = dict(spec, dynamic=dynamic, strategy="token" if algo == "FP8" else spec["strategy"])
            groups[f"group_{i}"] = dict(
                format=fmt,
                weights=spec,
                input_activations=None if args.w4a16 else acts,
                targets=[m for m, a in algos.items() if a == algo] if mixed else ["Linear"],
            )
        return dict(
            quant_method="compressed-tensors",
            format="mixed-precision" if mixed else fmt,
            config_groups=groups,
            ignore=ignored,
            kv_cache_scheme=kv,
            quantization_status="compressed",
        ), None
    body = dict(quant_algo="MIXED_PRECISION" if mixed else fp4)
    if mixed:
        body["quantized_layers"] = {
            re.sub(r"(\.experts)\..*", r"\1", m): dict(quant_algo=a)
            if a == "FP8"
            else dict(quant_algo=fp4, group_size=16)
            for m, a in algos.items()
        }
    producer = dict(name="modelopt", version="0.49.0")
    sidecar = dict(body, kv_cache_quant_algo="FP8" if kv else None, group_size=16, exclude_modules=ignored)
    return (
        dict(body, quant_method="modelopt", ignore=ignored, kv_cache_scheme=kv, producer=producer),
        dict(producer=producer, quantization=sidecar),
    )


def write(folder, tensors, config, args, tokenizer_class=None):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shutil.copyfile(args.tokenizer / "tokenizer.json", folder / "tokenizer.json")
    tok = json.loads((args.tokenizer / "tokenizer_config.json").read_text(encoding="utf-8"))
    tok["tokenizer_class"] = tokenizer_class or "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(tok, indent=2))


def make(args):
    cfg = text_config(args)
    stored, twin, algos, ignored = {}, {}, {}, []

    def published(name):
        if name.startswith("lm_head") and args.prefix == "language_model":
            return "language_model." + name
        return re.sub(r"^model\.", PREFIXES[args.prefix], name)

    for name, shape in tensor_shapes(cfg, args).items():
        tied = cfg["tie_word_embeddings"] and "embed_tokens" in name  # scale it as a head, or every KL is zero
        value = decoded = draw("lm_head.weight" if tied else name, shape, args.seed)
        module, algo = name.removesuffix(".weight"), None
        if args.quant != "none" and len(shape) > 1 and not re.search(args.exclude, module):
            algo = "FP8" if re.search(args.fp8, module) else "NVFP4" if re.search(args.nvfp4, module) else None
        if algo:
            parts, decoded = encode(value, algo, args)
            stored.update({f"{published(module)}.{suffix}": t for suffix, t in parts.items()})
            algos[published(module)] = algo
        else:
            stored[published(name)] = value
            ignored += [published(module)] * (len(shape) > 1)
        if args.kv_scales and (m := re.fullmatch(r"model\..*self_attn\.([kv])_proj", module)):
            if args.quant == "compressed-tensors":
                stored[published(module.replace("_proj", "_scale"))] = torch.tensor([0.02]).bfloat16()
            else:
                stored[f"{published(module)}.{m[1]}_scale"] = torch.tensor(0.02)
        if not name.startswith("mtp."):
            twin[name] = decoded.float()

    family = "Qwen3_5Moe" if args.arch == "moe" else "Qwen3_5"
    config = flat = dict(cfg, architectures=[family + "ForCausalLM"])
    if args.prefix != "none":
        kind = cfg["model_type"].removesuffix("_text")
        vision = dict(
            model_type=kind,
            depth=1,
            hidden_size=64,
            intermediate_size=128,
            num_heads=2,
            patch_size=16,
            num_position_embeddings=16,
            out_hidden_size=cfg["hidden_size"],
            deepstack_visual_indexes=[],
        )
        config = dict(
            architectures=[family + "ForConditionalGeneration"],
            model_type=kind,
            text_config=cfg,
            vision_config=vision,
            tie_word_embeddings=cfg["tie_word_embeddings"],
        )
        if args.vision:
            with torch.device("meta"):
                tower = AutoModel.from_config(AutoConfig.for_model(**config)).visual
            root = "model.visual." if args.prefix == "model.language_model" else "visual."
            stored.update({root + n: draw(n, p.shape, args.seed) for n, p in tower.named_parameters()})
            ignored.append(root[:-1] + "*" if args.quant == "modelopt" else "re:.*visual.*")
    inline, sidecar = quant_configs(algos, ignored, args) if algos else (None, None)
    if inline and not args.sidecar_only:
        config = dict(config, quantization_config=inline)
    write(args.outdir / "model", stored, config, args, args.tokenizer_class)
    if sidecar:
        (args.outdir / "model" / "hf_quant_config.json").write_text(json.dumps(sidecar, indent=2))
    write(args.outdir / "twin", twin, dict(flat, dtype="float32", mtp_num_hidden_layers=0), args)
