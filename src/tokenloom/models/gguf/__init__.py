"""GGUF files, presented as any other checkpoint."""

from collections.abc import Sequence

from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.gguf.container import read_parts
from tokenloom.models.gguf.naming import translate
from tokenloom.models.gguf.nvfp4 import join_nvfp4
from tokenloom.models.gguf.ollama_dialect import restate
from tokenloom.models.gguf.vocabulary import GgufVocabulary
from tokenloom.models.weight_file import WeightFile

_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}


def read_gguf(name: str, files: Sequence[WeightFile]) -> Checkpoint:
    """The files are all the parts of one model, in order."""
    metadata, tensors = restate(name, *read_parts(files))
    if metadata.get("general.architecture") == "clip":
        raise SetupError(f"{name} is only the part of a model that sees; serve that model, and give this as --mmproj")
    vocabulary = GgufVocabulary(name, metadata)
    config, tensors, unknown_keys = translate(metadata, join_nvfp4(name, tensors))
    templates = {
        "default": metadata.get("tokenizer.chat_template"),
        "tool_use": metadata.get("tokenizer.chat_template.tool_use"),
    }
    return Checkpoint(
        name=name,
        path=files[0].path,
        config=config,
        tensors=tensors,
        files=tuple(files),
        tokenizer_json=vocabulary.tokenizer_json(),
        chat_templates={key: source for key, source in templates.items() if isinstance(source, str)},
        named_tokens=vocabulary.named_tokens(),
        end_tokens=vocabulary.end_tokens(),
        generation={ours: metadata[theirs] for theirs, ours in _SAMPLING.items() if theirs in metadata},
        is_gguf=True,
        unknown_gguf_keys=unknown_keys,
        foreign_tokenizer=vocabulary.foreign_kind,
    )
