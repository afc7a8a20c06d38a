"""The scheduler, the pages and the step loop, over a fake backend."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.fake import CONTEXT, cache_layout, hold_first_step, outcome, rig
from support.slow import slow_except
from support.waiting import eventually
from tokenloom.cache_layout import PageKind
from tokenloom.errors import EngineError, OverloadedError
from tokenloom.events import Finish
from tokenloom.options import Options, OutputFormat
from tokenloom.serving.inputs import RawPrompt

STEMS = [[], [1, 2, 3] * 3, [1, 2, 3] * 12, [4, 4, 1, 2] * 5]
prompts = st.builds(
    lambda stem, rest: RawPrompt(stem + rest),
    st.sampled_from(STEMS),
    st.lists(st.integers(1, 4), min_size=1, max_size=9),
)
options = st.builds(
    Options,
    seed=st.integers(0, 2),
    temperature=st.sampled_from([0, 1]),
    max_tokens=st.integers(0, 70),
    n=st.integers(1, 3),
    logprobs=st.sampled_from([None, 0, 2]),
    echo=st.booleans(),
    stop=st.sampled_from([(), ("dd",)]),
    banned_strings=st.sampled_from([(), (), ("bca", "aa")]),
    mirostat=st.sampled_from([0, 0, 2]),
    prediction=st.sampled_from([None, "bcabcabca"]),
    priority=st.integers(0, 1),
    output_format=st.sampled_from([None, None, OutputFormat("regex", "abcdabcd([a-d]{3}ddaddadd){2}")]),
)
requests = st.tuples(st.lists(prompts, min_size=1, max_size=2), options, st.sampled_from(["ann", "bob"]))


KINDS = {"full": {}, "window": {"window": 7}, "state": {"states": 1}, "all": {"window": 18, "states": 1}}


def watch_pages(made):
    """Checks before every step that the books balance, and that nothing shared is written."""

    def check(spans):
        cache, tables = made.scheduler.cache, [sequence.table for sequence in made.scheduler.running]
        for kind, held, written in (
            (PageKind.FULL, [page for table in tables for page in table.pages], lambda span: span.pages),
            (PageKind.WINDOW, [page for table in tables for page in table.window], lambda span: span.window_pages),
        ):
            holders = Counter(page.id for page in held)
            assert all(page.users == holders[page.id] for page in held) and cache.pools[kind].num_used == len(holders)
            for span in spans:
                first, end = (
                    span.start // cache.layout.page_tokens,
                    cache.layout.pages_for(span.start + len(span.tokens)),
                )
                assert all(holders[page] == 1 for page in written(span)[first:end])
        states = [each.state for table in tables for each in (table, *table.pending) if each.state is not None]
        assert len(states) == len(set(states)) == cache.pools[PageKind.STATE].num_used
        assert sum(pool.num_taken * pool.page_bytes for pool in cache.pools.values()) <= cache.pools.max_bytes

    made.backend.before_step = check


@pytest.mark.parametrize("kinds", slow_except(KINDS, "all"))
@settings(max_examples=20)
@given(
    requests=st.lists(requests, min_size=1, max_size=6),
    page_tokens=st.sampled_from([1, 4, 16, CONTEXT]),
    spare=st.sampled_from([0, 1, 8, 300]),
    idle=st.sampled_from([0, 3, 1000]),
    running=st.integers(1, 6),
    budget=st.sampled_from([1, 5, 32, 1000]),
    speculation=st.booleans(),
    draft=st.sampled_from([None, None, 0.0, 0.3, "mtp"]),
    uses_disk=st.booleans(),
    rollback=st.sampled_from([True, True, True, False]),
    is_short_of_bytes=st.booleans(),
    hang_ups=st.sets(st.integers(0, 5), max_size=2),
)
def test_any_load_gives_the_outputs_of_running_alone(
    kinds,
    requests,
    page_tokens,
    spare,
    idle,
    running,
    budget,
    speculation,
    draft,
    uses_disk,
    rollback,
    is_short_of_bytes,
    hang_ups,
    tmp_path_factory,
):
    expected = []
    for request in requests:
        with rig(idle=0, running=1, **KINDS[kinds]) as alone:
            expected.append(outcome(alone.submit(*request)))
    rollback = rollback or kinds != "full"
    if not rollback:  # such a backend holds each sequence whole
        page_tokens = CONTEXT
        draft, uses_disk = None, False
        budget = max(budget, 32)  # and starts again after every banned string, which would take many steps
    cache = {"page_tokens": page_tokens, "states": 0, "state_bytes": 5} | KINDS[kinds]
    least = cache_layout(**cache)
    spare_pages = 300 if is_short_of_bytes else spare  # either the ids of each kind run out, or the bytes of all
    cache["pages"] = CONTEXT // page_tokens + spare_pages
    cache["window_pages"] = least.window_pages_for(CONTEXT) + spare_pages
    cache["states"] *= 1 + spare_pages
    with rig(
        **cache,
        cache_budget=least.bytes_for(CONTEXT) + spare if is_short_of_bytes else None,
        idle=idle,
        running=running,
        budget=budget,
        speculation=speculation,
        rollback=rollback,
        draft=draft,
        disk=tmp_path_factory.mktemp("pages") if uses_disk else None,
    ) as made:
        watch_pages(made)
        gate = hold_first_step(made)
        streams = [made.submit(*request) for request in requests]
        gate.set()
        for index, stream in enumerate(streams):
            if index in hang_ups:
                stream.close()
            else:
                assert outcome(stream) == expected[index]
        assert outcome(made.submit(*requests[0])) == expected[0]  # now from the cache
        eventually(lambda: made.engine.is_idle)
    assert made.engine.failure is None
    assert not made.scheduler.running and not made.scheduler.waiting
    for scheduler in (made.scheduler, getattr(made, "draft_scheduler", made.scheduler)):
        scheduler.cache.store.evict_all()
        assert not any(pool.num_used or pool.num_taken for pool in scheduler.cache.pools.values())


def test_a_full_cache_preempts_and_drafts_are_used():
    with rig(pages=CONTEXT // 4, speculation=True) as made:
        answers = outcome(
            made.submit(
                [RawPrompt([1]), RawPrompt([2]), RawPrompt([3])], Options(max_tokens=80, ignore_eos=True, seed=1)
            )
        )
        assert [answer["end"] for answer in answers.values()] == [("length", None, 80)] * 3
        assert made.engine.stats.preemptions > 0 and made.engine.stats.accepted_tokens > 0


def test_requests_that_arrive_together_compute_a_common_prefix_once():
    with rig(budget=24) as made:
        gate = hold_first_step(made)
        streams = [made.submit([RawPrompt([1, 2] * 40 + [n])], Options(max_tokens=1, n=2)) for n in (3, 4, 5)]
        gate.set()
        for stream in streams:
            outcome(stream)
        assert sum(made.backend.steps) <= 1 + 80 + 6 * 9
        assert max(made.backend.steps) <= 24


@pytest.mark.parametrize(("owner", "salt", "cached"), [("ann", None, 29), ("bob", None, 0), ("ann", "pepper", 0)])
def test_a_prefix_is_shared_only_under_one_key_and_salt(owner, salt, cached):
    with rig() as made:
        outcome(made.submit([RawPrompt([1, 2] * 15)], Options(max_tokens=1), "ann"))
        stream = made.submit([RawPrompt([1, 2] * 15)], Options(max_tokens=1, cache_salt=salt), owner)
        assert [e.usage.cached_tokens for batch in stream for e in batch if isinstance(e, Finish)] == [cached]


def test_a_switch_lets_keys_share_a_prefix():
    with rig(share_prefix_cache=True) as made:
        outcome(made.submit([RawPrompt([1, 2] * 15)], Options(max_tokens=1), "ann"))
        *_, (*_, finish) = made.submit([RawPrompt([1, 2] * 15)], Options(max_tokens=1), "bob")
        assert finish.usage.cached_tokens == 29


def test_forced_text_takes_one_step():
    with rig() as made:
        shape = OutputFormat("regex", "(a|b)" + "d" * 30 + "(a|b)")
        answer = outcome(made.submit([RawPrompt([1])], Options(output_format=shape, logprobs=0)))[0]
        assert len(answer["text"]) == 32 and all(logprob is not None for _, _, logprob, _ in answer["tokens"])
        assert len(made.backend.steps) <= 4


@pytest.mark.parametrize(("owner", "priority"), [("bob", 0), ("ann", -1)])
def test_a_crowd_does_not_starve_another_key_or_a_higher_priority(owner, priority):
    with rig(running=4) as made:
        late = []

        def arrive(spans):
            if len(made.backend.steps) == 3:
                late.append(made.submit([RawPrompt([4, 4])], Options(max_tokens=1, priority=priority), owner))
            if any(span.tokens == [4, 4] for span in spans):
                late.append(len(made.backend.steps))

        made.backend.before_step = arrive
        outcome(made.submit([RawPrompt([1])], Options(max_tokens=60, ignore_eos=True, n=20), "ann"))
        assert late[1] == 4


def test_a_reader_that_stalls_pauses_only_its_own_request():
    with rig(running=200, pages=6000) as made:
        many = Options(max_tokens=90, ignore_eos=True, n=150, allowed_token_ids=[1, 2])
        stalled = made.submit([RawPrompt([1])], many)
        for _ in range(2):
            assert outcome(made.submit([RawPrompt([2])], Options(max_tokens=90, ignore_eos=True)))[0]["end"][2] == 90
        assert made.engine.stats.generated_tokens < 5000
        assert [choice["end"][2] for choice in outcome(stalled).values()] == [90] * 150


def test_a_full_queue_refuses_at_once():
    with rig(queue=3) as made:
        gate = hold_first_step(made)
        waiting = made.submit([RawPrompt([1])], Options(n=3, max_tokens=1))
        with pytest.raises(OverloadedError):
            made.submit([RawPrompt([1])], Options())
        gate.set()
        assert len(outcome(waiting)) == 3


def test_a_dead_engine_fails_every_request_and_says_so():
    with rig() as made:
        made.backend.before_step = lambda spans: 1 / 0
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            outcome(made.submit([RawPrompt([1])], Options()))
        assert "ZeroDivisionError" in made.engine.failure
        eventually(lambda: made.backend.closed and not made.account.ledger.accounts)
        with pytest.raises(EngineError):
            made.submit([RawPrompt([1])], Options())


@given(banned=st.lists(st.text("abcd", min_size=2, max_size=4), min_size=1, max_size=4), seed=st.integers(0, 99))
def test_banned_strings_never_appear_under_any_tokenization(banned, seed):
    with rig(speculation=True) as made:
        asked = Options(banned_strings=banned, seed=seed, max_tokens=40, temperature=2, min_tokens=10)
        text = outcome(made.submit([RawPrompt([1])], asked))[0]["text"]
    assert len(text) >= 10
    for end in range(1, len(text) + 1):
        if text[:end].endswith(tuple(banned)):  # it may stand only where every letter would have completed one
            assert all((text[: end - 1] + letter).endswith(tuple(banned)) for letter in "abcd"), text
