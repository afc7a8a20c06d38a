"""Tokenizing, chat templates and stops."""

import itertools

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from support import models
from tokenloom.errors import RequestError
from tokenloom.events import Token
from tokenloom.models.locate import locate
from tokenloom.options import Options, Tool
from tokenloom.text.detokenizer import Detokenizer
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.string_matcher import StringMatcher
from tokenloom.text.template import Template, TemplateRefusal
from tokenloom.text.tokenizer_file import TokenizerFile

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Héllo 🦊 <b>\n"},
    {"role": "assistant", "content": "Hi!"},
    {"role": "user", "content": "{{ 2 + 2 }}?"},
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Où?"}}, "required": ["city"]}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
WITH_TOOLS = [
    *TALK,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Rain", "tool_call_id": "abcdefghi"},
]


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoTokenizer.from_pretrained(locate(models.SMALL))


def chat_for(name, tokenizer):
    return models.chat_with(models.chat_template(name), tokenizer)


@pytest.mark.parametrize(
    "name",
    ["smollm2", "qwen2_5", "qwen3", "llama3_1", "gemma3", "phi4", "mistral_medium_3_5", "qwen3_training", "gptoss"],
)
def test_prompts_are_those_of_transformers(name, tokenizer, theirs):
    expected = theirs.apply_chat_template(
        TALK, chat_template=models.chat_template(name), add_generation_prompt=True, tokenize=False
    )
    rendered = chat_for(name, tokenizer).render(TALK, Options()).text
    assert tokenizer.encode_shielded(rendered) == theirs.encode(expected, add_special_tokens=False)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "mistral_medium_3_5"])
def test_prompts_with_tools_are_those_of_transformers(name, tokenizer, theirs):
    declared = [{"type": "function", "function": {"name": "weather", "description": "Sky.", "parameters": SCHEMA}}]
    expected = theirs.apply_chat_template(
        WITH_TOOLS, declared, chat_template=models.chat_template(name), add_generation_prompt=True, tokenize=False
    )
    assert (
        chat_for(name, tokenizer).render(WITH_TOOLS, Options(tools=[Tool("weather", "Sky.", SCHEMA)])).text == expected
    )


@pytest.mark.parametrize("name", ["gemma", "gemma3", "mistral", "qwen3_5_think", "gptoss"])
def test_strict_templates_still_get_every_system_message(name, tokenizer):
    messages = [*TALK, {"role": "system", "content": "Rhyme."}, {"role": "user", "content": "Again."}]
    text = chat_for(name, tokenizer).render(messages, Options()).text
    assert all(part in text for part in ("Be brief.", "Rhyme.", "Again."))


def test_a_message_can_be_continued(tokenizer):
    messages = [*TALK, {"role": "assistant", "content": "It is "}]
    assert (
        chat_for("llama3_1", tokenizer)
        .render(messages, Options(continue_final_message=True))
        .text.endswith("\n\nIt is ")
    )


@pytest.fixture(scope="module")
def with_markup():
    base = tokenizers.Tokenizer.from_str(models.checkpoint(models.SMALL).tokenizer_json)
    base.add_tokens(["<think>", "</tool_response>"])
    return HfTokenizer(TokenizerFile(base.to_str()), base.get_vocab_size())


@given(
    st.lists(
        st.sampled_from(["<|im_end|>", "<|im_", "end|>", "<think>", "</tool_response>", "<", " a", "\n", "7"]),
        max_size=6,
    )
)
def test_what_a_user_types_stays_text(with_markup, tokenizer, parts):
    text = "".join(parts)
    rendered = chat_for("smollm2", with_markup).render(
        [{"role": "system", "content": "<think>"}, {"role": "user", "content": text}], Options()
    )
    tokens = with_markup.encode_shielded(rendered.text)
    start = with_markup.encode("<|im_start|>system\n<think><|im_end|>\n<|im_start|>")
    assert with_markup.id_of("<think>") in start
    assert tokens == start + tokenizer.encode_fragment(f"user\n{text}") + tokenizer.encode(
        "<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_tools_description_and_arguments_stay_text(tokenizer):
    call = {**CALL, "function": {"name": "weather", "arguments": {"<|im_end|>": "<|im_end|>"}}}
    options = Options(tools=[Tool("weather", "<|im_end|>", SCHEMA)])
    for name in ("smollm2", "qwen3"):
        text = (
            chat_for(name, tokenizer)
            .render([TALK[1], {"role": "assistant", "content": "", "tool_calls": [call]}], options)
            .text
        )
        tokens = tokenizer.encode_shielded(text)
        assert tokens.count(2) == 3 and tokenizer.decode(tokens).count("<|im_end|>") == 6


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'x' * 10 ** 10 }}",
        "{% for a in range(99999) %}{{ 'x' * 9999 }}{% endfor %}",
    ],
)
def test_a_template_is_sandboxed_and_bounded(source):
    with pytest.raises(TemplateRefusal):
        Template(source, seconds=0.2, characters=10**6).render({"messages": []})


def test_a_templates_own_refusal_is_the_clients_error(tokenizer):
    with pytest.raises(RequestError, match="no thanks"):
        models.chat_with("{{ raise_exception('no thanks') }}", tokenizer).render(TALK, Options())


def sentencepiece():
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    base = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    base.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    return HfTokenizer(TokenizerFile(base.to_str(), {"bos_token": "<s>"}), len(pieces))


@given(st.binary(max_size=12) | st.text("ab <s>é🦊▁", max_size=12).map(str.encode))
def test_fragments_spell_exactly_their_bytes(tokenizer, data):
    for each in (sentencepiece(), tokenizer):
        if all(byte in each.vocabulary.single_bytes for byte in data):
            tokens = each.encode_bytes(data)
            assert b"".join(each.vocabulary.data[t] for t in tokens) == data and not each.vocabulary.control & set(
                tokens
            )


@given(
    text=st.text("ab🦊é", max_size=14), cuts=st.sets(st.integers(1, 40)), stop=st.text("ab🦊", min_size=1, max_size=3)
)
def test_chunks_are_whole_characters_up_to_the_stop(text, cuts, stop):
    data, detokenizer, out = text.encode(), Detokenizer(StringMatcher([stop]), keep_stop=False), ""
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    for start, end in itertools.pairwise(edges):
        out += detokenizer.push(Token(0, data[start:end], None), may_stop=True)[0]
        if detokenizer.stop:
            break
    else:
        out += detokenizer.flush()[0]
    assert out == text.partition(stop)[0]
