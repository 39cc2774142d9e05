import subprocess
import sys

from tests.support import ROOT

# The network's events are raised by hand, so that nothing is sent even if the guard is broken.
TESTS = """
import contextlib, subprocess, sys
import pytest

@pytest.mark.parametrize("code", [
    "sys.audit('socket.getaddrinfo', 'looked-up.invalid', 443, 0, 0, 0)",
    "sys.audit('socket.connect', None, ('reached.invalid', 443))",
    "sys.audit('subprocess.Popen', 'git', ['git', 'fetch', 'https://git.invalid'], None, None)",
    "subprocess.run(['/nowhere/cmake'])",
    "subprocess.run([sys.executable, '-c', 'import subprocess; subprocess.run([`/nowhere/llama-quantize`])'])",
    "subprocess.run([sys.executable, '-c', ''], env={})",
])
def test_swallows_the_error(code):
    with contextlib.suppress(Exception):
        exec(code.replace("`", '"'))

def test_stays_local():
    sys.audit("socket.connect", None, ("127.0.0.1", 80))
"""


def test_an_attempt_fails_its_test_even_if_it_is_swallowed_or_made_by_a_child(tmp_path):
    (tmp_path / "test_inner.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.offline.plugin", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "7 passed, 6 errors" in done.stdout, done.stdout + done.stderr
    for words in ("looked-up.invalid", "reached.invalid", "git.invalid", "cmake", "llama-quantize", "lacks this guard"):
        assert any(line.startswith("A quick test may not") and words in line for line in done.stdout.splitlines())
