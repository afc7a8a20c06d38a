"""The cost of a mask and a draw inside a free JSON string, on a vocabulary of 256,000.

The vocabulary is SmolLM2's, grown by seeded merges of its own tokens. If lm-format-enforcer is installed, it is
timed on the same schema, vocabulary and tokens; for it that is the mask alone, applied to the logits.
"""

import importlib.util
import json
import random
import time
from statistics import mean, median

import numpy as np

from tokenloom import _kernels
from tokenloom.chat.layout import ReplyLayout
from tokenloom.decoding.compiler import GrammarCompiler
from tokenloom.decoding.guide import Constraints, Guide
from tokenloom.decoding.rules import TokenRules
from tokenloom.decoding.sampler import Sampler
from tokenloom.models.locate import open_checkpoint
from tokenloom.options import Options, OutputFormat
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.tokenizer import Tokenizer
from tokenloom.text.tokenizer_file import TokenizerFile

SIZE, STEPS = 256_000, 300
SCHEMA = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
OPTIONS = Options(temperature=0.1, top_k=50, top_p=0.9, min_p=0.06, repetition_penalty=1.01, seed=0)


def large_tokenizer() -> Tokenizer:
    model = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    spec, rng = json.loads(model.tokenizer_json), random.Random(0)
    vocab, merges = spec["model"]["vocab"], spec["model"]["merges"]
    pieces = list(vocab)[20:]
    endings = [piece for piece in pieces if piece.isascii() and piece.isalpha() and len(piece) < 5]
    while len(vocab) < SIZE:
        first, second = rng.choice(pieces), rng.choice(endings)
        if first + second not in vocab:
            vocab[first + second] = len(vocab)
            merges.append(f"{first} {second}" if isinstance(merges[0], str) else [first, second])
    return HfTokenizer(TokenizerFile(json.dumps(spec), model.named_tokens), SIZE)


def report(name: str, seconds: list[float]) -> float:
    print(f"{name:20} median {median(seconds) * 1e3:.3f} ms, mean {mean(seconds) * 1e3:.3f} ms")
    return median(seconds)


def time_enforcer(tokenizer: Tokenizer, tokens: list[int], row: np.ndarray) -> list[float]:
    from lmformatenforcer import JsonSchemaParser, TokenEnforcer, TokenEnforcerTokenizerData

    texts = [(t, tokenizer.decode([t])) for t in range(SIZE) if t not in tokenizer.vocabulary.control]
    regular = [(token, text, text.startswith(" ")) for token, text in texts]
    data = TokenEnforcerTokenizerData(regular, tokenizer.decode, tokenizer.end_tokens[0], False, SIZE)
    enforcer, seconds = TokenEnforcer(data, JsonSchemaParser(SCHEMA)), []
    for length in range(len(tokens) - STEPS + 40):
        started = time.perf_counter()
        mask = np.full_like(row, -np.inf)
        mask[enforcer.get_allowed_tokens([1, *tokens[:length]]).allowed_tokens] = 0
        mask += row
        seconds.append(time.perf_counter() - started)
    return seconds[-40:]


def main() -> None:
    tokenizer = large_tokenizer()
    (grammar,) = GrammarCompiler(tokenizer).compile(OutputFormat("json", SCHEMA), ReplyLayout()).grammars
    guide = Guide(Constraints(grammar), tokenizer, 10**6)
    tokens = tokenizer.encode_fragment('{"story": "Once')
    for token in tokens:
        guide.accept(token)
    kernels = _kernels.LogitKernels.on(_kernels.instruction_sets()[0])
    sampler = Sampler(OPTIONS, TokenRules(OPTIONS, tokenizer, True), kernels, 0, 0)
    rng = np.random.default_rng(0)
    closers, seconds = tokenizer.vocabulary.containing(['"', "\\"]), []
    for _ in range(STEPS):
        row = rng.standard_normal(SIZE, np.float32) * 3
        row[closers] -= 20  # stay inside the string
        history = np.array([*range(1000), *tokens])
        started = time.perf_counter()
        candidates, place = sampler.draw(row, history, mask := guide.mask())
        guide.accept(token := candidates.token_at(place))
        tokens += [token, *guide.take_forced()]
        seconds.append(time.perf_counter() - started)
    print(f"{np.unpackbits(mask.view(np.uint8)).sum() / SIZE:.1%} of the tokens are allowed")
    ours = report("mask and draw", seconds)
    if importlib.util.find_spec("lmformatenforcer"):
        print(f"ratio {report('lm-format-enforcer', time_enforcer(tokenizer, tokens, row)) / ours:.0f}")


if __name__ == "__main__":
    main()
