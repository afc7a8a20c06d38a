"""Embedding models and rerankers of other architectures, run by sentence-transformers."""

import copy
import threading
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import sentence_transformers
import tokenizers
import torch
from numpy.typing import NDArray

from tokenloom import cancellation
from tokenloom.backends.encoder import Sliced
from tokenloom.backends.retrieval import Passage, RetrievalTraits
from tokenloom.errors import SetupError, first_line


class SentenceTransformersBackend:
    """See `RetrievalBackend`. A vector's last bits depend on the batch."""

    def __init__(self, name: str, reranks: bool, revision: str | None, device: str | None) -> None:
        kind = sentence_transformers.CrossEncoder if reranks else sentence_transformers.SentenceTransformer
        loading = {"use_safetensors": True, "disable_mmap": True}
        try:
            model: Any = kind(name, revision=revision, device=device, trust_remote_code=False, model_kwargs=loading)
            min_tokens = model.tokenizer.num_special_tokens_to_add(pair=reranks) + 1
            self.tokenizer = tokenizers.Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
        except Exception as error:  # the library has no narrower one
            raise SetupError(f"cannot load {name}: {first_line(error, 300)}") from None
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self._model = model
        self._compute = model.predict if reranks else model.encode
        self._tokenizer = copy.deepcopy(model.tokenizer)  # each call changes its settings, so threads cannot share it
        self._tokenizer_lock = threading.Lock()
        self.traits = RetrievalTraits(
            description=f"sentence-transformers, on {model.device}",
            max_tokens=model.max_seq_length,
            min_tokens=min_tokens,
            dimensions=np.size(self._compute([("a", "a") if reranks else "a"], show_progress_bar=False)),
            prompts={name: text or "" for name, text in getattr(model, "prompts", {}).items()},
            default_prompt=getattr(model, "prompts", {}).get(getattr(model, "default_prompt_name", None)) or "",
        )

    def prepare(self, texts: Sequence[str], query: str | None, prompt: str, cut_at: int | None) -> Iterator[Passage]:
        for text in texts:
            cancellation.check()
            counted = (prompt + text,) if query is None else (prompt + query, text)
            with self._tokenizer_lock:
                length = len(self._tokenizer(*counted, verbose=False)["input_ids"])
            yield Passage(min(length, cut_at or length), (text if query is None else (query, text), prompt, cut_at))

    def run(self, passages: Sequence[Passage]) -> Sliced[NDArray[np.float32]]:
        torch.set_num_threads(1)  # for this thread; the other cores are for generation
        rows = []
        for (prompt, cut_at), group in groupby(passages, key=lambda passage: passage.content[1:]):
            texts = [passage.content[0] for passage in group]
            self._model.max_seq_length = cut_at or self.traits.max_tokens
            prompting = {"prompt": prompt} if prompt or self.traits.default_prompt else {}
            result = self._compute(texts, show_progress_bar=False, **prompting)
            rows.append(np.asarray(result, np.float32).reshape(len(texts), -1))
            yield
        return np.concatenate(rows)
