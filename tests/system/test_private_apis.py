"""Each private name that portkit touches is still there, and still does what portkit needs it for."""

import inspect
import tomllib

import peft
import pytest
import torch
import transformers as tf

from portkit.system import private_apis
from tests.inputs import reported
from tests.support import ROOT


def test_ray_starts_its_dashboard_only_through_the_method_that_is_replaced():
    from ray._private import node, ray_constants

    original = node.Node.start_api_server
    assert "services.start_api_server(" in inspect.getsource(original)
    assert inspect.getsource(node).count("services.start_api_server(") == 1
    with private_apis.ray_without_dashboard():
        assert node.Node.start_api_server is not original and not ray_constants.ENABLE_RAY_CLUSTER
    assert node.Node.start_api_server is original


def test_peft_looks_up_its_patterns_through_the_function_that_is_replaced():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], rank_pattern={"no such module": 3})
    with private_apis.peft_pattern_lookup(lambda _: lambda *_: "no such module"):
        model = peft.get_peft_model(reported.tiny(), config)
    assert model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj").r == {"default": 3}


def test_transformers_builds_a_model_of_a_given_class_from_a_config():
    model = private_apis.model_from_config(tf.LlamaForCausalLM, reported.tiny().config, dtype=torch.float16)
    assert (type(model), model.dtype) == (tf.LlamaForCausalLM, torch.float16)


@pytest.mark.quick
def test_each_of_these_libraries_has_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    bounded = [each for each in (*project["dependencies"], *project["optional-dependencies"]["ray"]) if ",<" in each]
    assert {each.partition(">")[0] for each in bounded} == {"peft", "ray", "transformers"}
