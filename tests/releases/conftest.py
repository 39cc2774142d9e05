import shutil

import pytest

import portkit
from portkit.system.worker import Worker

CARD = "---\nlicense: other\nlicense_name: '<b>[x](y)</b> | *mine*'\nlanguage: [no]\n---\n"
SAME = dict(types="q4_0,Q8_0", base_model="a/b", calibrate=False, skip_checks=["miniature"])


@pytest.fixture(scope="session")
def made(good, tmp_path_factory):
    """The source, the result, and the jobs that went to workers."""
    source, jobs, run = shutil.copytree(good, tmp_path_factory.mktemp("made") / "Tiny"), [], Worker.run
    (source / "README.md").write_text(CARD)
    (source / "LICENSE").write_text("Mine.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "run", lambda *call, **named: jobs.append(call[1].__qualname__) or run(*call, **named))
        (result,) = portkit.release(source, outdir=source.with_name("out"), **SAME)
    return source, result, jobs


@pytest.fixture
def out(made, tmp_path):
    """A copy of the release's folder."""
    return shutil.copytree(made[1].folder, tmp_path / "out")


@pytest.fixture
def source(made, tmp_path):
    """A copy of its source, to change."""
    return shutil.copytree(made[0], tmp_path / "Tiny")


@pytest.fixture
def again(made, out):
    """The same command, on the copy of its folder."""
    return lambda target=made[0], **options: portkit.release(target, **SAME | dict(outdir=out) | options)[0]


@pytest.fixture
def uploaded(hub, monkeypatch):
    """With a token that may write: a function that returns a repository's files."""
    monkeypatch.setenv("HF_TOKEN", "writer")
    return lambda repo="me/x": hub.commits[repo, hub.refs[repo, "main"]]
