"""What a GGUF is held against: its source model, or a port's oracle."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from portkit import worker
from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.model import EMBEDDINGS
from portkit.checkpoint.quantization import quantized_modules
from portkit.checkpoint.read import with_adapters_tokenizer
from portkit.findings import NOT_RUN, Verdict
from portkit.system.text import read_text
from portkit.tokenization.vocabulary import Vocabulary
from portkit.verification.evaluation import CONTEXT, Evaluation, Trial
from portkit.verification.expectations import expect_tokens
from portkit.verification.oracle import Oracle, Settings, Tokens
from portkit.verification.thresholds import MAX_KL

if TYPE_CHECKING:
    from portkit.verification.dump import Distance


def shipped_corpus() -> str:
    return Path(__file__).with_name("corpus.txt").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Standard:
    label: str
    corpus: str
    context: int = CONTEXT
    tokens: Tokens | None = None
    settings: Settings | None = None
    vocabulary: Vocabulary | None = None
    quantized: bool = False
    oracle: Oracle | None = None
    model: tuple[Checkpoint, Adapter | None] | None = None

    def max_kl(self, file_type: str) -> float:
        return (MAX_KL | (self.oracle.max_kl if self.oracle else {}))[file_type]

    def distance(self, evaluation: Evaluation, bos: int | None, trial: Trial, scratch: Path) -> "Distance | Verdict":
        """Or why there is none."""
        from portkit.verification.dump import distance_from_oracle

        if self.oracle:
            return distance_from_oracle(evaluation.dump(), self.oracle.logits)
        if not self.model:
            return Verdict(NOT_RUN, "This port has no oracle.")
        trial.runtime.reporter.step("Running the source in transformers")
        arguments = (*self.model, evaluation.dump_path, bos, scratch, trial.trust_remote_code)
        result: Distance | Verdict = worker.run(
            "portkit.verification.reference:compare", *arguments, trust=trial.trust_remote_code
        )
        return result


def from_oracle(oracle: Oracle, port: str) -> Standard:
    return Standard(
        f"the oracle of {port} ({oracle.made_with})",
        oracle.logits.corpus,
        oracle.logits.context,
        oracle.tokens,
        oracle.settings,
        quantized=oracle.quantized_source,
        oracle=oracle,
    )


def from_source(checkpoint: Checkpoint, adapter: Adapter | None, trial: Trial) -> Standard:
    tokenized, rows = checkpoint, None
    if adapter and not trial.lora:  # a merged model has the fine-tune's tokenizer, and perhaps more rows
        tokenized = with_adapters_tokenizer(checkpoint, adapter)
        names = {name.replace(".base_layer", "").replace(".modules_to_save", ""): name for name in adapter.tensors}
        rows = next((adapter.tensors[name].shape[0] for plain, name in names.items() if EMBEDDINGS.search(plain)), None)
    settings: Settings = worker.run("portkit.verification.reference:settings", checkpoint)
    source = checkpoint.source
    return Standard(
        f"{source.label}{f'@{source.revision}' if source.revision else ''}"
        + (f" + {adapter.source.label}" if adapter else ""),
        read_text(trial.corpus) if trial.corpus else shipped_corpus(),
        min(CONTEXT, settings.context_length or CONTEXT),
        expect_tokens(tokenized, rows) if tokenized.vocabulary else None,
        settings,
        tokenized.vocabulary,
        bool(quantized_modules(checkpoint)),
        model=(checkpoint, adapter),
    )
