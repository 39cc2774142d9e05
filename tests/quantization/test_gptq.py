"""GPTQ's blocks, decoded by gguf-py, against those of ggml's own quantizer."""

import numpy as np
import pytest
import torch

import portkit
from portkit.fitting.hessians import InputStatistics
from portkit.gguf_file.types import known_types
from portkit.quantization.gptq import Feedback, round_rows
from portkit.quantization.grids import GRIDS
from portkit.quantization.quantizers import by_ggml
from portkit.runtime.build import build_planner, ggml_library
from tests.support import gguf_py

TYPES = [each.name for each in known_types() if each.takes_gptq]


def decoded(blocks, kind):
    return torch.from_numpy(gguf_py().dequantize(blocks, gguf_py().GGMLQuantizationType[kind]))


def rounded(rows, hessian, kind):
    return decoded(round_rows(rows, Feedback.of(hessian, GRIDS[kind].group), kind), kind)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("correlation", "most"), [(0, 1.08), (1, 0.5)])
def test_the_outputs_are_closer_than_with_ggml(kind, correlation, most):
    torch.manual_seed(0)
    rows, shared = 0.02 * torch.randn(48, 512) * torch.rand(48, 1), torch.randn(512, 64) / 4
    hessian = torch.diag(torch.rand(512) + 0.2) + correlation * shared @ shared.T
    library, importance = ggml_library(build_planner(portkit.Reporter())), hessian.diagonal().contiguous().numpy()
    theirs = decoded(by_ggml(library, "F32", kind, rows.numpy().view(np.uint8), importance), kind)
    ours, theirs = (((each - rows) @ hessian * (each - rows)).sum() for each in (rounded(rows, hessian, kind), theirs))
    assert ours < most * theirs


@pytest.mark.quick
@pytest.mark.parametrize("kind", TYPES)
def test_unusual_rows_stay_close(kind):
    torch.manual_seed(0)
    rows = torch.randn(7, 256) * torch.tensor([0, 1e-30, 1, 1, 1, 1e3, 1])[:, None]
    rows[2], rows[3], rows[4], rows[6, :128] = rows[2].abs(), -rows[3].abs(), 0.5, 0
    errors = rounded(rows, torch.eye(256), kind) - rows
    assert (errors.norm(dim=1) <= 0.4 * rows.norm(dim=1) + 1e-20).all()


@pytest.mark.quick
def test_a_regression_keeps_the_signal_and_drops_the_noise():
    torch.manual_seed(0)
    inputs, weights = torch.randn(2, 2048, 64) @ torch.randn(64, 64), torch.randn(200, 64)
    feedback = Feedback.of(inputs.flatten(0, 1).T @ inputs.flatten(0, 1), 16)
    assert torch.allclose(feedback.regress(*(weights @ each.T @ each for each in inputs)), weights, atol=0.15)
    noise = torch.randn(2, 2048, 200)
    least_squares = torch.linalg.lstsq(inputs.flatten(0, 1), noise.flatten(0, 1)).solution
    assert feedback.regress(*(noise.mT @ inputs)).norm() < 0.1 * least_squares.norm()


@pytest.mark.quick
@pytest.mark.parametrize("damping", [0, 1, 30])
def test_damping_doesnt_shrink_a_regressions_signal(damping):
    torch.manual_seed(0)
    inputs, weights = torch.randn(2, 2048, 64) + torch.randn(2, 2048, 1) / 8, torch.randn(200, 64)
    hessian = inputs.flatten(0, 1).T @ inputs.flatten(0, 1)
    feedback = Feedback.of(hessian, 16, damping * hessian.diagonal())
    found = feedback.regress(*(weights @ each.T @ each for each in inputs))
    assert (found - weights).norm() < 0.2 * weights.norm()
    noise = torch.randn(2, 2048, 200)
    least_squares = torch.linalg.lstsq(inputs.flatten(0, 1), noise.flatten(0, 1)).solution
    assert feedback.regress(*(noise.mT @ inputs)).norm() < 0.1 * least_squares.norm()


@pytest.mark.quick
@pytest.mark.parametrize("massive_inputs", [True, False])
def test_massive_activations_dont_spoil_the_correction_of_other_tokens(massive_inputs):
    """The residual stream's error can be predicted from the inputs, but for each passage's first token."""
    torch.manual_seed(0)
    inputs, lacking = torch.randn(5, 512, 64), 0.1 * torch.randn(32, 64)
    errors = inputs @ lacking.T
    inputs[:, 0], errors[:, 0] = torch.randn(64) * (300 if massive_inputs else 1), 300 * torch.randn(32)
    statistics = InputStatistics(list(inputs[:4]), list(inputs[:4]), slice(None))
    residual_errors = [each.clone for each in errors[:4]]
    correction = statistics.correction(torch.randn(32, 64), statistics.feedback(16), residual_errors).cpu()
    assert (inputs[4, 1:] @ correction.T - errors[4, 1:]).norm() < 0.5 * errors[4, 1:].norm()
