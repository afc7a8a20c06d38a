"""Tries the JSON Schema Test Suite (json-schema-org/JSON-Schema-Test-Suite, draft 2020-12) on strict schemas.

It fails if a schema that is accepted lets through an invalid instance, in any order of its keys.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice, permutations, product
from pathlib import Path
from typing import Any

from tokenloom.chat.layout import ReplyLayout
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.errors import RequestError
from tokenloom.models.locate import open_checkpoint
from tokenloom.options import OutputFormat
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.tokenizer_file import TokenizerFile


def orders(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        for keys in islice(permutations(value), 120):
            yield from (dict(zip(keys, own, strict=True)) for own in product(*(orders(value[key]) for key in keys)))
    elif isinstance(value, list):
        yield from map(list, product(*map(orders, value)))
    else:
        yield value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    model = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = HfTokenizer(TokenizerFile(model.tokenizer_json, model.named_tokens), model.count("vocab_size"))
    compiler, counts = GrammarCompiler(tokenizer), Counter[str]()
    for file in sorted(parser.parse_args().folder.glob("*.json")):
        for group in json.loads(file.read_text()):
            try:
                (grammar,) = compiler.compile(OutputFormat("json", group["schema"]), ReplyLayout()).grammars
            except RequestError:
                counts["schemas refused"] += 1
                continue
            counts["schemas accepted"] += 1
            for case in group["tests"]:
                texts = (json.dumps(value, ensure_ascii=False) for value in islice(orders(case["data"]), 500))
                spellings = ([*tokenizer.encode_bytes(text.encode()), *tokenizer.end_tokens] for text in texts)
                passes = any(grammar.count_valid(tokens) == len(tokens) for tokens in spellings)
                counts[f"{'valid' if case['valid'] else 'invalid'} instances {'allowed' if passes else 'blocked'}"] += 1
                if passes and not case["valid"]:
                    print(f"{file.name}: {group['description']}: {case['description']}")
    print(*(f"{count:5} {name}" for name, count in sorted(counts.items())), sep="\n")
    raise SystemExit(counts["invalid instances allowed"] > 0)


if __name__ == "__main__":
    main()
