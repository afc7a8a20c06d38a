"""A schema's `pattern` and a request's `regex`, against Python's `re`."""

import itertools
import json
import random
import re

import pytest

from support.grammars import BYTES, Language
from tokenloom.errors import RequestError

ALPHABET = 'ab"\\\n'
ATOMS = ["a", "b", '"', r"\\", r"\n", ".", '[^"]', r"[^\\a]", r'[a"\\]', r"\w", r"\W", r"\S", r"[^\s]"]
STRINGS = ["".join(each) for length in range(4) for each in itertools.product(ALPHABET, repeat=length)]


def random_pattern(rng, assertions, depth=2):
    parts = []
    for _ in range(rng.randint(1, 3)):
        if assertions and depth and rng.random() < 0.25:
            parts.append(rng.choice(["^", "$", *(f"(?{sign}{random_pattern(rng, True, 0)})" for sign in "=!")]))
            continue
        branches = [random_pattern(rng, assertions, depth - 1) for _ in range(rng.randint(1, 2) if depth else 0)]
        atom = f"(?:{'|'.join(branches)})" if branches and rng.random() < 0.4 else rng.choice(ATOMS)
        parts.append(atom + rng.choice(["", "", "*", "+", "?", "{2}", "{1,3}", "+?"]))
    return "".join(parts)


def test_a_pattern_without_assertions_takes_exactly_the_strings_that_python_does():
    for seed in range(80):
        rng = random.Random(seed)
        pattern = rng.choice(["", "^"]) + random_pattern(rng, assertions=False) + rng.choice(["", r"\Z"])
        language = Language({"type": "string", "pattern": pattern})
        for string in STRINGS:
            assert (json.dumps(string) in language) == bool(re.search(pattern, string)), (pattern, string)


@pytest.mark.parametrize("is_negated", [False, True])
def test_no_answer_breaks_its_pattern(is_negated):
    num_checked = 0
    for seed in range(120):
        pattern = random_pattern(random.Random(seed), assertions=True)
        rule = {"not": {"pattern": pattern}} if is_negated else {"pattern": pattern}
        try:
            language = Language({"type": "string", **rule} | ({"maxLength": 8} if seed % 2 else {}))
            texts = [language.sample(each, most=14) for each in range(6)]  # `re` may backtrack for ever on long ones
            texts += [text for each in STRINGS for text in (json.dumps(each), f'"{each}"') if text in language]
        except RequestError:  # nothing fits it, or its lookaheads take the lexer past its limit
            continue
        for text in filter(None, texts):
            assert bool(re.search(pattern, json.loads(text))) != is_negated, (pattern, text)
        num_checked += 1
    assert num_checked > 50


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("a{", "a{", "a"),
        (r"^[^[\]]$", "a", "]"),
        (r"^((?!-)[a-z-]+\.)+$", "my-site.a.", "a.-b."),
        ("^((?!ab).)*$", "ba", "bab"),
        (r"^\0$", "\0", "0"),
        (r"^\d$", "3", "٣"),
        (r"^\p{Lu}$", "É", "é"),
    ],
)
def test_spellings_in_a_pattern(pattern, good, bad):
    language = Language({"type": "string", "pattern": pattern})
    assert [json.dumps(text, ensure_ascii=False) in language for text in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [(r"\d{2}", "33", "٣٣"), ("a{", "a{", "a"), ("a{,3}", "aa", "aaaa"), (r"a\Z", "a", "aZ"), (r"[\w-.]+", "a-.", ",")],
)
def test_spellings_in_a_regex(source, good, bad):
    language = Language(source, "regex")
    assert good in language and bad not in language


def test_a_broken_regex_is_refused():
    with pytest.raises(RequestError, match="schema"):
        Language("(a", "regex")


def test_a_failure_in_mid_answer_raises():
    with pytest.raises(RequestError, match="cannot be followed"):
        Language("[ab]+", "regex").grammar.advance(BYTES.encode("z"))
