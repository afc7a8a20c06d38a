"""Tokenizers rebuilt from GGUF files, on the real vocabularies in llama.cpp's source, against libllama."""

import os
from pathlib import Path

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import models
from tokenloom.models.gguf.container import read_parts
from tokenloom.models.weight_file import WeightFile
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.tokenizer_file import TokenizerFile

pytestmark = pytest.mark.extras

TEXTS = [
    models.PROSE[:4000],
    Path(models.__file__).read_text(),
    "It's 3.14159 or 1234567 —\tnaïve 你好 🦊🦊\n\n\n  x=1;\r\n I'LL we'Re getHTTPResponse a/b//\n ²³ ١٢ \U0010fffd",
]
BREAK = "\n__ggml_vocab_test__\n"
# libllama only approximates the patterns that tell cases apart, and differs from them on these.
MARKS = "नमस्ते दुनिया, สวัสดีครับ, e\u0301te\u0301"
PIECES = st.lists(
    st.sampled_from([" ", "  ", "\n", "\n\n", "\t", "the", "Case", "UP", "'s", "12", "7", ".", "/", "é", "中", "🦊"])
)


def real(name):
    return Path(os.environ["LLAMA_CPP_SOURCE"]) / f"models/ggml-vocab-{name}.gguf"


def both_tokenizers(path):
    from tokenloom.backends.llamacpp_tokenizer import LlamaCppTokenizer

    model = models.checkpoint(path)
    assert not model.foreign_tokenizer
    file = TokenizerFile(model.tokenizer_json, model.named_tokens, model.end_tokens)
    theirs = LlamaCppTokenizer(model, file)
    return HfTokenizer(file, theirs.vocabulary.size), theirs


def assert_alike(ours, theirs, texts):
    assert [ours.encode(text) for text in texts] == [theirs.encode(text) for text in texts]
    assert [ours.decode(ours.encode(text, False)) for text in texts] == texts

    @settings(max_examples=200)
    @given(PIECES.map("".join))
    def check(text):
        assert ours.encode(text) == theirs.encode(text)

    check()


@pytest.mark.parametrize("name", ["qwen35", "gemma-4"])
def test_a_real_vocabulary_gives_llama_cpps_own_test_tokens(name):
    ours, theirs = both_tokenizers(real(name))
    texts = real(name).with_suffix(".gguf.inp").read_bytes().decode().removesuffix(BREAK).split(BREAK)
    lines = real(name).with_suffix(".gguf.out").read_text().splitlines()
    assert [ours.encode(text, False) for text in texts] == [list(map(int, line.split())) for line in lines]
    assert_alike(ours, theirs, [*TEXTS, MARKS, "a" + "\n" * 29 + "b" + "\n" * 70])


@pytest.mark.parametrize("split", ["gpt-4o", "glm4", "lfm2", "pixtral", "tekken", "dbrx", "granite-docling"])
def test_a_way_to_split_words_is_libllamas(split, tmp_path):
    """The source has no vocabulary of these families, so Llama 3's stands in under their names."""
    metadata = read_parts([WeightFile(real("llama-bpe"))])[0]
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list(metadata["tokenizer.ggml.tokens"])
    writer.add_token_types(metadata["tokenizer.ggml.token_type"])
    writer.add_token_merges(metadata["tokenizer.ggml.merges"])
    writer.add_bos_token_id(metadata["tokenizer.ggml.bos_token_id"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert_alike(*both_tokenizers(tmp_path / "a.gguf"), TEXTS)
