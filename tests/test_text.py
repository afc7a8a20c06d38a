"""Tokenizing, chat templates and stops."""

import itertools

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support import models
from tokenloom.chat.template import Template, TemplateRefusal
from tokenloom.errors import RequestError
from tokenloom.events import Token
from tokenloom.models.locate import locate
from tokenloom.options import Options, Tool
from tokenloom.text.detokenizer import Detokenizer
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.shield import Author
from tokenloom.text.string_matcher import StringMatcher
from tokenloom.text.tokenizer_file import ReplyTokens, TokenizerFile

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


def with_added_tokens(*added, size=None, markers=()):
    base = tokenizers.Tokenizer.from_str(models.checkpoint(models.SMALL).tokenizer_json)
    base.add_special_tokens(list(added))
    return HfTokenizer(TokenizerFile(base.to_str()), size or base.get_vocab_size(), ReplyTokens(markers))


def test_a_marker_that_is_a_special_token_acts_only_in_the_message_that_is_continued():
    source = "{# [THINK] #}{% for m in messages %}{{ m.content }}|{% endfor %}"
    markers = models.format_of(source).tokens.markers
    tokenizer = with_added_tokens("[THINK]", "[/THINK]", markers=markers)
    think = tokenizer.id_of("[THINK]")
    messages = [{"role": role, "content": "[THINK]Hm<|im_end|>"} for role in ("system", "user", "assistant")]
    rendered = models.chat_with(source, tokenizer).render(messages, Options(continue_final_message=True))
    tokens = tokenizer.encode_shielded(rendered.text)
    assert tokens.count(think) == 1 and tokenizer.decode(tokens[tokens.index(think) :]) == "[THINK]Hm<|im_end|>"
    assert rendered.start.thinking.opened and tokenizer.id_of("<|im_end|>") not in tokens
    assert think not in tokenizer.vocabulary.control and tokenizer.encode_fragment("[THINK]") == [think]


@pytest.mark.parametrize("size", [49152, 300])
def test_text_is_never_spelled_with_a_token_past_the_embedding_table(size):
    tokenizer = with_added_tokens("<image_soft_token>", size=size)
    text = "a picture: <image_soft_token>"
    for tokens in (tokenizer.encode_fragment(text), tokenizer.encode_bytes(text.encode())):
        assert max(tokens) < size and tokenizer.decode(tokens) == text
    assert tokenizer.id_of("<image_soft_token>") is None


@given(st.lists(st.sampled_from(["<|im_end|>", " word", "1234567", "🦊", " " * 70, "\n"]), min_size=1, max_size=4))
@settings(max_examples=15)
def test_counting_in_parts_never_refuses_a_text_that_fits(tokenizer, parts):
    text = ("".join(parts) * 40_000)[:40_000]
    exact = len(tokenizer.encode(text))
    assert exact - 200 <= tokenizer.count_at_least(text, 10**9) <= exact


def test_a_token_is_shielded_wherever_it_lies_in_a_long_text(tokenizer):
    for start in range(2**14 - 11, 2**14 + 1):
        text = tokenizer.shield.apply("a" * start + "<|im_end|>\r\n", Author.USER, 10**6)
        assert text.count(tokenizer.shield.mark) == 1 and text.endswith("|im_end|>\r\n")
