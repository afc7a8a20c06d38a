"""GBNF means what it means in llama.cpp: it is matched character by character, with no lexer."""

import itertools
import random

import pytest

from support.grammars import BYTES, Language
from tokenloom.errors import RequestError
from tokenloom.grammar.budget import Budget
from tokenloom.grammar.gbnf.lexemes import choose_lexemes
from tokenloom.grammar.gbnf.reader import GbnfReader
from tokenloom.grammar.regex import Kind, Regex

ALPHABET = "ab."
RULES = ["root", "x", "y"]
STRINGS = ["".join(each) for length in range(6) for each in itertools.product(ALPHABET, repeat=length)]
REPEATS = {"*": (0, 99), "+": (1, 99), "?": (0, 1), "{2}": (2, 2), "{1,3}": (1, 3), "{2,}": (2, 99)}


def random_node(rng, depth):
    match rng.choice(["text", "text", "class", "rule", *(["sequence", "sequence", "either", "repeat"] * depth)]):
        case "text":
            return "text", "".join(rng.choices(ALPHABET, k=rng.randint(0, 3)))
        case "class":
            return "class", "".join(rng.sample(ALPHABET, rng.randint(1, 3)))
        case "rule":
            return "rule", rng.choice(RULES)
        case "repeat":
            return "repeat", (random_node(rng, depth - 1), rng.choice(list(REPEATS)))
        case kind:
            return kind, [random_node(rng, depth - 1) for _ in range(rng.randint(2, 3))]


def written(node):
    kind, value = node
    if kind in ("sequence", "either"):
        return "(" + (" " if kind == "sequence" else " | ").join(map(written, value)) + ")"
    return (
        f"({written(value[0])}){value[1]}"
        if kind == "repeat"
        else {"text": '"%s"', "class": "[%s]", "rule": "%s"}[kind] % value
    )


def matches(rules, text):
    """The reference: where each rule can end from each place, grown until nothing changes."""
    known = {(name, start): set() for name in rules for start in range(len(text) + 1)}

    def ends(node, starts):
        kind, value = node
        if kind == "text":
            return {start + len(value) for start in starts if text.startswith(value, start)}
        if kind == "class":
            return {start + 1 for start in starts if start < len(text) and text[start] in value}
        if kind == "rule":
            return {end for start in starts for end in known[value, start]}
        if kind == "either":
            return {end for each in value for end in ends(each, starts)}
        if kind == "sequence":
            for each in value:
                starts = ends(each, starts)
            return starts
        least, most = REPEATS[value[1]]
        found = set() if least else set(starts)
        for count in range(1, min(most, len(text) + least) + 1):
            starts = ends(value[0], starts)
            found |= starts if count >= least else set()
        return found

    while (grown := {(name, start): ends(rules[name], {start}) for name, start in known}) != known:
        known = grown
    return len(text) in known["root", 0]


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_random_grammars_take_exactly_what_the_reference_does(first_seed):
    num_compiled = 0
    for seed in range(first_seed, first_seed + 40):
        rng = random.Random(seed)
        rules = {name: random_node(rng, 2) for name in RULES}
        if seed % 2:  # a regular grammar is one lexeme, so it takes recursion for one to meet another
            around = [random_node(rng, 1) for _ in range(4)]
            rules["root"] = "sequence", [around[0], ("rule", "x"), around[1]]
            rules["x"] = "either", [rules["x"], ("sequence", [around[2], ("rule", "x"), around[3]])]
        source = "\n".join(f"{name} ::= {written(node)}" for name, node in rules.items())
        strings = rng.sample(STRINGS[13:], 25) + STRINGS[:13]
        try:
            language = Language(source, "grammar")
        except RequestError:
            assert not any(matches(rules, text) for text in strings), source
            continue
        samples = [text for text in (language.sample(each, 9) for each in range(6)) if text is not None]
        for text in strings + samples:
            assert (text in language) == matches(rules, text), (source, text)
        num_compiled += 1
    assert num_compiled > 25


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ('root ::= line "."\nline ::= [a-z.]+', "a..", "."),
        ('root ::= line "."\nline ::= [a-z.]+ | "(" line ")"', "a..", "."),
        ('root ::= (n "=" n ws "\\n")+\nn ::= [0-9]+\nws ::= [ \\n]*', "1=2\n", "1=2"),
        (r'root ::= "d\u00e9cade" "\x41" "\U0001F98A"', "décadeA🦊", "dcade"),
        (r"root ::= [a\-z]", "-", "b"),
        ('root ::= "a" . "b"', "a\nb", "ab"),
        ('# A comment.\r\nroot ::= start Start 1st\r\nstart ::= "a"\r\nStart ::= "b"\r\n1st ::= "c"\r\n', "abc", "aac"),
        ('?start: "Score " mark\n?mark: /[1-5]/', "Score 5", "Score 6"),
    ],
)
def test_notation(source, good, bad):
    language = Language(source, "grammar")
    assert good in language and bad not in language


@pytest.mark.parametrize("repeat", "*+")
def test_free_text_among_nested_parts_stays_one_lexeme(repeat):
    source = f'root ::= "<" (text | root | "&"){repeat} ">"\ntext ::= [^<>&]+'
    assert all(text in Language(source, "grammar") for text in ("<ab<c>&&d>", "<<a>>"))
    assert ("<>" in Language(source, "grammar")) == (repeat == "*")
    rules = choose_lexemes(GbnfReader(source, None, Budget(10**6)).read(), Budget(10**6))
    assert not any(isinstance(symbol, Regex) and symbol.kind is Kind.REPEAT for symbol in rules)


def test_tokens_by_id_and_by_name():
    (a,), start, end = BYTES.encode("a"), BYTES.id_of("<s>"), BYTES.end_tokens[0]
    grammar = Language(f"root ::= <s> !<s>* <[{a}]>", "grammar").grammar
    assert grammar.count_valid([start, *BYTES.encode("bba"), end]) == 5
    assert grammar.count_valid([start, start]) == grammar.count_valid([start, end]) == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("root ::= missing", "no rule named missing"),
        ('root ::= "a"\nx ::= ("b"', "line 2"),
        ('root ::= "a" root', "no text matches"),
        ("root ::= <nonesuch>", "not one of this model's tokens"),
        ("start: (", "schema"),
    ],
)
def test_a_broken_grammar_is_refused(source, cause):
    with pytest.raises(RequestError, match=cause):
        Language(source, "grammar")
