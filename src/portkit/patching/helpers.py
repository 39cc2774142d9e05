"""Ready-made hooks for the most common kinds of patch."""

import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from portkit.checkpoint.staging import INDEX
from portkit.errors import InputError
from portkit.patching.hooks import Hook, Original
from portkit.patching.session import current, stand_aside


class Metadata(MutableMapping[str, Any]):
    """The GGUF metadata that upstream's `writer` is about to write. In a key, `{arch}` stands for the architecture.

    A new key takes its GGUF type from its Python type.
    """

    def __init__(self, writer: Any) -> None:
        self.writer = writer
        self.changed = False

    @property
    def architecture(self) -> str:
        return str(self.writer.arch)

    @property
    def layers(self) -> int:
        """The number of layers, not counting draft (MTP) layers."""
        return int(self.get("{arch}.block_count", 0) - self.get("{arch}.nextn_predict_layers", 0))

    def __getitem__(self, key: str) -> Any:
        return self.writer.kv_data[0][key.format(arch=self.writer.arch)].value

    def __setitem__(self, key: str, value: Any) -> None:
        import gguf

        key = key.format(arch=self.writer.arch)
        if key not in self:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            self.writer.add_key_value(key, value, kind)
        elif self[key] != value:
            self.writer.kv_data[0][key].value = value
        else:
            return
        self.changed = True

    def __delitem__(self, key: str) -> None:
        del self.writer.kv_data[0][key.format(arch=self.writer.arch)]
        self.changed = True

    def replace(self, key: str, value: Any) -> None:
        """Set a key whose GGUF type may change."""
        self.pop(key, None)
        self[key] = value

    def add_vector(self, tensor: str, values: Sequence[float]) -> None:
        """Add a one-dimensional F32 tensor, named `tensor`, that holds `values`."""
        import numpy as np

        self.writer.add_tensor(tensor, np.array(values, dtype=np.float32))
        self.changed = True

    def shape(self, tensor: str) -> tuple[int, ...] | None:
        """Return the shape, in torch's order, of the named GGUF tensor, or None if it won't be written."""
        return next((tuple(shard[tensor].shape) for shard in self.writer.tensors if tensor in shard), None)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.writer.kv_data[0]))

    def __len__(self) -> int:
        return len(self.writer.kv_data[0])


def is_draft(model: Any, name: str) -> bool:
    """Return whether the tensor or module `name` is in a draft (MTP) layer, which `model` numbers after its own."""
    layer = re.search(r"layers\.(\d+)\.", name)
    return name.startswith("mtp.") or bool(layer and int(layer[1]) >= model.hparams.get("num_hidden_layers", 10**6))


def editing_metadata(edit: Callable[[Metadata], None]) -> dict[str, Hook]:
    """Return hooks that call `edit(metadata)` once upstream has set a language model's metadata and vocabulary."""

    def prepare_metadata(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        edit(metadata := Metadata(model.gguf_writer))
        if not metadata.changed:
            stand_aside()

    return {"TextModel.prepare_metadata": prepare_metadata}


def editing_settings(edit: Callable[[Metadata], None]) -> dict[str, Hook]:
    """Return hooks that call `edit(metadata)` after a language model's tensors and settings, before its vocabulary."""

    def prepare_metadata(original: Original, model: Any, vocab_only: bool) -> None:
        original(vocab_only=vocab_only)
        metadata = Metadata(model.gguf_writer)
        if isinstance(model, current().upstream["TextModel"]) and not vocab_only:
            edit(metadata)
        if not metadata.changed:
            stand_aside()

    return {"ModelBase.prepare_metadata": prepare_metadata}


def adding_tensors(make: Callable[[Any], Mapping[str, Callable[[], Any]]]) -> dict[str, Hook]:
    """Return hooks that add source tensors to a language model. `make(model)` returns their loaders, by name."""

    def prepare_tensors(original: Original, model: Any) -> None:
        if isinstance(model, current().upstream["TextModel"]) and (extra := make(model)):
            model.model_tensors.update(extra)
        else:
            stand_aside()
        original()

    return {"ModelBase.prepare_tensors": prepare_tensors}


def editing_hparams(model_class: str, edit: Callable[[dict[str, Any]], None]) -> dict[str, Hook]:
    """Return hooks that call `edit(hparams)` on the language model's hyperparameters as `model_class` is built.

    Depending on the commit, the class reads them from its argument, through load_hparams, or both.
    """

    def apply_edit(hparams: dict[str, Any]) -> dict[str, Any]:
        edit(hparams.get("text_config", hparams))
        return hparams

    def init(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
        session = current()
        with session.hook("ModelBase.load_hparams", lambda load, *a, **k: apply_edit(load(*a, **k))):
            given = kwargs.get("hparams")
            hparams = apply_edit(given) if given else session.upstream["ModelBase"].load_hparams(session.folder, False)
            original(*args, **kwargs | {"hparams": hparams})

    return {f"{model_class}.__init__": init}


def renaming(rename: Callable[[str], str]) -> dict[str, Hook]:
    """Return hooks that show upstream each tensor as if it had been saved under `rename(name)`."""

    def load_renamed(original: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
        tensors: dict[str, Any] = {}
        for name, tensor in original(*args, **kwargs).items():
            if (new := rename(name)) in tensors:
                raise InputError(f"Two tensors would both be named {new}, one of them {name}. Remove the stale one.")
            tensors[new] = tensor
        return tensors

    def index_tensors(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        session = current()
        (session.folder / INDEX).unlink(missing_ok=True)  # it has the old names
        with (
            session.hook("gguf.utility.SafetensorsLocal.__enter__", lambda enter, _: load_renamed(enter)),
            session.hook("torch.load", load_renamed),
        ):
            return original(*args, **kwargs)

    return {"ModelBase.index_tensors": index_tensors}


def editing_adapter(edit: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Hook]:
    """Return hooks that replace an adapter's tensors with `edit(tensors)` as upstream loads them."""

    def load(original: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return edit(original(*args, **kwargs))

    return {"safetensors.torch.load_file": load, "torch.load": load}
