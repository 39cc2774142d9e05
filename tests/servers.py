"""Ollama and llama-server, each on a free port of loopback."""

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support import ROOT

OLLAMA = ROOT / ".venv/ollama/bin/ollama"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Server:
    port: int
    env: dict

    def ask(self, path, **body):
        data, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers)
        try:
            return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300))
        except urllib.error.HTTPError as error:
            return {"error": error.read().decode()}

    def ollama(self, *words, cwd=None):
        done = subprocess.run([OLLAMA, *map(str, words)], env=self.env, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout

    def chat(self, model, messages, **more):
        options = {"temperature": 0, "num_predict": 64, "num_ctx": 16384, "num_thread": 1}
        return self.ask("/api/chat", model=model, messages=messages, stream=False, options=options, **more)

    def prompt(self, model, messages, **more):
        answer = self.chat(model, messages, _debug_render_only=True, **more)
        assert "error" not in answer, answer
        return answer["_debug_info"]["rendered_template"]


@contextmanager
def started(command, port, health, env, cwd=None):
    server = Server(port, os.environ | env)
    with subprocess.Popen(
        list(map(str, command)), env=server.env, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    ) as process:
        try:
            while process.poll() is None:
                try:
                    if "error" not in server.ask(health):
                        break
                except OSError:
                    pass
                time.sleep(0.1)
            assert process.poll() is None, f"{command} has ended"
            yield server
        finally:
            process.terminate()


def llama_server(*command, env=None, cwd=None):
    """`command` is completed with the port."""
    return started([*command, "--port", port := free_port(), "--threads", 1], port, "/health", env or {}, cwd)


def ollama_server(home):
    assert OLLAMA.exists(), "`make .venv/ollama` installs it"
    env = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{(port := free_port())}", "OLLAMA_NO_CLOUD": "1"}
    return started([OLLAMA, "serve"], port, "/api/version", env | {"OLLAMA_MAX_LOADED_MODELS": "1"})
