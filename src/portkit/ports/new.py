"""Implements `portkit new`, which creates a port's folder for a model on the hub or in a folder."""

import shlex
from pathlib import Path
from typing import Any

import tomlkit

from portkit.checkpoint import own_code
from portkit.checkpoint.card import front_matter
from portkit.checkpoint.read import read_settings
from portkit.checkpoint.source import open_source
from portkit.checks import Findings
from portkit.conversion.outtypes import check_type
from portkit.conversion.port import Port, PortSource
from portkit.errors import InputError
from portkit.events import Reporter
from portkit.options import Options
from portkit.patching.registry import all_patches
from portkit.pipeline.inspecting import Inspection, inspect
from portkit.system.workspace import move_into_place, workspace

WRAPPER = '''\
"""Converts the model that port.toml names. RECIPE.md says why it needs these patches."""

{imports}from portkit.wrappers import hf

PATCHES = ({patches})

if __name__ == "__main__":
    hf.main(PATCHES)
'''
RECIPE = """\
# {name}

{origin}

## The defect

To fill in: what llama.cpp's converter does with this model, unpatched. These patches applied:

{patches}

## The evidence

To fill in: the error or the figure that `portkit convert --without PATCH` and `portkit verify` show.

## Commands

```sh
portkit convert {arguments}
portkit reproduce {arguments}
```

## Expected result

<!-- lock -->
Not locked yet. `portkit lock` fills this in.
<!-- /lock -->
"""
UNPUBLISHED = "A model that is not on the hub. CHECKPOINT stands for its folder."


def new_port(folder: Path, options: Options, reporter: Reporter) -> Port:
    """Write a port for `options.source`. One in a folder is not pinned, and later commands name it with --source."""
    outtype = str(options.outtype).lower()
    if existing := [
        name for name in ("port.toml", "convert_wrapper.py", "RECIPE.md", "config.json") if (folder / name).exists()
    ]:
        raise InputError(f"{folder} already has {existing[0]}. Choose another folder.")
    check_type(outtype, reporter)
    source = open_source(str(options.source), options.revision, options.subfolder)
    if source.folder and folder.resolve().is_relative_to(source.folder.resolve()):
        raise InputError(f"{folder} is inside the checkpoint's folder. Choose a folder beside it.")
    findings = Findings((), reporter)
    checkpoint = read_settings(source, findings)
    if checkpoint.unrecognised:
        findings.refuse(checkpoint.unrecognised)
    findings.raise_problems()
    card, _ = front_matter(checkpoint.texts.get("README.md", ""))
    licence = card.get("license_name") or card.get("license", "")
    if not licence and source.repo:
        reporter.warn("The model card names no licence. Fill in source.license in port.toml before you claim.")
    # The full URL can't be mistaken for a port's name or a folder.
    where: dict[str, Any] = {"revision": source.revision, "subfolder": source.subfolder} if source.repo else {}
    inspection = inspect(
        f"https://huggingface.co/{source.repo}" if source.repo else Path(str(source.folder)).absolute(),
        architecture=options.architecture,
        reporter=reporter,
        **where,
    )
    if not isinstance(inspection, Inspection):
        raise InputError(f"{inspection.source} is a GGUF, and a port starts from a checkpoint. Give --source one.")
    for problem in inspection.problems:
        reporter.warn(f"It doesn't convert yet: {problem}")
    names = [name for name in inspection.patches if all_patches()[name].standing != "ours"]
    settings: dict[str, Any] = {"format": 1, "family": checkpoint.model_type, "outtype": outtype}
    settings |= {"architecture": options.architecture} if options.architecture else {}
    arguments, origin = [f"./{folder.resolve().name}"], f"`{source.repo}` at revision `{source.revision}`."
    if source.repo:
        pinned = PortSource(
            repo=source.repo, revision=str(source.revision), subfolder=source.subfolder, license=licence
        )
        settings["source"] = pinned.model_dump(exclude_none=True)
    else:
        arguments, origin = [*arguments, "--source", "CHECKPOINT"], UNPUBLISHED
    arguments += ["--trust-remote-code"] * own_code.needs_trust(checkpoint)
    texts = {
        "port.toml": tomlkit.dumps(settings),
        "convert_wrapper.py": WRAPPER.format(
            imports=f"from portkit.patches import {', '.join(names)}\n" if names else "",
            patches=", ".join(f"{name}.PATCH" for name in names) + "," * (len(names) == 1),
        ),
        "RECIPE.md": RECIPE.format(
            name=folder.resolve().name,
            origin=origin,
            patches="\n".join(f"- `{name}`: {inspection.patches[name]}" for name in names) or "- none",
            arguments=shlex.join(arguments),
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with workspace(folder) as scratch:
        for name, text in texts.items():
            (scratch / name).write_text(text, encoding="utf-8", errors="replace", newline="")
        move_into_place(scratch, {name: name for name in texts})
    return Port.read(folder)
