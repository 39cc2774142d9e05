"""A real Ollama has to build the prompts that transformers builds."""

import copy

import pytest
import transformers as tf
from tokenizers import Tokenizer, processors
from transformers.utils.chat_template_utils import render_jinja_template

import portkit
from portkit.inference import go_template
from portkit.inference import ollama as ollama_files
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin
from tests.inputs import reported
from tests.support import SMOL, edit_json, metadata, published, with_texts

NAMED = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
CITY = {"type": "string", "description": 'A "name", such as: <Zürich> & co\\.'}
SCHEMA = {"type": "object", "properties": {"city": CITY, "days": {"type": "integer"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Rain, or not.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "tides", "description": "The sea.", "parameters": SCHEMA}},
]
ARGUMENTS = {"city": "A, <b>: {c}", "days": [1, {}, []]}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
SYSTEM, USER = {"role": "system", "content": "Be {{ brief }}."}, {"role": "user", "content": 'Say "hi" in Zürich'}
ANSWER, NEXT = {"role": "assistant", "content": "Hi.\nOr hoi. "}, {"role": "user", "content": "And then?\n"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "12 <C>", "name": "weather", "tool_name": "weather", "tool_call_id": CALL["id"]}
CHATS = [
    [USER],
    [SYSTEM, USER],
    [USER, ANSWER, NEXT],
    [SYSTEM, USER, ANSWER, NEXT, ANSWER, USER, ANSWER, NEXT, ANSWER, USER],
]
TOOL_USES = [[USER], [SYSTEM, USER, CALLING, RESULT], [USER, CALLING, RESULT, ANSWER, NEXT, CALLING, RESULT]]
CUSTOM = (
    '{% for m in messages %}{{ \'{{\' }}""" {{ m.role | upper }}\u00a0é}}\t'
    "{{ m.content | trim }}{ {{ '{' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ strftime_now('%B %d, %Y') }} \"\"{{ '{' }}{% endif %}"
)
NUMBERED = "{% for m in messages %}[Round {{ loop.index }}] {{ m.content }}{% endfor %}"
WITH_TOOLS = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
]


def template_named(name):
    return CUSTOM if name == "custom" else (ensure_tree(pin()) / f"models/templates/{name}.jinja").read_text()


def in_transformers(template, messages, tools=None):
    options = {"chat_template": template, "tools": tools, "add_generation_prompt": True}
    return render_jinja_template([copy.deepcopy(messages)], **options, **NAMED)[0][0]


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A tiny model with so long a context that Ollama drops no message."""
    folder = reported.save(tmp_path_factory.mktemp("roomy"), reported.tiny(max_position_embeddings=16384))
    return portkit.convert(folder, outfile=folder / "m.gguf", verify=False, skip_checks=["miniature"]).path


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*WITH_TOOLS, "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct", "custom"])
def test_ollama_builds_the_same_prompts(name, roomy, ollama):
    derived = go_template.derive({"default": (template := template_named(name))}, NAMED, "")
    roomy.with_name("Modelfile").write_text(ollama_files.modelfile([roomy.name], derived.go_template, [], {}))
    ollama.ollama("create", "m", cwd=roomy.parent)
    for messages in (each for each in CHATS if "gemma" not in name or SYSTEM not in each):
        assert ollama.prompt("m", messages) == in_transformers(template, messages)
    for messages in TOOL_USES if name in WITH_TOOLS else ():
        assert ollama.prompt("m", messages, tools=TOOLS) == in_transformers(template, messages, TOOLS)
    if "gemma" in name:  # which has no system role
        merged = USER | {"content": f"{SYSTEM['content']}\n\n{USER['content']}"}
        assert ollama.prompt("m", [SYSTEM, USER]) == in_transformers(template, [merged])


@pytest.mark.sweep
def test_smollm2_keeps_its_default_system_prompt(ollama, convert):
    result = convert(published(SMOL), outtype="q8_0", modelfile=True)
    ollama.ollama("create", "smol", "-f", result.modelfile)
    tokenizer = tf.AutoTokenizer.from_pretrained(published(SMOL))
    expected = tokenizer.apply_chat_template([USER], tokenize=False, add_generation_prompt=True)
    assert "named SmolLM" in expected and ollama.prompt("smol", [USER]) == expected


@pytest.mark.sweep
def test_a_bos_is_not_doubled(llama, ollama, convert):
    edit_json(llama / "tokenizer_config.json", chat_template=template_named("google-gemma-2-2b-it"))
    tokenizer = Tokenizer.from_file(str(llama / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.save(str(llama / "tokenizer.json"))
    result = convert(llama, modelfile=True, outfile=llama.with_name("a name.gguf"))
    ollama.ollama("create", "bos", "-f", result.modelfile)
    text = in_transformers(template_named("google-gemma-2-2b-it"), [USER])
    assert ollama.chat("bos", [USER])["prompt_eval_count"] == len(tokenizer.encode(text, add_special_tokens=False))


def test_a_template_with_no_go_form_gets_no_modelfile(llama, convert):
    earlier = convert(llama, modelfile=True)
    edit_json(llama / "tokenizer_config.json", chat_template=NUMBERED)
    result = convert(llama, modelfile=True, outfile=earlier.path)
    assert not result.modelfile and not list(result.path.parent.glob("Modelfile"))
    assert any("No Modelfile" in each and "turn's number" in each for each in result.warnings)


def test_someones_modelfile_is_kept(llama, convert):
    path = convert(llama, modelfile=True).modelfile
    assert "The Modelfile here was for 0.gguf, and is now for 1.gguf." in convert(llama, modelfile=True).warnings
    assert "FROM ./1.gguf" in path.read_text()
    path.write_text(edited := path.read_text() + "PARAMETER top_k 1\n")
    with pytest.raises(portkit.InputError, match="Modelfile would be replaced"):
        convert(llama, modelfile=True)
    assert path.read_text() == edited


@pytest.mark.parametrize("name", ["Qwen3-Coder", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"])
def test_tools_that_ollama_could_not_write_are_left_out(name):
    derived = go_template.derive(
        {"default": template_named("Qwen-Qwen2.5-7B-Instruct"), "tool_use": template_named(name)}, NAMED, ""
    )
    assert derived.without_tools and "Tools" not in derived.go_template


@pytest.mark.parametrize(("name", "edits"), [("Qwen-Qwen3-0.6B", True), ("Qwen-Qwen2.5-7B-Instruct", False)])
def test_a_template_that_drops_reasoning_is_reported(name, edits):
    assert bool(go_template.derive({"default": template_named(name)}, NAMED, "").limits) == edits


def test_a_bos_that_llama_cpp_adds_unasked_is_left_out(good_gguf, tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    texts = {"pre": "llama-bpe", "add_bos_token": None}
    keys = {f"tokenizer.ggml.{key}": text for key, text in texts.items()} | {"tokenizer.chat_template": template}
    path = with_texts(good_gguf, tmp_path / "a.gguf", keys)
    written = portkit.convert(path, outtype="q8_0", outfile=tmp_path, modelfile=True).modelfile.read_text()
    bos = metadata(path)["tokenizer.ggml.tokens"][metadata(path)["tokenizer.ggml.bos_token_id"]]
    assert "TEMPLATE" in written and bos not in written.partition("PARAMETER")[0]
