"""Sorts a command line before argparse reads it, which would stop at its first fault and know only our own flags."""

import argparse
import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenloom.cli import foreign_flags as foreign
from tokenloom.suggestions import did_you_mean

_FLAG = re.compile(r"--?[A-Za-z]")  # and so not a negative number
_ON_OR_OFF = ("on", "off", "auto", "0", "1", "true", "false", "enabled", "disabled")
_TAKE_ANY_NAME = ("-a", "-m")
_SEVERAL = ("served_model_name", "lora", "api_key", "allowed_media_domains")
_SPECULATIVE_KEYS = {"model": "--draft-model", "num_speculative_tokens": "--max-draft-tokens"}


@dataclass
class CommandLine:
    """`arguments` has only flags that the parser knows, each joined to its value, and then any names."""

    arguments: list[str] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def sort_arguments(words: Sequence[str], flags: Mapping[str, argparse.Action], takes_name: bool) -> CommandLine:
    """`flags` has each of the command's spellings. A value is never quoted in a problem, since it may be a key."""
    line = CommandLine()
    names: list[str] = []
    left = deque(words)
    while left:
        word = left.popleft()
        if word == "--":
            names += left
            break
        if _FLAG.match(word):
            _take_flag(word, left, flags, line, follows_name=bool(names) or _has_model(line, flags))
        else:
            names.append(word)
    if len(names) > (1 if takes_name and not _has_model(line, flags) else 0):
        advice = "pipe a message in, or type it" if "--think" in flags else "repeat a flag for each value"
        line.problems.append(f"there is an argument too many; {advice}")
    elif names:
        line.arguments += ["--", *names]
    return line


def _has_model(line: CommandLine, flags: Mapping[str, argparse.Action]) -> bool:
    return any(flags[each.partition("=")[0]].dest == "model" for each in line.arguments)


def _take_flag(
    word: str, left: deque[str], flags: Mapping[str, argparse.Action], line: CommandLine, follows_name: bool
) -> None:
    flag, value = _split(word, flags)
    if flag in foreign.SYNONYMS and foreign.SYNONYMS[flag].partition("=")[0] in flags:
        line.arguments.append(foreign.SYNONYMS[flag])
    elif flag in flags and flags[flag].nargs == 0:
        line.arguments.append(flag)
        if value is not None:
            line.problems.append(f"{flag} takes no value")
    elif flag in flags:
        values = _values(value, left)
        # vLLM takes several values after one flag. That is clear only once the model has been named.
        takes_more = flags[flag].dest in _SEVERAL
        while values and follows_name and takes_more and (more := _values(None, left)):
            values += more
        if flags[flag].dest == "served_model_name" and len(values) > 1:
            line.idle.append(f"{flag} (but for its first name)")
            del values[1:]
        line.arguments += [f"{flag}={_lora_pair(each) if flags[flag].dest == 'lora' else each}" for each in values]
        if not values:
            line.problems.append(f"{flag} needs a value")
    elif "--backend" in flags:
        _take_foreign(flag, value, left, flags, line)
    else:
        _refuse(flag, value, left, flags, line)


def _take_foreign(
    flag: str, value: str | None, left: deque[str], flags: Mapping[str, argparse.Action], line: CommandLine
) -> None:
    stem = flag.partition(".")[0]  # vLLM sets one key of a JSON flag as --flag.key
    if stem == "--speculative-config":
        key, text = flag.partition(".")[2].replace("-", "_"), "".join(_values(value, left))
        _take_speculative_config(json.dumps({key: text}) if key else text, line)
        return
    is_our_way = flag == "--generation-config" and (value or next(iter(left), None)) == "auto"
    if is_our_way or stem in foreign.IDLE_WITH_VALUE:
        _values(value, left)
    elif flag in foreign.IDLE_WITH_ON_OR_OFF:
        if value is None and left and left[0] in _ON_OR_OFF:
            left.popleft()
    elif flag not in foreign.IDLE_SWITCHES and flag not in foreign.SYNONYMS:
        _refuse(flag, value, left, flags, line)
        return
    is_hinted = flag in foreign.COUNTERPARTS and not is_our_way
    line.idle.append(f"{flag} (see {foreign.COUNTERPARTS[flag]})" if is_hinted else flag)


def _take_speculative_config(text: str, line: CommandLine) -> None:
    """Its `method` is left aside: n-grams and a model's MTP head are used anyway."""
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError):
        line.problems.append("--speculative-config takes a JSON object")
        return
    line.arguments += [f"{flag}={config[key]}" for key, flag in _SPECULATIVE_KEYS.items() if config.get(key)]
    line.idle += [f"--speculative-config.{key}" for key in config if key not in _SPECULATIVE_KEYS]


def _lora_pair(value: str) -> str:
    """vLLM also takes an adapter as JSON."""
    try:
        return "{name}={path}".format(**json.loads(value))
    except (ValueError, TypeError, KeyError):
        return value


def _refuse(
    flag: str, value: str | None, left: deque[str], flags: Mapping[str, argparse.Action], line: CommandLine
) -> None:
    _values(value, left)  # or it would be reported as well
    known = [*flags, *(foreign.IDLE if "--backend" in flags else ())]
    advice = f"; use {foreign.COUNTERPARTS[flag]}" if flag in foreign.COUNTERPARTS else did_you_mean(flag, known)
    problem = "takes only auto" if flag == "--generation-config" else "is not a flag"
    line.problems.append(f"{flag} {problem}{advice}")


def _split(word: str, flags: Mapping[str, argparse.Action]) -> tuple[str, str | None]:
    flag, equals, value = word.partition("=")
    if flag.startswith("--"):
        flag = flag.replace("_", "-")
    elif flag not in flags and flag not in foreign.IDLE and flag not in foreign.COUNTERPARTS:
        joined = re.fullmatch(r"(-[A-Za-z]+)(-?\d.*)", word)  # as in -c4096 or -ngl99
        if joined and (joined[1] in flags or joined[1] in foreign.IDLE):
            return joined[1], joined[2]
        if word[:2] in flags and word[:2] in _TAKE_ANY_NAME:
            return word[:2], word[2:]
    return flag, value if equals else None


def _values(joined: str | None, left: deque[str]) -> list[str]:
    """The flag's value, if it has one."""
    if joined is not None:
        return [joined]
    is_flag = bool(left) and _FLAG.match(left[0]) and " " not in left[0]
    return [left.popleft()] if left and not is_flag else []
