"""The Python API and `tokenloom chat`."""

import subprocess

import pydantic
import pytest

from support import models
from support.client import CAT, DOG, LAMP, user
from support.server import COMMAND
from tokenloom import LLM, TokenloomError


@pytest.fixture(scope="module")
def llm():
    with LLM(models.SMALL, max_model_len=512, max_choices=2) as loaded:
        yield loaded


def test_a_batch_equals_its_members_and_a_stream(llm):
    prompts, options = (
        ["What is a pear?", user("Write a poem."), "What is 2 + 2?"],
        {"seed": 1, "max_tokens": 8, "top_k": 3},
    )
    batch = [answer.text for answer in llm.chat(prompts, **options)]
    assert (
        batch
        == [llm.chat(prompt, **options).text for prompt in prompts]
        == ["".join(llm.stream(p, **options)) for p in prompts]
    )
    assert len(set(batch)) == 3


def test_a_pydantic_class_tools_and_a_plain_callable(llm):
    class Lamp(pydantic.BaseModel):
        on: bool

    def dogs(tokens, logits):
        logits[DOG] = 1000

    assert isinstance(llm.chat("Is it on?", Lamp).parsed, Lamp)
    assert (
        llm.chat("On.", tools=[LAMP], tool_choice="required", parallel_tool_calls=False).tool_calls[0].name
        == "set_lamp"
    )
    assert llm.complete("A", logits_processors=[dogs], max_tokens=2).text == " dog dog"


def test_scores(llm):
    usual, odd = llm.score(["The capital of France is Paris", "The capital of France is cat"])
    assert usual[0].logprob is None and odd[-1].id == CAT and usual[-1].logprob > odd[-1].logprob + 3


def test_mistakes_are_named(llm):
    with pytest.raises(TokenloomError, match="temprature"):
        llm.complete("A", temprature=1)
    with pytest.raises(TokenloomError, match="thread"):
        LLM(models.SMALL, thread=1)


def test_chat_in_the_terminal():
    command = [*COMMAND, "chat", models.SMALL, "--temp", "0", "-n", "9"]
    assert (
        "Paris"
        in subprocess.run(
            command, input="What is the capital of France?\n", capture_output=True, text=True, check=True
        ).stdout
    )


def test_a_failing_prompt_is_named_or_gets_its_own_error(instant):
    def fails_on_cats(tokens, logits):
        if CAT in tokens:
            raise ValueError("a cat")

    prompts = ["One", "word " * 600, "Two", None, "A cat", "Three", "\ud800", b"x", {"prompt": "x"}]
    options = {"seed": 1, "max_tokens": 4, "logits_processors": [fails_on_cats]}
    with LLM(instant, max_model_len=512) as llm:
        for ask in (llm.chat, llm.complete):
            with pytest.raises(TokenloomError, match=r"^prompt 1 .*too long"):
                ask(prompts[:3], **options)
            answers = ask(prompts, return_errors=True, **options)
            assert [index for index, each in enumerate(answers) if each.finish_reason == "error"] == [1, 3, 4, 6, 7, 8]
            assert "too long" in str(answers[1].error) and "a cat" in str(answers[4].error)
            alone = ask(["One", "Two", "Three"], **options)
            assert [each.text for each in answers if each.error is None] == [each.text for each in alone]
