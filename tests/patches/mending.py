"""Runs in a worker: asks each patch's `fixed` about upstream as it is, and with the defect mended."""

import json
import logging
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

from portkit.checkpoint.read import read_adapter, read_settings, with_weights
from portkit.checkpoint.source import open_source
from portkit.checks import Findings
from portkit.patching import Upstream, hooked, trials
from portkit.patching.registry import all_patches
from portkit.patching.session import Session
from portkit.patching.state import installed
from portkit.wrappers import vendor

# One of its forms lies behind another patch's defect.
ALSO = {"lora_alpha": ["lora_experts"]}


def mended(upstream, name, folder):
    """The patch's own hooks stand in for upstream's fix."""
    source, findings = open_source(folder), Findings()
    checkpoint = with_weights(read_settings(source, findings), findings)
    if (folder / "adapter_config.json").exists():
        checkpoint = replace(checkpoint, adapter=read_adapter(source, Findings()), vocabulary=None)
    patches = all_patches()
    is_sample = folder.name == "model"  # of those, some are healthy, for comparison
    names = [each for each in (name, *ALSO.get(name, ())) if not is_sample or patches[each].applies(checkpoint)]
    return installed([patches[each] for each in names], Session(upstream, checkpoint, folder, findings))


def when_mended(upstream, patch):
    def run_script(original, _, folder, options):
        with mended(upstream, patch.name, folder):
            original(upstream, folder, options)

    def trial(original, _, name, **config):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps({"model_type": "trial"} | config))
        stack.enter_context(mended(upstream, patch.name, folder))
        return original(name, **config)

    with upstream.undisturbed(), ExitStack() as stack:
        stack.enter_context(hooked(trials, "run_script", run_script))
        stack.enter_context(hooked(Upstream, "trial", trial))
        return patch.fixed(upstream)


def when_failing(upstream, patch):
    with mock.patch.object(trials, "run_script", side_effect=OSError("unrelated")) as run_script:
        return as_it_is(upstream, patch) and run_script.called


def as_it_is(upstream, patch):
    with upstream.undisturbed():
        return patch.fixed(upstream)


def traces(upstream):
    """As texts, so that a list or a dict that was changed in place shows too."""
    owners = [*upstream.classes.values(), *(cls for cls in vars(upstream["gguf"]).values() if type(cls) is type)]
    classes = [{name: repr(value) for name, value in vars(cls).items() if name != "__slotnames__"} for cls in owners]
    return classes, list(sys.path), list(sys.argv), logging.root.manager.disable


def answers():
    upstream = vendor.loaded[0]
    before = traces(upstream)
    patches = [patch for patch in all_patches().values() if patch.fixed]
    questions = (as_it_is, when_mended, when_failing)
    found = {ask.__name__: {patch.name: ask(upstream, patch) for patch in patches} for ask in questions}
    return found | {"untouched": traces(upstream) == before}
