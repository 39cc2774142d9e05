"""Jobs are typed references, and the process that sends them never loads torch."""

import ast
import subprocess
import sys

import pytest

from portkit.system import worker
from tests.support import ROOT

pytestmark = pytest.mark.quick


def test_a_stand_in_names_the_module_that_mypy_checks_in_its_place():
    count = 0
    for path in (path for folder in ("src", "wrappers") for path in (ROOT / folder).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for node in nodes:
            if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("worker.module("):
                assert imported[node.targets[0].id] == node.value.args[0].value, path
                count += 1
    assert count > 10


def test_a_stand_ins_function_runs_in_another_process():
    assert worker.Worker().run(worker.module("os.path").join, "a", "b").replace("\\", "/") == "a/b"


def test_the_command_line_and_every_public_name_load_without_torch():
    code = "import sys, portkit.cli.commands; from portkit import *; print({'torch', 'peft'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
