"""Everything that a patch file may import. Helpers that need torch are in `reference` and `streaming`."""

from portkit.checkpoint import Checkpoint, kind, reranking
from portkit.checkpoint.adapter import pairs
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.checkpoint.patterns import Patterns, pattern_value
from portkit.checkpoint.quantization import has_nvfp4, quantized_modules
from portkit.checkpoint.read import WRAPPERS, vocabulary_from
from portkit.checkpoint.tokenizer import sentencepiece, splitting, templates, wordpiece
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary
from portkit.errors import InputError
from portkit.patching import samples
from portkit.patching.helpers import (
    Metadata,
    adding_tensors,
    editing_adapter,
    editing_hparams,
    editing_metadata,
    editing_settings,
    is_draft,
    renaming,
)
from portkit.patching.hooks import Filter, Item, Original, hooked
from portkit.patching.patch import Backport, Ours, Patch, Pending, Submitted, always
from portkit.patching.session import Upstream, current, stand_aside
from portkit.patching.trials import Sample, weight
from portkit.upstream import quirks

__all__ = [
    "OTHER_TOWERS",
    "WRAPPERS",
    "Backport",
    "Checkpoint",
    "Filter",
    "InputError",
    "Item",
    "Metadata",
    "Original",
    "Ours",
    "Patch",
    "Patterns",
    "Pending",
    "Sample",
    "Submitted",
    "Upstream",
    "Vocabulary",
    "adding_tensors",
    "always",
    "current",
    "editing_adapter",
    "editing_hparams",
    "editing_metadata",
    "editing_settings",
    "has_nvfp4",
    "hooked",
    "is_draft",
    "kind",
    "pairs",
    "pattern_value",
    "quantized_modules",
    "quirks",
    "renaming",
    "reranking",
    "samples",
    "sentencepiece",
    "splitting",
    "stand_aside",
    "templates",
    "vocabulary_from",
    "weight",
    "wordpiece",
]
