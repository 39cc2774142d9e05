"""Prints the public names, parameters, commands and flags of whichever portkit is on the path, as JSON."""

import dataclasses
import importlib
import inspect
import json
import pkgutil

import typer

from portkit.cli.commands import application


def parameters(function):
    return [
        f"{each.name} {each.kind.name} {'required' if each.default is each.empty else 'optional'}"
        for each in inspect.signature(function).parameters.values()
    ]


def names():
    packages = [importlib.import_module(f"portkit.{name}") for name in ("patching", "patches", "wrappers")]
    inner = [f"{each.__name__}.{module.name}" for each in packages for module in pkgutil.iter_modules(each.__path__)]
    for module in map(importlib.import_module, ["portkit", "portkit.patching", *inner]):
        for name, value in inspect.getmembers(module):
            own = name.isupper() or getattr(value, "__module__", None) == module.__name__
            if name.startswith("_") or not (name in module.__all__ if hasattr(module, "__all__") else own):
                continue
            if name.isupper() and name != "PATCH" and not hasattr(module, "__all__"):
                continue
            where = f"{module.__name__}.{name}"
            yield (
                where,
                parameters(value)
                if inspect.isfunction(value) or dataclasses.is_dataclass(type(value) is type and value)
                else [],
            )
            for member in dir(value) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    found = getattr(value, member)
                    yield f"{where}.{member}", parameters(found) if inspect.isfunction(found) else []


def commands(command, name="portkit"):
    yield name, [flag for parameter in command.params for flag in parameter.opts]
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


if __name__ == "__main__":
    found = {"names": names(), "commands": commands(typer.main.get_command(application()))}
    lines = (",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in each) for each in found.values())
    print("{" + ",\n".join(f'"{kind}": {{\n{text}\n}}' for kind, text in zip(found, lines, strict=True)) + "}")
