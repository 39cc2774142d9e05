"""Importing this keeps a Python process from the network and from llama.cpp's runtime.

Each attempt is logged as well as refused, since the code that made it may swallow the error.
"""

import os
import re
import sys

LOG = os.environ["OFFLINE_GUARD_LOG"]
LOCAL = ("127.0.0.1", "localhost", None)  # where the tests' own hub listens
BARRED = re.compile(r"cmake|llama-.*|.*rpc-server|pip[\d.]*|curl|wget")


def fault(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0] not in LOCAL:
        return f"look up {arguments[0]}"
    if event in ("socket.connect", "socket.sendto"):
        address = arguments[1]
        return f"reach {address[0]}" if isinstance(address, tuple) and address[0] not in LOCAL else None
    if event == "subprocess.Popen":
        program, words, _, environment = arguments
        words = [os.fsdecode(word) for word in words]
        if BARRED.fullmatch(name := os.fsdecode(program).rpartition("/")[2]):
            return f"run {name}"
        if name == "git" and (urls := [word for word in words if re.match(r"(?!file:)\w+://|\w+@[\w.-]+:", word)]):
            return f"reach {urls[0]}"
        path = (os.environ if environment is None else environment).get("PYTHONPATH", "")
        if name.startswith("python") and __file__.rpartition("/")[0] not in path.split(os.pathsep):
            return "start a Python that lacks this guard"
    return None


def hook(event, arguments):
    if event.startswith(("socket.", "subprocess.")) and (what := fault(event, arguments)):
        with open(LOG, "a", encoding="utf-8") as log:  # noqa: PTH123
            print(what, file=log)
        raise RuntimeError(f"A quick test may not {what}.")


sys.addaudithook(hook)
