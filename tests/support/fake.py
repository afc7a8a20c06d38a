"""An engine over a backend whose logits depend on all that its cache holds, so a paging mistake changes the output."""

import contextlib
import json
import threading

import numpy as np
import tokenizers

from tokenloom.backends.ledger import MemoryLedger
from tokenloom.backends.protocol import StepOutput, Traits
from tokenloom.cache_folder import CacheFolder
from tokenloom.cache_layout import CacheLayout, PageKind, PoolSize
from tokenloom.engine.disk_cache import DiskCache
from tokenloom.engine.drafting.draft_model import DraftModel
from tokenloom.engine.drafting.drafter import Drafter
from tokenloom.engine.drafting.mtp import MtpHead
from tokenloom.engine.loop import Engine
from tokenloom.engine.prefix_cache import PrefixCache
from tokenloom.engine.scheduler import Scheduler
from tokenloom.events import Finish, Prompt
from tokenloom.options import Options
from tokenloom.serving.images import ImageProcessor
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


def text_inputs(tokenizer, traits, settings):
    images = ImageProcessor(None, "", None, tokenizer, settings, traits.context)
    return InputProcessor(tokenizer, None, images, traits, settings, {}, Options())


class FakeOutput(StepOutput):
    def __init__(self, rows, hidden=()):
        self.rows = rows
        self.hidden = hidden

    def hidden_states(self):
        return np.array(self.hidden, np.float32)

    def logits(self, start, stop, allowed=None):
        rows = np.array(self.rows[start:stop], np.float32)
        if allowed is not None:  # junk wherever the contract permits it
            rows[:, np.unpackbits(allowed.view(np.uint8), bitorder="little")[: len(PIECES)] == 0] = 1000
        return rows


class FakeBackend:
    """Its logits depend on the full pages, on what the window sees, and on a state that is a hash of every row."""

    def __init__(self, layout, context, rollback):
        self.traits = Traits("fake", "fake", len(PIECES), context, layout, invariant=True, supports_rollback=rollback)
        self.cache = {}  # the pages that take memory, by kind and id
        self.steps = []  # the rows in each
        self.logit_rows = []  # those of them whose logits were wanted
        self.before_step = lambda spans: None
        self.closed = False

    def page(self, page, kind=PageKind.FULL):
        assert 0 <= page < self.traits.cache.pools[kind].count
        return self.cache.setdefault((kind, page), [-1] * self.traits.cache.page_tokens)

    def copy_page(self, source, target, kind=PageKind.FULL):
        self.page(target, kind)[:] = self.cache[kind, source]

    def discard_page(self, page, kind=PageKind.FULL):
        self.cache.pop((kind, page), None)

    def read_page(self, page, kind):
        held = self.cache[kind, page]
        return memoryview(json.dumps(held[:1] if kind is PageKind.STATE else held).encode() + b"\n")

    def write_page(self, page, kind, data):
        line = bytes(data).partition(b"\n")[0]
        self.page(page, kind)[:] = json.loads(line)
        return len(line) + 1

    def close(self):
        self.closed = True

    def forward(self, spans):
        self.before_step(spans)
        self.steps.append(sum(len(span.tokens) for span in spans))
        self.logit_rows.append(sum(span.wanted for span in spans))
        layout, rows = self.traits.cache, []
        for span in spans:
            if not self.traits.supports_rollback:
                self.begin_recurrent(span)
            assert all(end <= span.start + len(span.tokens) for _, end in span.blocks), "a span ends inside a block"
            seen = {position: int(row[0]) for start, rows in span.images for position, row in enumerate(rows, start)}
            for position, token in enumerate(span.tokens, span.start):
                index, slot = divmod(position, layout.page_tokens)
                entry = (position + 1000 * seen.get(position, 0)) * len(PIECES) + token
                self.page(span.pages[index])[slot] = entry
                if layout.window:
                    self.page(span.window_pages[index], PageKind.WINDOW)[slot] = entry
        for span in spans:
            end = span.start + len(span.tokens)
            held = [entry for page in span.pages for entry in self.page(page)]
            states = self.advance_state(span) if layout.states.count else {}
            for stop in range(end - span.wanted + 1, end + 1):
                rows.append(self.row([states.get(stop, 0), *self.seen_by_window(span, stop), *held[:stop]]))
        return FakeOutput(rows, [entry for span in spans for entry in enumerate(span.tokens, span.start + 1)])

    def seen_by_window(self, span, stop):
        layout = self.traits.cache
        places = (divmod(position, layout.page_tokens) for position in range(max(stop - layout.window, 0), stop))
        return [self.page(span.window_pages[index], PageKind.WINDOW)[slot] for index, slot in places]

    def advance_state(self, span):
        """The state before each position. A page is the state at the base, and then the log."""
        page, base, next_base, saves = span.state
        state, *log = self.page(page, PageKind.STATE)
        tokens = log[: span.start - base] + span.tokens
        states = {base: state if base else 0}
        for position, token in enumerate(tokens, base):
            states[position + 1] = hash((states[position], token))
        for position, target in saves:
            assert base <= position <= next_base
            self.page(target, PageKind.STATE)[:] = [states[position]]
        assert base <= span.start and len(tokens[next_base - base :]) <= self.traits.cache.max_rollback
        self.page(page, PageKind.STATE)[:] = [states[next_base], *tokens[next_base - base :]]
        return states

    def begin_recurrent(self, span):
        """Without rollback, a sequence can be cleared, or go on from its end."""
        (page,) = span.pages
        if span.start == 0:
            self.discard_page(page)
        assert self.page(page)[span.start] == -1, "a recurrent sequence was cut back"

    def row(self, held):
        row = np.frombuffer(hash(tuple(held)).to_bytes(8, signed=True), np.uint8) / np.float32(64)
        row[0] -= 2
        row[held[-1] % len(PIECES) % 3 + 1] += 3  # a habit, so that drafts are often right
        return row


class FakeDraft(FakeBackend):
    """It has the served model's logits, but for this share of its rows."""

    wrong_share = 0.0

    def row(self, held):
        return np.roll(super().row(held), int(hash((*held, 1)) % 100 < 100 * self.wrong_share))


class FakeMtp:
    """A head whose entries lie in a backend's pages. If those are all its kinds of cache, it has the same logits.

    A hidden state is the position that follows, and the token.
    """

    def __init__(self, backend):
        self.backend = backend
        self.num_unknown = 0  # rows that came with no hidden state

    def forward_mtp(self, spans, previous):
        previous, size, rows, hidden = iter(previous.tolist()), self.backend.traits.cache.page_tokens, [], []
        for span in spans:
            held = [entry for page in span.pages for entry in self.backend.page(page)][: span.start]
            for position, token in enumerate(span.tokens, span.start):
                before = next(previous)
                self.num_unknown += before == [0, 0]
                assert before in ([0, 0], [position, held[-1] % len(PIECES)] if held else None)
                held.append(position * len(PIECES) + token)
                self.backend.page(span.pages[position // size])[position % size] = held[-1]
            if span.wanted:
                rows.append(self.backend.row([0, *held]))
                hidden.append((len(held), span.tokens[-1]))
        return FakeOutput(rows, hidden)


def cache_layout(
    page_tokens=4, pages=1000, window=0, window_pages=1000, states=0, window_bytes=1, state_bytes=1, max_block=0
):
    windows = PoolSize(window_pages, window_bytes) if window else PoolSize()
    state_pool = PoolSize(states, state_bytes) if states else PoolSize()
    return CacheLayout(
        page_tokens, PoolSize(pages, 1), windows, state_pool, window, max_rollback=3, max_block=max_block
    )


class FixedCostModel:
    def __init__(self, token_budget, seconds=1.0, row_seconds=1e-4):
        self.token_budget = self.prompt_budget = token_budget
        self.seconds = seconds
        self.row_seconds = self.draft_seconds = row_seconds
        self.has_seen_full_step = True

    def step_seconds(self, rows):
        return self.seconds

    def min_accept_prob(self, rows):
        return 0.02

    def record(self, rows, seconds):
        pass


class Rig:
    def __init__(
        self,
        idle=1000,
        running=8,
        budget=1000,
        speculation=False,
        queue=4096,
        context=CONTEXT,
        rollback=True,
        ledger=None,
        watchdog=60,
        cache_budget=None,
        draft=None,
        draft_cache=None,
        disk=None,
        disk_bytes=10**9,
        identity="fake",
        share_prefix_cache=False,
        tower=None,
        **cache,
    ):
        """`draft` is "mtp", or the share of a draft model's rows that are wrong. `disk` is a folder."""
        layout = cache_layout(**cache)
        self.backend = FakeBackend(layout, context, rollback)
        lookahead = 0 if draft is None else 4
        self.scheduler = Scheduler(PrefixCache(layout, idle * layout.page_tokens, rollback), running, lookahead)
        ledger = ledger or MemoryLedger()
        self.account = ledger.open("fake", 0)
        costs = FixedCostModel(budget)
        self.draft_costs = FixedCostModel(budget, 0.01)
        self.drafter = None
        if draft == "mtp":
            self.mtp = FakeMtp(self.backend)
            self.drafter = Drafter(MtpHead(self.mtp), costs, self.draft_costs)
        elif draft is not None:
            self.draft = FakeDraft(cache_layout(**draft_cache or cache), context, rollback)
            self.draft.wrong_share = draft
            self.draft_scheduler = Scheduler(PrefixCache(self.draft.traits.cache, 1000), running, lookahead)
            model = DraftModel(self.draft, self.draft_scheduler, ledger.open("draft", 0))
            self.drafter = Drafter(model, costs, self.draft_costs)
        if cache_budget is not None:
            ledger.cache_budget = cache_budget
        stored = disk and DiskCache(CacheFolder(disk, disk_bytes), identity, self.backend, self.scheduler)
        self.engine = Engine(
            self.backend, self.scheduler, costs, self.account, queue, watchdog, self.drafter, stored, tower
        )
        settings = EngineSettings(
            model="fake",
            speculation=speculation or draft is not None,
            max_num_seqs=running,
            share_prefix_cache=share_prefix_cache,
        )
        self.inputs = text_inputs(small_tokenizer(), self.backend.traits, settings)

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
    assert entered.wait(60), "the engine has taken no step"
    return gate
