import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import portkit
from portkit.system.worker import Worker

SCRIPT = """
import os, time
from portkit import InputError
from portkit.system.worker.server import run_in_parallel, send

def check():
    {check}

with run_in_parallel(check):
    {block}
"""
LATE_REFUSAL = "time.sleep(0.2); raise InputError('refused')"


def run(check, block, listen=None):
    Worker(listen=listen).run(exec, SCRIPT.format(check=check, block=block), {})


@pytest.mark.parametrize(
    "block", ["pass", "raise ValueError", "time.sleep(3600)", "while True: send('log', 'x' * 99_999)"]
)
def test_a_refusal_wins_whatever_the_block_does(block):
    with pytest.raises(portkit.InputError, match="refused"):
        run(LATE_REFUSAL, block)


@pytest.mark.quick
def test_a_check_that_dies_has_not_passed():
    with pytest.raises(portkit.ConversionError, match="was killed"):
        run("os.kill(os.getpid(), 9)", "pass")


def test_a_late_warning_arrives_and_the_blocks_error_stands():
    events = []
    with pytest.raises(portkit.ConversionError, match="ValueError: own"):
        run("time.sleep(0.2); send('warn', 'late')", "raise ValueError('own')", lambda *event: events.append(event))
    assert events == [("warn", "late")]


def test_a_job_that_would_go_on_ends_when_its_caller_is_killed():
    job = "import time; from portkit.system.worker.server import send; send('log', 'began'); time.sleep(600)"
    code = "from portkit.system import worker; worker.set_single_use()\n"
    code += f"worker.Worker(listen=print, last=True).run(exec, {job!r}, {{}})"
    with subprocess.Popen([sys.executable, "-u", "-c", code], stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"log began\n"
        (working,) = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    deadline = time.monotonic() + 10
    with suppress(psutil.NoSuchProcess):
        while working.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                working.kill()
                pytest.fail("The job outlived its caller.")
            time.sleep(0.02)
