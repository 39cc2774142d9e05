import json
from dataclasses import replace

import pytest

import portkit
from portkit.atlas import miniature_run, tiny_configs
from portkit.atlas.generate import workbench
from portkit.gguf_file.header import read_header
from portkit.upstream import quirks
from portkit.upstream.atlas import shipped_atlas
from tests.inputs import families, reported
from tests.support import mean_kl, slow

PER_LAYER = dict(
    hidden_size_per_layer_input=16, layer_types=[families.S, families.F], global_head_dim=32, num_experts=None
)


@pytest.mark.parametrize("asked", [True, slow(False)])
@pytest.mark.parametrize(
    ("family", "settings", "adapted", "ignored"),
    [
        ("deepseek_v3", dict(num_key_value_heads=4), ["o_proj", "layers.0.mlp.up_proj"], "q_b_proj"),
        slow("gemma4_text", PER_LAYER, ["per_layer_input_gate", "per_layer_projection"], None),
    ],
)
def test_what_the_runtime_adapts_converts(asked, family, settings, adapted, ignored, convert, convert_lora, tmp_path):
    def adapter(targets):
        trained = reported.trained_lora(families.build(tmp_path / "base", family, **settings), target_modules=targets)
        trained.save_pretrained(tmp_path / "adapter")
        skipped = [] if asked else ["miniature"]
        return trained.eval(), convert_lora(tmp_path / "adapter", base=tmp_path / "base", skip_checks=skipped)

    model, lora = adapter(adapted)
    assert mean_kl(convert(tmp_path / "base").path, model, lora=lora.path, bos=families.bos(model)) <= 1e-4
    if ignored:
        with pytest.raises(portkit.InputError, match=r"would ignore the adapter on blk\.0\.attn_q_b"):
            adapter([ignored])


def test_kimi_k3s_shared_experts_are_ignored():
    """transformers can't build a miniature of it. Its graph has ggml_mul_mat(ctx0, layer.ffn_up_shexp, ...)."""
    assert not quirks.applies_adapter("kimi-k3", "ffn_up_shexp") and quirks.applies_adapter("kimi-k3", "ffn_up_exps")


@pytest.mark.sweep
def test_the_list_for_where_it_cannot_be_asked_agrees_with_the_runtime(tmp_path):
    wrong, asked = [], 0
    with workbench() as bench:
        for family, (entry, *_) in shipped_atlas().families.items():
            (scratch := tmp_path / family).mkdir()
            try:
                arguments = bench.run(tiny_configs.tiny_config, {"architectures": [entry.architecture]})
                config = bench.run(tiny_configs.saved, arguments).config
                found = bench.run(
                    miniature_run.adapted_matrices, config, replace(bench, checked=False).portable(), scratch
                )
            except portkit.PortkitError:
                continue
            graph, asked = read_header(scratch / "lora.gguf").metadata["general.architecture"], asked + 1
            wrong += [
                (graph, kind, right) for kind, right in found.items() if quirks.applies_adapter(graph, kind) != right
            ]
    assert asked >= 90 and not wrong, json.dumps(sorted(set(wrong)))
