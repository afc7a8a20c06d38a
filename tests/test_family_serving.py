"""All that the engine does for Llama, on each family: prefix reuse, batching, drafts, bans, and the same bits."""

from contextlib import closing

import pytest

from support import models
from support.client import VOCAB
from support.fake import outcome
from support.families import FAMILIES, store_as_mxfp4
from support.slow import slow_except
from tokenloom.chat.messages import read_messages
from tokenloom.engine.token_list import common_length
from tokenloom.events import Finish
from tokenloom.options import Body, Options, OutputFormat
from tokenloom.serving.inputs import Conversation, RawPrompt
from tokenloom.serving.loading import open_loader
from tokenloom.serving.settings import EngineSettings

SYSTEM = {"role": "system", "content": models.PROSE[:500]}
THINKING = models.chat_template("qwen3_5_think")  # it opens a thought, and drops that from the next turn's prompt
WORDS = [260, 282, 284, 288]  # few, so that the answer repeats itself and n-grams get drafted
EACH_KIND = ("qwen3.5", "gemma4 e2b", "lfm3", "nemotron moe", "glm")  # of cache, and of recurrence
PLAIN = Options(seed=1, max_tokens=40, logprobs=2, ignore_eos=True, allowed_token_ids=WORDS, temperature=0.3)


@pytest.fixture(scope="module", params=slow_except(FAMILIES, *EACH_KIND))
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    config = FAMILIES[request.param] | {"vocab_size": VOCAB}
    models.save_tiny(folder, **config | ({"vocab_size_per_layer_input": VOCAB} if "e2b" in request.param else {}))
    if "mxfp4" in request.param:
        store_as_mxfp4(folder)
    return folder


def load(folder, **settings):
    return closing(open_loader(EngineSettings(model=str(folder), **{"threads": 1} | settings)).load())


def user(text):
    return {"role": "user", "content": text}


def conversation(*messages):
    return Conversation(read_messages(Body({"messages": list(messages)})))


def submit(model, messages, options):
    return model.engine.submit(model.prepare([conversation(*messages)], options).request)


def ask(model, *messages):
    """The answer's text, all the tokens that are in the cache afterwards, and how many of them were reused."""
    events = [event for batch in submit(model, messages, PLAIN) for event in batch]
    text = "".join(event.text for event in events if not isinstance(event, Finish))
    answer = [token.id for event in events for token in event.tokens]
    return text, model.prompts.build(conversation(*messages), PLAIN).tokens + answer, events[-1].usage.cached_tokens


@pytest.mark.parametrize("template", [None, THINKING], ids=["plain", "drops thinking"])
def test_a_second_turn_and_a_second_conversation_reuse_what_they_share(folder, template):
    with load(folder, chat_template=template) as model:
        question = user(models.PROSE[500:900])
        text, first, _ = ask(model, SYSTEM, question)
        reply = {"role": "assistant", "content": "Yes." if template else text, "reasoning_content": text}
        for messages in ((SYSTEM, question, reply, user("And then?")), (SYSTEM, user("What is a comet?"))):
            _, second, cached = ask(model, *messages)
            assert cached >= 0.9 * common_length(first, second) > 90


def test_the_bits_are_the_same_cold_and_warm_alone_and_in_a_batch_with_drafts_or_not(folder):
    changes = [
        {},
        {"n": 3, "temperature": 1.0},
        {"banned_strings": (" the the", " of and", " to to to to to to to to to to to")},
        {
            "output_format": OutputFormat("regex", "( the| of){5} is a block of code, and( the| of){9}"),
            "allowed_token_ids": (),
        },
        {"prompt_logprobs": 0, "max_tokens": 3},
    ]
    requests = [
        ((SYSTEM, user(models.PROSE[900 : 950 + 40 * index])), PLAIN.model_copy(update=change))
        for index, change in enumerate(changes)
    ]
    with load(folder, speculation=False, prefix_cache_tokens=0) as cold:
        expected = [outcome(submit(cold, *request)) for request in requests]
        assert cold.engine.stats.draft_tokens == 0 and cold.engine.stats.forced_tokens > 0
    # The cache has room for little more than the longest request, so they have to preempt each other.
    for settings in ({"threads": 2}, {"kv_cache_tokens": 320}):
        with load(folder, **settings) as model:
            model.engine._cost_model.min_accept_prob = lambda rows: 0.02  # whatever this machine's speed
            for _ in range(2):
                streams = [submit(model, *request) for request in requests]
                assert [outcome(stream) for stream in streams] == expected
            stats = model.engine.stats
            assert 0 < stats.accepted_tokens < stats.draft_tokens and stats.cached_tokens > 500
            assert (stats.preemptions > 0) == ("kv_cache_tokens" in settings)


def test_the_bits_are_the_same_from_disk_and_with_a_draft_model(folder, tmp_path):
    """The draft is the same model with more bits, so it has the same kinds of cache and is mostly right."""
    options = PLAIN.model_copy(update={"temperature": 1.0})
    with load(folder, prefix_cache_dir=str(tmp_path), quantization="q4_0") as model:
        expected = outcome(submit(model, [SYSTEM, user("Hi")], options))
    with load(folder, prefix_cache_dir=str(tmp_path), quantization="q4_0", draft_model=str(folder)) as model:
        models.always_draft(model.engine)
        assert outcome(submit(model, [SYSTEM, user("Hi")], options)) == expected
        assert model.engine.stats.cached_tokens >= 96 and model.engine._drafter.num_right > 15


def with_a_large_state(folder):
    """As in a real model, checkpoints at regular intervals are then too far apart to help."""
    models.save_tiny(folder, **FAMILIES["qwen3.5"] | {"vocab_size": VOCAB, "linear_key_head_dim": 256})
    return load(folder)


def test_an_answer_whose_last_spaces_are_trimmed_is_reused(tmp_path):
    shape = OutputFormat("regex", "( the| of){30}(\\n|\\t)")
    with with_a_large_state(tmp_path) as model:
        options = Options(seed=1, logprobs=0, output_format=shape)
        (answer,) = outcome(submit(model, [user("Hi")], options)).values()
        *words, _space, _end = (token[1] for token in answer["tokens"])
        assert answer["text"][-1].isspace()
        prompt = model.prompts.build(conversation(user("Hi")), options).tokens
        going_on = RawPrompt([*prompt, *words, 2, 1])
        *_, (*_, finish) = model.engine.submit(model.prepare([going_on], Options(max_tokens=1)).request)
        assert finish.usage.cached_tokens == len(going_on.content) - 2


@pytest.mark.parametrize("instead", [[], [{"role": "assistant", "content": "Yes."}]], ids=["question", "turn"])
def test_a_prompt_that_replaces_the_last_message_reuses_those_before_it(instead, tmp_path):
    with with_a_large_state(tmp_path) as model:
        document = user(models.PROSE[:500])
        _, first, _ = ask(model, document, user(models.PROSE[500:900]))
        _, second, cached = ask(model, document, *instead, user("What is a comet?"))
        assert cached >= 0.9 * common_length(first, second) > 90
