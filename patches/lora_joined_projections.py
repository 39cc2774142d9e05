"""Upstream fuses Qwen3.5's linear-attention projections in a model but not in its adapter, which fails to load.

This patch fuses two LoRA pairs into one, by stacking their A matrices and making their B matrices block-diagonal.
"""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, current, hooked, samples, weight


def adapts_linear_attention(checkpoint: Checkpoint) -> bool:
    adapter = checkpoint.adapter
    # A quantized base keeps its projections apart, for the sake of their scales.
    return bool(adapter and not adapter.base_is_quantized and any(".in_proj_" in name for name in adapter.tensors))


def add_quantized(writer: Any, name: str, values: Any, kind: Any) -> None:
    """Add a tensor quantized to `kind`. Like upstream, fall back to F16 if its rows aren't whole blocks."""
    import gguf

    kind = gguf.GGMLQuantizationType.F16 if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
    writer.add_tensor(name, gguf.quants.quantize(values, kind), raw_dtype=kind)


def fuse(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    import gguf
    import numpy as np

    writer, sizes, held = model.gguf_writer, model.hparams, {}
    outtype = gguf.GGMLQuantizationType[model.ftype.name.partition("_")[2]]
    merges = {
        gguf.TENSOR_NAMES[joined]: [gguf.TENSOR_NAMES[part] for part in parts]
        for joined, parts, _ in getattr(model, "_SHARED_INPUT_MERGES", ())
    }
    layers = [i for i, kind in enumerate(sizes["layer_types"]) if kind == "linear_attention"] if merges else []
    to_fuse = {f"{part.format(bid=i)}.weight" for parts in merges.values() for part in parts for i in layers}

    def keep_exact(force: Original, _: Any, name: str, new_name: str, *rest: Any) -> Any:  # to be rounded only once
        return gguf.GGMLQuantizationType.F32 if new_name.rpartition(".")[0] in to_fuse else force(name, new_name, *rest)

    def hold_back(add_tensor: Original, _: Any, name: str, data: Any, **options: Any) -> None:
        if name.rpartition(".")[0] in to_fuse:
            held[name] = gguf.LazyNumpyTensor.to_eager(data)
        else:
            add_tensor(name, data, **options)

    with current().hook("gguf.GGUFWriter.add_tensor", hold_back), hooked(type(model), "tensor_force_quant", keep_exact):
        original(*args, **kwargs)
    heads = sizes.get("linear_num_value_heads", 0)
    values = heads * sizes.get("linear_value_head_dim", 0)
    keys = sizes.get("linear_num_key_heads", 0) * sizes.get("linear_key_head_dim", 0)
    rows = {"attn_qkv": 2 * keys + values, "attn_gate": values, "ssm_beta": heads, "ssm_alpha": heads}
    for layer in layers:
        for joined, parts in merges.items():
            names = [f"{part.format(bid=layer)}.weight" for part in parts]
            if not (present := [held[f"{name}.lora_a"] for name in names if f"{name}.lora_a" in held]):
                continue
            a, column, blocks = np.concatenate(present), 0, []
            for name in names:
                blocks.append(np.zeros((rows[name.split(".")[2]], len(a)), np.float32))
                if (b := held.get(f"{name}.lora_b")) is not None:
                    # The runtime divides by the rank, which is now the sum of both.
                    blocks[-1][:, column : column + b.shape[1]] = b * (len(a) / b.shape[1])
                    column += b.shape[1]
            for half, values in (("a", a), ("b", np.concatenate(blocks))):
                add_quantized(writer, f"{joined.format(bid=layer)}.weight.lora_{half}", values, outtype)


def fixed(upstream: Upstream) -> bool:
    """Check that an adapter converts like a model whose weights are the adapter's deltas, fused or not."""
    rows = {"qkv": 3 * samples.WIDTH, "z": samples.WIDTH, "a": 2, "b": 2}
    shapes = {f"model.layers.0.linear_attn.in_proj_{part}": (rows[part], samples.WIDTH) for part in rows}

    def matches(adapted: dict[str, tuple[int, int]]) -> bool:
        adapter = samples.qwen3_5().adapted(adapted)
        changes = {f"{m}.weight": adapter.change(m) if m in adapted else 0 * weight(*shapes[m]) for m in shapes}
        model, result = samples.qwen3_5().with_tensors(changes).convert(upstream), adapter.convert(upstream)
        changed = {name.removesuffix(".weight"): tensor for name, tensor in model.tensors.items() if tensor.any()}
        return bool(changed) and all(map(result.adds, changed, changed.values()))

    return matches(shapes) and matches({module: shapes[module] for module in shapes if module.endswith("_z")})


PATCH = Patch(status=Pending(), applies=adapts_linear_attention, hooks={"ModelBase.prepare_tensors": fuse}, fixed=fixed)
