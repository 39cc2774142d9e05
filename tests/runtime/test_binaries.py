"""A runtime without the probe. llama.cpp drops what its logger hasn't printed at exit, more so on a busy machine."""

import shlex

import pytest

import portkit
from portkit.runtime.build import TOOLS
from tests.support import setting, tool


def wrapped(folder, program, script):
    """The real runtime, with `script` in the place of one program. $REAL is that program, and $RUN counts its runs."""
    for name in set(TOOLS) - {program}:
        (folder / name).symlink_to(tool(name))
    real, count = shlex.quote(str(tool(program))), 'echo >> "$0.runs"; RUN=$(($(wc -l < "$0.runs")))'
    (folder / program).write_text(f"#!/bin/sh\nREAL={real}\n{count}\n{script}\n")
    (folder / program).chmod(0o755)
    return folder


@pytest.fixture
def losing(tmp_path):
    """Two runs in three lose their log from the line with `words` on."""
    script = """
        "$REAL" "$@" 2> "$0.log"; code=$?
        if [ $((RUN % 3)) = 0 ]; then cat "$0.log"; else sed '/WORDS/,$d' "$0.log"; fi >&2
        exit $code
    """
    return lambda program, words: wrapped(tmp_path, program, script.replace("WORDS", words))


def test_the_figures_stay_the_same(losing, good_gguf, good):
    figures = portkit.verify(good_gguf, source=good, runtime=losing("llama-perplexity", "Final est"))["logits"].figures
    assert figures["perplexity"] == pytest.approx(figures["reference_perplexity"], rel=1e-4)
    exact = portkit.verify(good_gguf, source=good)["logits"].figures
    assert figures == pytest.approx(exact | {"worst_position": figures["worst_position"]}, rel=1e-4, abs=1e-6)


def test_what_it_cant_check_is_not_run_and_the_rest_is(good, convert, spoil, tmp_path):
    runtime, gguf = wrapped(tmp_path, "llama-tokenize", 'exec "$REAL" "$@"'), convert(good, outtype="q4_0").path
    report = portkit.verify(gguf, source=good, runtime=runtime)
    assert {check.name for check in report.checks if check.status != "passed"} == {"range", "chat"} and report.passed
    assert "no probe" in report["range"].detail and report["lossless"].status == "passed"
    report = portkit.verify(spoil(gguf, setting("llama.rope.freq_base", 500)), source=good, runtime=runtime)
    assert report["lossless"].status == "failed" and "not looked for" in report["lossless"].detail


@pytest.mark.parametrize(("program", "check"), [("llama-perplexity", "loads"), ("llama-tokenize", "tokens")])
def test_the_cause_of_a_failure_is_still_named(program, check, losing, good_gguf, good, tmp_path):
    (bad := tmp_path / "bad.gguf").write_bytes(good_gguf.read_bytes().replace(b"llama", b"llamb"))
    assert "llamb" in portkit.verify(bad, source=good, runtime=losing(program, "error"))[check].detail


def test_a_failure_stands_though_the_repeat_succeeds(good_gguf, good, tmp_path):
    runtime = wrapped(tmp_path, "llama-perplexity", '[ $RUN = 1 ] && exit 1; exec "$REAL" "$@"')
    assert portkit.verify(good_gguf, source=good, runtime=runtime)["loads"].status == "failed"


def test_a_silenced_runtime_is_judged_without_a_perplexity(good_gguf, good, monkeypatch, tmp_path):
    monkeypatch.setattr("portkit.runtime.binaries.RERUNS", 2)
    runtime = wrapped(tmp_path, "llama-tokenize", 'exec "$REAL" "$@"')
    report = portkit.verify(good_gguf, source=good, runtime=runtime, runtime_args=["--log-disable"])
    assert report.passed and report["logits"].figures["perplexity"] is None
