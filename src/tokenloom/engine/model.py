"""A loaded model: the parts of the engine, put together from settings."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenloom.backends.native import NativeBackend
from tokenloom.backends.protocol import Backend
from tokenloom.decoding.processors import load_processors
from tokenloom.engine.cost_model import StepCostModel
from tokenloom.engine.input_processor import InputProcessor
from tokenloom.engine.loop import Engine
from tokenloom.engine.pages import PagePool
from tokenloom.engine.scheduler import Scheduler
from tokenloom.engine.selection import open_backend
from tokenloom.engine.settings import EngineSettings
from tokenloom.errors import RequestError, SetupError
from tokenloom.files import read_text
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.locate import locate_lora, open_checkpoint
from tokenloom.models.lora import read_lora
from tokenloom.options import Body, Options, read_options
from tokenloom.text.chat import Chat
from tokenloom.text.template import Template

log = logging.getLogger(__name__)

_FROM_GENERATION_CONFIG = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
)
_USUAL_PREFIX_CACHE = 16384


@dataclass(frozen=True)
class Model:
    name: str
    engine: Engine
    input_processor: InputProcessor
    defaults: Mapping[str, Any]  # options, by their own names
    slots: int
    loras: tuple[str, ...] = ()
    lora_id: int = 0  # which of them this is, from 1

    def variant(self, name: str) -> "Model":
        """Itself, or itself under one of its adapters."""
        return replace(self, name=name, lora_id=self.loras.index(name) + 1) if name in self.loras else self


def load_model(settings: EngineSettings, progress: Callable[[float], None] = lambda share: None) -> Model:
    """Whatever is cheap to check is checked before the weights are read."""
    processors = load_processors(settings.logits_processor)
    defaults = _options_in(settings.defaults, "--defaults")
    checkpoint = replace(open_checkpoint(settings.model), wanted_context=settings.max_model_len)
    generation = {key: value for key, value in checkpoint.generation.items() if key in _FROM_GENERATION_CONFIG}
    defaults = _options_in(generation, f"{checkpoint.name}'s generation_config.json") | defaults
    templates = _templates(settings, checkpoint)
    loras = [read_lora(name, locate_lora(path)) for name, path in settings.loras.items()]
    backend, tokenizer = open_backend(checkpoint, loras, settings, progress)
    traits = backend.traits
    if not traits.supports_rollback:
        log.info("This model is recurrent, so prefixes are not reused and speculation is off")
        settings = settings.model_copy(update={"speculation": False})
    if traits.context < (
        asked := settings.max_model_len or checkpoint.count("max_position_embeddings", traits.context)
    ):
        log.warning(
            "The context is lowered from %d to %d tokens, which the model and the memory allow", asked, traits.context
        )
    chat = Chat(templates, tokenizer, settings.tool_call_parser, settings.reasoning_parser) if templates else None
    engine = start_engine(backend, settings)
    input_processor = InputProcessor(
        tokenizer, chat, traits.context, settings, processors, Options(**defaults), engine.stats, traits.invariant
    )
    return Model(settings.name, engine, input_processor, defaults, settings.max_num_seqs, tuple(settings.loras))


def start_engine(backend: Backend, settings: EngineSettings) -> Engine:
    traits, kept = backend.traits, settings.prefix_cache_tokens
    if kept is None:  # where pages are whole sequences, their memory is taken anyway
        kept = max(_USUAL_PREFIX_CACHE, traits.context * (traits.pages if traits.page_tokens >= traits.context else 1))
    pages = PagePool(traits.pages, traits.page_tokens, -(-kept // traits.page_tokens), traits.supports_rollback)
    # A step of torch or libllama has a fixed cost that would eat up most of a short one.
    cost_model = StepCostModel() if isinstance(backend, NativeBackend) else StepCostModel(fewest_rows=128)
    return Engine(backend, Scheduler(pages, settings.max_num_seqs), cost_model, settings.max_queue)


def _options_in(fields: Mapping[str, Any], source: str) -> dict[str, Any]:
    body = Body(fields)
    try:
        options = read_options(body, {})
    except RequestError as error:
        raise SetupError(f"{source}: {error}") from None
    if unknown := body.ignored():
        raise SetupError(f"{source}: {unknown[0]} is not an option")
    return {name: getattr(options, name) for name in options.model_fields_set}


def _templates(settings: EngineSettings, checkpoint: Checkpoint) -> dict[str, Template]:
    sources, given = checkpoint.chat_templates, settings.chat_template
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
