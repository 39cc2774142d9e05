"""Implements `portkit new`, which creates a port's folder from a hub id."""

import shlex
from pathlib import Path

import tomlkit

from portkit.checkpoint.card import front_matter
from portkit.checkpoint.read import read_settings
from portkit.checkpoint.source import open_source
from portkit.checks import Findings
from portkit.conversion.outtypes import check_type
from portkit.conversion.port import Port, PortSource
from portkit.errors import InputError
from portkit.events import Reporter
from portkit.patching.registry import all_patches
from portkit.pipeline.inspecting import inspect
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

`{repo}` at revision `{revision}`.

## The defect

To fill in: what llama.cpp's converter does with this model, unpatched. These patches applied:

{patches}

## The evidence

To fill in: the error or the figure that `portkit convert --without PATCH` and `portkit verify` show.

## Commands

```sh
portkit convert {folder}
portkit reproduce {folder}
```

## Expected result

<!-- lock -->
Not locked yet. `portkit lock` fills this in.
<!-- /lock -->
"""


def new_port(
    folder: Path, repo: str, revision: str | None, outtype: str, reporter: Reporter, subfolder: str | None = None
) -> Port:
    if existing := [
        name for name in ("port.toml", "convert_wrapper.py", "RECIPE.md", "config.json") if (folder / name).exists()
    ]:
        raise InputError(f"{folder} already has {existing[0]}. Choose another folder.")
    check_type(outtype.lower(), reporter)
    source = open_source(repo, revision, subfolder)
    if not source.repo:
        raise InputError(f"{repo} is a folder, and a port pins a revision on the hub. Give --source a hub id.")
    findings = Findings((), reporter)
    checkpoint = read_settings(source, findings)
    if checkpoint.unrecognised:
        findings.refuse(checkpoint.unrecognised)
    findings.raise_problems()
    card, _ = front_matter(checkpoint.texts.get("README.md", ""))
    licence = card.get("license_name") or card.get("license", "")
    if not licence:
        reporter.warn("The model card names no licence. Fill in source.license in port.toml before you claim.")
    # The full URL can't be mistaken for a port's name or a folder.
    inspection = inspect(
        f"https://huggingface.co/{source.repo}", revision=source.revision, subfolder=source.subfolder, reporter=reporter
    )
    for problem in inspection.problems:
        reporter.warn(f"It doesn't convert yet: {problem}")
    names = [name for name in inspection.patches if all_patches()[name].standing != "ours"]
    settings = {"format": 1, "family": checkpoint.model_type, "outtype": outtype.lower()}
    pinned = PortSource(repo=source.repo, revision=str(source.revision), subfolder=source.subfolder, license=licence)
    texts = {
        "port.toml": tomlkit.dumps(settings | {"source": pinned.model_dump(exclude_none=True)}),
        "convert_wrapper.py": WRAPPER.format(
            imports=f"from portkit.patches import {', '.join(names)}\n" if names else "",
            patches=", ".join(f"{name}.PATCH" for name in names) + "," * (len(names) == 1),
        ),
        "RECIPE.md": RECIPE.format(
            name=folder.resolve().name,
            repo=source.repo,
            revision=source.revision,
            patches="\n".join(f"- `{name}`: {inspection.patches[name]}" for name in names) or "- none",
            folder=shlex.quote(f"./{folder.resolve().name}"),
        ),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with workspace(folder) as scratch:
        for name, text in texts.items():
            (scratch / name).write_text(text, encoding="utf-8", errors="replace", newline="")
        move_into_place(scratch, {name: name for name in texts})
    return Port.read(folder)
