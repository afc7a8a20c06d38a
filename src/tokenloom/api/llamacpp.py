"""llama.cpp's own /completion, /infill and /props."""

from collections.abc import Iterable
from functools import partial

from tokenloom.api import schemas
from tokenloom.api.bodies import Json
from tokenloom.api.completions import infill_prompt, read_prompts
from tokenloom.api.openai import BOOKKEEPING, logprob_entries
from tokenloom.api.service import Call
from tokenloom.api.timings import Timings
from tokenloom.api.tokens import about_model, tokenizer_info
from tokenloom.api.wire import (
    Endpoint,
    ProtocolAdapter,
    WireProtocol,
    refuse_unanswerable,
)
from tokenloom.events import Event, Finish, Prompt, Text
from tokenloom.options import Body, read_options
from tokenloom.serving.inputs import RawPrompt
from tokenloom.serving.model import Model


class LlamaCppAdapter(ProtocolAdapter):
    """A raw prompt, or the parts of one to fill in; text out, with llama-server's timings at its end."""

    has_own_timings = True  # for each choice

    def __init__(self, infill: bool, body: Body, model: Model, call: Call) -> None:
        body.accept((*BOOKKEEPING, "id_slot"))
        if body.take("cache_prompt") is False:
            body.drop("cache_prompt")
        self.streams = bool(body.optional("stream", bool))
        self.options = read_options(body, model.defaults)
        refuse_unanswerable(self.options, "prompt_logprobs")
        if infill:
            files = [
                f"{extra.optional('filename', str) or ''}\n{extra.optional('text', str) or ''}\n"
                for extra in body.each("input_extra")
            ]
            before, typed, after = (
                body.optional(name, str) or "" for name in ("input_prefix", "prompt", "input_suffix")
            )
            prompt, self.options = infill_prompt(
                model, "".join(files) + before + typed, after, self.options, "input_suffix"
            )
            self.inputs = [prompt]
        elif isinstance(parts := body.raw("prompt"), list) and {type(part) for part in parts} == {int, str}:
            tokenizer = model.tokenizer
            model.prompts.check_might_fit("".join(part for part in parts if isinstance(part, str)), "prompt")
            runs = (
                [part] if isinstance(part, int) else tokenizer.encode(part, index == 0)
                for index, part in enumerate(parts)
            )
            self.inputs = [RawPrompt([token for run in runs for token in run])]
        else:
            self.inputs = read_prompts(body)
        self._model = model.name
        self._parts: dict[int, list[Json]] = {}

    def opening(self) -> Iterable[Json]:
        return ()

    def take(self, event: Event) -> Iterable[Json]:
        part: Json = {
            "index": event.choice,
            "content": event.text if isinstance(event, Prompt | Text) else "",
            "stop": False,
        }
        if self.options.logprobs is not None:
            part["completion_probabilities"] = [] if isinstance(event, Prompt) else logprob_entries(event.tokens)
        if isinstance(event, Finish):
            usage = event.usage
            word = event.stop if isinstance(event.stop, str) else ""
            timings = Timings.of({0: usage}).as_json()
            part |= {"stop": True, "stop_type": "limit" if event.reason == "length" else "word" if word else "eos"}
            part |= {"stopping_word": word, "model": self._model, "truncated": False, "timings": timings}
            part |= {
                "tokens_predicted": usage.completion_tokens,
                "tokens_evaluated": usage.prompt_tokens,
                "tokens_cached": usage.cached_tokens,
            }
        if not self.streams:
            self._parts.setdefault(event.choice, []).append(part)
        return [part]

    def empty_chunk(self, choice: int) -> Json:
        return {"index": choice, "content": "", "stop": False}

    def closing(self) -> Iterable[Json]:
        return ()

    def whole(self) -> Json | list[Json]:
        results = []
        for _, parts in sorted(self._parts.items()):
            results.append(parts[-1] | {"content": "".join(part["content"] for part in parts)})
            if self.options.logprobs is not None:
                results[-1]["completion_probabilities"] = [
                    entry for p in parts for entry in p["completion_probabilities"]
                ]
        return results[0] if len(results) == 1 else results


def props(body: Body, model: Model) -> Json:
    parameters = {name: value for name, value in model.defaults.items() if isinstance(value, int | float | str)}
    return tokenizer_info(body, model) | {
        "model_alias": model.name,
        "model_path": model.name,
        "total_slots": model.settings.max_num_seqs,
        "system_fingerprint": model.fingerprint,
        "default_generation_settings": {"n_ctx": model.context, "params": parameters},
        "modalities": {"vision": model.prompts.images.sees, "audio": False},
        "chat_format": model.chat and model.chat.format.describe(),
    }


_INFILL_FIELDS = {
    "input_prefix": schemas.STRING,
    "input_suffix": schemas.STRING,
    "input_extra": schemas.list_of(schemas.OBJECT),
    "prompt": schemas.STRING,
}
PROTOCOL = WireProtocol(
    name="llama.cpp",
    endpoints=(
        Endpoint(
            paths=("/completion",),
            summary="llama.cpp's completion",
            request_schema=schemas.request_body({"prompt": schemas.PROMPT}, "prompt"),
            adapter=partial(LlamaCppAdapter, False),
        ),
        Endpoint(
            paths=("/infill",),
            summary="llama.cpp's infill",
            request_schema=schemas.request_body(_INFILL_FIELDS),
            adapter=partial(LlamaCppAdapter, True),
        ),
        Endpoint(method="GET", paths=("/props",), summary="A model's properties", handler=about_model(props)),
    ),
)
