"""Loads a model in two stages, so that most of what can be wrong with one shows before memory is found for it."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.backends.ledger import MemoryAccount
from tokenloom.backends.native import choose_instruction_set
from tokenloom.backends.protocol import Backend, Capacity
from tokenloom.backends.runtime import current_runtime
from tokenloom.chat.detection import detect_chat_format
from tokenloom.chat.renderer import Chat
from tokenloom.chat.template import Template
from tokenloom.decoding.processor_loading import load_processors
from tokenloom.engine.cost_model import StepCostModel
from tokenloom.engine.loop import Engine
from tokenloom.engine.prefix_cache import PrefixCache
from tokenloom.engine.scheduler import Scheduler
from tokenloom.errors import RequestError, SetupError
from tokenloom.files import read_text
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.locate import locate_lora, open_checkpoint
from tokenloom.models.lora import read_lora
from tokenloom.options import Body, Options, read_options
from tokenloom.serving.backend_selection import Progress, plan_backend
from tokenloom.serving.fingerprint import system_fingerprint
from tokenloom.serving.input_processor import InputProcessor
from tokenloom.serving.model import Model
from tokenloom.serving.settings import EngineSettings
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tokenizer_file import NO_REPLY_TOKENS, TokenizerFile

log = logging.getLogger(__name__)

_FROM_GENERATION_CONFIG = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
_USUAL_PREFIX_CACHE = 16384


class ModelLoader:
    """Making one downloads the model if need be, and reads and checks all but its weights. `load` reads those.

    Both raise a SetupError for what is wrong with the model or the settings.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        choose_instruction_set(settings.kernels)
        self._processors = load_processors(settings.logits_processor)
        operators = _options_in(settings.defaults, "--defaults")
        checkpoint = replace(open_checkpoint(settings.model), wanted_context=settings.max_model_len)
        self._checkpoint = checkpoint
        generation = {key: value for key, value in checkpoint.generation.items() if key in _FROM_GENERATION_CONFIG}
        if suppressed := checkpoint.generation.get("suppress_tokens"):
            generation["banned_tokens"] = suppressed
        self._defaults = _options_in(generation, f"{checkpoint.name}'s generation_config.json") | operators
        templates = _chat_templates(settings, checkpoint)
        self._loras = [read_lora(name, locate_lora(path)) for name, path in settings.loras.items()]
        self._backend_plan = plan_backend(checkpoint, self._loras, settings)
        self._tokenizer_file = TokenizerFile(checkpoint.tokenizer_json, checkpoint.named_tokens, checkpoint.end_tokens)
        self._chat_format = None
        if templates:
            parsers = (settings.tool_call_parser, settings.reasoning_parser)
            self._chat_format = detect_chat_format(templates, self._tokenizer_file, *parsers)
        self.weight_bytes = self._backend_plan.weight_bytes
        current_runtime().memory.check_fits_alone(checkpoint.name, self.weight_bytes)

    def load(self, progress: Progress = lambda share: None) -> Model:
        settings = self._settings
        ledger = current_runtime().memory
        with ExitStack() as unless_loaded:
            account = unless_loaded.enter_context(closing(ledger.open(self._checkpoint.name, self.weight_bytes)))
            capacity = Capacity(
                context=settings.max_model_len,
                sequences=settings.max_num_seqs,
                cache_tokens=settings.kv_cache_tokens,
                cache_bytes=ledger.cache_budget,
                num_models=len(ledger.accounts),
            )
            backend = unless_loaded.enter_context(closing(self._backend_plan.open(capacity, progress)))
            account.finish_loading(backend.traits)
            model = self._assemble(backend, account)
            unless_loaded.pop_all()  # the engine closes them now
        return model

    def _assemble(self, backend: Backend, account: MemoryAccount) -> Model:
        settings = self._settings
        checkpoint = self._checkpoint
        traits = backend.traits
        tokenizer = self._tokenizer(traits.vocab_size)
        chat = Chat(self._chat_format, tokenizer, _chat_bos(checkpoint, tokenizer)) if self._chat_format else None
        inputs = InputProcessor(tokenizer, chat, traits, settings, self._processors, Options(**self._defaults))
        fingerprint = system_fingerprint(checkpoint, self._loras, self._chat_format, self._processors, settings, traits)
        log.info("Loaded %s: %s (%s)", checkpoint.name, traits.description, self._backend_plan.reason)
        if chat is not None:
            described = chat.format.describe()
            log.info(
                "Tool calls are in the %s format; thinking: %s",
                described["tool_format"],
                described["thinking_format"] or "none",
            )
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
            engine=start_engine(backend, settings, account),
        )

    def _tokenizer(self, vocab_size: int) -> Tokenizer:
        reply = self._chat_format.tokens if self._chat_format else NO_REPLY_TOKENS
        if not self._checkpoint.foreign_tokenizer:
            return HfTokenizer(self._tokenizer_file, vocab_size, reply)
        from tokenloom.backends.llamacpp_tokenizer import LlamaCppTokenizer

        return LlamaCppTokenizer(self._checkpoint, self._tokenizer_file, reply)


def start_engine(backend: Backend, settings: EngineSettings, account: MemoryAccount) -> Engine:
    traits = backend.traits
    layout = traits.cache
    if settings.prefix_cache_tokens is not None:
        idle_tokens = settings.prefix_cache_tokens
    elif layout.bytes_for(1) == 0 and layout.page_tokens >= traits.context:  # whole sequences, whose memory is taken
        idle_tokens = layout.full.count * layout.page_tokens
    else:
        idle_tokens = max(_USUAL_PREFIX_CACHE, traits.context)
    scheduler = Scheduler(PrefixCache(layout, idle_tokens, traits.supports_rollback), settings.max_num_seqs)
    cost_model = StepCostModel(traits.min_step_rows)
    return Engine(backend, scheduler, cost_model, account, settings.max_queue, settings.watchdog_seconds)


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
    if given is not None:
        source = read_text(Path(given).expanduser()) if os.path.exists(given) or "{" not in given else given
        if "messages" not in source:
            raise SetupError("--chat-template is not a chat template: it never uses `messages`")
        if re.search(r"(%}[ \t]+$)|(\n\s+\Z)", source, re.MULTILINE):
            log.warning("--chat-template has spaces after a tag or blank lines at its end, which may go into prompts")
        sources = {"default": source}
    if "default" not in sources:
        return {}
    limits = (settings.max_template_seconds, settings.max_template_output)
    return {name: Template(sources[name], *limits) for name in ("default", "tool_use") if name in sources}
