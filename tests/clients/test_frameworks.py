"""Agent frameworks and an evaluation harness, unchanged, against the running server."""

import asyncio

import openai
import pydantic
import pytest

from support import models
from support.client import user
from support.server import serving

pytestmark = pytest.mark.extras


class Lamp(pydantic.BaseModel):
    on: bool


def async_sdk(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA"])
def test_instructor(server, mode):
    import instructor

    client = instructor.from_openai(server.sdk(), mode=instructor.Mode[mode])
    assert isinstance(
        client.create(model="m", messages=user("The lamp is on."), response_model=Lamp, temperature=0, max_retries=1),
        Lamp,
    )


def test_langchain(server):
    from langchain_openai import ChatOpenAI, OpenAI

    settings = {"base_url": f"{server.url}/v1", "api_key": server.key, "model": "m", "temperature": 0, "max_tokens": 40}
    chat, question = ChatOpenAI(**settings), "What is the capital of France?"
    assert "Paris" in chat.invoke(question).content == "".join(chunk.content for chunk in chat.stream(question))
    assert "Paris" in ChatOpenAI(**settings, use_responses_api=True).invoke(question).text
    assert all(
        isinstance(chat.with_structured_output(Lamp, method=m).invoke("On."), Lamp)
        for m in ("json_schema", "function_calling")
    )
    assert "Paris" in OpenAI(**settings).invoke("The capital of France is")


@pytest.mark.parametrize("kind", ["OpenAIResponsesModel", "OpenAIChatModel"])
def test_pydantic_ai(server, kind):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as adapters
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(adapters, kind)("m", provider=OpenAIProvider(openai_client=async_sdk(server)))
    settings = {"temperature": 0, "max_tokens": 80, "parallel_tool_calls": False}

    async def run():
        typed = await Agent(model, output_type=Lamp, model_settings=settings).run("The lamp is on.")
        async with Agent(model, model_settings=settings).run_stream("What is the capital of France?") as stream:
            return typed.output, await stream.get_output()

    typed, text = asyncio.run(run())
    assert isinstance(typed, Lamp) and "Paris" in text


@pytest.mark.parametrize("kind", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_openai_agents_with_tools_and_an_output_type(server, kind):
    import agents

    calls = []

    @agents.function_tool
    def look_at_lamp() -> str:
        """Says whether the lamp is on."""
        calls.append(1)
        return "on"

    # A model this small would go on calling the tool, so its first token is nudged towards the answer.
    (brace,) = server.http.post("/tokenize", json={"prompt": '{"'}).json()["tokens"]
    settings = agents.ModelSettings(
        temperature=0, tool_choice="required", parallel_tool_calls=False, extra_body={"logit_bias": {brace: 30}}
    )
    agent = agents.Agent(
        "a",
        model=getattr(agents, kind)("m", async_sdk(server)),
        tools=[look_at_lamp],
        output_type=Lamp,
        model_settings=settings,
    )

    async def run():
        result = agents.Runner.run_streamed(agent, "Is the lamp on?")
        async for _ in result.stream_events():
            pass
        return result.final_output

    assert isinstance(asyncio.run(run()), Lamp) and calls == [1]


def test_lm_eval_scores_as_transformers_does(tokenizer):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    pairs, reference = (
        [("The capital of France is", " Paris"), ("One, two, three,", " seven, 🦊")],
        models.reference(models.SMALL),
    )
    with serving(models.SMALL, "--quantization", "none", key=None) as client:
        harness = LocalCompletionsAPI(
            base_url=f"{client.url}/v1/completions", model="m", tokenizer_backend="remote", batch_size=2
        )
        results = harness.loglikelihood(
            [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
        )
    for (context, rest), (score, is_greedy) in zip(pairs, results, strict=True):
        tokens, start = tokenizer.encode(context + rest), len(tokenizer.encode(context))
        rows = models.log_softmax(models.reference_logits(reference, tokens))[start - 1 : -1]
        assert score == pytest.approx(
            sum(row[token] for row, token in zip(rows, tokens[start:], strict=True)), abs=0.02
        )
        assert is_greedy == (rows.argmax(-1).tolist() == tokens[start:])
