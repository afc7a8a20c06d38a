"""What a model with sliding or recurrent layers reuses, and what that costs in memory, over the fake backend."""

from itertools import pairwise

import pytest

from support.fake import hold_first_step, outcome, rig
from tokenloom.cache_layout import CacheLayout, PageKind, PoolSize
from tokenloom.engine.checkpoints import CheckpointReason
from tokenloom.events import Finish
from tokenloom.options import Options, OutputFormat
from tokenloom.serving.inputs import RawPrompt

LARGE = 1 << 30  # bytes in a page, so that there are no checkpoints at regular intervals
KINDS = {"window": {"window": 12, "window_bytes": LARGE}, "state": {"states": 100, "state_bytes": LARGE}}
every_kind = pytest.mark.parametrize("kind", KINDS)
SHORT = Options(max_tokens=1)


def hybrid(kind, **settings):
    return rig(context=2000, cache_budget=1000 * LARGE, **KINDS[kind] | settings)


def cached(made, tokens, options=SHORT):
    events = [event for batch in made.submit([RawPrompt(tokens)], options) for event in batch]
    return next(event.usage.cached_tokens for event in events if isinstance(event, Finish))


def text(length, letter=1):
    return [letter, 2, 3] * (length // 3) + [4] * (length % 3)


@every_kind
def test_a_prompt_that_goes_on_from_an_answer_computes_only_what_is_new(kind):
    with hybrid(kind) as made:
        answer = outcome(made.submit([RawPrompt(text(60))], Options(max_tokens=30, logprobs=0, ignore_eos=True)))[0]
        assert cached(made, text(60) + [token[1] for token in answer["tokens"]] + [5, 5]) == 89


@every_kind
def test_a_prompt_that_goes_on_from_before_a_stop_string_reuses_the_answer(kind):
    forced = OutputFormat("regex", "(a|c){40}(b|c)(d|c)(b|c)")
    options = Options(
        output_format=forced, logit_bias={"1": 100, "2": 100, "4": 100}, banned_tokens=[5, 6, 7], stop=["bdb"]
    )
    with hybrid(kind) as made:
        assert outcome(made.submit([RawPrompt(text(60))], options))[0]["text"] == "a" * 40
        assert cached(made, text(60) + [1] * 40 + [5, 5]) == 100


@every_kind
def test_where_two_prompts_part_a_third_resumes(kind):
    with hybrid(kind) as made:
        assert [cached(made, text(100) + [ending] * 50) for ending in (5, 6, 7)] == [0, 0, 100]


@every_kind
def test_another_question_about_a_long_document_resumes_near_its_end(kind):
    with hybrid(kind) as made:
        assert [cached(made, text(1180) + [ending] * 20) for ending in (5, 6)] == [0, 1100]


@every_kind
def test_a_client_that_renders_the_template_itself_shares_its_system_prompt(kind):
    with hybrid(kind) as made:
        assert [cached(made, [*text(100), 0] + [ending] * 50) for ending in (5, 6)] == [0, 101]


def test_a_long_prompt_has_checkpoints_at_regular_intervals():
    with hybrid("state", state_bytes=4 * 1024 * 50) as made:
        assert made.backend.traits.cache.checkpoint_interval == 204
        assert [cached(made, text(700) + [ending] * 300) for ending in (5, 6)] == [0, 612]


@every_kind
@pytest.mark.parametrize("budget", [24, 45, 1000])
def test_siblings_and_prompts_that_arrive_together_compute_their_common_start_once(kind, budget):
    with hybrid(kind, budget=budget) as made:
        gate = hold_first_step(made)
        streams = [made.submit([RawPrompt(text(200) + [n] * 40)], Options(max_tokens=1, n=4)) for n in (5, 6, 7)]
        gate.set()
        for stream in streams:
            outcome(stream)
        assert sum(made.backend.steps) <= 1 + 200 + 3 * 40 + 9 * 6


@every_kind
def test_a_long_tool_loop_keeps_few_checkpoints_and_the_one_at_its_question(kind):
    with hybrid(kind) as made:
        reasons = iter([CheckpointReason.QUESTION] + [CheckpointReason.STEP] * 40)
        made.inputs._resume_points.find = lambda prompt, options: {len(prompt.tokens) - 20: next(reasons)}
        for step in range(40):
            cached(made, text(120) + [5] * 30 * step)
        pools = made.scheduler.cache.pools
        assert pools[PageKind.STATE].num_taken <= 5 and pools[PageKind.WINDOW].num_taken <= 5 * 4
        assert cached(made, text(120)[:100] + [6] * 30) == 100


def test_window_pages_are_freed_behind_the_window():
    with hybrid("window", budget=40) as made:
        outcome(made.submit([RawPrompt(text(300))], Options(max_tokens=300, ignore_eos=True)))
        assert made.scheduler.cache.pools[PageKind.WINDOW].num_resident <= (12 + 40) // 4 + 2


@every_kind
@pytest.mark.parametrize("banned", ["bab", "bbabb"], ids=["within the log", "beyond it"])
def test_a_banned_string_does_not_send_a_sequence_back_to_its_prompt(kind, banned):
    options = Options(max_tokens=400, seed=1, allowed_token_ids=[1, 2], banned_strings=[banned])
    with hybrid(kind) as made:
        starts = []
        made.backend.before_step = lambda spans: starts.append(spans[0].start)
        outcome(made.submit([RawPrompt(text(50))], options))
        setbacks = [before - after for before, after in pairwise(starts) if after <= before]
        assert len(setbacks) > 5 and max(setbacks) < 20


def test_a_preempted_sequence_goes_on_from_its_state():
    with hybrid("state", running=1) as made:
        urgent = []

        def interrupt(spans):
            if len(made.backend.steps) == 40:
                urgent.append(made.submit([RawPrompt([7, 7])], Options(max_tokens=1, priority=-1)))

        made.backend.before_step = interrupt
        outcome(made.submit([RawPrompt(text(100))], Options(max_tokens=80, ignore_eos=True)))
        assert made.engine.stats.preemptions == 1 and sum(made.backend.steps) == 100 + 79 + 2


def test_gemma_4_26b_needs_under_a_gibibyte_for_32_000_tokens():
    layout = CacheLayout(32, PoolSize(9999, 32 * 20 << 10), PoolSize(9999, 32 * 200 << 10), window=1024, max_rollback=8)
    assert layout.bytes_for(32_000) / 2**30 == pytest.approx(0.82, abs=0.01) and layout.checkpoint_interval > 32_000


@every_kind
def test_with_no_prefix_cache_siblings_still_share_their_prompt_and_nothing_is_kept(kind):
    with hybrid(kind, idle=0) as made:
        outcome(made.submit([RawPrompt(text(200))], Options(max_tokens=20, ignore_eos=True, n=4)))
        assert sum(made.backend.steps) <= 200 + 4 * (6 + 20)
        assert not any(pool.num_taken for pool in made.scheduler.cache.pools.values())


def test_the_prefix_caches_size_bounds_the_windows_that_are_kept():
    with hybrid("window", window=400, idle=50) as made:
        for letter in (1, 4, 5, 6):
            cached(made, text(150, letter))
        assert 0 < made.scheduler.cache.pools[PageKind.WINDOW].num_taken <= 50
