"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tokenloom import cancellation
from tokenloom.api import schemas
from tokenloom.api.bodies import Json, frozen
from tokenloom.api.openai import FRAMING, ChoicesAdapter, prompt_logprobs, token_text
from tokenloom.api.service import Call
from tokenloom.api.wire import Endpoint, WireProtocol
from tokenloom.errors import RequestError
from tokenloom.events import Event, Finish, Prompt, Text, Token
from tokenloom.options import Body, Options, read_options
from tokenloom.serving.inputs import RawPrompt
from tokenloom.serving.model import Model
from tokenloom.serving.validation import check_limits
from tokenloom.text.infill import fill_in_the_middle

_DEFAULT_CAP = 16
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def read_prompts(body: Body) -> list[RawPrompt]:
    def is_tokens(value: Any) -> bool:
        return isinstance(value, list) and all(type(item) is int for item in value)

    value = body.raw("prompt")
    flags = [body.optional(name, bool) for name in ("add_special_tokens", "add_bos_token")]
    prompts = [value] if isinstance(value, str) or is_tokens(value) else value
    if not isinstance(prompts, list) or not all(isinstance(item, str) or is_tokens(item) for item in prompts):
        raise RequestError("prompt is required: a string, a list of token ids, or a list of either", "prompt")
    return [RawPrompt(item, next((flag for flag in flags if flag is not None), True)) for item in prompts]


def infill_prompt(model: Model, prefix: str, suffix: str, options: Options, param: str) -> tuple[RawPrompt, Options]:
    model.prompts.check_might_fit(prefix + suffix, param)
    filled = fill_in_the_middle(model.tokenizer, prefix, suffix)
    if filled is None:
        raise RequestError(f"{param} cannot be used: this model has no fill-in-the-middle tokens", param)
    return RawPrompt(filled[0]), options.model_copy(update={"stop_token_ids": (*options.stop_token_ids, *filled[1])})


class CompletionAdapter(ChoicesAdapter):
    """One or more raw prompts in; text out, with logprobs as columns."""

    id_prefix = "cmpl-"
    chunk_object = "text_completion"
    whole_object = "text_completion"

    def __init__(self, body: Body, model: Model, call: Call) -> None:
        super().__init__(body, model)
        body.refuse("use_beam_search", "there is no beam search")
        prompts = self.inputs = read_prompts(body)
        # llama.cpp's clients ask for no cap with n_predict -1.
        uncapped = body.take("n_predict") in (-1, -2)
        self.options = read_options(body, {"max_tokens": None if uncapped else _DEFAULT_CAP, **model.defaults})
        if body.take("best_of") not in (None, 1, self.options.n):
            raise RequestError("best_of is not supported unless it equals n", "best_of")
        if suffix := body.optional("suffix", str):
            if self.options.echo or not all(isinstance(prompt.content, str) for prompt in prompts):
                raise RequestError("suffix needs a prompt that is text, and no echo", "suffix")
            check_limits(self.options, len(prompts), model.settings)  # before they are tokenized
            filled = [infill_prompt(model, str(prompt.content), suffix, self.options, "suffix") for prompt in prompts]
            self.inputs = [prompt for prompt, _ in filled]
            self.options = filled[0][1]
        self._prompts = prompts
        self._decode = model.tokenizer.decode
        self._lengths: dict[int, int] = {}

    def part(self, event: Event) -> Json | None:
        part: Json = {"text": event.text if isinstance(event, Prompt | Text) else "", "finish_reason": None}
        if isinstance(event, Finish):
            part |= {"finish_reason": event.reason, "stop_reason": event.stop}
        if not isinstance(event, Prompt):
            return part | {"logprobs": self._columns(event.tokens, event.choice)}
        if self.options.prompt_logprobs is not None:
            part["prompt_logprobs"] = prompt_logprobs(event.tokens, self.options.prompt_logprobs)
        return part | {"logprobs": self._columns(event.tokens if self.options.echo else (), None)}

    def join(self, parts: list[Json]) -> Json:
        whole = parts[0] | parts[-1] | {"text": "".join(part["text"] for part in parts)}
        if self.options.logprobs is not None:
            whole["logprobs"] = {name: [item for part in parts for item in part["logprobs"][name]] for name in _COLUMNS}
        return whole

    def _columns(self, tokens: Sequence[Token], after_prompt_of: int | None) -> Json | None:
        if self.options.logprobs is None:
            return None
        start = 0 if after_prompt_of is None else self._prompt_length(after_prompt_of // self.options.n)
        return {
            "tokens": [token_text(token.data) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": [start + token.offset for token in tokens],
        }

    def _alternatives(self, token: Token) -> msgspec.Raw | None:
        """The best ones, then the token itself. Of two with one name, the likelier keeps it."""
        if token.logprob is None:
            return None
        cancellation.check()
        named: Json = {}
        for other in token.top[: self.options.logprobs]:
            named.setdefault(token_text(other.data), other.logprob)
        named.setdefault(token_text(token.data), token.logprob)
        return frozen(named)

    def _prompt_length(self, index: int) -> int:
        if index not in self._lengths:
            content = self._prompts[index].content
            self._lengths[index] = len(content if isinstance(content, str) else self._decode(content))
        return self._lengths[index]


PROTOCOL = WireProtocol(
    name="OpenAI completions",
    framing=FRAMING,
    endpoints=(
        Endpoint(
            paths=("/v1/completions", "/completions"),
            summary="OpenAI's completions",
            request_schema=schemas.request_body({"prompt": schemas.PROMPT, "suffix": schemas.STRING}, "prompt"),
            adapter=CompletionAdapter,
        ),
    ),
)
