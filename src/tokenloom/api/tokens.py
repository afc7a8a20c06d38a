"""Tokenizing and templates, under the routes and field names of vLLM, llama.cpp, TabbyAPI and llama-cpp-python."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from tokenloom.api import schemas
from tokenloom.api.bodies import Json
from tokenloom.api.service import Call
from tokenloom.api.wire import Endpoint, ProtocolAdapter, WireProtocol
from tokenloom.chat.messages import read_messages
from tokenloom.decoding.rules import check_tokens
from tokenloom.errors import RequestError
from tokenloom.options import Body, read_options
from tokenloom.serving.images import Shown
from tokenloom.serving.inputs import Conversation
from tokenloom.serving.model import Model
from tokenloom.serving.retrieval import Retriever
from tokenloom.serving.validation import check_list_lengths

_SPECIAL_FLAGS = ("add_special_tokens", "add_special", "add_bos_token")


def about_model(answer: Callable[[Body, Model], Json]) -> Callable[[Call], Awaitable[Json]]:
    """A handler that finds the body's model, and has `answer` do the rest in a thread."""

    async def handler(call: Call) -> Json:
        body = await call.read_body()
        async with call.model(body) as model:
            return await call.in_thread(_checked, call, body, model, answer)

    return handler


def about_any_model(
    of_model: Callable[[Body, Model], Json], of_retriever: Callable[[Body, Retriever], Json]
) -> Callable[[Call], Awaitable[Json]]:
    """The same, for a route that a model which embeds or reranks has too."""

    async def handler(call: Call) -> Json:
        body = await call.read_body()
        async with call.any_model(body) as model:
            return await call.in_thread(
                _checked, call, body, model, of_model if isinstance(model, Model) else of_retriever
            )

    return handler


def _checked(call: Call, body: Body, model: Model | Retriever, answer: Callable[[Body, Any], Json]) -> Json:
    check_list_lengths(body, model.settings)
    result = answer(body, model)
    call.report_unread(body)
    return result


def _rendered(body: Body, model: Model, adapter: ProtocolAdapter | None = None) -> tuple[str, Shown]:
    """The one conversation that an adapter has read from the body, or else the body's `messages`."""
    (conversation,) = adapter.inputs if adapter else [Conversation(read_messages(body))]
    assert isinstance(conversation, Conversation)
    options = adapter.options if adapter else read_options(body, model.defaults)
    rendered, shown = model.prompts.render(conversation, options, owner=object())
    for name in shown.ignored:
        body.drop(name)
    return rendered.text, shown


def conversation_tokens(body: Body, model: Model, adapter: ProtocolAdapter | None = None) -> list[int]:
    """They need not fit the context."""
    text, shown = _rendered(body, model, adapter)
    return model.prompts.images.encode(tokenizable(text, model), shown)[0]


def tokenizable(text: str, model: Model | Retriever) -> str:
    """Tokenizing takes some hundred bytes of memory for each character."""
    most = max(1 << 20, 16 * model.context)
    if len(text) > most:
        raise RequestError(f"the text has {len(text)} characters; the limit for tokenizing is {most}")
    return text


def _tokens(body: Body, model: Model) -> list[int]:
    tokenizer = model.tokenizer
    body.accept(_SPECIAL_FLAGS)
    if body.take("messages") is not None:
        return conversation_tokens(body, model)
    if isinstance(body.raw("text"), list):  # TabbyAPI's way to send a conversation
        return conversation_tokens(Body({"messages": body.raw("text")}), model)
    text, adds_special = _plain_text(body, model)
    if body.take("parse_special") is False or body.take("encode_special_tokens") is False:
        return tokenizer.encode_fragment(text)
    return tokenizer.encode(text, adds_special)


def _plain_text(body: Body, model: Model | Retriever) -> tuple[str, bool]:
    """And whether it gets the special tokens that go around a text."""
    name = next((name for name in ("prompt", "content", "text", "input") if body.raw(name) is not None), None)
    if name is None:
        raise RequestError("prompt (or content, text, input or messages) is required", "prompt")
    flags = [body.optional(name, bool) for name in _SPECIAL_FLAGS]
    adds_special = next((flag for flag in flags if flag is not None), name != "content")
    return tokenizable(body.optional(name, str) or "", model), adds_special


def tokenize(body: Body, model: Model) -> Json:
    return _listed(body, _tokens(body, model), model.context, model.tokenizer.vocabulary.data.__getitem__)


def _tokenize_for_retrieval(body: Body, model: Retriever) -> Json:
    text, adds_special = _plain_text(body, model)
    (encoding,) = model.tokenizer.encode_batch_fast([text], add_special_tokens=adds_special)  # without the GIL
    return _listed(body, encoding.ids, model.context, lambda token: str(model.tokenizer.id_to_token(token)).encode())


def _listed(body: Body, tokens: list[int], context: int, data_of: Callable[[int], bytes]) -> Json:
    answer: Json = {"tokens": tokens, "count": len(tokens), "length": len(tokens), "max_model_len": context}
    if body.take("with_pieces"):
        return answer | {"tokens": [{"id": token, "piece": _piece(data_of(token))} for token in tokens]}
    if body.take("return_token_strs"):
        return answer | {"token_strs": [data_of(token).decode(errors="replace") for token in tokens]}
    return answer


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _given_tokens(body: Body, vocab_size: int) -> list[int]:
    tokens = body.raw("tokens")
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise RequestError("tokens must be a list of token ids", "tokens")
    check_tokens(tokens, vocab_size, "tokens")
    return tokens


def _detokenize_for_retrieval(field: tuple[str, ...], body: Body, model: Retriever) -> Json:
    tokens = _given_tokens(body, model.tokenizer.get_vocab_size())
    return dict.fromkeys(field, model.tokenizer.decode(tokens, body.take("decode_special_tokens") is False))


def _detokenizer(*field: str) -> Callable[[Call], Awaitable[Json]]:
    return about_any_model(partial(detokenize, field), partial(_detokenize_for_retrieval, field))


def detokenize(field: tuple[str, ...], body: Body, model: Model) -> Json:
    tokenizer = model.tokenizer
    tokens = _given_tokens(body, tokenizer.vocabulary.size)
    if body.take("decode_special_tokens") is False:
        tokens = [token for token in tokens if token not in tokenizer.vocabulary.control]
    return dict.fromkeys(field, tokenizer.decode(tokens))


def apply_template(body: Body, model: Model) -> Json:
    text, shown = _rendered(body, model)
    text = model.tokenizer.shield.remove(text)
    return {"prompt": shown.marks.as_placeholders(text) if shown.marks else text}


def tokenizer_info(body: Body, model: Model) -> Json:
    named = model.tokenizer.named_tokens
    chat = model.chat
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
        **named,
        "chat_template": chat and chat.template.source,
    }


_TO_TOKENS = schemas.request_body(
    {
        **dict.fromkeys(("prompt", "content", "text", "input"), schemas.STRING),
        "messages": schemas.MESSAGES,
        "add_special_tokens": schemas.BOOLEAN,
        "with_pieces": schemas.BOOLEAN,
    }
)
_TO_TEXT = schemas.request_body({"tokens": schemas.list_of(schemas.INTEGER)}, "tokens")
PROTOCOL = WireProtocol(
    name="Tokens",
    endpoints=(
        Endpoint(
            paths=("/tokenize", "/v1/token/encode", "/extras/tokenize"),
            summary="Text or messages to tokens",
            request_schema=_TO_TOKENS,
            handler=about_any_model(tokenize, _tokenize_for_retrieval),
        ),
        Endpoint(
            paths=("/extras/tokenize/count",),
            summary="The number of tokens in text or messages",
            request_schema=_TO_TOKENS,
            handler=about_model(lambda body, model: {"count": len(_tokens(body, model))}),
        ),
        Endpoint(
            paths=("/detokenize",),
            summary="Tokens to text",
            request_schema=_TO_TEXT,
            handler=_detokenizer("prompt", "content"),
        ),
        Endpoint(
            paths=("/v1/token/decode", "/extras/detokenize"),
            summary="Tokens to text",
            request_schema=_TO_TEXT,
            handler=_detokenizer("text"),
        ),
        Endpoint(
            paths=("/apply-template",),
            summary="The prompt for some messages",
            request_schema=schemas.CHAT_BODY,
            handler=about_model(apply_template),
        ),
        Endpoint(
            method="GET",
            paths=("/tokenizer_info",),
            summary="A model's named tokens and chat template",
            handler=about_model(tokenizer_info),
        ),
    ),
)
