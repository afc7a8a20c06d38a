"""/api/chat and /api/generate."""

import secrets
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec

from tokenloom.api.bodies import Json
from tokenloom.api.completions import infill_prompt
from tokenloom.api.ollama.context import begin_context, read_context, with_answer
from tokenloom.api.ollama.reading import read_answer_options, read_chat_messages
from tokenloom.api.openai import BOOKKEEPING, logprob_entries
from tokenloom.api.service import Call
from tokenloom.api.wire import ProtocolAdapter, refuse_unanswerable
from tokenloom.chat.content import Content, joined, read_attached
from tokenloom.chat.messages import Message
from tokenloom.errors import RequestError
from tokenloom.events import CallPiece, Event, Finish, Prompt, Reasoning, Usage
from tokenloom.options import Body
from tokenloom.options.json_text import parse_json
from tokenloom.serving.inputs import Conversation, RawPrompt
from tokenloom.serving.model import Model


def now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


@dataclass
class _Said:
    """A part of an answer, or all of it."""

    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[msgspec.Raw] = field(default_factory=list)

    def add(self, other: "_Said") -> None:
        self.text += other.text
        self.thinking += other.thinking
        self.calls += other.calls
        self.logprobs += other.logprobs


class _OllamaAdapter(ProtocolAdapter):
    """It streams unless it is told not to. A call is held back until it is whole, since its arguments are an object."""

    def __init__(self, body: Body, model: Model, call: Call) -> None:
        body.accept(BOOKKEEPING)
        self.streams = body.optional("stream", bool) is not False
        self.options = read_answer_options(body, model)
        refuse_unanswerable(self.options, "n", "prompt_logprobs", "echo")
        self._model = model
        self._metrics = call.metrics
        self._said = _Said()  # a stream has no use for more than the text
        self._open_call: list[CallPiece] = []
        self._ending: Json = {}

    @abstractmethod
    def _fields(self, said: _Said) -> Json:
        """Where this route has them in a chunk."""

    def opening(self) -> Iterable[Json]:
        return ()

    def take(self, event: Event) -> Iterable[Json]:
        parts = list(self._parts(event))
        for part in parts:
            self._said.add(_Said(part.text) if self.streams else part)
        if isinstance(event, Finish):
            self._ending = self._end(event)
        return [self._chunk(part) for part in parts] if self.streams else ()

    def keep_alive(self) -> Json:
        return self.empty_chunk(0)

    def empty_chunk(self, choice: int) -> Json:
        return self._chunk(_Said())

    def closing(self) -> Iterable[Json]:
        return [self._chunk(_Said()) | self._ending]

    def whole(self) -> Json:
        return self._chunk(self._said) | self._ending

    def _parts(self, event: Event) -> Iterator[_Said]:
        goes_on_with_call = isinstance(event, CallPiece) and event.name is None
        if self._open_call and not goes_on_with_call:
            yield self._closed_call()
        if isinstance(event, CallPiece):
            self._open_call.append(event)
        elif isinstance(event, Reasoning):
            yield _Said(thinking=[event.text], logprobs=logprob_entries(event.tokens))
        elif not isinstance(event, Prompt | Finish):
            yield _Said(text=[event.text], logprobs=logprob_entries(event.tokens))
        elif entries := logprob_entries(event.tokens):
            yield _Said(logprobs=entries)

    def _closed_call(self) -> _Said:
        """A call that the cap has cut is no call: its client would run it with some of its arguments."""
        pieces, self._open_call = self._open_call, []
        first = pieces[0]
        text = "".join(piece.arguments for piece in pieces)
        said = _Said(logprobs=logprob_entries(token for piece in pieces for token in piece.tokens))
        is_custom = any(tool.is_custom and tool.name == first.name for tool in self.options.tools)
        try:
            arguments = {"input": text} if is_custom else parse_json(text.encode())
        except ValueError:
            return said
        function = {"index": first.index, "name": first.name, "arguments": arguments}
        said.calls.append({"id": first.id or f"call_{secrets.token_hex(12)}", "function": function})
        return said

    def _chunk(self, said: _Said) -> Json:
        chunk = {"model": self._model.name, "created_at": now(), **self._fields(said), "done": False}
        return chunk | ({"logprobs": said.logprobs} if said.logprobs else {})

    def _end(self, finish: Finish) -> Json:
        return {"done": True, "done_reason": "length" if finish.reason == "length" else "stop"} | self._counts(
            finish.usage
        )

    def _counts(self, usage: Usage) -> Json:
        return {
            "total_duration": nanoseconds(self._metrics.seconds),
            "load_duration": nanoseconds(self._metrics.load_seconds),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(usage.prompt_seconds),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(_with_first_token(usage)),
        }


def _with_first_token(usage: Usage) -> float:
    """Clients divide all the tokens by this. The first came with the prompt, so it is counted at the others' rate."""
    count = usage.completion_tokens
    return usage.decode_seconds * count / (count - 1) if count > 1 else usage.prompt_seconds


def _thinking(said: _Said) -> Json:
    return {"thinking": "".join(said.thinking)} if said.thinking else {}


class ChatAdapter(_OllamaAdapter):
    """Messages in; a message out."""

    def __init__(self, body: Body, model: Model, call: Call) -> None:
        super().__init__(body, model, call)
        messages = read_chat_messages(body)
        self.inputs = [Conversation(messages)]
        last = messages[-1]
        is_prefill = last["role"] == "assistant" and last["content"] and "tool_calls" not in last
        if is_prefill and not self.options.model_fields_set & {"continue_final_message", "add_generation_prompt"}:
            self.options = self.options.model_copy(update={"continue_final_message": True})

    def _fields(self, said: _Said) -> Json:
        calls = {"tool_calls": said.calls} if said.calls else {}
        return {"message": {"role": "assistant", "content": "".join(said.text), **_thinking(said), **calls}}


class GenerateAdapter(_OllamaAdapter):
    """One prompt in. It goes into the chat template, unless it is `raw`, has a `suffix`, or the model has none."""

    def __init__(self, body: Body, model: Model, call: Call) -> None:
        super().__init__(body, model, call)
        body.refuse("template", "a request cannot bring one; send the whole prompt with raw, or use --chat-template")
        body.refuse("tools", "use /api/chat")
        prompt = body.optional("prompt", str) or ""
        is_raw = body.optional("raw", bool)
        self._context: list[int] | None = None
        if suffix := body.optional("suffix", str):
            filled, self.options = infill_prompt(model, prompt, suffix, self.options, "suffix")
            self.inputs = [filled]
        elif is_raw or model.chat is None:
            self.inputs = [RawPrompt(prompt)]
        else:
            messages = _conversation(body, model, prompt)
            model.prompts.check_might_fit("".join(message["content"] for message in messages), "prompt")
            self._context = begin_context(messages, model)
            self.inputs = [Conversation(messages, "prompt")]
            if self.options.parallel_tool_calls != model.defaults.get("parallel_tool_calls", True):
                body.drop("parallel_tool_calls")  # a chat may have tools, but this one never does
        if self._context is None and body.take("images"):
            raise RequestError("images need the chat template, and so cannot go with raw or suffix", "images")

    def _fields(self, said: _Said) -> Json:
        return {"response": "".join(said.text), **_thinking(said)}

    def _end(self, finish: Finish) -> Json:
        if self._context is None:
            return super()._end(finish)
        return super()._end(finish) | {"context": with_answer(self._context, "".join(self._said.text), self._model)}


def _conversation(body: Body, model: Model, prompt: str) -> list[Message]:
    context = body.optional("context", list)
    messages = read_context(context, model) if context else []
    if system := body.optional("system", str):
        messages = [{"role": "system", "content": system}, *(each for each in messages if each["role"] != "system")]
    images = read_attached(body, is_question=True)
    content = joined([images, Content(prompt)]) if images else Content(prompt)
    return [*messages, {"role": "user", **content.fields()}]
