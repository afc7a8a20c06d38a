"""Names for all that decides some bits: those of an answer, and those of a page of the KV cache."""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from tokenloom import _kernels
from tokenloom.backends.protocol import Traits
from tokenloom.chat.detection import ChatFormat
from tokenloom.decoding.processors import ProcessorKind
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.lora import LoraAdapter
from tokenloom.serving.settings import EngineSettings

_LIBRARIES = ("gguf", "jinja2", "llguidance", "numpy", "regex", "tokenizers")
# Threads, kernels, batch and cache sizes and drafts are left out, since they change no bit on the native backend.
_SETTINGS = {"max_output_tokens", "max_total_logprobs", "tool_call_parser", "reasoning_parser", "defaults"}
_SETTINGS |= {"image_max_tokens"}
_OF_A_JOB = {"quantization", "chat_template", "tool_call_parser", "reasoning_parser", "logits_processor", "defaults"}
_OF_A_JOB |= {"lora", "kv_cache_dtype", "cache_type_k", "cache_type_v", "max_output_tokens", "image_max_tokens"}


def system_fingerprint(
    checkpoint: Checkpoint,
    digests: Sequence[str],
    loras: Sequence[LoraAdapter],
    chat_format: ChatFormat | None,
    processors: Mapping[str, ProcessorKind],
    settings: EngineSettings,
    traits: Traits,
) -> str:
    """It goes by the contents of files, never their names or dates, so equal servers have equal fingerprints."""
    facts: dict[str, Any] = {
        "software": software(),
        "backend": traits.numerics,
        "context": traits.context,  # a small cache lowers it, and answers end there
        "weights": digests,
        "config": [checkpoint.config, checkpoint.generation, checkpoint.options],
        "tokenizer": [checkpoint.tokenizer_json, checkpoint.named_tokens, checkpoint.end_tokens],
        "templates": chat_format
        and [use.template.source for use in (chat_format.without_tools, chat_format.with_tools)],
        "loras": [[lora.name, lora.config, lora.file.digest()] for lora in loras],
        "processors": {name: kind.identity() for name, kind in processors.items()},
        "settings": settings.model_dump(include=_SETTINGS),
    }
    # LLM's defaults may hold Python objects, such as a processor.
    return "fp_" + hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()[:16]


def job_identity(digests: Sequence[str], settings: EngineSettings) -> str:
    """The model and what is asked of it, by which a batch is resumed. A new release or context leaves it alone."""
    chosen = settings.model_dump(include=_OF_A_JOB, exclude_defaults=True)
    return json.dumps([digests, chosen], sort_keys=True, default=repr)


def page_identity(checkpoint: Checkpoint, digests: Sequence[str], loras: Sequence[LoraAdapter], traits: Traits) -> str:
    """Servers for which this is equal can use each other's pages. The size of the cache is no part of it."""
    layout = traits.cache
    facts = {
        "software": software(),
        "backend": traits.numerics,
        "pages": [layout.page_tokens, layout.window, [pool.page_bytes for pool in layout.pools.values()]],
        "weights": digests,
        "config": checkpoint.config,
        "loras": [[lora.config, lora.file.digest()] for lora in loras],
    }
    return hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()


@cache
def software() -> list[Any]:
    """Our own code by its contents, since every commit is a release; and what it runs on, by version."""
    code = hashlib.sha256(Path(_kernels.__file__).read_bytes())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        code.update(source.read_bytes())
    system = [platform.system(), platform.machine(), platform.libc_ver(), platform.python_version()]  # for libm
    return [code.hexdigest(), system, [metadata.version(name) for name in _LIBRARIES]]
