"""Models in Ollama's store. test_families.py has the newer families in its dialect of GGUF."""

import re

import gguf
import pytest
from huggingface_hub import constants

from support import models
from support.gguf_files import write_gguf
from support.ollama import add_to_store
from tokenloom import LLM
from tokenloom.chat.template import Template
from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import computed
from tokenloom.models.gguf.ollama_dialect import restate
from tokenloom.models.gguf.vocabulary import GgufVocabulary
from tokenloom.models.locate import locate, open_checkpoint

LIBRARY = "registry.ollama.ai/library"
GO_TEMPLATE = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    """A tiny model with a real tokenizer: with its chat template, and with neither that nor a RoPE base."""
    folder = tmp_path_factory.mktemp("blob")
    models.save_tiny(folder, vocab_size=49152, hidden_size=24, num_hidden_layers=1)
    whole = write_gguf(folder, folder / "a.gguf").read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        for left_out in ("add_chat_template", "add_rope_freq_base"):
            patch.setattr(gguf.GGUFWriter, left_out, lambda writer, value: None)
        return whole, write_gguf(folder, folder / "b.gguf").read_bytes()


@pytest.fixture
def store(tmp_path, monkeypatch):
    locate(models.SMALL)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def prompt_of(llm, messages):
    tokens = [each.id for each in llm.chat(messages, max_tokens=1, prompt_logprobs=0).prompt_tokens]
    return models.tokenizer_file_of(models.SMALL).tokenizer.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize(
    ("manifest", "typed"),
    [
        (f"{LIBRARY}/tiny/latest", "tiny"),
        (f"{LIBRARY}/tiny3.2/1b-q4_K_M", "Tiny3.2:1b-q4_k_m"),
        (f"{LIBRARY}/tiny/1b", "https://ollama.com/library/tiny:1b"),
        (f"{LIBRARY}/tiny/1b", "ollama.com/tiny:1b"),
        ("registry.ollama.ai/someone/tiny/latest", "someone/tiny"),
        ("hf.co/someone/Tiny-GGUF/Q8_0", "hf.co/someone/Tiny-GGUF:Q8_0"),
        ("huggingface.co/someone/Tiny-GGUF/latest", "hf.co/someone/Tiny-GGUF"),
    ],
)
def test_a_model_is_found_by_its_name(store, blobs, manifest, typed):
    add_to_store(store, manifest, model=blobs[0])
    assert open_checkpoint(typed).path.parent == store / "blobs"


def test_a_projector_layer_is_the_models_mmproj(store, blobs):
    add_to_store(store, f"{LIBRARY}/tiny/latest", model=blobs[0], projector=b"tower")
    assert [path.read_bytes() for path in open_checkpoint("tiny").projectors()] == [b"tower"]


def test_the_modelfile_acts_and_the_store_is_only_read(store, blobs, caplog):
    system = 'Be "brief" {{ 1 }} %} \\n 🦊\n'
    examples = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    parameters = {"num_predict": 3, "temperature": 0, "stop": ["<|im_end|>"], "num_ctx": 4096}
    layers = {"model": blobs[0], "template": GO_TEMPLATE, "system": system, "messages": examples, "params": parameters}
    add_to_store(store, f"{LIBRARY}/tiny/latest", projector=b"unused", **layers)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    turns = "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\ntwo<|im_end|>\n<|im_start|>user\nthree"
    with caplog.at_level("INFO", "tokenloom"), LLM("tiny") as llm:
        answers = [llm.chat("three") for _ in range(2)]
        assert answers[0].usage.completion_tokens == 3 and answers[0].text == answers[1].text
        assert prompt_of(llm, "three").startswith(f"<|im_start|>system\n{system}<|im_end|>\n{turns}")
        own = [{"role": "system", "content": "Own"}, {"role": "user", "content": "three"}]
        assert prompt_of(llm, own).startswith(f"<|im_start|>system\nOwn<|im_end|>\n{turns}")
    assert "no effect here: num_ctx" in caplog.text
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before


@pytest.mark.parametrize("layers", [{"template": GO_TEMPLATE}, {"config": {"renderer": "qwen3.5"}}])
def test_a_chat_model_with_no_jinja_needs_a_template(store, blobs, layers):
    add_to_store(store, f"{LIBRARY}/tiny/latest", model=blobs[1], **layers)
    with pytest.raises(SetupError, match=r"Ollama's tiny has no Jinja chat template.*--chat-template"):
        LLM("tiny")
    with LLM("tiny", chat_template="{{ messages[0].content }}!") as llm:
        assert prompt_of(llm, "a") == "a!"


def test_a_base_model_loads_and_a_missing_rope_base_is_told(store, blobs, caplog):
    add_to_store(store, f"{LIBRARY}/tiny/text", model=blobs[1], template="{{ .Prompt }}")
    with LLM("tiny:text") as llm:
        assert llm.complete("a", max_tokens=2).usage.completion_tokens == 2
    assert "tiny:text does not state its RoPE base" in caplog.text


@pytest.mark.parametrize(
    ("layers", "damage", "message"),
    [
        ({"adapter": b"x"}, None, "has a LoRA adapter"),
        ({"tensor": b"x"}, None, "stored as separate tensors"),
        ({"messages": [1]}, None, "messages that cannot be read"),
        ({"params": {"temperature": "hot"}}, None, "Modelfile: .*temperature"),
        ({}, lambda text: text[:-9], "not valid JSON"),
        ({}, lambda text: '{"layers": null}', "may be a cloud model"),
        ({}, lambda text: text.replace("sha256:", "../"), "not a manifest"),
        (
            {},
            lambda text: re.sub(r"(image.model.*sha256:).{8}", r"\g<1>00000000", text),
            "`ollama pull tiny` completes",
        ),
    ],
)
def test_what_cannot_be_served_is_named(store, blobs, layers, damage, message):
    manifest = add_to_store(store, f"{LIBRARY}/tiny/latest", model=blobs[0], **layers)
    manifest.write_text((damage or str)(manifest.read_text()))
    with pytest.raises(SetupError, match=message):
        LLM("tiny")


def test_a_mistyped_name_lists_those_there_are(store, blobs):
    add_to_store(store, f"{LIBRARY}/tiny/1b", model=blobs[0])
    with pytest.raises(SetupError, match="Ollama's store does not have it either, only tiny:1b"):
        open_checkpoint("tiny:3b")


def test_gemma_3_gets_its_usual_template_and_no_soft_cap(caplog):
    table = computed("token_embd.weight", (2, 8), list)
    stated = {"gemma3.rope.global.freq_base": 1e6, "gemma3.final_logit_softcapping": 30.0}
    stated |= {"general.architecture": "gemma3", "tokenizer.ggml.tokens": ["a", "b", "<image_soft_token>"]}
    metadata, _ = restate("gemma3:1b", stated, {table.name: table})
    assert "gemma3.final_logit_softcapping" not in metadata and metadata["tokenizer.ggml.tokens"] == ["a", "b"]
    assert "Gemma 3's usual one is used" in caplog.text
    turns = [{"role": role, "content": f" {role} "} for role in ("system", "user", "assistant", "user")]
    for messages in (turns, turns[1:]):
        ours, theirs = (
            Template(source).render({"messages": messages, "bos_token": "<bos>", "add_generation_prompt": True})
            for source in (metadata["tokenizer.chat_template"], models.chat_template("gemma3"))
        )
        assert ours == theirs


def test_tokenizers_get_their_kind_and_their_ends():
    tokens = [*map(str, range(128009)), "<|eot_id|>"]
    stated = {"general.architecture": "llama", "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": tokens}
    vocabulary = GgufVocabulary("m", restate("m", stated | {"tokenizer.ggml.eos_token_ids": [5, 10**9]}, {})[0])
    assert (vocabulary.foreign_kind, vocabulary.end_tokens()) == ("", (5, 128009))
    stated = {"general.architecture": "gemma4", "tokenizer.ggml.model": "llama", "tokenizer.ggml.merges": ["a b"]}
    assert restate("m", stated, {})[0]["tokenizer.ggml.model"] == "gemma4"


def test_an_early_gpt_oss_is_refused():
    fused = computed("blk.0.ffn_gate_up_exps.weight", (2, 8), list)
    with pytest.raises(SetupError, match="early layout"):
        restate("gpt-oss:20b", {"general.architecture": "gptoss"}, {fused.name: fused})
