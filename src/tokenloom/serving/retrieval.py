"""A loaded model that embeds or reranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenloom.backends.native_retrieval import normalized
from tokenloom.backends.retrieval import Passage, RetrievalBackend
from tokenloom.engine.retrieval_loop import RetrievalEngine
from tokenloom.errors import EngineError, RequestError
from tokenloom.models.retrieval.pipeline import Task
from tokenloom.options import Body
from tokenloom.serving.program_input import whole_characters
from tokenloom.serving.settings import EngineSettings

_LONGEST_TEXT = 1 << 18  # characters, or 16 for each token of the context if that is more
# For each `input_type` of Cohere, Voyage and NVIDIA: the names that such a prompt goes by.
_PROMPT_NAMES = {
    **dict.fromkeys(("query", "search_query"), ("query", "search_query")),
    **dict.fromkeys(("document", "search_document", "passage"), ("document", "passage", "corpus", "search_document")),
}


@dataclass(frozen=True)
class RetrievalOptions:
    """What a request says about its texts."""

    prompt: str
    cut_at: int | None  # tokens, special ones included; None if nothing may be cut
    dimensions: int | None

    def shortened(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        return vectors if self.dimensions is None else normalized(vectors[:, : self.dimensions])


class Retriever:
    """All that a route or `LLM` needs of such a model. Any thread may use it, and its owner has to `close` it."""

    def __init__(
        self, settings: EngineSettings, task: Task, context: int, backend: RetrievalBackend, engine: RetrievalEngine
    ) -> None:
        self.name = settings.name
        self.settings = settings
        self.task = task
        self.context = context
        self.dimensions = backend.traits.dimensions
        self.engine = engine
        self.tokenizer = backend.tokenizer
        self._traits = backend.traits
        self._backend: RetrievalBackend | None = backend

    @property
    def is_stalled(self) -> bool:
        return self.engine.is_stalled

    def read_options(self, body: Body) -> RetrievalOptions:
        dimensions = body.optional("dimensions", int) if self.task == "embed" else None
        if dimensions is not None and not 1 <= dimensions <= self.dimensions:
            raise RequestError(f"dimensions must be from 1 to {self.dimensions}", "dimensions")
        return RetrievalOptions(self._prompt(body), self._cut_at(body), dimensions)

    def prepare(self, texts: Sequence[str], query: str | None, options: RetrievalOptions, param: str) -> list[Passage]:
        """Checks every text, before any is computed. It may take seconds, so never call it on an event loop."""
        backend = self._backend
        if backend is None:
            raise EngineError("the model is shutting down")
        self.engine.check_capacity()
        query = query and self._checked(query, options, "query")
        texts = [self._checked(text, options, f"{param}[{index}]") for index, text in enumerate(texts)]
        if query and options.cut_at is None:
            (alone,) = backend.prepare([""], query, options.prompt, None)
            if alone.num_tokens > self.context:
                raise self._bad_length(alone.num_tokens, "query", is_pair=False)
        passages = []
        for index, passage in enumerate(backend.prepare(texts, query, options.prompt, options.cut_at)):
            if not 0 < passage.num_tokens <= self.context:
                raise self._bad_length(passage.num_tokens, f"{param}[{index}]", query is not None)
            passages.append(passage)
        return passages

    def close(self, seconds: float | None = None) -> None:
        """Ends its open requests with an error, and waits up to `seconds` for its weights to be freed."""
        self._backend = None
        self.engine.stop(seconds)

    def _checked(self, text: str, options: RetrievalOptions, param: str) -> str:
        """Tokenizing takes much memory, so a text that is far too long is cut or refused before."""
        if len(text) > (most := max(_LONGEST_TEXT, 16 * self.context)) and options.cut_at is None:
            message = f"{param} has {len(text)} characters, and the limit is {most}; send truncate: true to cut it"
            raise RequestError(message, param, "context_length_exceeded")
        return whole_characters(text[:most], param)

    def _bad_length(self, num_tokens: int, param: str, is_pair: bool) -> RequestError:
        if num_tokens == 0:
            return RequestError(f"{param} is empty, and this model has no token to stand for that", param)
        message = (
            f"{param} has {num_tokens} tokens{' with the query' if is_pair else ''}, and this model's maximum context"
            f" length is {self.context} tokens; send truncate: true to cut it"
        )
        return RequestError(message, param, "context_length_exceeded")

    def _prompt(self, body: Body) -> str:
        prompts = self._traits.prompts
        if (name := body.optional("prompt_name", str)) is not None:
            if name not in prompts:
                known = f"these: {', '.join(prompts)}" if prompts else "none"
                raise RequestError(
                    f"prompt_name: this model has no prompt {name[:80]!r}; it has {known}", "prompt_name"
                )
            return prompts[name]
        if (kind := body.optional("input_type", str)) is not None:
            found = [prompts[name] for name in _PROMPT_NAMES.get(kind, (kind,)) if name in prompts]
            if found:
                return next(filter(None, found), "")
            body.drop("input_type")
        return self._traits.default_prompt

    def _cut_at(self, body: Body) -> int | None:
        truncates = body.take("truncate")
        if str(truncates).upper() in ("START", "LEFT"):
            raise RequestError("truncate: only the end of a text can be cut", "truncate")
        if str(truncates).upper() not in ("END", "RIGHT", "NONE") and truncates not in (True, False):
            raise RequestError("truncate must be true or false", "truncate")
        count = body.optional("truncate_prompt_tokens", int)  # vLLM's; -1 is the model's own limit
        if count is True or count == -1:
            return self.context
        if not count:
            return self.context if truncates and str(truncates).upper() != "NONE" else None
        if count < self._traits.min_tokens:
            message = f"truncate_prompt_tokens must be -1, or at least {self._traits.min_tokens}"
            raise RequestError(message, "truncate_prompt_tokens")
        return min(count, self.context)
