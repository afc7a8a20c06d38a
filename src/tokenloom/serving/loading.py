"""Loads a model in two stages, so that most of what can be wrong with one shows before memory is found for it."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenloom.backends.ledger import MemoryAccount
from tokenloom.backends.machine import return_freed_memory
from tokenloom.backends.native import choose_instruction_set
from tokenloom.backends.protocol import Backend, Capacity
from tokenloom.backends.runtime import current_runtime
from tokenloom.backends.weight_cache import remembered_digest
from tokenloom.chat.detection import detect_chat_format
from tokenloom.chat.renderer import Chat
from tokenloom.chat.template import Template
from tokenloom.decoding.processor_loading import load_processors
from tokenloom.decoding.processors import ProcessorKind
from tokenloom.engine.drafting.draft_model import DraftModel
from tokenloom.errors import RequestError, SetupError, TooLargeError, UnsupportedError
from tokenloom.files import read_text
from tokenloom.models.architectures import is_only_mtp
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.locate import Wanted, hub_templates, locate_lora, open_checkpoint
from tokenloom.models.lora import read_lora
from tokenloom.models.retrieval import task_of
from tokenloom.models.retrieval.pipeline import Task
from tokenloom.options import Body, Options, read_options
from tokenloom.serving.backend_selection import Progress, check_before_download, plan_backend
from tokenloom.serving.cache_folders import prefix_folder, weight_folder
from tokenloom.serving.draft_loading import DraftLoader
from tokenloom.serving.engine_assembly import StoredPages, start_engine
from tokenloom.serving.fingerprint import page_identity, system_fingerprint
from tokenloom.serving.input_processor import InputProcessor
from tokenloom.serving.model import Model
from tokenloom.serving.retrieval_loading import RetrievalLoader
from tokenloom.serving.settings import EngineSettings
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tokenizer_file import NO_REPLY_TOKENS, TokenizerFile

log = logging.getLogger(__name__)

_FROM_GENERATION_CONFIG = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


def open_loader(settings: EngineSettings) -> "ModelLoader | RetrievalLoader":
    """Downloads the model if need be, and reads and checks all but its weights. The loader's `load` reads those.

    Both raise a SetupError for what is wrong with the model or the settings.
    """
    choose_instruction_set(settings.kernels)
    processors = load_processors(settings.logits_processor)
    operators = _options_in(settings.defaults, "--defaults")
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
        self._defaults = _options_in(generation, f"{checkpoint.name}'s generation_config.json")
        self._defaults |= _options_in(checkpoint.options, f"{checkpoint.name}'s Modelfile") | dict(operators)
        templates = _chat_templates(settings, checkpoint)
        self._loras = [read_lora(name, locate_lora(path)) for name, path in settings.loras.items()]
        self._prefix_folder = prefix_folder(settings)
        self._weight_folder = weight_folder(settings)
        draft = _open_draft(settings)
        self._mtp_file = draft if draft and is_only_mtp(draft) else None
        self._backend_plan = plan_backend(checkpoint, self._loras, settings, self._weight_folder, self._mtp_file)
        self._draft = None
        if draft is not None and self._mtp_file is None:
            self._draft = DraftLoader(draft, checkpoint, settings, self._weight_folder)
        self._tokenizer_file = TokenizerFile(checkpoint.tokenizer_json, checkpoint.named_tokens, checkpoint.end_tokens)
        self._chat_format = None
        if templates:
            parsers = (settings.tool_call_parser, settings.reasoning_parser)
            self._chat_format = detect_chat_format(templates, self._tokenizer_file, *parsers)
        self.weight_bytes = self._backend_plan.weight_bytes + (self._draft.weight_bytes if self._draft else 0)
        current_runtime().memory.check_fits_alone(checkpoint.name, self.weight_bytes, self._backend_plan.advise)

    def load(self, progress: Progress = lambda share: None) -> Model:
        settings = self._settings
        ledger = current_runtime().memory
        capacity = Capacity(
            settings.max_model_len, settings.max_num_seqs, settings.kv_cache_tokens, kv_types=settings.kv_types
        )
        own_share = self._backend_plan.weight_bytes / max(self.weight_bytes, 1) if self._draft else 1.0
        with ExitStack() as unless_loaded:
            account = ledger.open(self._checkpoint.name, self._backend_plan.weight_bytes)
            unless_loaded.enter_context(closing(account))
            draft_model = None
            if self._draft is not None:  # first, so that the served model's cache is sized for what is left
                draft_model = self._draft.load(capacity, lambda share: progress(share * (1 - own_share)))
                unless_loaded.enter_context(closing(draft_model))
            capacity = replace(capacity, cache_bytes=ledger.cache_budget, num_models=len(ledger.accounts))
            backend = self._backend_plan.open(capacity, lambda share: progress(1 - (1 - share) * own_share))
            unless_loaded.enter_context(closing(backend))
            account.finish_loading(backend.traits)
            model = self._assemble(backend, account, draft_model)
            unless_loaded.pop_all()  # the engine closes them now
        return_freed_memory()
        return model

    def _assemble(self, backend: Backend, account: MemoryAccount, draft_model: DraftModel | None) -> Model:
        settings = self._settings
        checkpoint = self._checkpoint
        traits = backend.traits
        tokenizer = self._tokenizer(traits.vocab_size)
        chat = Chat(self._chat_format, tokenizer, _chat_bos(checkpoint, tokenizer)) if self._chat_format else None
        inputs = InputProcessor(tokenizer, chat, traits, settings, self._processors, Options(**self._defaults))
        digests = self._digests(checkpoint)
        stored = None
        if self._prefix_folder is not None and traits.stores_pages:
            of_head = self._digests(self._mtp_file) if self._mtp_file else []  # its keys lie in the pages too
            stored = StoredPages(self._prefix_folder, page_identity(checkpoint, digests + of_head, self._loras, traits))
        fingerprint = system_fingerprint(
            checkpoint, digests, self._loras, self._chat_format, self._processors, settings, traits
        )
        log.info("Loaded %s: %s (%s)", checkpoint.name, traits.description, self._backend_plan.reason)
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
            engine=start_engine(backend, settings, account, draft_model, stored),
        )

    def _digests(self, checkpoint: Checkpoint) -> list[str]:
        return [remembered_digest(file, self._weight_folder) for file in checkpoint.files]

    def _tokenizer(self, vocab_size: int) -> Tokenizer:
        reply = self._chat_format.tokens if self._chat_format else NO_REPLY_TOKENS
        if not self._checkpoint.foreign_tokenizer:
            return HfTokenizer(self._tokenizer_file, vocab_size, reply)
        from tokenloom.backends.llamacpp_tokenizer import LlamaCppTokenizer

        return LlamaCppTokenizer(self._checkpoint, self._tokenizer_file, reply)


def _task(checkpoint: Checkpoint, settings: EngineSettings) -> Task:
    return task_of(checkpoint) if settings.task == "auto" else settings.task


def _open_model(settings: EngineSettings) -> Checkpoint:
    def check(checkpoint: Checkpoint) -> None:
        if (task := _task(checkpoint, settings)) == "generate":
            check_before_download(replace(checkpoint, wanted_context=settings.max_model_len), settings)
        else:
            RetrievalLoader(settings, checkpoint, task)

    wanted = Wanted(settings.revision, settings.hf_file, needs_template=settings.chat_template is None, check=check)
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


def _options_in(fields: Mapping[str, Any], source: str) -> dict[str, Any]:
    body = Body(fields)
    try:
        options = read_options(body, {})
    except RequestError as error:
        raise SetupError(f"{source}: {error}") from None
    if unknown := body.ignored():
        raise SetupError(f"{source}: {unknown[0]} is not an option")
    return {name: getattr(options, name) for name in options.model_fields_set}


def _chat_bos(checkpoint: Checkpoint, tokenizer: Tokenizer) -> str:
    """llama-server adds the BOS that a GGUF file asks for, so some exporters take it out of the template."""
    bos = tokenizer.named_tokens.get("bos_token", "")
    return bos if checkpoint.is_gguf and tokenizer.encode("")[:1] == [tokenizer.id_of(bos)] else ""


def _chat_templates(settings: EngineSettings, checkpoint: Checkpoint) -> dict[str, Template]:
    sources = checkpoint.chat_templates
    given = settings.chat_template
    if given is not None and not os.path.exists(given) and (published := hub_templates(given)):
        sources = published
    elif given is not None:
        source = read_text(Path(given).expanduser()) if os.path.exists(given) or "{" not in given else given
        if "messages" not in source:
            raise SetupError("--chat-template is not a chat template: it never uses `messages`")
        if re.search(r"(%}[ \t]+$)|(\n\s+\Z)", source, re.MULTILINE):
            log.warning("--chat-template has spaces after a tag or blank lines at its end, which may go into prompts")
        sources = {"default": source}
    if "default" not in sources:
        return {}
    limits = (settings.max_template_seconds, settings.max_template_output)
    return {
        name: Template(checkpoint.template_prelude + sources[name], *limits)
        for name in ("default", "tool_use")
        if name in sources
    }
