"""Loads a model in two stages, so that most of what can be wrong with one shows before memory is found for it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from tokenloom.backends.ledger import MemoryAccount
from tokenloom.backends.machine import free_memory, return_freed_memory
from tokenloom.backends.protocol import Backend, Capacity, Traits
from tokenloom.backends.runtime import current_runtime
from tokenloom.backends.vision_tower import VisionTower
from tokenloom.backends.weight_cache import remembered_digest
from tokenloom.chat.detection import detect_chat_format
from tokenloom.chat.renderer import Chat
from tokenloom.decoding.processor_loading import load_processors
from tokenloom.decoding.processors import ProcessorKind
from tokenloom.engine.drafting.draft_model import DraftModel
from tokenloom.errors import SetupError, TooLargeError, UnsupportedError
from tokenloom.media.loader import ImageLimits, ImageLoader
from tokenloom.models.architectures import is_only_mtp
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.locate import Wanted, locate_lora, open_checkpoint
from tokenloom.models.lora import read_lora
from tokenloom.models.retrieval import task_of
from tokenloom.models.retrieval.pipeline import Task
from tokenloom.options import Options
from tokenloom.serving.backend_selection import Progress, check_before_download, plan_backend
from tokenloom.serving.cache_folders import prefix_folder, weight_folder
from tokenloom.serving.chat_templates import chat_templates
from tokenloom.serving.checks import check_extras, options_in, suggesting_models
from tokenloom.serving.draft_loading import DraftLoader
from tokenloom.serving.engine_assembly import StoredPages, start_engine
from tokenloom.serving.fingerprint import page_identity, system_fingerprint
from tokenloom.serving.images import ImageProcessor
from tokenloom.serving.input_processor import InputProcessor
from tokenloom.serving.model import Model
from tokenloom.serving.retrieval_loading import RetrievalLoader
from tokenloom.serving.settings import EngineSettings
from tokenloom.serving.vision_loading import NoTower, VisionLoader, find_vision
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tokenizer_file import NO_REPLY_TOKENS, TokenizerFile

log = logging.getLogger(__name__)

_FROM_GENERATION_CONFIG = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


def open_loader(settings: EngineSettings) -> "ModelLoader | RetrievalLoader":
    """Downloads the model if need be, and reads and checks all but its weights. The loader's `load` reads those.

    Both raise a SetupError for what is wrong with the model or the settings.
    """
    check_extras(settings)
    processors = load_processors(settings.logits_processor)
    operators = options_in(settings.defaults, "--defaults")
    try:
        checkpoint = _open_model(settings)
    except SetupError as error:
        # That library reads some layouts that we do not, such as a folder with no tokenizer.json.
        if (
            settings.task in ("auto", "generate")
            or isinstance(error, TooLargeError)
            or not find_spec("sentence_transformers")
        ):
            raise
        return RetrievalLoader(settings, UnsupportedError(str(error)), settings.task)
    if (task := _task(checkpoint, settings)) != "generate":
        return RetrievalLoader(settings, checkpoint, task)
    return ModelLoader(settings, checkpoint, processors, operators)


def weight_digests(settings: EngineSettings) -> list[str]:
    """Of a model that has been loaded, so that they are remembered and nothing is downloaded."""
    return [remembered_digest(file, weight_folder(settings)) for file in _open_model(settings).files]


def check_runnable(settings: EngineSettings, checkpoint: Checkpoint) -> None:
    """Raises if the model cannot run here. It needs only the files' headers, so it can come before a download."""
    if (task := _task(checkpoint, settings)) == "generate":
        check_before_download(replace(checkpoint, wanted_context=settings.max_model_len), settings)
    else:
        RetrievalLoader(settings, checkpoint, task)


class ModelLoader:
    """For a model that generates. `operators` are the defaults of requests that the operator has set."""

    task: Task = "generate"

    def __init__(
        self,
        settings: EngineSettings,
        checkpoint: Checkpoint,
        processors: Mapping[str, ProcessorKind],
        operators: Mapping[str, Any],
    ) -> None:
        self._settings = settings
        self._processors = processors
        self._checkpoint = checkpoint
        generation = {key: value for key, value in checkpoint.generation.items() if key in _FROM_GENERATION_CONFIG}
        if suppressed := checkpoint.generation.get("suppress_tokens"):
            generation["banned_tokens"] = suppressed
        self._defaults = options_in(generation, f"{checkpoint.name}'s generation_config.json")
        self._defaults |= options_in(checkpoint.options, f"{checkpoint.name}'s Modelfile") | dict(operators)
        templates = chat_templates(settings, checkpoint)
        self._loras = [read_lora(name, locate_lora(path)) for name, path in settings.loras.items()]
        self._prefix_folder = prefix_folder(settings)
        self._weight_folder = weight_folder(settings)
        draft = _open_draft(settings)
        self._mtp_file = draft if draft and is_only_mtp(draft) else None
        self._tokenizer_file = TokenizerFile(checkpoint.tokenizer_json, checkpoint.named_tokens, checkpoint.end_tokens)
        self._image_loader = ImageLoader(
            ImageLimits(
                settings.max_image_bytes, settings.max_image_pixels, settings.allowed_media_domains, free_memory
            )
        )
        self._vision: VisionLoader | None = None
        self._why_blind = ""  # for the error about an image
        with self._text_only_if_it_fails():
            self._vision = find_vision(checkpoint, self._tokenizer_file, settings, self._weight_folder)
        self._backend_plan = plan_backend(
            checkpoint,
            self._loras,
            settings,
            self._weight_folder,
            self._mtp_file,
            self._vision.model if self._vision else None,
        )
        self._draft = None
        if draft is not None and self._mtp_file is None:
            self._draft = DraftLoader(draft, checkpoint, settings, self._weight_folder)
        self._chat_format = None
        if templates:
            parsers = (settings.tool_call_parser, settings.reasoning_parser)
            self._chat_format = detect_chat_format(templates, self._tokenizer_file, *parsers)
        self.weight_bytes = self._backend_plan.weight_bytes + (self._draft.weight_bytes if self._draft else 0)
        ledger = current_runtime().memory
        ledger.check_fits_alone(checkpoint.name, self.weight_bytes, self._backend_plan.advise)
        if self._vision is not None:
            with self._text_only_if_it_fails():
                ledger.check_fits_alone(
                    f"{checkpoint.name} with its vision tower", self.weight_bytes + self._vision.weight_bytes
                )
                self.weight_bytes += self._vision.weight_bytes

    def load(self, progress: Progress = lambda share: None) -> Model:
        settings = self._settings
        ledger = current_runtime().memory
        vision = self._vision
        capacity = Capacity(
            settings.max_model_len, settings.max_num_seqs, settings.kv_cache_tokens, kv_types=settings.kv_types
        )
        draft_bytes = self._draft.weight_bytes if self._draft else 0
        of_draft, of_tower, of_backend = _shares(
            progress, draft_bytes, vision.tower_bytes if vision else 0, self._backend_plan.weight_bytes
        )
        with ExitStack() as unless_loaded:
            account = ledger.open(self._checkpoint.name, self.weight_bytes - draft_bytes)
            unless_loaded.enter_context(closing(account))
            draft_model = None
            if self._draft is not None:  # first, so that the served model's cache is sized for what is left
                draft_model = self._draft.load(capacity, of_draft)
                unless_loaded.enter_context(closing(draft_model))
            tower = vision.load(of_tower) if vision else None
            capacity = replace(capacity, cache_bytes=ledger.cache_budget, num_models=len(ledger.accounts))
            backend = self._backend_plan.open(
                replace(capacity, max_block=vision.block_tokens if vision else 0), of_backend
            )
            unless_loaded.enter_context(closing(backend))
            traits = backend.traits
            if vision and tower:
                numerics = f"{traits.numerics} {vision.identity()}"
                traits = replace(traits, numerics=numerics, mapped_bytes=traits.mapped_bytes + tower.mapped_bytes)
            account.finish_loading(traits)
            model = self._assemble(backend, traits, account, draft_model, tower)
            unless_loaded.pop_all()  # the engine closes them now
        return_freed_memory()
        return model

    @contextmanager
    def _text_only_if_it_fails(self) -> Iterator[None]:
        """A model that cannot see is still of use, unless the operator has named the file that it is to see with."""
        try:
            yield
        except SetupError as error:
            if self._settings.mmproj and self._settings.vision:
                raise SetupError(f"--mmproj: {error}") from None
            log.log(
                logging.INFO if isinstance(error, NoTower) else logging.WARNING, "The model reads only text: %s", error
            )
            self._vision = None
            self._why_blind = "; the server's log says why its vision tower is not loaded"

    def _assemble(
        self,
        backend: Backend,
        traits: Traits,
        account: MemoryAccount,
        draft_model: DraftModel | None,
        tower: VisionTower | None,
    ) -> Model:
        settings = self._settings
        checkpoint = self._checkpoint
        tokenizer = self._tokenizer(traits.vocab_size)
        chat = Chat(self._chat_format, tokenizer, _chat_bos(checkpoint, tokenizer)) if self._chat_format else None
        vision = self._vision.model if self._vision else None
        images = ImageProcessor(vision, self._why_blind, self._image_loader, tokenizer, settings, traits.context)
        inputs = InputProcessor(tokenizer, chat, images, traits, settings, self._processors, Options(**self._defaults))
        digests = self._digests(checkpoint)
        stored = None
        if self._prefix_folder is not None and traits.stores_pages:
            of_head = self._digests(self._mtp_file) if self._mtp_file else []  # its keys lie in the pages too
            stored = StoredPages(self._prefix_folder, page_identity(checkpoint, digests + of_head, self._loras, traits))
        fingerprint = system_fingerprint(
            checkpoint, digests, self._loras, self._chat_format, self._processors, settings, traits
        )
        log.info("Loaded %s: %s (%s)", settings.name_and_source, traits.description, self._backend_plan.reason)
        if chat is not None:
            described = chat.format.describe()
            log.info(
                "Tool calls are in the %s format; thinking: %s",
                described["tool_format"],
                described["thinking_format"] or "none",
            )
        if stored is not None:
            log.info("Prompts are cached in %s", stored.folder.path)
        if traits.has_mtp:
            log.info("Drafting with the model's MTP head")
        if not traits.supports_rollback:
            log.info("This model is recurrent, so on this backend prefixes are not reused and speculation is off")
        asked = settings.max_model_len or checkpoint.count("max_position_embeddings", traits.context)
        if traits.context < asked:
            message = "The context is lowered from %d to %d tokens, which the model and the memory allow"
            log.warning(message, asked, traits.context)
        return Model(
            name=settings.name,
            settings=settings,
            context=traits.context,
            tokenizer=tokenizer,
            chat=chat,
            defaults=self._defaults,
            fingerprint=fingerprint,
            input_processor=inputs,
            engine=start_engine(backend, settings, account, draft_model, stored, tower),
        )

    def _digests(self, checkpoint: Checkpoint) -> list[str]:
        return [remembered_digest(file, self._weight_folder) for file in checkpoint.files]

    def _tokenizer(self, vocab_size: int) -> Tokenizer:
        reply = self._chat_format.tokens if self._chat_format else NO_REPLY_TOKENS
        if not self._checkpoint.foreign_tokenizer:
            return HfTokenizer(self._tokenizer_file, vocab_size, reply)
        from tokenloom.backends.llamacpp_tokenizer import LlamaCppTokenizer

        return LlamaCppTokenizer(self._checkpoint, self._tokenizer_file, reply)


def _shares(progress: Progress, *sizes: int) -> list[Progress]:
    """For parts of these sizes, which are loaded in this order."""
    sizes = (*sizes[:-1], max(sizes[-1], 1))

    def report(index: int, share: float) -> None:
        progress((sum(sizes[:index]) + share * sizes[index]) / sum(sizes))

    return [partial(report, index) for index in range(len(sizes))]


def _task(checkpoint: Checkpoint, settings: EngineSettings) -> Task:
    return task_of(checkpoint) if settings.task == "auto" else settings.task


def _open_model(settings: EngineSettings) -> Checkpoint:
    check = partial(check_runnable, settings)
    wanted = Wanted(settings.revision, settings.hf_file, needs_template=settings.chat_template is None, check=check)
    with suggesting_models(settings.model):
        return replace(open_checkpoint(settings.model, wanted), wanted_context=settings.max_model_len)


def _open_draft(settings: EngineSettings) -> Checkpoint | None:
    if settings.draft_model is None:
        return None
    if not settings.speculation:
        log.info("--draft-model has no effect with --no-speculation")
        return None

    def check(draft: Checkpoint) -> None:
        if not is_only_mtp(draft):
            check_before_download(draft, EngineSettings(model=draft.name))

    try:
        return replace(
            open_checkpoint(settings.draft_model, Wanted(is_draft=True, check=check)),
            wanted_context=settings.max_model_len,
        )
    except SetupError as error:
        raise SetupError(f"--draft-model: {error}") from None


def _chat_bos(checkpoint: Checkpoint, tokenizer: Tokenizer) -> str:
    """llama-server adds the BOS that a GGUF file asks for, so some exporters take it out of the template."""
    bos = tokenizer.named_tokens.get("bos_token", "")
    return bos if checkpoint.is_gguf and tokenizer.encode("")[:1] == [tokenizer.id_of(bos)] else ""
