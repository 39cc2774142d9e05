"""llama.cpp drops the lines that its logger hasn't printed at exit, more often the busier the machine is."""

import shlex

import pytest

import portkit
from portkit.upstream.build import TOOLS
from tests.support import tool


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
    assert figures == portkit.verify(good_gguf, source=good)["logits"].figures


@pytest.mark.parametrize(("program", "check"), [("llama-perplexity", "loads"), ("llama-tokenize", "tokens")])
def test_the_cause_of_a_failure_is_still_named(program, check, losing, good_gguf, good, tmp_path):
    (bad := tmp_path / "bad.gguf").write_bytes(good_gguf.read_bytes().replace(b"llama", b"llamb"))
    assert "llamb" in portkit.verify(bad, source=good, runtime=losing(program, "error"))[check].detail


def test_a_failure_stands_though_the_repeat_succeeds(good_gguf, good, tmp_path):
    runtime = wrapped(tmp_path, "llama-perplexity", '[ $RUN = 1 ] && exit 1; exec "$REAL" "$@"')
    assert portkit.verify(good_gguf, source=good, runtime=runtime)["loads"].status == "failed"


def test_a_silenced_runtime_is_judged_without_a_perplexity(good_gguf, good, monkeypatch):
    monkeypatch.setattr("portkit.upstream.runtime.RERUNS", 2)
    report = portkit.verify(good_gguf, source=good, runtime_args=["--log-disable"])
    assert report.passed and report["logits"].figures["perplexity"] is None
