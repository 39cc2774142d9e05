import inspect
import shlex

import pytest
import typer

import portkit
from portkit.cli.commands import COMMANDS, UPSTREAM_COMMANDS, application
from tests.support import ROOT, cli, imports_of

EVERY = [(name, example) for group in COMMANDS.values() for name, _, example in group]
EVERY += [(f"upstream {name}", example) for name, _, example in UPSTREAM_COMMANDS]


def command_named(name):
    command = typer.main.get_command(application())
    for word in name.split():
        command = command.commands[word]
    return command


@pytest.mark.quick
def test_help_groups_the_commands_and_cuts_off_no_summary(run):
    everyday, porting = (" ".join(part.split()) for part in run("--help").out.split("For porting a model:"))
    assert "Everyday commands: inspect" in everyday and " convert-lora " in everyday and " lock " not in everyday
    for name, command in typer.main.get_command(application()).commands.items():
        assert f"{name} {command.help.splitlines()[0]}" in everyday + porting


@pytest.mark.quick
@pytest.mark.parametrize(("name", "example"), EVERY)
def test_a_commands_help_has_an_example_that_parses(name, example, run):
    done = run(*name.split(), "--help")
    assert done.code == 0 and f"Usage: portkit {name}" in done.out and f"Example:\n    portkit {name}" in done.out
    command_named(name).make_context(name, shlex.split(example))


@pytest.mark.quick
@pytest.mark.parametrize("name", ["convert", "convert_lora", "inspect", "verify", "imatrix", "release", "diff"])
def test_a_public_function_documents_each_argument(name):
    function = getattr(portkit, name)
    assert [each for each in inspect.signature(function).parameters if f" {each}: " not in function.__doc__] == []


@pytest.mark.quick
def test_a_public_function_rejects_an_option_that_is_not_its_own():
    with pytest.raises(TypeError, match="merge_lora"):
        portkit.convert_lora("adapter", merge_lora="other")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["convert", "./nowhere"], "no folder ./nowhere"),
        (["convert", ROOT / "tests/released/model", "--outtype", "q9"], "q4_k_m"),
        (["convert", ROOT / "tests/released/model", "--outtype", "q4_0", "--imatrix", "nowhere"], "--imatrix"),
        (["new", "port", "--source", "a/b", "--outtype", "q9_z"], "q4_k_m"),
        (["convert", ROOT / "tests/released/model", "--without", "gpt2_mask"], "Did you mean gpt2_masks"),
        (["convert", ROOT / "tests/released/model", "--upstream", "abc"], "40 hex digits"),
        (["verify", ROOT / "LICENSE"], "not a GGUF"),
        (["lock", "gtp2"], "Did you mean gpt2"),
    ],
)
def test_bad_usage_exits_2_with_a_cure(arguments, words, run):
    done = run(*arguments)
    assert (done.code, done.out) == (2, "") and words in done.err


@pytest.mark.sweep
def test_verbose_shows_the_log_and_the_traceback(case):
    done = cli(
        "convert",
        case("pad_id_negative") / "model",
        "--without",
        "tokenizer_negative_ids",
        "--verbose",
        "--",
        "--vocab-only",
        cwd=case("llama_ok"),
    )
    assert done.returncode == 1 and "INFO:hf-to-gguf" in done.stderr and "Traceback" in done.stderr


@pytest.mark.parametrize("command", ["--help", "list", "patches"])
def test_listing_commands_never_load_torch(command):
    done, imported = imports_of(command)
    assert done.returncode == 0 and ("convert-lora" if command == "--help" else "gpt2") in done.stdout
    assert "portkit" in imported and "torch" not in imported
