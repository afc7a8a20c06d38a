"""Settings from the command line, then the environment, then a config file."""

import argparse
import difflib
import json
import logging
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from tokenloom.errors import SetupError
from tokenloom.files import read_text
from tokenloom.serving.settings import MACHINE_SETTINGS, Also, EngineSettings, Secret

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=BaseModel)
_Values = dict[str, tuple[Any, str]]  # each setting's value, and where it came from
_NOT_INHERITED = ("model", "revision", "hf_file", "served_model_name", "task", "mmproj", "lora", "draft_model")
_RETRIEVAL_FLAGS = {"embedding_model": "embed", "rerank_model": "rerank"}

# Flags of llama-server and vLLM for things that are always on here, or have no counterpart.
_IDLE_SWITCHES = [
    "--metrics",
    "--cont-batching",
    "-cb",
    "--jinja",
    "--mlock",
    "--no-mmap",
    "--no-webui",
    "--no-warmup",
    "--no-mmproj-offload",
    "--kv-unified",
    "--enable-auto-tool-choice",
    "--enable-prefix-caching",
    "--enforce-eager",
]
_IDLE_WITH_VALUE = [
    "-fa",
    "--flash-attn",
    "-b",
    "--batch-size",
    "-ub",
    "--ubatch-size",
    "-tb",
    "--threads-batch",
    "-sm",
    "--split-mode",
    "-mg",
    "--main-gpu",
    "--spec-type",
    "--draft-min",
    "--spec-draft-n-min",
    "--draft-p-min",
    "--spec-draft-p-min",
    "-ngld",
    "--gpu-layers-draft",
]
# Their switches that each set one of our settings.
_SETTING_SWITCHES = {
    ("--embeddings", "--embedding"): ("task", "embed"),
    ("--reranking", "--rerank"): ("task", "rerank"),
    ("--no-mmproj", "--language-model-only"): ("vision", False),
}
# Theirs for things that work otherwise here.
_OUR_FLAGS = {
    "--speculative-config": "--draft-model and --max-draft-tokens",
    "--runner": "--task, if the model's files do not say what it is for",
    "--convert": "--task",
    "--pooling": "the model's own sentence-transformers files, or a GGUF file that states it",
    "--mm-processor-kwargs": "--image-max-tokens",
    "--image-min-tokens": "a request's `detail`, or --image-max-tokens",
    "--limit-mm-per-prompt": "--max-images",
    "--slot-save-path": "--prefix-cache-dir",
    "--no-enable-prefix-caching": "--prefix-cache-tokens 0",
}
# llama-server's flags for the defaults of requests.
_DEFAULT_FLAGS = {
    "temperature": ("--temp", "--temperature"),
    "top_k": ("--top-k",),
    "top_p": ("--top-p",),
    "min_p": ("--min-p",),
    "repeat_penalty": ("--repeat-penalty",),
    "presence_penalty": ("--presence-penalty",),
    "frequency_penalty": ("--frequency-penalty",),
    "seed": ("--seed", "-s"),
    "n_predict": ("--n-predict", "--predict", "-n"),
    "reasoning_budget": ("--reasoning-budget",),
    "chat_template_kwargs": ("--chat-template-kwargs",),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message} (see {self.prog} --help)")


class _Idle(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        namespace.idle.append(flag)


class SettingSources:
    """The values given for the fields of some settings classes, and where each came from."""

    def __init__(self, command: str, classes: Sequence[type[BaseModel]], arguments: Sequence[str]) -> None:
        self._fields = {name: info for kind in classes for name, info in kind.model_fields.items()}
        parsed, stray = self._parser(command).parse_known_args(arguments)
        given = vars(parsed)
        if stray or (given["positional"] and "model" in given):  # a stray value may be a key, so it is not shown
            flags = [word.partition("=")[0] for word in stray if word.startswith("-")]
            cause = (
                f"{flags[0]} is not a flag" if flags else "there is an argument too many; repeat a flag for each value"
            )
            if flags and flags[0] in _OUR_FLAGS:
                cause += f"; use {_OUR_FLAGS[flags[0]]}"
            raise SetupError(f"{cause} (see tokenloom {command} --help)")
        self.idle_flags: list[str] = given.pop("idle")
        if positional := given.pop("positional"):
            given["model"] = positional
        config = given.pop("config", None) or os.environ.get("TOKENLOOM_CONFIG")
        self._values: _Values = {}
        self._listed: list[_Values] = []
        if config:
            self._read_file(Path(config).expanduser())
        for name, info in self._fields.items():
            variable = f"TOKENLOOM_{name.upper()}"
            if name in given:
                self._values[name] = (_from_text(given[name], info, _flag(name)), _flag(name))
            elif name == "port" and os.environ.get(variable, "").startswith(("tcp://", "udp://")):
                self.idle_flags.append(variable)  # Kubernetes sets it in every pod, for a Service named tokenloom
            elif os.environ.get(variable):
                self._values[name] = (_from_text(os.environ[variable], info, variable), variable)
        flagged = {name: _json(given[name], flags[0]) for name, flags in _DEFAULT_FLAGS.items() if name in given}
        defaults, source = self._values.get("defaults", ({}, "--defaults"))
        if flagged and isinstance(defaults, dict):
            self._values["defaults"] = (defaults | flagged, source)

    def models(self) -> list[EngineSettings]:
        """The model that is named directly, then those of the config file, which inherit what they do not set.

        Last come those of --embedding-model and --rerank-model.
        """
        shared = {name: entry for name, entry in self._values.items() if name not in _NOT_INHERITED}
        flagged = {
            task: self._values[name] for name, task in _RETRIEVAL_FLAGS.items() if self._values.get(name, [""])[0]
        }
        named = [self._values] if "model" in self._values or not (self._listed or flagged) else []
        models = [self.build(EngineSettings, given) for given in (*named, *(shared | own for own in self._listed))]
        machine = {name: entry for name, entry in self._values.items() if name in MACHINE_SETTINGS}
        for task, (name, source) in flagged.items():
            own = {"model": (name, source), "task": (task, source)}
            if any(name == other.name for other in models):
                own["served_model_name"] = (f"{name}:{task}", source)
            models.append(self.build(EngineSettings, (machine if models else shared) | own))
        return models

    def build(self, kind: type[Settings], given: _Values | None = None) -> Settings:
        given = self._values if given is None else given
        values = {name: value for name, (value, _) in given.items() if name in kind.model_fields}
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            if name not in values:
                raise SetupError("name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct") from None
            shown = "" if Secret() in self._fields[name].metadata else f", not {values[name]!r}"
            raise SetupError(f"{given[name][1]}: {first['msg'].removeprefix('Value error, ')}{shown}") from None

    def _parser(self, command: str) -> argparse.ArgumentParser:
        epilog = "Each flag is also a TOKENLOOM_* variable, and a key in the --config file."
        parser = _Parser(f"tokenloom {command}", "%(prog)s MODEL [flags]", epilog=epilog, allow_abbrev=False)
        parser.set_defaults(idle=[])
        unset = argparse.SUPPRESS
        parser.add_argument("positional", nargs="?", metavar="MODEL", help=self._fields["model"].description)
        parser.add_argument("--config", metavar="FILE", default=unset, help="A TOML file of settings.")
        for name, info in self._fields.items():
            flags = [_flag(name), *(flag for item in info.metadata if isinstance(item, Also) for flag in item.flags)]
            text = describe(info).replace("%", "%%")
            if info.annotation is bool:
                parser.add_argument(*flags, dest=name, default=unset, help=text, action=argparse.BooleanOptionalAction)
            else:
                action = "append" if get_origin(info.annotation) is list else "store"
                parser.add_argument(*flags, dest=name, default=unset, help=text, action=action, metavar="X")
        for name, spellings in _DEFAULT_FLAGS.items():
            parser.add_argument(*spellings, dest=name, default=unset, help=unset)
        for spellings, (name, value) in _SETTING_SWITCHES.items():
            parser.add_argument(*spellings, dest=name, default=unset, help=unset, action="store_const", const=value)
        parser.add_argument(*_IDLE_SWITCHES, action=_Idle, nargs=0, dest="idle", help=unset)
        parser.add_argument(*_IDLE_WITH_VALUE, action=_Idle, nargs="?", dest="idle", help=unset)
        return parser

    def _read_file(self, path: Path) -> None:
        try:
            table = tomllib.loads(read_text(path))
        except tomllib.TOMLDecodeError as error:
            raise SetupError(f"{path} is not valid TOML: {error}") from None
        listed = table.pop("models", [])
        if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
            raise SetupError(f"{path}: each model needs a [[models]] table")
        self._values = _from_table(table, self._fields, str(path))
        self._listed = [_from_table(entry, EngineSettings.model_fields, f"{path}, [[models]]") for entry in listed]


def _from_table(table: Mapping[str, Any], fields: Mapping[str, FieldInfo], source: str) -> _Values:
    values: _Values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in fields:
            near = "".join(f"; did you mean {other}?" for other in difflib.get_close_matches(name, fields, 1))
            raise SetupError(f"{source}: {key} is not a setting{near}")
        if name in values:
            raise SetupError(f"{source}: {key} is set twice")
        is_list = get_origin(fields[name].annotation) is list
        values[name] = ([value] if is_list and isinstance(value, str) else value, f"{source}: {key}")
    return values


def describe(info: FieldInfo) -> str:
    """A setting's description, with its choices and its default."""
    text = info.description or ""
    kinds = (info.annotation, *get_args(info.annotation))
    if choices := [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]:
        text += f" One of {', '.join(choices)}."
    if "Default" not in text and isinstance(info.default, str | int | float):
        text += f" Default: {'on' if info.default is True else 'off' if info.default is False else info.default}."
    return text


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _from_text(value: Any, info: FieldInfo, source: str) -> Any:
    if get_origin(info.annotation) is list:
        items = [value] if isinstance(value, str) else value
        return [part for item in items for part in (_json(item, source) if item.startswith('["') else item.split(","))]
    return _json(value, source) if get_origin(info.annotation) is dict else value


def _json(text: str, source: str) -> Any:
    try:
        return json.loads(f"0{text}" if text.startswith(".") else text)
    except ValueError as error:
        raise SetupError(f"{source} is not valid JSON: {error}") from None
