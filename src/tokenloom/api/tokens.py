"""Tokenizing and templates, under the routes and field names of vLLM, llama.cpp, TabbyAPI and llama-cpp-python."""

from collections.abc import Callable
from functools import partial

from tokenloom.api.anthropic import MessagesAdapter
from tokenloom.api.wire import Json
from tokenloom.decoding.rules import check_tokens
from tokenloom.engine.input_processor import Conversation
from tokenloom.engine.model import Model
from tokenloom.errors import RequestError
from tokenloom.options import Body, read_options
from tokenloom.text.messages import read_messages


def _rendered(body: Body, model: Model) -> str:
    return model.input_processor.render(Conversation(read_messages(body)), read_options(body, model.defaults)).text


def _bounded(text: str, model: Model) -> str:
    """Tokenizing takes some hundred bytes of memory for each character."""
    most = max(1 << 20, 16 * model.input_processor.context)
    if len(text) > most:
        raise RequestError(f"the text has {len(text)} characters; the limit for tokenizing is {most}")
    return text


def _tokens(body: Body, model: Model) -> list[int]:
    tokenizer = model.input_processor.tokenizer
    flags = [body.optional(name, bool) for name in ("add_special_tokens", "add_special", "add_bos_token")]
    if body.take("messages") is not None:
        return tokenizer.encode_shielded(_bounded(_rendered(body, model), model))
    if isinstance(body.raw("text"), list):  # TabbyAPI's way to send a conversation
        return tokenizer.encode_shielded(_bounded(_rendered(Body({"messages": body.raw("text")}), model), model))
    name = next((name for name in ("prompt", "content", "text", "input") if body.raw(name) is not None), None)
    if name is None:
        raise RequestError("prompt (or content, text, input or messages) is required", "prompt")
    text = _bounded(body.optional(name, str) or "", model)
    if body.take("parse_special") is False or body.take("encode_special_tokens") is False:
        return tokenizer.encode_fragment(text)
    return tokenizer.encode(text, next((flag for flag in flags if flag is not None), name != "content"))


def tokenize(body: Body, model: Model) -> Json:
    tokens, data = _tokens(body, model), model.input_processor.tokenizer.vocabulary.data
    answer = {
        "tokens": tokens,
        "count": len(tokens),
        "length": len(tokens),
        "max_model_len": model.input_processor.context,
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
    tokens, tokenizer = body.raw("tokens"), model.input_processor.tokenizer
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise RequestError("tokens must be a list of token ids", "tokens")
    check_tokens(tokens, tokenizer.vocabulary.size, "tokens")
    if body.take("decode_special_tokens") is False:
        tokens = [token for token in tokens if token not in tokenizer.vocabulary.control]
    return dict.fromkeys(field, tokenizer.decode(tokens))


def apply_template(body: Body, model: Model) -> Json:
    return {"prompt": model.input_processor.tokenizer.unshield(_rendered(body, model))}


def count_message_tokens(body: Body, model: Model) -> Json:
    adapter = MessagesAdapter(body, model, "")
    (conversation,) = adapter.inputs
    assert isinstance(conversation, Conversation)
    return {
        "input_tokens": len(
            model.input_processor.tokenizer.encode_shielded(
                _bounded(model.input_processor.render(conversation, adapter.options).text, model)
            )
        )
    }


def tokenizer_info(body: Body, model: Model) -> Json:
    named, chat = model.input_processor.tokenizer.named_tokens, model.input_processor.chat
    return {
        **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
        **named,
        "chat_template": chat and chat.template.source,
    }


def props(body: Body, model: Model) -> Json:
    parameters = {name: value for name, value in model.defaults.items() if isinstance(value, int | float | str)}
    settings = {"n_ctx": model.input_processor.context, "params": parameters}
    facts = {"model_alias": model.name, "model_path": model.name, "total_slots": model.slots}
    return (
        tokenizer_info(body, model)
        | facts
        | {"default_generation_settings": settings, "modalities": {"vision": False, "audio": False}}
    )


Lookup = Callable[[Body, Model], Json]
POSTS: dict[str, Lookup] = {
    **dict.fromkeys(("/tokenize", "/v1/token/encode", "/extras/tokenize"), tokenize),
    "/extras/tokenize/count": lambda body, model: {"count": len(_tokens(body, model))},
    "/detokenize": partial(detokenize, ("prompt", "content")),
    **dict.fromkeys(("/v1/token/decode", "/extras/detokenize"), partial(detokenize, ("text",))),
    "/apply-template": apply_template,
    "/v1/messages/count_tokens": count_message_tokens,
}
GETS: dict[str, Lookup] = {"/tokenizer_info": tokenizer_info, "/props": props}
