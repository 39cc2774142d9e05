"""Mean KL of right files of each type on real models: the measurements behind verify's default thresholds."""

import portkit
from portkit.system.workspace import workspace

MODELS = ("EleutherAI/pythia-70m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TYPES = ("f32", "f16", "bf16", "q8_0", "q5_k_m", "q4_0", "q2_k")


def main() -> None:
    print("| Type | " + " | ".join(model.partition("/")[2] for model in MODELS) + " | Threshold |\n" + "|---" * 5 + "|")
    with workspace() as folder:
        for outtype in TYPES:
            checks = []
            for model in MODELS:
                gguf = portkit.convert(model, outtype=outtype, verify=False, outfile=folder / "model.gguf").path
                checks.append(portkit.verify(gguf, source=model)["logits"].figures)
            print(
                f"| {outtype} | "
                + " | ".join(f"{each['mean_kl']:.1e}" for each in checks)
                + f" | {checks[0]['max_kl']:g} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
