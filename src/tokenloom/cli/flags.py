"""Settings from the command line, then the environment, then a config file."""

import argparse
import json
import os
import sys
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from tokenloom.api.settings import ServerSettings
from tokenloom.cli import help as help_text
from tokenloom.cli.command_line import sort_arguments
from tokenloom.cli.foreign_flags import REQUEST_DEFAULTS
from tokenloom.errors import SetupError, UsageError
from tokenloom.files import read_text
from tokenloom.serving.settings import MACHINE_SETTINGS, Also, EngineSettings, OnlyAsFlag, Secret, flag_of
from tokenloom.suggestions import did_you_mean

Settings = TypeVar("Settings", bound=BaseModel)
_Values = dict[str, tuple[Any, str]]  # each setting's value, and where it came from
_NOT_INHERITED = ("model", "revision", "hf_file", "served_model_name", "task", "mmproj", "lora", "draft_model")
_RETRIEVAL_FLAGS = {"embedding_model": "embed", "rerank_model": "rerank"}
_NO_MODEL: _Values = {"model": ("none", "")}  # for checking the other settings
_WORDS = {"on": True, "off": False, "auto": None}
_EPILOG = "Each flag is also a TOKENLOOM_* variable, and a key in the --config file."


@dataclass(frozen=True)
class Command:
    """What a command takes, and what its --help says."""

    name: str
    usage: str
    about: Sequence[str]  # paragraphs
    classes: Sequence[type[BaseModel]]
    hidden_groups: Collection[str] = ()  # their flags work all the same


class SettingSources:
    """The values given for the fields of a command's settings, and where each came from.

    Making one raises a UsageError with all that is wrong with them.
    """

    def __init__(self, command: Command, arguments: Sequence[str]) -> None:
        self._fields = {name: info for kind in command.classes for name, info in kind.model_fields.items()}
        self._values: _Values = {}
        self._listed: list[_Values] = []
        parser, flags = _parser(command, self._fields)
        line = sort_arguments(arguments, flags, takes_name="model" in self._fields)
        self._problems = line.problems
        self.idle_flags = line.idle
        given = vars(parser.parse_args(line.arguments))
        if positional := given.pop("positional", None):
            given["model"] = positional
        if config := given.pop("config", None) or os.environ.get("TOKENLOOM_CONFIG"):
            self._read_file(Path(config).expanduser())
        self._read_flags(given)
        for kind in command.classes:
            self._problems += self._faults(kind, (_NO_MODEL if kind is EngineSettings else {}) | self._values)
        for entry in self._listed:
            self._problems += self._faults(EngineSettings, entry)
        if self._problems:
            raise UsageError(list(dict.fromkeys(self._problems)))

    def tell_of_idle_flags(self) -> None:
        """For a command that has no log."""
        if self.idle_flags:
            print(f"These flags have no effect here: {' '.join(self.idle_flags)}", file=sys.stderr)

    def has(self, name: str) -> bool:
        return name in self._values

    def is_flag(self, name: str) -> bool:
        """Whether the command line itself has it."""
        return self.has(name) and self._values[name][1] == flag_of(name)

    def build(self, kind: type[Settings]) -> Settings:
        return _validated(kind, self._values)

    def shared(self) -> EngineSettings:
        """What every model inherits. Its own `model` means nothing."""
        return _validated(EngineSettings, self._inherited() | _NO_MODEL)

    def models(self) -> list[EngineSettings]:
        """The model that is named directly, then those of the config file, which inherit what they do not set.

        Last come those of --embedding-model and --rerank-model.
        """
        shared = self._inherited()
        named = [self._values] if self.has("model") else []
        models = [_validated(EngineSettings, given) for given in (*named, *(shared | own for own in self._listed))]
        machine = {name: entry for name, entry in self._values.items() if name in MACHINE_SETTINGS}
        for setting, task in _RETRIEVAL_FLAGS.items():
            name, source = self._values.get(setting, ("", ""))
            if name:
                own = {"model": (name, source), "task": (task, source)}
                if any(name == other.name for other in models):
                    own["served_model_name"] = (f"{name}:{task}", source)
                models.append(_validated(EngineSettings, (machine if models else shared) | own))
        if not models and (stray := [source for name, (_, source) in self._values.items() if name not in shared]):
            raise SetupError(f"{stray[0]} is about one model, and none is named")
        return models

    def first_model(self) -> EngineSettings:
        """For a command that needs one."""
        if not (models := self.models()):
            raise SetupError("name a model, such as HuggingFaceTB/SmolLM2-360M-Instruct; `tokenloom list` shows yours")
        return models[0]

    def _inherited(self) -> _Values:
        return {name: entry for name, entry in self._values.items() if name not in _NOT_INHERITED}

    def _read_flags(self, given: Mapping[str, Any]) -> None:
        """And the environment."""
        for name, info in self._fields.items():
            variable = f"TOKENLOOM_{name.upper()}"
            if name in given:
                self._values[name] = (self._from_text(given[name], info, flag_of(name)), flag_of(name))
            elif OnlyAsFlag() in info.metadata:
                self._values.pop(name, None)
            elif name == "port" and os.environ.get(variable, "").startswith(("tcp://", "udp://")):
                self.idle_flags.append(variable)  # Kubernetes sets it in every pod, for a Service named tokenloom
            elif os.environ.get(variable):
                self._values[name] = (self._from_text(os.environ[variable], info, variable), variable)
        flagged = {name: self._default(name, given[name]) for name in REQUEST_DEFAULTS if name in given}
        defaults, source = self._values.get("defaults", ({}, "--defaults"))
        if flagged and isinstance(defaults, dict):
            self._values["defaults"] = (defaults | flagged, source)

    def _default(self, name: str, text: str) -> Any:
        if name == "reasoning_effort":
            return text
        is_word = name == "enable_thinking" and text in _WORDS
        return _WORDS[text] if is_word else self._json(text, REQUEST_DEFAULTS[name][0], None)

    def _from_text(self, value: Any, info: FieldInfo, source: str) -> Any:
        if get_origin(info.annotation) is list:
            items = [value] if isinstance(value, str) else value
            parts = (self._json(item, source, []) if item.startswith('["') else item.split(",") for item in items)
            return [part for each in parts for part in each]
        return self._json(value, source, {}) if get_origin(info.annotation) is dict else value

    def _json(self, text: str, source: str, if_wrong: Any) -> Any:
        try:
            return json.loads(f"0{text}" if text.startswith(".") else text)
        except ValueError as error:
            self._problems.append(f"{source} is not a number or other valid JSON: {error}")
            return if_wrong

    def _faults(self, kind: type[BaseModel], given: _Values) -> list[str]:
        try:
            _validated(kind, given)
        except ValidationError as error:
            return [_fault(str(each["loc"][0]), each["msg"], kind, given) for each in error.errors()]
        return []

    def _read_file(self, path: Path) -> None:
        """Any command can be given the server's file, and takes from it what it has a use for."""
        try:
            table = tomllib.loads(read_text(path))
        except tomllib.TOMLDecodeError as error:
            advice = "; the file is not YAML, as vLLM's is" if path.suffix in (".yaml", ".yml") else ""
            raise SetupError(f"{path} is not valid TOML: {error}{advice}") from None
        listed = table.pop("models", [])
        if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
            raise SetupError(f"{path}: each model needs a [[models]] table")
        known = EngineSettings.model_fields | ServerSettings.model_fields | self._fields
        read = self._from_table(table, known, str(path))
        self._values = {name: entry for name, entry in read.items() if name in self._fields}
        for number, entry in enumerate(listed, 1):
            source = f"{path}, [[models]] number {number}"
            self._listed.append(self._from_table(entry, EngineSettings.model_fields, source))
            if "model" not in entry:
                self._problems.append(f"{source} has no `model`")
                self._listed.pop()

    def _from_table(self, table: Mapping[str, Any], fields: Mapping[str, FieldInfo], source: str) -> _Values:
        values: _Values = {}
        for key, value in table.items():
            name = key.replace("-", "_")
            if name not in fields:
                is_misplaced = name in ServerSettings.model_fields
                advice = (
                    " of one model; move it above the first [[models]]" if is_misplaced else did_you_mean(name, fields)
                )
                self._problems.append(f"{source}: {key} is not a setting{advice}")
            elif name in values:
                self._problems.append(f"{source}: {key} is set twice")
            else:
                is_list = get_origin(fields[name].annotation) is list
                values[name] = ([value] if is_list and isinstance(value, str) else value, f"{source}: {key}")
        return values


def _validated(kind: type[Settings], given: _Values) -> Settings:
    return kind.model_validate({name: value for name, (value, _) in given.items() if name in kind.model_fields})


def _fault(name: str, message: str, kind: type[BaseModel], given: _Values) -> str:
    if name not in given:
        return f"{'MODEL' if name == 'model' else flag_of(name)} is required"
    value, source = given[name]
    shown = "" if Secret() in kind.model_fields[name].metadata else f", not {value!r}"
    return f"{source}: {message.removeprefix('Value error, ')}{shown}"


def other_flags(info: FieldInfo) -> list[str]:
    return [flag for item in info.metadata if isinstance(item, Also) for flag in item.flags]


def _parser(
    command: Command, fields: Mapping[str, FieldInfo]
) -> tuple[argparse.ArgumentParser, dict[str, argparse.Action]]:
    """And its actions, by each of their flags."""
    parser = argparse.ArgumentParser(
        f"tokenloom {command.name}",
        f"%(prog)s {command.usage}",
        help_text.paragraphs(*command.about),
        help_text.paragraphs(_EPILOG) if EngineSettings in command.classes else None,
        formatter_class=help_text.Formatter,
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )
    flags: dict[str, argparse.Action] = {}
    titles = ["Flags", *help_text.GROUPS]
    titles.insert(titles.index("Images"), help_text.DEFAULTS_GROUP)
    groups = {title: parser.add_argument_group(title) for title in titles}

    def add(title: str, spellings: Sequence[str], text: str, **how: Any) -> None:
        """Its other spellings are named in its text, or the column of flags would be wider than the page."""
        first, *others = spellings
        text += f" Also {', '.join(others)}." if others else ""
        shown = argparse.SUPPRESS if title in command.hidden_groups else help_text.beside_flag(text)
        actions = [groups[title].add_argument(first, help=shown, **how)]
        if others:
            actions.append(parser.add_argument(*others, help=argparse.SUPPRESS, **how))
        flags.update({flag: action for action in actions for flag in action.option_strings})

    parser.add_argument("positional", nargs="?", help=argparse.SUPPRESS)
    places = {name: title for title, names in help_text.GROUPS.items() for name in names}
    if EngineSettings not in command.classes:
        places = {}
    elif ServerSettings not in command.classes:
        places = {name: title for name, title in places.items() if name in EngineSettings.model_fields}
    for name in [*(name for name in fields if name not in places), *(name for name in places if name in fields)]:
        info = fields[name]
        how: dict[str, Any] = {
            "action": "store_true" if OnlyAsFlag() in info.metadata else argparse.BooleanOptionalAction
        }
        if info.annotation is not bool:
            action = "append" if get_origin(info.annotation) is list else "store"
            how = {"action": action, "metavar": help_text.value_name(name, info)}
        add(places.get(name, "Flags"), [flag_of(name), *other_flags(info)], help_text.describe(info), dest=name, **how)
    for name, spellings in REQUEST_DEFAULTS.items() if "defaults" in fields else ():
        text = help_text.describe_default(name)
        add(help_text.DEFAULTS_GROUP, spellings, text, dest=name, metavar=help_text.value_name(name, None))
    add("Flags", ["--config"], "A TOML file of settings.", metavar="FILE")
    add("Flags", ["--help", "-h"], "Show this.", action="help")
    return parser, flags
