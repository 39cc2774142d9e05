"""Upstream reads GPT-2's context length from `n_ctx`, which new configs lack and transformers ignores."""

from portkit.patching import Checkpoint, Patch, Pending, Upstream, editing_hparams


def lacks_true_n_ctx(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.settings
    return checkpoint.model_type == "gpt2" and settings.get("n_ctx") != settings.get("n_positions", 1024)


def use_positions(hparams: dict[str, int]) -> None:
    hparams["n_ctx"] = hparams["n_positions"]


def fixed(upstream: Upstream) -> bool:
    model = upstream.trial("GPT2Model", architectures=["GPT2LMHeadModel"], model_type="gpt2", n_positions=7)
    try:
        model.set_gguf_parameters()
    except KeyError:
        return False
    return bool(model.gguf_writer.kv_data[0]["gpt2.context_length"].value == 7)


PATCH = Patch(
    status=Pending(), applies=lacks_true_n_ctx, hooks=editing_hparams("GPT2Model", use_positions), fixed=fixed
)
