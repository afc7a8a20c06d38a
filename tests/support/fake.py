"""An engine over a backend whose logits depend on all that its cache holds, so a paging mistake changes the output."""

import contextlib
import threading

import numpy as np
import tokenizers

from tokenloom.backends.ledger import MemoryLedger
from tokenloom.backends.protocol import StepOutput, Traits
from tokenloom.engine.loop import Engine
from tokenloom.engine.page_pool import PagePool
from tokenloom.engine.prefix_cache import PrefixCache
from tokenloom.engine.scheduler import Scheduler
from tokenloom.events import Finish, Prompt
from tokenloom.options import Options
from tokenloom.serving.input_processor import InputProcessor
from tokenloom.serving.inputs import RawPrompt
from tokenloom.serving.settings import EngineSettings
from tokenloom.text.hf_tokenizer import HfTokenizer
from tokenloom.text.tokenizer_file import TokenizerFile

PIECES = ["<end>", "a", "b", "c", "d", "ab", "bc", "cd"]
CONTEXT = 96


def small_tokenizer():
    base = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(PIECES)}, [("a", "b"), ("c", "d")])
    )
    return HfTokenizer(TokenizerFile(base.to_str(), {"eos_token": "<end>"}), len(PIECES))


class FakeOutput(StepOutput):
    def __init__(self, rows):
        self.rows = rows

    def logits(self, start, stop, allowed=None):
        rows = np.array(self.rows[start:stop], np.float32)
        if allowed is not None:  # junk wherever the contract permits it
            rows[:, np.unpackbits(allowed.view(np.uint8), bitorder="little")[: len(PIECES)] == 0] = 1000
        return rows


class FakeBackend:
    """A page takes one byte of the ledger's memory."""

    def __init__(self, page_tokens, pages, context, rollback):
        self.traits = Traits(
            "fake",
            "fake",
            len(PIECES),
            context,
            page_tokens,
            pages,
            invariant=True,
            page_bytes=1,
            supports_rollback=rollback,
        )
        self.cache = {}  # the pages that take memory
        self.steps = []  # the rows in each
        self.logit_rows = []  # those of them whose logits were wanted
        self.before_step = lambda spans: None
        self.closed = False

    def page(self, page):
        assert 0 <= page < self.traits.pages
        if page not in self.cache:
            self.cache[page] = [-1] * self.traits.page_tokens
        return self.cache[page]

    def copy_page(self, source, target):
        self.cache[target] = list(self.cache[source])

    def discard_page(self, page):
        self.cache.pop(page, None)

    def close(self):
        self.closed = True

    def forward(self, spans):
        self.before_step(spans)
        self.steps.append(sum(len(span.tokens) for span in spans))
        self.logit_rows.append(sum(span.wanted for span in spans))
        size, rows = self.traits.page_tokens, []
        for span in spans:
            if not self.traits.supports_rollback:
                self.begin_recurrent(span)
            for position, token in enumerate(span.tokens, span.start):
                self.page(span.pages[position // size])[position % size] = position * len(PIECES) + token
        for span in spans:
            end = span.start + len(span.tokens)
            held = [entry for page in span.pages for entry in self.page(page)]
            rows += [self.row(held[:stop]) for stop in range(end - span.wanted + 1, end + 1)]
        return FakeOutput(rows)

    def begin_recurrent(self, span):
        """A recurrent state can be cleared, or go on from its end."""
        (page,) = span.pages
        if span.start == 0:
            self.discard_page(page)
        assert self.page(page)[span.start] == -1, "a recurrent sequence was cut back"

    @staticmethod
    def row(held):
        row = np.frombuffer(hash(tuple(held)).to_bytes(8, signed=True), np.uint8) / np.float32(64)
        row[0] -= 2
        row[held[-1] % len(PIECES) % 3 + 1] += 3  # a habit, so that drafts are often right
        return row


class FixedCostModel:
    def __init__(self, token_budget):
        self.token_budget = token_budget

    def min_accept_prob(self, rows):
        return 0.02

    def record(self, rows, seconds):
        pass


class Rig:
    def __init__(
        self,
        page_tokens=4,
        pages=1000,
        idle=1000,
        running=8,
        budget=1000,
        speculation=False,
        queue=4096,
        context=CONTEXT,
        rollback=True,
        ledger=None,
        watchdog=60,
    ):
        self.backend = FakeBackend(page_tokens, pages, context, rollback)
        self.scheduler = Scheduler(PrefixCache(PagePool(pages, page_tokens), idle, rollback), running)
        self.account = (ledger or MemoryLedger()).open("fake", 0)
        self.engine = Engine(self.backend, self.scheduler, FixedCostModel(budget), self.account, queue, watchdog)
        settings = EngineSettings(model="fake", speculation=speculation, max_num_seqs=running)
        self.inputs = InputProcessor(small_tokenizer(), None, self.backend.traits, settings, {}, Options())

    def submit(self, prompts, options, owner=None):
        return self.engine.submit(self.inputs.prepare(prompts, options, owner).request)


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


def hold_first_step(made):
    """Returns an event that lets the engine go on, so that requests can arrive together."""
    gate, entered, check = threading.Event(), threading.Event(), made.backend.before_step
    made.backend.before_step = lambda spans: (entered.set(), gate.wait(), check(spans))
    made.submit([RawPrompt([7])], Options(max_tokens=1))
    entered.wait()
    return gate
