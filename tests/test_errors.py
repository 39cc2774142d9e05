import importlib
import pickle
import pkgutil

import pytest

import portkit
from portkit.verification.report import VerificationFailed


def kinds(base):
    return {base, *(kind for heir in base.__subclasses__() for kind in kinds(heir))}


@pytest.mark.quick
def test_every_error_pickles_whole():
    for module in pkgutil.walk_packages(portkit.__path__, "portkit."):
        if "__main__" not in module.name:
            importlib.import_module(module.name)
    report = portkit.Report("m.gguf", {}, "f32", "source", "runtime", "CPU", (portkit.Check("logits", "failed"),))
    assert len(kinds(portkit.PortkitError)) > 6
    for kind in kinds(portkit.PortkitError):
        error = kind(report) if kind is VerificationFailed else kind("message", "detail")
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))
