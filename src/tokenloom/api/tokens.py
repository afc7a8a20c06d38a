"""Tokenizing and templates, under the routes and field names of vLLM, llama.cpp, TabbyAPI and llama-cpp-python."""

from collections.abc import Awaitable, Callable
from functools import partial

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
from tokenloom.serving.validation import check_list_lengths


def about_model(answer: Callable[[Body, Model], Json]) -> Callable[[Call], Awaitable[Json]]:
    """A handler that finds the body's model, and has `answer` do the rest in a thread."""

    def checked(call: Call, body: Body, model: Model) -> Json:
        check_list_lengths(body, model.settings)
        result = answer(body, model)
        call.report_ignored(call.check_unread(body))
        return result

    async def handler(call: Call) -> Json:
        body = await call.read_body()
        async with call.model(body) as model:
            return await call.in_thread(checked, call, body, model)

    return handler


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


def tokenizable(text: str, model: Model) -> str:
    """Tokenizing takes some hundred bytes of memory for each character."""
    most = max(1 << 20, 16 * model.context)
    if len(text) > most:
        raise RequestError(f"the text has {len(text)} characters; the limit for tokenizing is {most}")
    return text


def _tokens(body: Body, model: Model) -> list[int]:
    tokenizer = model.tokenizer
    flags = [body.optional(name, bool) for name in ("add_special_tokens", "add_special", "add_bos_token")]
    if body.take("messages") is not None:
        return conversation_tokens(body, model)
    if isinstance(body.raw("text"), list):  # TabbyAPI's way to send a conversation
        return conversation_tokens(Body({"messages": body.raw("text")}), model)
    name = next((name for name in ("prompt", "content", "text", "input") if body.raw(name) is not None), None)
    if name is None:
        raise RequestError("prompt (or content, text, input or messages) is required", "prompt")
    text = tokenizable(body.optional(name, str) or "", model)
    if body.take("parse_special") is False or body.take("encode_special_tokens") is False:
        return tokenizer.encode_fragment(text)
    return tokenizer.encode(text, next((flag for flag in flags if flag is not None), name != "content"))


def tokenize(body: Body, model: Model) -> Json:
    tokens = _tokens(body, model)
    data = model.tokenizer.vocabulary.data
    answer = {
        "tokens": tokens,
        "count": len(tokens),
        "length": len(tokens),
        "max_model_len": model.context,
    }
    if body.take("with_pieces"):
        return answer | {"tokens": [{"id": token, "piece": _piece(data[token])} for token in tokens]}
    return answer | (
        {"token_strs": [data[t].decode(errors="replace") for t in tokens]} if body.take("return_token_strs") else {}
    )


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def detokenize(field: tuple[str, ...], body: Body, model: Model) -> Json:
    tokens = body.raw("tokens")
    tokenizer = model.tokenizer
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise RequestError("tokens must be a list of token ids", "tokens")
    check_tokens(tokens, tokenizer.vocabulary.size, "tokens")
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
            handler=about_model(tokenize),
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
            handler=about_model(partial(detokenize, ("prompt", "content"))),
        ),
        Endpoint(
            paths=("/v1/token/decode", "/extras/detokenize"),
            summary="Tokens to text",
            request_schema=_TO_TEXT,
            handler=about_model(partial(detokenize, ("text",))),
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
