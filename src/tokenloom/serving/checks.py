"""Finds what is mistyped in a model's settings, without loading it or downloading anything."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from tokenloom.backends.native import choose_instruction_set
from tokenloom.decoding.processor_loading import load_processors
from tokenloom.errors import NotFoundError, RequestError, SetupError
from tokenloom.models import inventory
from tokenloom.models.locate import Wanted, check_exists, check_lora_exists
from tokenloom.options import Body, read_options
from tokenloom.serving.chat_templates import check_template_exists
from tokenloom.serving.settings import EngineSettings
from tokenloom.suggestions import did_you_mean


def check_model(settings: EngineSettings) -> None:
    """For a model that is to be loaded later. If the hub is out of reach, any name on it passes."""
    with suggesting_models(settings.model):
        check_exists(settings.model, Wanted(settings.revision, settings.hf_file))
    check_extras(settings)
    load_processors(settings.logits_processor)


def check_extras(settings: EngineSettings) -> None:
    """All but the model itself, so that a slip does not show only after a long download."""
    choose_instruction_set(settings.kernels)
    options_in(settings.defaults, "--defaults")
    check_template_exists(settings.chat_template)
    for source in settings.loras.values():
        with _naming("--lora"):
            check_lora_exists(source)
    if settings.draft_model and settings.speculation:
        with _naming("--draft-model"), suggesting_models(settings.draft_model):
            check_exists(settings.draft_model, Wanted(is_draft=True))
    if settings.mmproj and settings.vision and not os.path.exists(os.path.expanduser(settings.mmproj)):
        raise SetupError(f"--mmproj: {settings.mmproj} is missing")


def options_in(fields: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Request fields that are to be defaults, under the options' own names."""
    body = Body(fields)
    try:
        options = read_options(body, {})
    except RequestError as error:
        raise SetupError(f"{source}: {error}") from None
    if unknown := body.ignored():
        advice = "; use --max-model-len" if unknown[0] == "num_ctx" else did_you_mean(unknown[0], body.names_asked_for)
        raise SetupError(f"{source}: {unknown[0]} is not an option{advice}")
    return {name: getattr(options, name) for name in options.model_fields_set}


@contextmanager
def suggesting_models(typed: str) -> Iterator[None]:
    """If the model is not found, the error names the nearest that is on this machine."""
    try:
        yield
    except NotFoundError as error:
        names = [model.name for model in inventory.in_caches()]
        folder = os.path.dirname(typed.rstrip("/"))
        with suppress(OSError):
            beside = os.scandir(os.path.expanduser(folder) or ".")
            names += [os.path.join(folder, each.name) for each in beside if each.is_dir() or ".gguf" in each.name]
        raise type(error)(f"{error}{did_you_mean(typed, names)}") from None


@contextmanager
def _naming(flag: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{flag}: {error}") from None
