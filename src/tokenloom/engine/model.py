"""A loaded model: the parts of the engine, put together from settings."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.backends.native import Capacity, NativeBackend
from tokenloom.backends.protocol import Backend
from tokenloom.decoding.processors import load_processors
from tokenloom.engine.intake import Intake
from tokenloom.engine.loop import Engine
from tokenloom.engine.pace import Pace
from tokenloom.engine.pages import Pages
from tokenloom.engine.scheduler import Scheduler
from tokenloom.engine.settings import EngineSettings
from tokenloom.events import RequestError, SetupError
from tokenloom.models.architectures import describe
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.folder import read_text
from tokenloom.models.locate import open_checkpoint
from tokenloom.options import Body, Options, read_options
from tokenloom.text.chat import Chat
from tokenloom.text.template import Template
from tokenloom.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_FROM_GENERATION_CONFIG = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "max_new_tokens",
)
_USUAL_PREFIX_CACHE = 16384


@dataclass(frozen=True)
class Model:
    name: str
    engine: Engine
    intake: Intake
    defaults: Mapping[str, Any]  # options, by their own names


def load_model(settings: EngineSettings, progress: Callable[[float], None] = lambda share: None) -> Model:
    """Whatever is cheap to check is checked before the weights are read."""
    processors = load_processors(settings.logits_processor)
    defaults = _options_in(settings.defaults, "--defaults")
    checkpoint = open_checkpoint(settings.model)
    generation = {key: value for key, value in checkpoint.generation.items() if key in _FROM_GENERATION_CONFIG}
    defaults = _options_in(generation, f"{checkpoint.name}'s generation_config.json") | defaults
    templates = _templates(settings, checkpoint)
    capacity = Capacity(settings.max_model_len, settings.max_num_seqs, settings.kv_cache_tokens)
    backend = NativeBackend(
        checkpoint.name,
        describe(checkpoint),
        capacity,
        settings.quantization or "q8_0",
        settings.threads,
        settings.kernels,
        progress,
    )
    traits = backend.traits
    log.info("Loaded %s: %s", checkpoint.name, traits.description)
    if traits.context < (
        asked := settings.max_model_len or checkpoint.count("max_position_embeddings", traits.context)
    ):
        log.warning(
            "The context is lowered from %d to %d tokens, which the model and the memory allow", asked, traits.context
        )
    tokenizer = Tokenizer(checkpoint.tokenizer_json, traits.vocab_size, checkpoint.named_tokens, checkpoint.end_tokens)
    chat = Chat(templates, tokenizer, settings.tool_call_parser, settings.reasoning_parser) if templates else None
    engine = start_engine(backend, settings)
    intake = Intake(tokenizer, chat, traits.context, settings, processors, Options(**defaults), engine.stats)
    return Model(settings.served_model_name or settings.model, engine, intake, defaults)


def start_engine(backend: Backend, settings: EngineSettings) -> Engine:
    traits, kept = backend.traits, settings.prefix_cache_tokens
    kept = max(_USUAL_PREFIX_CACHE, traits.context) if kept is None else kept
    pages = Pages(traits.pages, traits.page_tokens, -(-kept // traits.page_tokens))
    return Engine(backend, Scheduler(pages, settings.max_num_seqs), Pace(), settings.max_queue)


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
        sources = {"default": source}
    if "default" not in sources:
        return {}
    limits = (settings.max_template_seconds, settings.max_template_output)
    return {name: Template(sources[name], *limits) for name in ("default", "tool_use") if name in sources}
