"""/api/tags, /api/ps, /api/show and /api/version. None of them loads a model."""

import hashlib
import json
import math
import time
from datetime import UTC, datetime

from tokenloom.api.bodies import Json
from tokenloom.api.service import Call
from tokenloom.models.description import Description
from tokenloom.serving.capabilities import capabilities
from tokenloom.serving.model import Model
from tokenloom.serving.residence import Residence
from tokenloom.sizes import parameter_size

# Clients turn features on by it: tools, `format` as a schema, `think` and logprobs are all older than this.
_API_VERSION = "0.13.0"
_FOR_EVER = "2318-01-01T00:00:00Z"  # Ollama's own answer is some 292 years off, which is the most that Go can count
_UNKNOWN = Description(format="safetensors")


async def api_version(call: Call) -> Json:
    return {"version": _API_VERSION}


async def tags(call: Call) -> Json:
    directory = call.service.registry.directory
    await directory.refresh()
    return {"models": [_card(call, name, directory[name]) for name in directory.names]}


async def ps(call: Call) -> Json:
    return {
        "models": [
            _card(call, entry.name, entry)
            | {
                "size": entry.model.engine.memory_bytes,
                "size_vram": 0,
                "expires_at": _date(time.time() + entry.seconds_left),
                "context_length": entry.model.context,
            }
            for entry in call.service.registry.directory.entries
            if entry.model is not None
        ]
    }


async def show(call: Call) -> Json:
    body = await call.read_body()
    body.accept(["verbose"])
    name = await call.resolve(body.take("model") or body.take("name"))
    entry = call.service.registry.directory[name]
    call.report_unread(body)
    described = _description(entry)
    family = described.family or "unknown"
    model = entry.model
    chat = model.chat if isinstance(model, Model) else None
    defaults = model.defaults if isinstance(model, Model) else {}
    parameters = [f"{key} {json.dumps(value)}" for key, value in defaults.items() if isinstance(value, int | float)]
    info = {
        "general.architecture": family,
        "general.basename": name,
        "general.parameter_count": described.parameters,
        f"{family}.context_length": _context(entry),
        f"{family}.embedding_length": described.width,
        f"{family}.block_count": described.layers,
    }
    card = _card(call, name, entry)
    return {
        **{key: card[key] for key in ("details", "capabilities", "modified_at")},
        "model_info": {key: value for key, value in info.items() if value},
        "template": chat.template.source if chat else described.chat_template,
        "parameters": "\n".join(parameters),
        "modelfile": f"FROM {name}\n",
    }


def _card(call: Call, name: str, entry: Residence) -> Json:
    described = _description(entry)
    return {
        "name": name,
        "model": name,
        "modified_at": _date(described.modified or call.service.started),
        "size": described.size,
        "digest": hashlib.sha256(repr((name, described)).encode()).hexdigest(),  # hashing the weights would be slow
        "details": {
            "parent_model": "" if name == entry.name else entry.name,
            "format": described.format,
            "family": described.family,
            "families": [described.family],
            "parameter_size": parameter_size(described.parameters),
            "quantization_level": described.quantization,
        },
        "capabilities": capabilities(entry),
    }


def _description(entry: Residence) -> Description:
    return entry.listing.stored.description if entry.listing.stored else _UNKNOWN


def _context(entry: Residence) -> int:
    """What a request may use, since clients fit their prompts to it. Loading may yet lower it."""
    if entry.model is not None:
        return entry.model.context
    limits = (entry.listing.settings.max_model_len, _description(entry).context)
    return min(filter(None, limits), default=0)


def _date(seconds: float) -> str:
    if math.isinf(seconds):
        return _FOR_EVER
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")
