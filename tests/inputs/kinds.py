"""Tiny embedding models, scorers and vision models."""

import json
import string

import tokenizers
import torch
import transformers as tf
from safetensors.torch import load_file

from tests.inputs import reported

TOWER = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def bert(folder, cls=tf.BertModel, cased=False, **settings):
    """Returns the model."""
    torch.manual_seed(0)
    letters = string.ascii_letters + string.digits + "é"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, *(f"##{c}" for c in letters)]
    tokenizer = tf.BertTokenizer(vocab={word: i for i, word in enumerate(words)}, do_lower_case=not cased)
    model = cls(cls.config_class(**reported.TINY | dict(vocab_size=len(words)) | settings)).eval()
    reported.save(folder, model, tokenizer)
    return model


def unigram(cls, special, **options):
    trained = tokenizers.SentencePieceUnigramTokenizer()
    trained.train_from_iterator(reported.prose(), 600, False, special, unk_token="<unk>")
    return cls(vocab=[tuple(entry) for entry in json.loads(trained.to_str())["model"]["vocab"]], **options)


def xlm_roberta(folder, **settings):
    torch.manual_seed(0)
    tokenizer = unigram(tf.XLMRobertaTokenizer, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    config = tf.XLMRobertaConfig(**reported.TINY, vocab_size=len(tokenizer), type_vocab_size=1, **settings)
    return reported.save(folder, tf.XLMRobertaForSequenceClassification(config), tokenizer)


def t5(folder, **settings):
    torch.manual_seed(0)
    tokenizer = unigram(tf.T5Tokenizer, ["<pad>", "</s>", "<unk>"], extra_ids=4)
    sizes = dict(d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, decoder_start_token_id=0)
    model = tf.T5ForConditionalGeneration(tf.T5Config(**sizes, vocab_size=len(tokenizer), **settings))
    return reported.save(folder, model, tokenizer)


def gemma_tokenizer():
    return reported.sentencepiece_tokenizer(tf.GemmaTokenizer, False)[0]


def embedding_gemma(folder):
    torch.manual_seed(0)
    settings = dict(use_bidirectional_attention=True, num_hidden_layers=6)
    reported.save(folder, reported.tiny_gemma(tf.Gemma3TextConfig, **settings).model, gemma_tokenizer())
    return with_modules(folder, "mean_tokens", (128, False, "linear.Identity"), (64, False, "linear.Identity"))


def with_modules(folder, pooling, *dense):
    """Each Dense module is (outputs, bias, activation)."""
    kinds, width = {"": "Transformer", "1_Pooling": "Pooling"}, 64
    modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | modes)
    for outputs, bias, activation in dense:
        kinds[path := f"{len(kinds)}_Dense"] = "Dense"
        sizes = dict(in_features=width, out_features=outputs, bias=bias)
        write_json(folder / path / "config.json", sizes | dict(activation_function=f"torch.nn.modules.{activation}"))
        reported.write_weights(folder / path, torch.nn.Linear(width, outputs, bias).state_dict(prefix="linear."))
        width = outputs
    entries = [dict(path=path, type=f"sentence_transformers.models.{kind}") for path, kind in kinds.items()]
    write_json(folder / "modules.json", [dict(entry, idx=i, name=str(i)) for i, entry in enumerate(entries)])
    return folder


def with_processor(folder, **image):
    image |= dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)
    write_json(folder / "processor_config.json", dict(image_processor=image))
    return folder


def gemma3_vision(folder, published_names=False):
    """Without its processor. Returns the model."""
    torch.manual_seed(0)
    text = reported.tiny_gemma(tf.Gemma3TextConfig).config.to_dict()
    vision = dict(TOWER, image_size=56, patch_size=14, vision_use_head=False)
    ids = dict(boi_token_index=1997, eoi_token_index=1998, image_token_index=1999)
    config = tf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, **ids)
    model = tf.Gemma3ForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.15)
    stored = load_file(reported.save(folder, model, gemma_tokenizer()) / "model.safetensors")
    if published_names:
        reported.write_weights(
            folder, {k.replace("tower.", "tower.vision_model."): v.clone() for k, v in stored.items()}
        )
    return model


def qwen_vision(folder):
    torch.manual_seed(0)
    text = dict(reported.TINY, vocab_size=1024, num_key_value_heads=2, bos_token_id=1, eos_token_id=2)
    text["rope_parameters"] = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 3, 3])
    vision = dict(
        depth=4, hidden_size=32, intermediate_size=64, num_heads=2, out_hidden_size=64, initializer_range=0.15
    )
    config = tf.Qwen2_5_VLConfig(text_config=text, vision_config=vision | dict(fullatt_block_indexes=[1, 3]))
    reported.save(folder, tf.Qwen2_5_VLForConditionalGeneration(config))
    return with_processor(folder, patch_size=14, merge_size=2, temporal_patch_size=2)
