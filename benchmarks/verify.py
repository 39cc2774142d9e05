"""What `portkit verify --source` costs on a Q4_K_M file, at two sizes, beside converting it."""

import portkit
from benchmarks.measure import PORTKIT, measure, published
from portkit.system.workspace import workspace

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-410m")


def main() -> None:
    print("| Model | Convert | Verify | Ratio | Verify's peak | The weights in f32 |\n" + "|---" * 6 + "|")
    for model in MODELS:
        source = published(model)
        with workspace() as folder:
            gguf = folder / "model.gguf"
            convert = measure([*PORTKIT, "convert", source, "--outtype", "q4_k_m", "--outfile", gguf])
            verify = measure([*PORTKIT, "verify", gguf, "--source", source, "--strict"])
        cells = (
            model.partition("/")[2],
            f"{convert.seconds:.0f} s",
            f"{verify.seconds:.0f} s",
            f"{verify.seconds / convert.seconds:.1f}",
            f"{verify.peak_bytes / 1e9:.2f} GB",
            f"{4 * portkit.inspect(source).parameters / 1e9:.2f} GB",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
