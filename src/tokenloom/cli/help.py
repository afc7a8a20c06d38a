"""How `--help` and the reference page present the settings."""

import argparse
import shutil
import textwrap
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tokenloom.options import Options
from tokenloom.options.reading import SPELLINGS

# Every setting of a model or a server is in one of them. A command's own flags come before.
GROUPS = {
    title: names.split()
    for title, names in {
        "The model": "model revision hf_file served_model_name task quantization max_model_len lora",
        "Several models": "models_dir keep_alive max_loaded_models embedding_model rerank_model",
        "Address and access": """host port ollama ollama_port api_key api_key_file admin_key admin_key_file allow_admin
            cors_origins allowed_hosts strict""",
        "Chats and requests": "chat_template tool_call_parser reasoning_parser logits_processor defaults",
        "Images": "vision mmproj image_max_tokens allowed_media_domains",
        "Hardware": "backend threads pin_threads kernels device n_gpu_layers tensor_split max_num_seqs",
        "Caches": """kv_cache_tokens kv_cache_dtype cache_type_k cache_type_v prefix_cache_tokens prefix_cache_dir
            prefix_cache_gb share_prefix_cache weight_cache weight_cache_dir weight_cache_gb""",
        "Speculative decoding": "speculation draft_model mtp max_draft_tokens",
        "Replicas": "replicas ray_address gpus_per_replica routing",
        "Logs and signals": "log_level log_json metrics_prefix drain_seconds",
        "Limits": """max_output_tokens max_queue max_choices max_messages max_tools max_stops max_biases max_logprobs
            max_total_logprobs max_images max_image_bytes max_image_pixels max_fetch_seconds max_grammar_size
            max_grammar_seconds max_template_seconds max_template_output max_body_size max_json_depth max_json_values
            max_stall_seconds max_stored_bytes max_stored_seconds watchdog_seconds""",
    }.items()
}
DEFAULTS_GROUP = "Defaults of requests"

# What a value is called: by its setting's name, or else by that name's last word.
_VALUE_NAMES = {
    "lora": "NAME=PATH",
    "logits_processor": "NAME=WHERE",
    "keep_alive": "DURATION",
    "max_body_size": "BYTES",
    "mmproj": "FILE",
    "chat_template": "FILE",
    "defaults": "JSON",
    "chat_template_kwargs": "JSON",
    "enable_thinking": "on|off|auto",
    "reasoning_effort": "EFFORT",
    "tensor_split": "N,N",
    "system": "TEXT",
    **{word: word.upper() for word in ("model", "file", "dir", "key", "host", "port", "url", "address", "gb")},
    "seconds": "SECONDS",
    "bytes": "BYTES",
    "origins": "ORIGIN",
    "hosts": "HOST",
    "domains": "HOST",
}
_WIDEST = 110
_NARROWEST = 70
_FLAG_COLUMN = 31


class Formatter(argparse.RawTextHelpFormatter):
    """We wrap the texts ourselves, since argparse would break a flag at its hyphens."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=_FLAG_COLUMN, width=_WIDEST)


def beside_flag(text: str) -> str:
    return _wrapped(text, _FLAG_COLUMN).replace("%", "%%")


def paragraphs(*texts: str) -> str:
    """For a parser's description. One that begins with a space is an example, and stays as it is."""
    return "\n\n".join(text if text.startswith(" ") else _wrapped(text, 0) for text in texts)


def _wrapped(text: str, indent: int) -> str:
    width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST) - indent - 1
    return textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False)


def value_name(name: str, info: FieldInfo | None) -> str:
    kinds = (info.annotation, *get_args(info.annotation)) if info else (float,)
    is_number = any(kind in (int, float) for kind in kinds)
    return _VALUE_NAMES.get(name) or _VALUE_NAMES.get(name.rpartition("_")[2]) or ("N" if is_number else "NAME")


def describe(info: FieldInfo) -> str:
    """A setting's description, with its choices and its default."""
    text = info.description or ""
    kinds = (info.annotation, *get_args(info.annotation))
    if choices := [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]:
        text += f" One of {', '.join(choices)}."
    if "Default" not in text and isinstance(info.default, str | int | float):
        text += f" Default: {'on' if info.default is True else 'off' if info.default is False else info.default}."
    return text


def describe_default(field: str) -> str:
    """The first sentence about the option that this request field sets."""
    option = next(option for option, spellings in SPELLINGS.items() if field in spellings.names)
    return str(Options.model_fields[option].description).split(". ")[0].removesuffix(".") + "."
