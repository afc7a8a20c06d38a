"""`system_fingerprint`: a name for all that decides an answer's bits, apart from the request."""

import hashlib
import json
import platform
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from tokenloom import _kernels
from tokenloom.backends.native import choose_instruction_set
from tokenloom.backends.protocol import Traits
from tokenloom.chat.detection import ChatFormat
from tokenloom.decoding.processors import ProcessorKind
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.lora import LoraAdapter
from tokenloom.serving.settings import EngineSettings

_LIBRARIES = ("gguf", "jinja2", "llguidance", "numpy", "regex", "tokenizers")
# Threads, batch and cache sizes and speculation are left out, since they change no bit on the native backend.
_SETTINGS = {"max_output_tokens", "max_total_logprobs", "tool_call_parser", "reasoning_parser", "defaults"}


def system_fingerprint(
    checkpoint: Checkpoint,
    loras: Sequence[LoraAdapter],
    chat_format: ChatFormat | None,
    processors: Mapping[str, ProcessorKind],
    settings: EngineSettings,
    traits: Traits,
) -> str:
    """It goes by the contents of files, never their names or dates, so equal servers have equal fingerprints."""
    facts: dict[str, Any] = {
        "software": _software(),
        "backend": traits.numerics,
        "context": traits.context,  # a small cache lowers it, and answers end there
        "sampler": choose_instruction_set(settings.kernels),
        "weights": [file.digest() for file in checkpoint.files],
        "config": [checkpoint.config, checkpoint.generation],
        "tokenizer": [checkpoint.tokenizer_json, checkpoint.named_tokens, checkpoint.end_tokens],
        "templates": chat_format
        and [use.template.source for use in (chat_format.without_tools, chat_format.with_tools)],
        "loras": [[lora.name, lora.config, lora.file.digest()] for lora in loras],
        "processors": {name: kind.identity() for name, kind in processors.items()},
        "settings": settings.model_dump(include=_SETTINGS),
    }
    # LLM's defaults may hold Python objects, such as a processor.
    return "fp_" + hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()[:16]


@cache
def _software() -> list[Any]:
    """Our own code by its contents, since every commit is a release; and what it runs on, by version."""
    code = hashlib.sha256(Path(_kernels.__file__).read_bytes())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        code.update(source.read_bytes())
    system = [platform.system(), platform.machine(), platform.libc_ver(), platform.python_version()]  # for libm
    return [code.hexdigest(), system, [metadata.version(name) for name in _LIBRARIES]]
