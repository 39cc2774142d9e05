import pytest
import torch

import portkit
from tests.inputs import reported


@pytest.fixture(scope="package")
def wide(tmp_path_factory):
    """Rows that K-quants fit, and a short context, so that little text is enough. Its first layer counts the most."""
    torch.manual_seed(0)
    sizes = dict(hidden_size=256, intermediate_size=256, head_dim=64, max_position_embeddings=64)
    model = reported.tiny(**sizes, initializer_range=0.05)
    with torch.no_grad():
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            model.get_submodule(f"model.layers.1.{name}").weight.mul_(0.02)
    return reported.save(tmp_path_factory.mktemp("wide"), model.bfloat16())


@pytest.fixture(scope="package")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text("\n".join(reported.prose()[:70]))
    return path


class StopsAt(portkit.Reporter):
    """Notes each step and its total, and presses Ctrl-C when one has got this far."""

    def __init__(self, label=None, done=0):
        self.label, self.done, self.steps, self.totals = label, done, [], {}

    def step(self, text):
        self.steps.append(text)

    def progress(self, text, done, total, unit="bytes"):
        self.totals[text] = total
        if text == self.label and done >= self.done:
            raise KeyboardInterrupt
