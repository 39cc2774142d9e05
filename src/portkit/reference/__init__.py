"""The source as transformers and peft see it. For workers only, since it needs torch."""
