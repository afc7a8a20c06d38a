"""How a model is loaded and run. Each field is also a flag, an environment variable and a key of the config file."""

import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from tokenloom.chat.families import FAMILIES, THINKING
from tokenloom.errors import SetupError
from tokenloom.options.durations import parse_duration


class Also:
    """Other flags for a setting."""

    def __init__(self, *flags: str) -> None:
        self.flags = flags


@dataclass(frozen=True)
class Secret:
    """Marks a setting whose value is never printed."""


@dataclass(frozen=True)
class OnlyAsFlag:
    """Marks a setting that destroys something, and so is never taken from the environment or a file."""


class Settings(BaseModel):
    """Each field is a flag, and its docstring is that flag's help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)


def flag_of(name: str) -> str:
    """Such as --max-model-len for max_model_len."""
    return "--" + name.replace("_", "-")


def _automatic(value: Any) -> Any:
    return None if str(value) in ("0", "-1", "auto") else value


def _tokens(value: Any) -> Any:
    """As in vLLM, 4k is 4,000 and 4K is 4,096."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", str(value))
    return int(float(found[1]) * {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[found[2]]) if found else value


def _quantization(value: Any) -> Any:
    """In vLLM the flag names the format that the weights have, which we take from their config."""
    name = value.lower() if isinstance(value, str) else value
    if name in ("awq", "awq_marlin", "gptq", "gptq_marlin", "fp8", "compressed-tensors", "mxfp4", "gguf"):
        return None
    return name.removesuffix("_m") if name in ("q4_k_m", "q5_k_m") else name


_AUTOMATIC = BeforeValidator(_automatic)
_TOKENS = BeforeValidator(_tokens)
_PATH = BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)
_VLLM_TASKS = {"embedding": "embed", "score": "rerank"}
_TASK = BeforeValidator(lambda value: _VLLM_TASKS.get(str(value), value))
_QUANTIZATION = BeforeValidator(_quantization)
_LOWER_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
# The names that vLLM and llama-server have for the same formats. Where theirs covers several, the template decides.
_TOOL_PARSERS = {"qwen3_xml": "qwen3_coder", "qwen": "hermes", "qwen25": "hermes", "llama3": "llama3_json"}
_TOOL_PARSERS |= {"openai": "harmony", "minimax": "minimax_m1", "cohere_command3": "command", "granite4": "hermes"}
_TOOL_PARSERS |= {"pythonic": "auto"}
_REASONING_PARSERS = dict.fromkeys(("deepseek", "deepseek_r1", "qwen3"), "think")
_REASONING_PARSERS |= dict.fromkeys(
    ("openai_gptoss", "deepseek_v3", "glm45", "kimi_k2", "minimax_m2", "olmo3", "granite", "nemotron_v3"), "auto"
)
# llama.cpp's names, and vLLM's for the same sizes.
_KV_TYPES = ["auto", "f16", "q8_0", "f32", "bf16", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
_KV_TYPE_ALIASES = {"float16": "f16", "fp16": "f16", "bfloat16": "bf16"}
_KV_TYPE_ALIASES |= dict.fromkeys(("int8", "fp8", "fp8_e4m3", "fp8_e5m2"), "q8_0")


def _one_of(names: list[str], aliases: dict[str, str]) -> AfterValidator:
    def check(value: str) -> str:
        value = aliases.get(value, value)
        if value not in names:
            raise ValueError(f"should be one of {', '.join(names)}")
        return value

    return AfterValidator(check)


_KVType = Annotated[str, _LOWER_CASE, _one_of(_KV_TYPES, _KV_TYPE_ALIASES)]

# The settings that an embedding model or a reranker takes from the process, and all those that act on one.
MACHINE_SETTINGS = {"threads", "pin_threads", "kernels", "weight_cache", "weight_cache_dir", "weight_cache_gb"}
RETRIEVAL_SETTINGS = MACHINE_SETTINGS | {"model", "revision", "hf_file", "served_model_name", "task", "backend"}
RETRIEVAL_SETTINGS |= {"quantization", "device", "max_model_len", "max_queue", "watchdog_seconds", "keep_alive"}


class EngineSettings(Settings):
    """One model's settings."""

    model: Annotated[str, Also("-m", "-hf", "-hfr", "--hf-repo")] = Field(min_length=1)
    """A Hugging Face id or URL, repo:QUANT, a folder, a .gguf file, or the name of a model that Ollama has."""
    revision: str | None = Field(default=None, min_length=1)
    """The repository's branch, tag or commit, such as an ExLlama model's 4.0bpw. Default: main."""
    hf_file: Annotated[str | None, Also("-hff")] = Field(default=None, min_length=1)
    """The repository's GGUF file, in place of a :QUANT."""
    served_model_name: Annotated[str | None, Also("--alias", "-a")] = None
    """The name that clients see. Default: the model's id."""
    task: Annotated[Literal["auto", "generate", "embed", "rerank"], _TASK] = "auto"
    """What the model is for. Default: what its files say."""
    keep_alive: Annotated[
        float | None, BeforeValidator(lambda v: v if v is None else parse_duration(v)), Also("--sleep-idle-seconds")
    ] = None
    """Unload it after so long unused, such as 30m; -1 is never. Default: never if it is named, 5m if it is found."""
    backend: Literal["auto", "native", "torch", "llamacpp"] = "auto"
    """What runs the model."""
    quantization: Annotated[
        Literal["q8_0", "q6_k", "q5_k", "q4_k", "q4_0", "none"] | None, _QUANTIZATION, Also("-q")
    ] = None
    """What weights of 8 bits or more, and ExLlama's, are turned into. Default: q8_0; a GGUF file as it is."""
    threads: Annotated[int | None, _AUTOMATIC, Also("-t")] = Field(default=None, ge=1, le=1024)
    """Default: the physical cores that this process may use."""
    pin_threads: bool = True
    """Keep each thread on its own core, if there are over four: one for each core, or for each fast core."""
    kernels: str | None = None
    """The instruction set: avx512-vnni, avx512, avx-vnni, avx2, neon-i8mm, neon or portable. Default: the fastest."""
    device: str | None = None
    """For the torch backend: cuda, cuda:1, mps or cpu. Default: the best there is."""
    n_gpu_layers: Annotated[
        int | None, BeforeValidator(lambda v: -1 if v in ("all", "auto") else v), Also("-ngl", "--gpu-layers")
    ] = Field(default=None, ge=-1, le=10**6)
    """For the llamacpp backend: layers on the GPU. Default: all."""
    tensor_split: Annotated[list[float], Also("-ts")] = Field(default_factory=list)
    """For the llamacpp backend: each GPU's share."""
    mmproj: Annotated[str | None, _PATH, Also("-mm")] = Field(default=None, min_length=1)
    """The GGUF file with which a GGUF model sees. Default: the one beside it that fits."""
    vision: bool = True
    """Load the part of a model that sees, if it has one. llama.cpp's --no-mmproj turns it off too."""
    image_max_tokens: int | None = Field(default=None, ge=1, le=16384)
    """The most tokens that an image becomes. Fewer are quicker, and show less. Default: by the model and `detail`."""
    allowed_media_domains: list[str] = Field(default_factory=list)
    """A host from which images may be fetched: NAME, *.NAME or NAME:PORT. Repeatable. Default: none."""
    lora: Annotated[list[str], Also("--lora-modules")] = Field(default_factory=list)
    """NAME=PATH of a LoRA adapter in PEFT's format, which a request picks by its `model`. Repeatable."""
    max_model_len: Annotated[int | None, _AUTOMATIC, _TOKENS, Also("--ctx-size", "-c")] = Field(default=None, ge=2)
    """Tokens in a request's prompt and answer together. Default: the model's, as far as memory allows."""
    max_num_seqs: Annotated[int, BeforeValidator(lambda v: _automatic(v) or 32), Also("--parallel", "-np")] = Field(
        default=32, ge=1
    )
    """Sequences that run at once; the rest wait."""
    kv_cache_tokens: Annotated[int | None, _TOKENS] = Field(default=None, ge=32)
    """The size of the KV cache, which takes memory only as it is used. Default: enough for every sequence."""
    kv_cache_dtype: _KVType = "auto"
    """f16, or q8_0 for half the memory. llama.cpp's other types and vLLM's fp8 are taken too. Default: 16 bits."""
    cache_type_k: Annotated[_KVType | None, Also("-ctk")] = None
    """The same, for the keys alone."""
    cache_type_v: Annotated[_KVType | None, Also("-ctv")] = None
    """The same, for the values alone."""
    prefix_cache_tokens: Annotated[int | None, _TOKENS] = Field(default=None, ge=0)
    """Tokens of finished requests that are kept for reuse. Default: 16384, or the context if that is longer."""
    prefix_cache_dir: Annotated[str | None, _PATH] = Field(default=None, min_length=1)
    """A folder in which prompts and answers are cached too, so that they outlive a restart. Default: none."""
    prefix_cache_gb: float = Field(default=20.0, gt=0, le=1e6)
    """Limit on the size of that cache, in GB. What has gone unused the longest is removed."""
    share_prefix_cache: bool = False
    """Let all API keys share cached prompts. One key's holder can then tell what another has sent."""
    weight_cache: bool = True
    """Keep the packed weights on disk and map them, for a quick start and so that replicas share them."""
    weight_cache_dir: Annotated[str | None, _PATH] = Field(default=None, min_length=1)
    """Where. Default: the account's usual folder for caches, such as ~/.cache."""
    weight_cache_gb: float = Field(default=100.0, gt=0, le=1e6)
    """Limit on the size of that cache, in GB."""
    speculation: bool = True
    """Draft tokens ahead, by n-grams, a draft model or MTP. On the native backend it never changes an answer."""
    draft_model: Annotated[
        str | None,
        _PATH,
        Also("-md", "--model-draft", "--spec-draft-model", "-hfd", "--hf-repo-draft", "--speculative-model"),
    ] = Field(default=None, min_length=1)
    """A smaller model with the same vocabulary, or a GGUF file of an MTP head, to draft tokens. Default: none."""
    mtp: bool = True
    """Without a draft model, draft with the model's own head for multi-token prediction, if it has one."""
    max_draft_tokens: Annotated[
        int, Also("--spec-draft-n-max", "--draft-max", "--draft", "--num-speculative-tokens")
    ] = Field(default=8, ge=1, le=64)
    """The most that a draft model or an MTP head drafts for a sequence in a step. It stops where more do not pay."""
    chat_template: Annotated[str | None, Also("--chat-template-file")] = None
    """In place of the model's: a Jinja template, a file of one, hf.co/OWNER/NAME for a repository's, or chatml."""
    tool_call_parser: Annotated[str, _one_of(["auto", *FAMILIES], _TOOL_PARSERS)] = "auto"
    """The format of tool calls, by its name in structured-output.md. Default: whichever the chat template writes."""
    reasoning_parser: Annotated[
        str, _one_of(["auto", "none", *THINKING], _REASONING_PARSERS), Also("--reasoning-format")
    ] = "auto"
    """How thinking is marked, by its name in structured-output.md, or `none`. Default: as in the chat template."""
    logits_processor: list[str] = Field(default_factory=list)
    """NAME=module:attribute or NAME=file.py:attribute. Repeatable."""
    defaults: Annotated[dict[str, Any], Also("--override-generation-config")] = Field(default_factory=dict)
    """Request fields, as JSON, that hold unless a request sets them."""

    watchdog_seconds: float = Field(default=10.0, gt=0)
    """An engine that spends this long on one token, or 30 times this in the backend, counts as stalled."""

    max_output_tokens: int | None = Field(default=None, ge=1)
    """Limit on the tokens in each answer, whatever a request asks for. Default: none."""
    max_choices: int = Field(default=1024, ge=1)
    """Limit on n times the number of prompts."""
    max_messages: int = Field(default=20_000, ge=1)
    """Limit on the messages in a request."""
    max_tools: int = Field(default=1024, ge=0)
    """Limit on the tools in a request."""
    max_images: int = Field(default=100, ge=0)
    """Limit on the images in a request."""
    max_image_bytes: int = Field(default=24 << 20, ge=1)
    """Limit on the size of an image's file."""
    max_image_pixels: int = Field(default=1 << 26, ge=1, le=160_000_000)
    """Limit on an image's pixels. While it is decoded, each takes up to 16 bytes."""
    max_fetch_seconds: float = Field(default=20.0, gt=0)
    """Limit on the time that fetching a request's images may take."""
    max_stops: int = Field(default=1024, ge=0)
    """Limit on the stop strings, and on the banned strings, in a request."""
    max_biases: int = Field(default=300_000, ge=0)
    """Limit on the entries of logit_bias."""
    max_logprobs: int = Field(default=100, ge=0)
    """Limit on the alternatives for each token."""
    max_total_logprobs: int = Field(default=2_000_000, ge=0)
    """Limit on a request's logprobs: its choices, times their tokens, times one more than the alternatives."""
    max_grammar_size: int = Field(default=2_000_000, ge=1)
    """Limit on the characters in a request's schemas and grammars."""
    max_grammar_seconds: float = Field(default=20.0, gt=0)
    """Limit on the time that they may take to compile."""
    max_template_seconds: float = Field(default=10.0, gt=0)
    """Limit on the time that the chat template may take."""
    max_template_output: int = Field(default=1 << 26, ge=1)
    """Limit on the characters that the chat template may write."""
    max_queue: int = Field(default=4096, ge=1)
    """Limit on the sequences that wait; past it a request gets a 429."""

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def served_names(self) -> tuple[str, ...]:
        """Its own, and its adapters'."""
        return (self.name, *self.loras)

    @property
    def name_and_source(self) -> str:
        return self.model if self.name == self.model else f"{self.name} from {self.model}"

    def native_quantization(self, is_gguf: bool) -> str:
        return self.quantization or ("none" if is_gguf else "q8_0")

    @property
    def kv_types(self) -> tuple[str, str]:
        """Of keys, and of values."""
        return self.cache_type_k or self.kv_cache_dtype, self.cache_type_v or self.kv_cache_dtype

    @property
    def loras(self) -> dict[str, str]:
        """Each adapter's path, by its name."""
        pairs = [spec.partition("=")[::2] for spec in self.lora]
        if not all(name and path for name, path in pairs) or len({self.name, *dict(pairs)}) <= len(pairs):
            raise SetupError("--lora takes NAME=PATH, and each name must be new")
        return dict(pairs)
