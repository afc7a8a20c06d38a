"""GGUF files, presented as any other checkpoint."""

from pathlib import Path

from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.gguf.container import read_parts
from tokenloom.models.gguf.naming import translate
from tokenloom.models.gguf.vocabulary import GgufVocabulary

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_gguf(name: str, path: Path) -> Checkpoint:
    files, metadata, tensors = read_parts(path)
    vocabulary = GgufVocabulary(name, metadata)
    config, tensors = translate(metadata, tensors)
    templates = {
        "default": metadata.get("tokenizer.chat_template"),
        "tool_use": metadata.get("tokenizer.chat_template.tool_use"),
    }
    return Checkpoint(
        name=name,
        path=files[0].path,
        config=config,
        tensors=tensors,
        files=files,
        tokenizer_json=vocabulary.tokenizer_json(),
        chat_templates={key: source for key, source in templates.items() if isinstance(source, str)},
        named_tokens=vocabulary.named_tokens(),
        end_tokens=vocabulary.end_tokens(),
        generation={
            ours: metadata[key]
            for theirs, ours in _SAMPLING.items()
            if (key := f"general.sampling.{theirs}") in metadata
        },
        is_gguf=True,
        foreign_tokenizer=vocabulary.foreign_kind,
    )
