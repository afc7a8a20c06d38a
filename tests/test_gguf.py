"""GGUF files: their types, their tokenizers, damage, and libllama as a second opinion."""

import json
import shutil
import struct
from contextlib import nullcontext
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from support import models
from support.client import CAT, CHAT, TEXT, force, together
from support.gguf_files import random_blocks, write_gguf
from support.server import serving
from tokenloom import LLM
from tokenloom.backends.protocol import Capacity
from tokenloom.cli import main
from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.architectures import build_graph, gemma3
from tokenloom.models.checkpoint import Checkpoint, Tensor, computed
from tokenloom.models.gguf.naming import translate
from tokenloom.models.gguf.nvfp4 import join_nvfp4
from tokenloom.models.gguf.ollama_dialect import restate
from tokenloom.models.gguf.vocabulary import GgufVocabulary
from tokenloom.models.locate import locate
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.shield import Author
from tokenloom.text.tokenizer_file import TokenizerFile

TOKENS = np.random.default_rng(0).integers(0, 300, 100).tolist()
TEXTS = [models.PROSE[:3000], "It's  3.14159 —\tnaïve 你好 🦊🦊\n\n  x=1;   <|im_end|> I'LL ²³ ١٢\r\n "]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    models.save_tiny(folder, hidden_size=96, intermediate_size=128)
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_gguf(locate(models.SMALL), tmp_path_factory.mktemp("small") / "small.gguf", "Q8_0")


def test_a_real_file_tokenizes_and_answers(small, tokenizer):
    assert [models.tokenizer_of(small).encode(text) for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]
    with serving(small) as client:
        assert (
            "Paris"
            in client.one(
                CHAT, messages=[{"role": "user", "content": "What is the capital of France?"}], max_tokens=9
            ).text
        )
        assert "native backend, weights as stored" in client.log.read_text()


def test_sentencepiece_merges_by_score():
    pieces = {"<unk>": 0, "<s>": 0, "<0xC3>": 0, "<0xA9>": 0, "▁": -9, "a": -9, "b": -9, "▁a": -3, "ab": -1, "▁ab": -5}
    metadata = {
        "model": "llama",
        "tokens": list(pieces),
        "scores": list(map(float, pieces.values())),
        "bos_token_id": 1,
    }
    spec = GgufVocabulary("model", metadata | {"token_type": [2, 3, 6, 6, 1, 1, 1, 1, 1, 1]}).tokenizer_json()
    assert tokenizers.Tokenizer.from_str(spec).encode("ab aabé").tokens == [
        "<s>",
        "▁ab",
        "▁a",
        "ab",
        "<0xC3>",
        "<0xA9>",
    ]


@pytest.mark.parametrize(("kind", "bound"), [("Q5_0", 0.02), ("F16", 1e-5), ("Q5_1", 0.02), ("Q4_1", 0.05)])
def test_other_types_run_as_they_are(tiny, tmp_path, kind, bound):
    backend = models.native(write_gguf(tiny, tmp_path / "a.gguf", kind))
    assert models.mean_kl(models.logits_of(models.native(tiny), TOKENS), models.logits_of(backend, TOKENS)) < bound
    assert "weights as stored" in backend.traits.description


def test_quantization_narrows_an_8_bit_file(tiny, tmp_path):
    backend = models.native(write_gguf(tiny, tmp_path / "a.gguf", "Q8_0"), "q4_k")
    assert (
        1e-4 < models.mean_kl(models.logits_of(models.native(tiny), TOKENS), models.logits_of(backend, TOKENS)) < 0.02
    )
    assert "weights quantized to q4_k" in backend.traits.description


def test_nvfp4_takes_in_each_experts_factor():
    data, weights = random_blocks("NVFP4", 12, 128)
    factors = np.array([0.5, 2**-12], np.float32)
    stack = Tensor("a.weight", "NVFP4", (2, 6, 128), lambda at, size: data.ravel()[at : at + size], 0, data.size)
    scales = {name: computed(name, (2,), lambda: factors) for name in ("a.scale", "a.input_scale")}
    (joined,) = join_nvfp4("model", {"a.weight": stack, **scales}).values()
    assert joined.dtype == "NVFP4"
    assert np.array_equal(joined.floats(), weights.reshape(2, 6, 128) * factors[:, None, None])


@pytest.mark.parametrize(
    ("is_installed", "outcome"), [(True, "llamacpp: natively its"), (False, "--backend llamacpp runs")]
)
def test_a_file_that_fits_only_at_its_own_size_goes_to_llama_cpp(tmp_path, monkeypatch, is_installed, outcome):
    models.save_tiny(tmp_path, hidden_size=256, intermediate_size=1024, num_attention_heads=4)
    path = write_gguf(tmp_path, tmp_path / "a.gguf", "TQ1_0")

    def plan_other(kind, checkpoint, settings, reason):
        raise SetupError(f"{kind}: {reason}")

    monkeypatch.setattr("tokenloom.backends.ledger.MemoryLedger.room_alone", lambda self: path.stat().st_size)
    monkeypatch.setattr("tokenloom.serving.backend_selection.find_spec", lambda name: is_installed or None)
    monkeypatch.setattr("tokenloom.serving.backend_selection._plan_other", plan_other)
    with pytest.raises(SetupError, match=outcome):
        LLM(str(path), n_gpu_layers=0)


def retyped(code):
    """Gives the embeddings another type."""
    entry = b"token_embd.weight" + struct.pack("<IQQ", 2, 96, 300)
    return lambda data: data.replace(entry + bytes(4), entry + struct.pack("<I", code))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-999], "truncated"),
        (lambda data: data[:200], "truncated"),
        (lambda data: b"version https://git-lfs", "not a GGUF file"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "claims"),
        (lambda data: data[:24] + struct.pack("<Q", 2**40) + data[32:], "claims"),
        (retyped(77), "model.embed_tokens.weight, the unknown GGUF type 77; the llamacpp backend"),
        (retyped(31), "Q4_0_4_4, which llama.cpp has dropped"),
        (lambda data: data.replace(b"llama", b"mamba"), "tokenloom[llamacpp]"),
    ],
)
def test_a_bad_file_gives_one_clear_line(tiny, tmp_path, change, message, capsys, monkeypatch):
    monkeypatch.setattr("importlib.metadata.requires", lambda name: ['not-installed>=1; extra == "llamacpp"'])
    path = write_gguf(tiny, tmp_path / "a.gguf")
    path.write_bytes(change(path.read_bytes()))
    assert main(["serve", str(path), "--port", "0"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.fixture(scope="module")
def tiny_bytes(tiny):
    return write_gguf(tiny, tiny / "whole.gguf", "Q8_0").read_bytes()


@settings(max_examples=300)
@given(changes=st.dictionaries(st.integers(0, 700) | st.integers(0, 8000), st.integers(0, 255), min_size=1, max_size=3))
def test_a_fuzzed_header_loads_or_is_refused(tiny, tiny_bytes, changes):
    data = bytearray(tiny_bytes)
    for place, byte in changes.items():
        data[place] = byte
    (tiny / "fuzzed.gguf").write_bytes(data)
    try:
        backend = models.native(tiny / "fuzzed.gguf", threads=1)
        models.tokenizer_of(tiny / "fuzzed.gguf")
    except SetupError as error:
        assert str(error)
    else:
        assert models.logits_of(backend, [1, 2]).shape[0] == 2


@pytest.mark.extras
def test_our_tokenizer_equals_libllamas(small):
    from tokenloom.backends.llamacpp_tokenizer import LlamaCppTokenizer

    model, ours = models.checkpoint(small), models.tokenizer_of(small)
    theirs = LlamaCppTokenizer(model, TokenizerFile(model.tokenizer_json, model.named_tokens))
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert 2 not in theirs.encode_shielded(theirs.shield.apply("a<|im_end|>", Author.USER, 1000))


@pytest.mark.extras
@pytest.mark.parametrize(
    "config",
    [
        {"kind": "llama"},
        {"kind": "qwen2"},
        {"kind": "qwen3", "head_dim": 24},
        {"kind": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
        {"kind": "smollm3", "num_hidden_layers": 5},
        {"kind": "phi3"},
        {"kind": "gemma3_text", "head_dim": 32, "sliding_window": 40, "num_hidden_layers": 7},
    ],
    ids=lambda config: config["kind"],
)
def test_we_read_a_file_as_libllama_does(config, tmp_path):
    from tokenloom.backends.llamacpp import LlamaCppBackend

    models.save_tiny(tmp_path, **config)
    path = write_gguf(tmp_path, tmp_path / "a.gguf")
    expected = models.logits_of(LlamaCppBackend(models.checkpoint(path), Capacity(256, 1), 2, 0), TOKENS)
    assert np.median(np.abs(models.logits_of(models.native(path), TOKENS) - expected).max(-1)) < 0.02


@pytest.mark.extras
def test_a_recurrent_model_runs_without_reuse(tmp_path):
    reference = models.save_tiny(tmp_path, "mamba", intermediate_size=144, initializer_range=0.3)
    config = json.loads((tmp_path / "config.json").read_text()) | {"intermediate_size": 144}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = models.log_softmax(models.reference_logits(reference, TOKENS))
    with serving(write_gguf(tmp_path, tmp_path / "a.gguf")) as client:
        fields = {"max_tokens": 4, "logprobs": 0, "logit_bias": force(200), "n": 2}
        for _ in range(2):
            answers = together(*(lambda n=n: client.choices(TEXT, prompt=TOKENS[:n], **fields) for n in (40, 70, 100)))
            for length, choices in zip((40, 70, 100), answers, strict=True):
                assert [choice.columns["token_logprobs"][0] for choice in choices] == pytest.approx(
                    [expected[length - 1, 200]] * 2, abs=0.01
                )
                assert choices[0].usage["prompt_tokens_details"]["cached_tokens"] == 0
        assert "llamacpp backend" in client.log.read_text()


@pytest.mark.extras
def test_gpt2_is_served_by_torch():
    with serving("openai-community/gpt2") as client:
        tokens = [464, 3139, 286, 4881, 318]
        expected = models.log_softmax(models.reference_logits(models.reference("openai-community/gpt2"), tokens))
        scores = client.one(TEXT, prompt=tokens, echo=True, logprobs=0, max_tokens=0).columns["token_logprobs"]
        assert scores[1:] == pytest.approx([expected[i, token] for i, token in enumerate(tokens[1:])], abs=1e-3)
        assert (
            "chat template" in client.post(CHAT).json()["error"]["message"]
            and "torch backend" in client.log.read_text()
        )


@pytest.mark.parametrize("kind", [1, 4])
def test_an_end_token_that_the_file_mistypes_still_ends_a_turn(kind):
    metadata = {"model": "llama", "tokens": ["<unk>", "a", "<|eot_id|>"], "token_type": [2, 1, kind]}
    vocabulary = GgufVocabulary("model", metadata | {"add_space_prefix": False})
    tokenizer = HfTokenizer(TokenizerFile(vocabulary.tokenizer_json(), {}, vocabulary.end_tokens()), 3)
    assert tokenizer.end_tokens == (2,) and tokenizer.encode("a<|eot_id|>") == [1, 2]


@pytest.mark.parametrize("own_bos", ["", "{{ bos_token }}"])
def test_a_chat_gets_the_one_bos_that_the_file_asks_for(instant, tmp_path, own_bos, monkeypatch):
    real = gguf.GGUFWriter.add_add_bos_token
    monkeypatch.setattr(gguf.GGUFWriter, "add_add_bos_token", lambda writer, value: real(writer, True))
    config = json.loads((instant / "config.json").read_text()) | {"num_key_value_heads": 1}
    shutil.copytree(instant, tmp_path / "model")
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    template = own_bos + "{% for m in messages %}{{ m.content }}{% endfor %}"
    with LLM(str(write_gguf(tmp_path / "model", tmp_path / "a.gguf")), chat_template=template) as llm:
        answer = llm.chat(" cat", max_tokens=1, prompt_logprobs=0)
    assert [token.id for token in answer.prompt_tokens] == [1, CAT]


@pytest.mark.parametrize(
    ("stated", "theta", "factor"),
    [({"block_count": 34}, 1e6, 8.0), ({"block_count": 26, "rope.global.freq_base": 5e5}, 5e5, None)],
)
def test_gemma_3_from_ollama_gets_its_positions(stated, theta, factor):
    own = {"embedding_length": 64, "attention.head_count": 2, **stated}
    stored = translate(
        *restate("gemma", {"general.architecture": "gemma3"} | {f"gemma3.{key}": own[key] for key in own}, {})
    )
    config = gemma3.FAMILY.gguf.complete(Checkpoint("gemma", Path(), stored.config, {}, (), "")).config
    assert (config["rope_theta"], (config["rope_scaling"] or {}).get("factor")) == (theta, factor)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("attention.indexer.top_k", 2048, "llama.attention.indexer.top_k"),
        ("rope.scaling.attn_factor", 0.5, "llama.rope.scaling.attn_factor"),
        ("logit_scale", 8, "logits_scaling"),
        ("rope.scaling.attn_factor", 1, None),
        ("attention.indexer.top_k", 0, None),
        ("vision.block_count", 27, None),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_refused_by_name(tiny, tmp_path, monkeypatch, key, value, named):
    real = gguf.GGUFWriter.add_block_count
    with_key = lambda writer, count: (real(writer, count), writer.add_float32(f"llama.{key}", value))  # noqa: E731
    monkeypatch.setattr(gguf.GGUFWriter, "add_block_count", with_key)
    model = models.checkpoint(write_gguf(tiny, tmp_path / "a.gguf"))
    with pytest.raises(UnsupportedError, match=named) if named else nullcontext():
        assert build_graph(model).operations


def test_gpt_oss_goes_on_after_the_end_of_a_message():
    metadata = {"model": "gpt2", "pre": "gpt-4o", "tokens": ["a", "<|end|>", "<|return|>", "<|call|>"]}
    assert GgufVocabulary("model", metadata).end_tokens() == (2, 3)
