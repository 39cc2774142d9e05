import importlib
import pickle
import pkgutil

import pytest

import portkit
from portkit.conversion import pipeline
from portkit.conversion.request import Request
from portkit.intake.options import Options
from portkit.intake.targets import resolve
from portkit.verification.report import VerificationFailed


def test_a_request_that_has_been_pickled_gives_the_same_files(good, convert, tmp_path):
    target = resolve("smollm2_135m_instruct", good)
    request = Request(target, Options(outtype="f16", outfile=str(tmp_path)), more_types=("q8_0",))
    assert (sent := pickle.loads(pickle.dumps(request))) == request
    singly = [convert("smollm2_135m_instruct", source=good, outtype=kind).sha256 for kind in ("f16", "q8_0")]
    assert [each.sha256 for each in pipeline.run(sent)] == singly


@pytest.mark.quick
def test_two_types_cant_share_a_name(good, tmp_path):
    options = Options(outtype="f16", outfile=str(tmp_path / "m.gguf"))
    with pytest.raises(portkit.InputError, match="f16 and q8_0 would both be"):
        pipeline.run(Request(resolve(good), options, more_types=("q8_0",)))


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
