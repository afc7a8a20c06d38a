"""What sentence-transformers' files say of a model: its pooling, dense layers, normalizing and prompts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tokenloom.errors import SetupError, UnsupportedError
from tokenloom.files import read_json, read_json_list
from tokenloom.models.checkpoint import Checkpoint, Tensor
from tokenloom.models.folder import read_safetensors
from tokenloom.models.graph import GELU_ERF, IDENTITY, SIGMOID, TANH, Activation
from tokenloom.models.weight_file import WeightFile

Task = Literal["generate", "embed", "rerank"]

# Each mode, with its key in older files. Several are joined in this order.
_POOLING = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_GGUF_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}
_ACTIVATIONS = {"Identity": IDENTITY, "Tanh": TANH, "Sigmoid": SIGMOID, "GELU": GELU_ERF}
# Settings of the first module that change what it is fed.
_NOT_IMPLEMENTED = ("processing_kwargs", "query_length", "document_length", "query_expansion")


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: Activation


@dataclass(frozen=True)
class Pipeline:
    """All that comes before the encoder and after it."""

    pooling: tuple[str, ...]
    max_tokens: int | None = None
    lowers_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # texts that go before an input, by name
    default_prompt: str = ""
    pools_prompt: bool = True
    dense_modules: tuple[Checkpoint, ...] = ()
    normalizes: bool = False
    dimensions: int | None = None  # the vector is cut to so many, last of all
    activation: Activation = IDENTITY  # of a score

    def dense_layers(self, width: int) -> list[Dense]:
        """For pooled rows of this width."""
        layers = []
        for module in self.dense_modules:
            outputs = module.count("out_features")
            weight = module.tensor("linear.weight", outputs, width)
            bias = module.tensor("linear.bias", outputs) if module.config.get("bias", True) else None
            layers.append(Dense(weight, bias, _activation(module, module.config.get("activation_function", "Tanh"))))
            width = outputs
        return layers


def stated_task(model: Checkpoint) -> Task | None:
    if model.is_gguf:
        return "embed" if _gguf_pooling(model) else None
    kind = read_json(model.path / "config_sentence_transformers.json").get("model_type")
    if kind == "CrossEncoder" or "ForSequenceClassification" in str(model.config.get("architectures")):
        return "rerank"
    return "embed" if (model.path / "modules.json").exists() else None


def read_pipeline(model: Checkpoint, task: Task, is_decoder: bool) -> Pipeline:
    """Where a model lacks the files, it has the defaults of sentence-transformers."""
    usual_pooling = "cls" if task == "rerank" else "lasttoken" if is_decoder else "mean"
    if model.is_gguf:  # llama-server normalizes every vector
        return Pipeline((_gguf_pooling(model) or usual_pooling,), normalizes=True)
    first = _settings(model, next(iter(sorted(model.path.glob("sentence_*_config.json"))), None))
    whole = _settings(model, model.path / "config_sentence_transformers.json")
    for key in _NOT_IMPLEMENTED:
        first.require(key, {})
    if "message" in (first.config.get("modality_config") or ()):
        raise UnsupportedError(f"{model.name}: its inputs go through a chat template")
    prompts = whole.config.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise SetupError(f"{model.name}: its prompts must be texts")
    pipeline = Pipeline(
        (usual_pooling,),
        max_tokens=first.count_or_zero("max_seq_length") or _tokenizer_limit(model.path),
        lowers_case=bool(first.config.get("do_lower_case")),
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=prompts.get(str(whole.config.get("default_prompt_name"))) or "",
        dimensions=whole.count_or_zero("truncate_dim") or None,
        activation=_score_activation(model, whole) if task == "rerank" else IDENTITY,
    )
    return _with_modules(pipeline, model, task) if (model.path / "modules.json").exists() else pipeline


def _with_modules(pipeline: Pipeline, model: Checkpoint, task: Task) -> Pipeline:
    modules = read_json_list(model.path / "modules.json")
    kinds = [str(module.get("type")).removeprefix("sentence_transformers.") for module in modules]
    kinds = [kind.rpartition(".")[2] if "." in kind else f"{kind} (its own)" for kind in kinds]
    normalizes = kinds[-1:] == ["Normalize"]
    num_dense = kinds.count("Dense")
    usual = ["Transformer", "Pooling", *["Dense"] * num_dense, *(["Normalize"] if normalizes else [])]
    if kinds != (["Transformer"] if task == "rerank" else usual):
        raise UnsupportedError(f"{model.name}: its modules are not supported natively: {', '.join(kinds)[:200]}")
    if task == "rerank":
        return pipeline
    folders = [model.path / Path(str(module.get("path"))).name for module in modules]
    pooling = read_json(folders[1] / "config.json", required=True)
    return replace(
        pipeline,
        pooling=_pooling_modes(model, pooling),
        pools_prompt=bool(pooling.get("include_prompt", True)),
        dense_modules=tuple(_dense_module(model, folder) for folder in folders[2 : 2 + num_dense]),
        normalizes=normalizes,
    )


def _pooling_modes(model: Checkpoint, config: Mapping[str, Any]) -> tuple[str, ...]:
    stated = config.get("pooling_mode") or [mode for mode, key in _POOLING.items() if config.get(f"pooling_mode_{key}")]
    modes = tuple(map(str, stated if isinstance(stated, list) else [stated])) or ("mean",)
    if not _POOLING.keys() >= set(modes):
        raise UnsupportedError(f"{model.name}: its pooling, {'+'.join(modes)[:100]}, is not supported")
    return modes


def _dense_module(model: Checkpoint, folder: Path) -> Checkpoint:
    if not (folder / "model.safetensors").exists():
        raise SetupError(f"{model.name} has no {folder.name}/model.safetensors (pickled .bin files are never opened)")
    file = WeightFile(folder / "model.safetensors")
    module = replace(_settings(model, folder / "config.json"), tensors=read_safetensors(file), files=(file,))
    module.require("use_residual", False)
    module.require("module_input_name", "sentence_embedding")
    return module


def _settings(model: Checkpoint, path: Path | None) -> Checkpoint:
    """Another file's settings, to be checked as the config's are."""
    return replace(model, config=read_json(path) if path else {})


def _tokenizer_limit(folder: Path) -> int | None:
    limit = read_json(folder / "tokenizer_config.json").get("model_max_length")
    return limit if type(limit) is int and limit > 0 else None


def _gguf_pooling(model: Checkpoint) -> str | None:
    kind = model.config.get("pooling_type")
    return _GGUF_POOLING.get(kind) if type(kind) is int else None


def _score_activation(model: Checkpoint, whole: Checkpoint) -> Activation:
    """It has been kept in three places over the years."""
    inner = model.config.get("sentence_transformers")
    names = (
        whole.config.get("activation_fn"),
        inner.get("activation_fn") if isinstance(inner, dict) else None,
        model.config.get("sbert_ce_default_activation_function"),
    )
    return _activation(model, next(filter(None, names), "Sigmoid"))


def _activation(model: Checkpoint, class_name: object) -> Activation:
    name = str(class_name or "Identity").rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"{model.name}: its activation {name[:100]} is not supported")
    return _ACTIVATIONS[name]
