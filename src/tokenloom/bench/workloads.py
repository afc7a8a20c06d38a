"""What is raced. Every round has new text, so only the workloads that are about a cache gain from one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pydoc_data.topics import topics
from random import Random
from typing import Any, Literal

_HELPFUL = "You are a helpful assistant."
_SUBJECTS = ("lighthouse", "glacier", "violin", "harbour", "orchard", "comet", "bakery", "library", "desert", "fox")
_PEOPLE = ("Mara Lind", "Tomas Okafor", "Yuki Brandt", "Ines Duval", "Ravi Novak", "Lena Haddad")
_CITIES = ("Porto", "Gdansk", "Osaka", "Quito", "Tunis", "Perth")
_GOODS = ("desk lamp", "rain jacket", "coffee grinder", "yoga mat", "tool box", "wall clock")
_FIELDS = {
    "customer_full_name": {"type": "string", "maxLength": 30},
    "delivery_city": {"type": "string", "maxLength": 20},
    "product_name": {"type": "string", "maxLength": 30},
    "quantity_ordered": {"type": "integer", "minimum": 1, "maximum": 99},
    "problem_category": {"enum": ["damaged_in_transit", "late_delivery", "wrong_item"]},
    "refund_requested": {"type": "boolean"},
}
TICKET: dict[str, Any] = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Ask:
    """One chat request. `fields` go into its body as they are."""

    prompt: str
    fields: dict[str, Any]
    system: str = _HELPFUL


@dataclass(frozen=True)
class Round:
    """The requests that each server gets in its turn."""

    asks: list[Ask]  # sent together
    before: list[Ask] = field(default_factory=list)  # sent first, and not timed


@dataclass(frozen=True)
class Workload:
    """A kind of load. `make` gives new text for each round, so that no cache helps by accident."""

    description: str
    unit: Literal["tokens/s", "prompt tokens/s", "requests/min"]
    make: Callable[[Random], Round]


@cache
def _prose() -> list[str]:
    return [word for name in sorted(topics) for word in topics[name].split() if len(word) < 16]


def _passage(rng: Random, words: int) -> str:
    start = rng.randrange(len(_prose()) - words)
    return f"Note {rng.randrange(10**6)}. " + " ".join(_prose()[start : start + words])


def _complaint(rng: Random) -> str:
    problem = rng.choice(["arrived broken", "came three weeks late", "were not what I ordered"])
    return (
        f"I am {rng.choice(_PEOPLE)} from {rng.choice(_CITIES)}. I ordered {rng.randint(2, 9)} of your "
        f"{rng.choice(_GOODS)} and they {problem}. Please refund me. (Reference {rng.randrange(10**4)}.)"
    )


def _story(rng: Random, tokens: int, system: str = _HELPFUL, extra: dict[str, Any] | None = None) -> Ask:
    sampling = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0, "seed": rng.randrange(10**6)}
    fields = {**sampling, "max_tokens": tokens, "ignore_eos": True, **(extra or {})}
    return Ask("Write a story about a {} and a {}.".format(*rng.sample(_SUBJECTS, 2)), fields, system)


def _tickets(rng: Random, count: int, preamble: str = "") -> Round:
    shape = {"type": "json_schema", "json_schema": {"name": "ticket", "strict": True, "schema": TICKET}}
    fields = {"response_format": shape, "temperature": 0, "max_tokens": 250}
    return Round(
        [Ask(_complaint(rng), fields, f"{preamble}Turn the complaint into a JSON ticket.") for _ in range(count)]
    )


def _deep(rng: Random) -> Round:
    system = _passage(rng, 850)
    return Round([_story(rng, 64, system)], [_story(rng, 1, system)])


def _edit(rng: Random) -> Round:
    lines = "\n".join(f"{number}. {_complaint(rng)}" for number in (1, 2, 3))
    prompt = f"Repeat these three lines exactly, but write 'bought' in place of 'ordered':\n\n{lines}"
    return Round([Ask(prompt, {"temperature": 0, "max_tokens": 100, "ignore_eos": True})])


_ALTERNATIVES = {"top_k": 0, "logprobs": True, "top_logprobs": 20}
WORKLOADS = {
    "solo": Workload("one stream", "tokens/s", lambda rng: Round([_story(rng, 96)])),
    "batch": Workload("eight streams", "tokens/s", lambda rng: Round([_story(rng, 48) for _ in range(8)])),
    "prefill": Workload(
        "a new 1,000-token prompt", "prompt tokens/s", lambda rng: Round([Ask(_passage(rng, 650), {"max_tokens": 1})])
    ),
    "long": Workload(
        "a new 6,000-token prompt", "prompt tokens/s", lambda rng: Round([Ask(_passage(rng, 4000), {"max_tokens": 1})])
    ),
    "deep": Workload("one stream behind 1,300 cached tokens", "tokens/s", _deep),
    "logprobs": Workload(
        "four streams with 20 alternatives",
        "tokens/s",
        lambda rng: Round([_story(rng, 48, extra=_ALTERNATIVES) for _ in range(4)]),
    ),
    "extract": Workload("filling a JSON schema", "requests/min", lambda rng: _tickets(rng, 1)),
    "agents": Workload(
        "eight schemas behind one new prompt", "requests/min", lambda rng: _tickets(rng, 8, _passage(rng, 400) + "\n")
    ),
    "edit": Workload("repeating a text with a change", "tokens/s", _edit),
}
