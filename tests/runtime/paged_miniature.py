"""Runs in a worker: one family's miniature in llama.cpp, with its weights loaded and with them paged."""

from dataclasses import replace

import numpy as np

from portkit.atlas import miniature_run, tiny_configs
from portkit.atlas.agreement import random_passage
from portkit.atlas.workbench import NoVerdict
from portkit.reference import miniature
from portkit.runtime import probe


def largest_difference(checkpoint, bench, scratch):
    try:
        checkpoint = tiny_configs.saved(replace(checkpoint, config=tiny_configs.tiny_config(checkpoint)))
        miniature.save(miniature.build(checkpoint, 0), checkpoint, scratch / "miniature")
        gguf = miniature_run._convert(bench, scratch)
    except NoVerdict:
        return None
    probe.PIECE = 1  # the least, which is 16 rows
    engine, texts = bench.runtime.engine(scratch), [random_passage(400, length, length) for length in (96, 9, 30)]
    loaded = [engine.run(gguf, each)[0].scores for each in texts]
    if not all(loaded):
        return None
    paged = [each for each, _ in engine.in_f32().run_all(gguf, texts)]
    assert all(each.scores for each in paged), paged[0].log[-2000:]
    return max(float(np.abs(a.of(0) - b.scores.of(0)).mean()) for a, b in zip(loaded, paged, strict=True))
