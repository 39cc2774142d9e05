"""Generates a release's files for Ollama: a Modelfile, and the `template` and `params` that the hub serves."""

from portkit.inference import ollama
from portkit.releases.record import PARAMS, TEMPLATE, Release, ReleaseEntry


def file_for_ollama(release: Release) -> ReleaseEntry | None:
    """Return the recommended file, or else the largest that isn't split, or None if Ollama can run none."""
    unsplit = [each for each in release.files if len(each.outputs) == 1 and release.runs_in_ollama]
    return min(unsplit, key=lambda each: each.type != release.recommended, default=None)


def ollama_files(release: Release) -> dict[str, str | None]:
    if not (chosen := file_for_ollama(release)):
        return {}
    names = [each.outputs[0].file for each in (chosen, release.projector) if each]
    return {
        ollama.MODELFILE: ollama.modelfile(names, release.ollama_template, release.stops, release.sampling),
        TEMPLATE: release.ollama_template,
        PARAMS: ollama.params(release.stops, release.sampling) if release.ollama_template else None,
    }
