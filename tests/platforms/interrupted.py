"""Stops a conversion while its worker runs, in the way that the argument names, and prints what is left of it."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

way, model, output = sys.argv[1], sys.argv[2], Path(sys.argv[3])
# Windows can send Ctrl-C only to a whole console, so the command raises it in itself when a file appears.
code = f"""
import signal, threading, time, pathlib, portkit.cli
def wait():
    while not pathlib.Path({str(output)!r} + ".stop").exists(): time.sleep(0.05)
    signal.raise_signal({signal.SIGINT:d})
threading.Thread(target=wait, daemon=True).start()
portkit.cli.main()
"""
command = [sys.executable, "-c", code, "convert", model, "--no-verify", "-o", output]
with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as process:
    next(line for line in process.stderr if "starting llama.cpp's converter" in line)
    time.sleep(2)
    workers = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
    process.kill() if way == "kill" else Path(f"{output}.stop").touch()
    said = process.stderr.read()
time.sleep(2)
print(json.dumps({"workers": workers, "left": list(filter(psutil.pid_exists, workers)), "said": said}))
