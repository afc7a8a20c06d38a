"""Embedding models and rerankers against sentence-transformers: real ones, and tiny ones with each kind of module."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import models
from support.client import VOCAB
from tokenloom import LLM
from tokenloom.errors import RequestError, SetupError
from tokenloom.models.locate import locate

pytestmark = pytest.mark.extras
TEXTS = ["Bread needs yeast.", "Le pain a besoin de levure.", "面包需要酵母。", "naïve 🦊", "", " padded\n"]
TEXTS += [models.PROSE[start : start + start // 4] for start in range(100, 4000, 330)]
REAL = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
SIZES = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 6}
SIZES |= {"vocab_size": VOCAB, "max_position_embeddings": 514, "initializer_range": 0.1}
PROMPTS = {"query": "Find this: ", "document": ""}
TINY = {
    "xlm-roberta": {"pooling": {"pooling_mode": "cls"}, "config": {"type_vocab_size": 1}},
    "bert": {"pooling": {"pooling_mode": ("max", "mean_sqrt_len_tokens"), "include_prompt": False}, "dense": 40},
    "mpnet": {"pooling": {"pooling_mode": "weightedmean"}},
    "qwen3": {"pooling": {"pooling_mode": "lasttoken"}, "config": {"num_key_value_heads": 2, "head_dim": 24}},
    "distilbert": {"pooling": {"pooling_mode": "mean"}},  # which only the library runs
}


def cosines(got, expected):
    return (got * expected).sum(axis=1) / np.linalg.norm(got, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("name", REAL)
def test_a_real_embedder(name):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(name).encode(TEXTS)
    with LLM(name) as llm:
        got = llm.embed(TEXTS, truncate=True)
    assert cosines(got, expected).min() > 0.999
    assert np.allclose(np.linalg.norm(got, axis=1), np.linalg.norm(expected, axis=1), rtol=0.01)


def test_a_real_reranker():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What is a code block in Python?"
    expected = CrossEncoder(name).predict([(query, text) for text in TEXTS if text])
    with LLM(name) as llm:
        got = llm.rerank(query, [text for text in TEXTS if text])
    assert np.abs(got - expected).max() < 0.1 and np.array_equal(np.argsort(-got)[:8], np.argsort(-expected)[:8])


def save_body(folder, kind, loader="AutoModel", **config):
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, loader).from_config(transformers.AutoConfig.for_model(kind, **SIZES, **config))
    for values in model.state_dict().values():
        if values.ndim == 1 and values.is_floating_point():
            values += 0.2 * torch.randn_like(values)
    model.save_pretrained(folder)
    source = models.SMALL if kind == "qwen3" else REAL[0]
    transformers.AutoTokenizer.from_pretrained(locate(source), model_max_length=200).save_pretrained(folder)


def save_embedder(folder, kind):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    own = TINY[kind]
    save_body(folder / "body", kind, **own.get("config", {}))
    (folder / "body/chat_template.jinja").unlink(missing_ok=True)
    steps = [modules.Transformer(str(folder / "body")), modules.Pooling(72, **own["pooling"])]
    steps += [modules.Dense(144, own["dense"])] if "dense" in own else [modules.Normalize()]
    SentenceTransformer(modules=steps, prompts=PROMPTS).save(str(folder / "model"))
    return SentenceTransformer(str(folder / "model"))


@pytest.mark.parametrize("kind", TINY)
def test_a_tiny_embedder(kind, tmp_path, caplog):
    reference, texts = save_embedder(tmp_path, kind), [text for text in TEXTS if text]
    caplog.set_level("INFO", "tokenloom")
    with LLM(tmp_path / "model", quantization="none") as llm:
        assert ("native backend" in caplog.text.partition("(")[0]) == (kind != "distilbert")
        assert models.relative_error(llm.embed(texts, truncate=True), reference.encode(texts)) < 1e-3
        for prompt in ({"prompt_name": "query"}, {"input_type": "search_query"}):
            got = llm.embed(texts, truncate=True, **prompt)
            assert models.relative_error(got, reference.encode(texts, prompt_name="query")) < 1e-3
        with pytest.raises(RequestError, match=r"text\[1\] has"):
            llm.embed(["a", "word " * 300])
    if kind == "distilbert":
        with pytest.raises(SetupError, match="distilbert"):
            LLM(tmp_path / "model", backend="native")


@pytest.mark.parametrize("kind", ["xlm-roberta", "bert", "mpnet"])
def test_a_tiny_reranker(kind, tmp_path):
    from sentence_transformers import CrossEncoder

    save_body(tmp_path, kind, "AutoModelForSequenceClassification", num_labels=1)
    expected = CrossEncoder(str(tmp_path)).predict([("Why?", text) for text in TEXTS if text])
    with LLM(tmp_path, quantization="none") as llm:
        assert np.abs(llm.rerank("Why?", [text for text in TEXTS if text], truncate=True) - expected).max() < 1e-3


def test_a_decoder_that_llama_cpp_has_converted(tmp_path):
    expected = save_embedder(tmp_path, "qwen3").encode(TEXTS[:4])
    folder = tmp_path / "model"
    shutil.copyfile(locate(models.SMALL) / "tokenizer_config.json", folder / "tokenizer_config.json")
    models_config = (folder / "config.json").read_text().replace("Qwen3Model", "Qwen3ForCausalLM")
    (folder / "config.json").write_text(models_config)
    script = Path(__file__).parent / "support/convert.py"
    done = subprocess.run([sys.executable, script, os.environ["LLAMA_CPP_SOURCE"], "f32", folder], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-1000:]
    with LLM(folder / "model-f32.gguf") as llm:
        assert models.relative_error(llm.embed(TEXTS[:4]), expected) < 1e-3
