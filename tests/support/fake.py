"""An engine over a backend whose logits depend on all that its cache holds, so a paging mistake changes the output."""

import contextlib
import hashlib

import numpy as np
import tokenizers

from tokenloom.backends.protocol import Traits
from tokenloom.engine.input_processor import InputProcessor
from tokenloom.engine.loop import Engine
from tokenloom.engine.pages import PagePool
from tokenloom.engine.scheduler import Scheduler
from tokenloom.engine.settings import EngineSettings
from tokenloom.events import Finish, Prompt
from tokenloom.options import Options
from tokenloom.text.tokenizer import Tokenizer

PIECES = ["<end>", "a", "b", "c", "d", "ab", "bc", "cd"]
CONTEXT = 96


def small_tokenizer():
    base = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(PIECES)}, [("a", "b"), ("c", "d")])
    )
    return Tokenizer(base.to_str(), len(PIECES), {"eos_token": "<end>"})


class FakeBackend:
    def __init__(self, page_tokens, pages):
        self.traits = Traits("fake", len(PIECES), CONTEXT, page_tokens, pages, invariant=True)
        self.cache = [[None] * page_tokens for _ in range(pages)]
        self.steps = []  # the rows in each
        self.before_step = lambda spans: None

    def copy_page(self, source, target):
        self.cache[target] = list(self.cache[source])

    def forward(self, spans):
        self.before_step(spans)
        self.steps.append(sum(len(span.tokens) for span in spans))
        size, self.rows = self.traits.page_tokens, []
        for span in spans:
            for position, token in enumerate(span.tokens, span.start):
                self.cache[span.pages[position // size]][position % size] = (position, token)
        for span in spans:
            end = span.start + len(span.tokens)
            held = [self.cache[span.pages[position // size]][position % size] for position in range(end)]
            self.rows += [self.row(held[:stop]) for stop in range(end - span.wanted + 1, end + 1)]
        return self

    @staticmethod
    def row(held):
        row = np.frombuffer(hashlib.sha256(repr(held).encode()).digest(), np.uint8)[: len(PIECES)] / np.float32(64)
        row[0] -= 2
        row[held[-1][1] % 3 + 1] += 3  # a habit, so that drafts are often right
        return row

    def logits(self, start, stop, allowed=None):
        return np.array(self.rows[start:stop], np.float32)


class FixedCostModel:
    def __init__(self, budget):
        self.budget = budget

    def min_accept_prob(self, rows):
        return 0.02

    def record(self, rows, seconds):
        pass


class Rig:
    def __init__(self, page_tokens=4, pages=1000, idle=1000, running=8, budget=1000, speculation=False, queue=4096):
        self.backend = FakeBackend(page_tokens, pages)
        self.scheduler = Scheduler(PagePool(pages, page_tokens, idle), running)
        self.engine = Engine(self.backend, self.scheduler, FixedCostModel(budget), queue)
        settings = EngineSettings(model="fake", speculation=speculation)
        self.input_processor = InputProcessor(
            small_tokenizer(), None, CONTEXT, settings, {}, Options(), self.engine.stats
        )

    def submit(self, prompts, options, owner=None):
        return self.engine.submit(self.input_processor.prepare(prompts, options, owner).choices)


@contextlib.contextmanager
def rig(**settings):
    made = Rig(**settings)
    try:
        yield made
    finally:
        assert made.engine.stop(10)


def outcome(stream):
    """For each choice: its text, its tokens' logprobs, and how it ended."""
    choices = {}
    for event in (event for batch in stream for event in batch):
        choice = choices.setdefault(event.choice, {"text": "", "tokens": []})
        choice["tokens"] += [(isinstance(event, Prompt), token.id, token.logprob, token.top) for token in event.tokens]
        if isinstance(event, Finish):
            choice["end"] = (event.reason, event.stop, event.usage.completion_tokens)
        else:
            choice["text"] += event.text
    return choices
