"""Pip, an example of a new class: a Llama that multiplies its embeddings by `embedding_gain`."""

import transformers


class PipConfig(transformers.LlamaConfig):
    model_type = "pip"


class PipForCausalLM(transformers.LlamaForCausalLM):
    config_class = PipConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda module, ids, rows: rows * config.embedding_gain)
