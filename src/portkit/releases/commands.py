"""Generates the section of a release's card that says how to download and run it."""

import shlex

from portkit.checkpoint.ggufs import has_tag
from portkit.conversion.outtypes import file_tag
from portkit.inference import ollama
from portkit.quantization.budget import SIZE
from portkit.releases.markdown import code_block, link, plain
from portkit.releases.ollama_files import file_for_ollama
from portkit.releases.record import Release, ReleaseEntry

UNKNOWN_REPO = "OWNER/REPO"


def running_section(release: Release) -> list[str]:
    repo, entry = release.repo or UNKNOWN_REPO, release.entry(release.recommended)
    names = [output.file for each in (entry, release.projector) if each for output in each.outputs]
    is_main = release.branch in (None, "main")  # the only branch that llama.cpp and Ollama download from
    download = [
        "hf",
        "download",
        repo,
        *names,
        *["--revision", str(release.branch)] * (not is_main),
        "--local-dir",
        ".",
    ]
    parts = [f"In place of `{UNKNOWN_REPO}`, write this repository's name."] * (not release.repo)
    if release.serve and is_main:
        serve = ["llama-server", *_hub_flags(release, repo, entry), *release.serve]
        parts += ["As a server, which downloads the file:", code_block(shlex.join(serve))]
    parts += ["From a download:", code_block(f"{shlex.join(download)}\n{release.run}"), *map(plain, release.notes)]
    return parts + _ollama_section(release, repo if is_main else None)


def _hub_flags(release: Release, repo: str, entry: ReleaseEntry) -> list[str]:
    """Return llama.cpp's flags for a file on the hub. It takes the first file whose name has the tag as a word."""
    tag = file_tag(entry.type)
    matches = [each for each in release.files if has_tag(each.outputs[0].file, tag)]
    return ["-hf", f"{repo}:{tag}"] if matches == [entry] else ["-hf", repo, "-hff", entry.outputs[0].file]


def _ollama_section(release: Release, repo: str | None) -> list[str]:
    if not (entry := file_for_ollama(release)):
        reason = ollama.IS_SPLIT if release.runs_in_ollama else release.ollama_limit
        return [f"It is not for Ollama: {plain(reason or '')}."]
    name = ollama.local_name(release.name)
    parts = [
        f"In Ollama, from a folder with {link(entry.outputs[0].file)} and the `Modelfile`:",
        code_block(f"ollama create {name} -f Modelfile\nollama run {name}"),
    ]
    if repo and release.ollama_template:
        # The hub takes a known type's name as a tag, or else a whole file name.
        tag = entry.outputs[0].file if SIZE.fullmatch(entry.type) else file_tag(entry.type)
        parts += [
            "Or from the hub, which serves the `template` and `params` here. portkit's tests can't try this route:",
            code_block(shlex.join(["ollama", "run", f"hf.co/{repo}:{tag}"])),
        ]
    return parts + ([plain(release.ollama_limit)] if release.ollama_limit else [])
