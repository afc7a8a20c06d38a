"""What one request may cost the others inside the engine, counted over the fake backend."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from support.fake import PIECES, FakeOutput, hold_first_step, outcome, rig
from support.waiting import eventually
from support.work import growth, peak_bytes
from tokenloom.backends.ledger import MemoryLedger
from tokenloom.decoding.guide import Guide
from tokenloom.engine.request import Request, RequestStatus
from tokenloom.errors import EngineError, OverloadedError, RequestError
from tokenloom.options import Options, OutputFormat, ProcessorCall
from tokenloom.serving.inputs import RawPrompt

ONE = [RawPrompt([1])]
ENDLESS = Options(max_tokens=80, ignore_eos=True, seed=1)


def test_a_token_outside_the_vocabulary_fails_only_its_own_request():
    with rig() as made:
        gate = hold_first_step(made)
        good = made.submit(ONE, ENDLESS)
        choice = made.inputs.prepare(ONE, ENDLESS).request.open_choices()[0]
        bad = made.engine.submit(Request([replace(choice._prompt, tokens=[1, 99])], 1))
        gate.set()
        with pytest.raises(EngineError, match="outside the vocabulary"):
            outcome(bad)
        assert outcome(good)[0]["end"][2] == 80


def test_a_hang_up_stops_the_work_within_a_step():
    with rig() as made:
        gate = hold_first_step(made)
        request = made.inputs.prepare(ONE, ENDLESS).request
        stream = made.engine.submit(request)
        made.backend.before_step = lambda spans: stream.close() if len(made.backend.steps) == 5 else None
        gate.set()
        eventually(lambda: made.engine.is_idle)
        assert (len(made.backend.steps), request.status) == (6, RequestStatus.ABORTED)
        assert not any(pool.num_used for pool in made.scheduler.cache.pools.values())


def test_choices_share_their_prompt():
    with rig(context=50_000, running=256) as made:
        prompt = [RawPrompt([1, 2] * 20_000)]
        one, many = (peak_bytes(lambda n=n: made.inputs.prepare(prompt, Options(n=n))) for n in (1, 256))
        assert many - one < 256 * 10_000  # a list of its tokens alone would be 320,000 bytes


def test_a_request_with_many_choices_has_few_at_a_time_and_lets_others_in():
    with rig(running=4) as made:
        gate = hold_first_step(made)
        crowd = made.submit(ONE, Options(n=200, max_tokens=3, ignore_eos=True))
        made.submit([RawPrompt([4, 4])], Options(max_tokens=1))
        seen = []
        made.backend.before_step = lambda spans: seen.append((len(made.scheduler.waiting), spans))
        gate.set()
        assert len(outcome(crowd)) == 200 and max(waiting for waiting, _ in seen) <= 4
        assert any(span.tokens == [4, 4] for _, spans in seen[:5] for span in spans)


def test_the_queue_counts_every_choice_that_is_not_running():
    with rig(queue=3, running=8) as made:
        gate = hold_first_step(made)
        scored = Options(n=6, prompt_logprobs=0, max_tokens=1)
        first = made.submit([RawPrompt([1, 2, 3])], scored)
        with pytest.raises(OverloadedError):
            made.submit(ONE, Options())
        with pytest.raises(RequestError, match="room for 11"):
            made.submit(ONE, Options(n=12))
        gate.set()
        assert len(outcome(first)) == 6


def test_a_step_has_a_bounded_number_of_logits():
    with rig(context=2000, budget=2000) as made:
        outcome(made.submit([RawPrompt([1, 2] * 400)], Options(prompt_logprobs=0, max_tokens=0)))
        assert sum(made.backend.logit_rows) == 800 and max(made.backend.logit_rows) <= 129


def banned_run(count, **fields):
    with rig(context=2000, page_tokens=32) as made:
        # The fake's own logits cost as much as the sequence is long.
        made.backend.forward = lambda spans: FakeOutput([[0] * len(PIECES)] * sum(span.wanted for span in spans))
        made.backend.copy_page = lambda source, target, kind: None
        options = Options(max_tokens=count, seed=1, **fields)
        return outcome(made.submit(ONE, options))[0]


def test_a_ban_that_could_always_begin_is_linear():
    assert growth(lambda count: banned_run(count, allowed_token_ids=[1], banned_strings=["ad"]), 40) < 5.5


@pytest.mark.parametrize(
    "fields",
    [{"allowed_token_ids": [1, 2, 3]}, {"output_format": OutputFormat("regex", "[abc]{999}")}],
    ids=["free", "under a grammar"],
)
def test_a_rewind_does_not_go_over_the_whole_answer_again(fields, monkeypatch):
    accepted = []
    monkeypatch.setattr(
        Guide, "accept", lambda self, token, real=Guide.accept: accepted.append(token) or real(self, token)
    )
    banned_run(400, banned_strings=["ab", "ca"], **fields)
    assert 500 < len(accepted) < 4000


def test_a_stop_is_seen_while_a_ban_could_begin():
    with rig() as made:
        options = Options(allowed_token_ids=[1], banned_strings=["ad"], stop=["aa"], max_tokens=90)
        assert outcome(made.submit(ONE, options))[0]["end"] == ("stop", "aa", 2)
        assert len(made.backend.steps) <= 10


def test_a_ban_reaches_back_past_a_token_that_another_ban_took_away():
    """After a, b is banned for what it forces and c for itself, so a has to go too."""
    fields = {"banned_strings": ["ac", "bb"], "logit_bias": {"1": 60, "5": -60, "2": 30}, "seed": 1}
    with rig() as made:
        options = Options(output_format=OutputFormat("regex", "a(bb|c)|d"), **fields)
        assert outcome(made.submit(ONE, options))[0]["text"] == "d"


def test_forced_answers_take_turns_with_steps():
    with rig(context=2000, running=32) as made:
        gate = hold_first_step(made)
        made.submit(ONE, ENDLESS)
        crowd = made.submit(ONE, Options(n=20, output_format=OutputFormat("regex", "d{1100}")))
        generated = []
        made.backend.before_step = lambda spans: generated.append(made.engine.stats.generated_tokens)
        gate.set()
        assert len(outcome(crowd)) == 20 and max(np.diff([0, *generated])) < 1200


def test_a_load_that_fails_gives_the_others_their_budget_back(monkeypatch):
    ledger = MemoryLedger()
    monkeypatch.setattr("tokenloom.backends.machine.free_memory", lambda mapped: 10 << 30)
    ledger.open("first", 0)
    before = ledger.cache_budget
    account = ledger.open("second", 8 << 30)
    monkeypatch.setattr(
        "tokenloom.backends.machine.free_memory", lambda mapped: 2 << 30
    )  # its error still holds the weights
    account.close()
    assert ledger.cache_budget == pytest.approx(before, abs=2)


def test_bans_with_no_way_on_end_with_an_error(monkeypatch):
    monkeypatch.setattr("tokenloom.engine.token_generator._REWINDS_AT_THE_START", 2)
    with rig() as made, pytest.raises(RequestError, match="banned_strings"):
        options = Options(output_format=OutputFormat("regex", "[abc]dd"), banned_strings=["ad", "bd", "cd"])
        outcome(made.submit(ONE, options))


class Remembers:
    """Its state is all that it has seen, so a wrong replay shows."""

    calls = 0

    def __init__(self):
        self.seen = []

    def __call__(self, tokens, logits):
        Remembers.calls += 1
        assert self.seen == list(range(1, len(tokens)))
        self.seen.append(len(tokens))


class CannotBeCopied(Remembers):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class KeepsAClosure:
    def __init__(self):
        inner = Remembers()
        self.step = lambda tokens, logits: inner(tokens, logits)

    def __call__(self, tokens, logits):
        self.step(tokens, logits)


def stateless(tokens, logits):
    Remembers.calls += 1


@pytest.mark.parametrize(
    ("processor", "is_linear"), [(stateless, True), (Remembers, True), (CannotBeCopied, False), (KeepsAClosure, False)]
)
def test_processors_are_replayed_only_as_far_as_their_state_needs(processor, is_linear):
    bans = {"allowed_token_ids": [1, 2, 3], "banned_strings": ["ab", "ca"], "max_tokens": 90, "seed": 1}
    Remembers.calls = 0
    with rig(speculation=True) as made:
        expected = outcome(made.submit(ONE, Options(**bans)))
        assert outcome(made.submit(ONE, Options(**bans, logits_processors=[ProcessorCall(processor)]))) == expected
    assert (Remembers.calls < 5 * 90) == is_linear


def test_a_hung_processor_shows_as_a_stall_and_its_request_can_still_be_ended():
    released = threading.Event()
    with rig(watchdog=0.05) as made:
        assert not made.engine.is_stalled
        stream = made.submit(ONE, Options(logits_processors=[ProcessorCall(lambda tokens, logits: released.wait())]))
        eventually(lambda: made.engine.is_stalled)
        with pytest.raises(EngineError, match="stalled"):
            made.submit(ONE, Options())
        assert not made.engine.stop(0)
        with pytest.raises(EngineError, match="shutting down"):
            outcome(stream)
        released.set()


def test_pages_that_are_freed_go_back_to_the_system():
    with rig(idle=2) as made:
        outcome(made.submit(ONE, ENDLESS))
        eventually(lambda: len(made.backend.cache) == made.account.cache_bytes == 2)


def test_two_models_share_one_budget_and_neither_starves():
    ledger = MemoryLedger()
    many = Options(max_tokens=80, ignore_eos=True, seed=1, n=3)
    with rig() as alone:
        expected = outcome(alone.submit(ONE, many))
    with rig(ledger=ledger) as first, rig(ledger=ledger) as second:
        ledger.cache_budget = 24  # pages, of which one answer takes 21
        held = []
        for made in (first, second):
            made.backend.before_step = lambda spans: held.append(len(first.backend.cache) + len(second.backend.cache))
        assert outcome(first.submit(ONE, many)) == expected  # it leaves all the memory in its prefix cache
        assert outcome(second.submit(ONE, many)) == expected
        streams = [made.submit(ONE, many) for made in (first, second)]
        assert [outcome(stream) for stream in streams] == [expected] * 2
        assert 21 <= max(held) <= 24


def test_a_request_that_can_never_get_its_memory_is_told_so():
    with rig() as made:
        made.account.ledger.cache_budget = 5  # as if another model's weights had come
        with pytest.raises(OverloadedError, match="too little memory"):
            outcome(made.submit([RawPrompt([1] * 40)], Options()))
        assert outcome(made.submit(ONE, Options(max_tokens=10, ignore_eos=True)))[0]["end"][2] == 10
