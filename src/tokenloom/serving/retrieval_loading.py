"""Loads a model that embeds or reranks: natively, or else through sentence-transformers."""

import logging
import os
from contextlib import ExitStack, closing

from tokenloom.backends.encoder import Kernels
from tokenloom.backends.extras import require_extra
from tokenloom.backends.formats import choose_formats, packed_bytes
from tokenloom.backends.machine import return_freed_memory
from tokenloom.backends.native import check_limits, choose_instruction_set
from tokenloom.backends.native_retrieval import NativeRetrieval
from tokenloom.backends.retrieval import RetrievalBackend
from tokenloom.backends.runtime import Cores, current_runtime
from tokenloom.engine.retrieval_loop import RetrievalEngine
from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import Embedding
from tokenloom.models.retrieval import RetrievalModel, build_retrieval_model
from tokenloom.models.retrieval.pipeline import Task, stated_task
from tokenloom.serving.backend_selection import Progress
from tokenloom.serving.cache_folders import packed_file, weight_folder
from tokenloom.serving.retrieval import Retriever
from tokenloom.serving.settings import RETRIEVAL_SETTINGS, EngineSettings, flag_of
from tokenloom.text.encoder_tokenizer import EncoderTokenizer
from tokenloom.text.tokenizer_file import TokenizerFile

log = logging.getLogger(__name__)

_LEAST_WORKING_BYTES = 128 << 20  # of the ledger's reserve, for an input's rows


class RetrievalLoader:
    """Making one checks all that the headers of the weights can show, and `load` reads the rest.

    In place of a checkpoint it takes the error from reading one, since sentence-transformers reads other layouts too.
    """

    def __init__(self, settings: EngineSettings, source: Checkpoint | UnsupportedError, task: Task) -> None:
        if settings.lora or settings.draft_model or settings.mmproj or settings.backend == "llamacpp":
            flags = "--lora, --draft-model, --mmproj and --backend llamacpp"
            raise SetupError(f"{settings.model} is a model to {task} with, and {flags} are for those that generate")
        stated = stated_task(source) if isinstance(source, Checkpoint) else None
        if (stated, task) == ("embed", "rerank"):
            raise SetupError(f"{settings.model} is an embedding model; reranking takes a cross-encoder")
        self._is_misused = (stated, task) == ("rerank", "embed")
        self.task = task
        self._settings = settings
        self._source = source
        self._native: RetrievalModel | None = None
        try:
            self._native = self._build()
        except UnsupportedError as error:
            if settings.backend == "native" or (isinstance(source, Checkpoint) and source.is_gguf):
                raise
            require_extra("embeddings", f"{error}; running it otherwise")
            self._reason = str(error)
        else:
            self._reason = "the fastest backend on a CPU"
        self.weight_bytes = self._weight_bytes()
        current_runtime().memory.check_fits_alone(settings.model, self.weight_bytes)

    def load(self, progress: Progress = lambda share: None) -> Retriever:
        settings = self._settings
        if idle := sorted(settings.model_fields_set - RETRIEVAL_SETTINGS):
            log.info("These flags have no effect on %s: %s", settings.name, " ".join(map(flag_of, idle)))
        if self._is_misused:
            log.warning("%s is a reranker, so its vectors will mean little; see --rerank-model", settings.model)
        with ExitStack() as unless_loaded:
            account = unless_loaded.enter_context(
                closing(current_runtime().memory.open(settings.model, self.weight_bytes))
            )
            backend = self._open(progress)
            traits = backend.traits
            account.note_loaded(traits.mapped_bytes)
            context = min(settings.max_model_len or traits.max_tokens, traits.max_tokens)
            if context < traits.min_tokens:
                raise SetupError(f"{settings.model} needs a context of at least {traits.min_tokens} tokens")
            engine = RetrievalEngine(backend, account, settings.max_queue, settings.watchdog_seconds)
            unless_loaded.pop_all()  # the engine closes it now
        return_freed_memory()
        log.info("Loaded %s: %s (%s)", settings.name_and_source, traits.description, self._reason)
        if context < (settings.max_model_len or 0):
            log.warning(
                "The context is lowered from %d to %d tokens, which the model allows", settings.max_model_len, context
            )
        result = f"vectors of {traits.dimensions} dimensions" if self.task == "embed" else "scores"
        log.info("It gives %s, for inputs of up to %d tokens", result, context)
        return Retriever(settings, self.task, context, backend, engine)

    def _build(self) -> RetrievalModel:
        settings, source = self._settings, self._source
        if settings.backend == "torch" or settings.device not in (None, "cpu"):
            raise UnsupportedError("torch was asked for")
        if isinstance(source, UnsupportedError):
            raise source
        if source.foreign_tokenizer:
            raise UnsupportedError(f"{source.name}: the native backend lacks its tokenizer, {source.foreign_tokenizer}")
        model = build_retrieval_model(source, self.task)
        check_limits(source.name, model.body.graph)
        return model

    def _weight_bytes(self) -> int:
        if not isinstance(self._source, Checkpoint):
            return 0
        if self._native is None:
            return sum(file.size for file in self._source.files)
        quantization = self._settings.native_quantization(self._source.is_gguf)
        return sum(packed_bytes(choose_formats(graph, quantization)) for graph in self._native.graphs)

    def _open(self, progress: Progress) -> RetrievalBackend:
        settings, source, model = self._settings, self._source, self._native
        if model is None or not isinstance(source, Checkpoint):
            from tokenloom.backends.sentence_transformers import SentenceTransformersBackend

            name = os.path.expanduser(settings.model)
            return SentenceTransformersBackend(name, self.task == "rerank", settings.revision, settings.device)
        kernels = Kernels(
            Cores(settings.threads, settings.pin_threads),
            choose_instruction_set(settings.kernels),
            settings.native_quantization(source.is_gguf),
        )
        file = packed_file(weight_folder(settings), [source], self.weight_bytes)
        free_bytes = max(current_runtime().memory.cache_budget, _LEAST_WORKING_BYTES)
        return NativeRetrieval(model, self._tokenizer(source, model), kernels, free_bytes, progress, file)

    def _tokenizer(self, source: Checkpoint, model: RetrievalModel) -> EncoderTokenizer:
        """One that could give what the model has no row for would fail a whole batch, and so is refused now."""
        library = TokenizerFile(source.tokenizer_json, source.named_tokens).tokenizer
        tokenizer = EncoderTokenizer(library, self.task == "rerank", model.pipeline.lowers_case)
        vocab_size = min(op.table.shape[0] for op in model.body.graph.operations if isinstance(op, Embedding))
        if library.get_vocab_size() > vocab_size or 1 < model.body.num_types <= tokenizer.highest_type:
            raise SetupError(f"{source.name}: its tokenizer has tokens that its weights lack")
        return tokenizer
