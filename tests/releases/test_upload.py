"""What the hub refuses, and that it is asked before the long work."""

import pytest

import portkit
from portkit.conversion.naming import licence_fields
from portkit.system.worker import Worker


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(Worker, "run", None)


def test_a_full_quota_is_reported_in_the_hubs_words(again, hub, uploaded):
    hub.quota_full = True
    with pytest.raises(portkit.InputError, match="storage limit reached") as refusal:
        again(upload="me/x")
    assert "token" not in str(refusal.value)


def test_a_bad_request_is_no_broken_connection(again, hub, uploaded):
    hub.busy["POST .*/commit/"] = [(400, {"X_Error_Message": "Too many files"})]
    with pytest.raises(portkit.InputError, match="Too many files") as refusal:
        again(upload="me/x")
    assert "connection" not in str(refusal.value)


def test_a_repository_that_can_only_be_read(again, hub, no_work):
    hub.commit("them/x", {})
    with pytest.raises(portkit.InputError, match="write token"):
        again(upload="them/x", types="f16")


def test_a_licence_that_the_hub_doesnt_know(again, source, hub, uploaded, no_work):
    (source / "README.md").write_text("---\nlicense: apache-2\n---\n")
    with pytest.raises(portkit.InputError, match='"license" must be one of'):
        again(source, upload="me/x")
    assert not hub.refs
    assert licence_fields("GPL-3") == {"license": "other", "license_name": "gpl-3"}


def test_public_for_a_repository_that_is_private(again, hub, uploaded, no_work):
    hub.commit("me/x", {})
    hub.private["me/x"] = True
    with pytest.raises(portkit.InputError, match="exists and is private"):
        again(upload="me/x", public=True)


def test_an_error_page_for_the_card_is_tried_again(again, hub, uploaded):
    class BusyLater(portkit.Reporter):
        def step(self, text):
            if "Uploading README.md" in text:
                hub.busy["validate-yaml"] = [(503, {})] * 2

    assert again(upload="me/x", reporter=BusyLater()).commit and hub.busy["validate-yaml"] == []
    assert "README.md" in uploaded()


def test_the_branch_and_the_sources_revision_have_their_own_flags(made, out, run, hub, uploaded):
    command = ["release", made[0], "--outdir", out, "--types", "q8_0", "--skip-check", "miniature", "--upload", "me/x"]
    done = run(*command, "--revision", "v1")
    assert done.code == 2 and "--branch" in done.err and "--source-revision" in done.err and not hub.refs
    assert run(*command, "--branch", "v1").code == 0 and "README.md" in hub.commits["me/x", hub.refs["me/x", "v1"]]


def test_the_plans_disk_is_enough(made, tmp_path):
    plans = []
    portkit.release(made[0], outdir=tmp_path, types="q4_0,q8_0", dry_run=True, on_plan=plans.extend)
    used = sum(path.stat().st_size for path in made[1].folder.glob("*.gguf"))
    used += 4 * 4096 * 1024  # the source's logits, meanwhile
    assert used <= plans[0].disk <= 1.4 * used
