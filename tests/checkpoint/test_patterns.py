import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from peft.utils.other import get_pattern_key

from portkit.checkpoint.patterns import Patterns
from tests.support import edit_json

KEYS = st.lists(st.sampled_from(["a", "b", ".", ".", r"\.", ".*", "^", "$", "|"]), min_size=1, max_size=4).map("".join)


@pytest.mark.quick
@given(st.lists(KEYS, max_size=8), st.lists(st.text("ab.", min_size=1, max_size=5), min_size=10))
def test_a_module_gets_the_key_that_peft_gives_it(keys, modules):
    patterns = Patterns(dict.fromkeys(keys))
    assert [patterns.key(each) or each for each in modules] == [get_pattern_key(keys, each) for each in modules]


@pytest.mark.quick
def test_names_are_looked_up_and_not_tried_in_turn(monkeypatch):
    monkeypatch.setattr(re, "compile", None)
    patterns = Patterns({f"layers.{i}.mlp.up_proj": i for i in range(3000)})
    assert patterns.get("model.layers.2999.mlp.up_proj", 0) == 2999 and len(patterns.names) == 4


def test_an_adapter_config_that_was_saved_as_text(case, convert, convert_lora):
    folder = case("lora_ok")
    path, base = folder / "adapter/adapter_config.json", folder / "base"
    rank = json.loads(path.read_text())["r"]

    def hashes(**config):
        edit_json(path, **config)
        return convert_lora(path.parent, base=base).sha256, convert(base, merge_lora=path.parent).sha256

    clean = hashes(rank_pattern={"q_proj": rank}, alpha_pattern={"q_proj": 3}, layers_to_transform=[0, 1])
    assert clean == hashes(
        rank_pattern={"q_proj": str(rank)},
        alpha_pattern={"q_proj": "3"},
        layers_to_transform=["0", 1.0],
        peft_type="lora",
        task_type="causal_lm",
        fan_in_fan_out="False",
        lora_dropout="0.1",
        init_lora_weights="true",
        bias="None",
    )
