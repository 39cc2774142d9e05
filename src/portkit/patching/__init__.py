"""Everything that a patch file needs."""

from portkit.checkpoint import Checkpoint
from portkit.patching.helpers import Metadata, editing_adapter, editing_hparams, editing_metadata, is_draft, renaming
from portkit.patching.hooks import Filter, Item, Original, hooked
from portkit.patching.patch import Backport, Ours, Patch, Pending, Submitted, always
from portkit.patching.session import Upstream, current, stand_aside

__all__ = [
    "Backport",
    "Checkpoint",
    "Filter",
    "Item",
    "Metadata",
    "Original",
    "Ours",
    "Patch",
    "Pending",
    "Submitted",
    "Upstream",
    "always",
    "current",
    "editing_adapter",
    "editing_hparams",
    "editing_metadata",
    "hooked",
    "is_draft",
    "renaming",
    "stand_aside",
]
