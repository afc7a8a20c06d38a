"""The real SmolVLM: against transformers, and behind the real server with the real SDKs."""

import anthropic
import numpy as np
import pytest

from support import models
from support.client import CHAT, json_format, record, tool, user, valid
from support.pictures import blotches, disc, parts, sign
from support.protocols import MESSAGES, RESPONSES
from support.server import serving
from support.slow import slow_except
from support.vision import SMOLVLM
from support.waiting import eventually
from tokenloom import LLM
from tokenloom.models.locate import locate
from tokenloom.models.vision import build_vision
from tokenloom.models.vision.model import Size

COLOUR = "What colour is the circle?"
GREEDY = {"temperature": 0, "max_tokens": 10}


@pytest.fixture(scope="module")
def processor():
    import transformers

    return transformers.AutoProcessor.from_pretrained(locate(SMOLVLM))


@pytest.mark.parametrize("size", [(640, 480), (333, 1001), (3000, 2999), (7, 5), (4000, 1)])
def test_the_tiles_are_those_of_transformers(size, processor):
    image = blotches(*size)
    model, _ = build_vision(models.checkpoint(SMOLVLM), None)
    tiles = model.cut(image, model.layout(Size(*size), model.budgets["auto"]))
    expected = processor.image_processor([[image]], input_data_format="channels_last", return_tensors="np")
    got = np.stack(tiles).transpose(0, 3, 1, 2) / np.float32(127.5) - 1
    assert got.shape == expected["pixel_values"][0].shape and np.abs(got - expected["pixel_values"][0]).max() < 1e-6


@pytest.mark.extras
@pytest.mark.parametrize("quantization", ["none", "q8_0"])
def test_the_logits_are_those_of_transformers(quantization, processor):
    import torch

    image = sign("Hello").crop((0, 64, 512, 192))
    messages = user([{"type": "image", "image": image}, {"type": "text", "text": "What does it say?"}])
    options = {"temperature": 0, "max_tokens": 12, "logprobs": 20, "prompt_logprobs": 0, "ignore_eos": True}
    inputs = processor(
        [image], processor.apply_chat_template(messages, add_generation_prompt=True), return_tensors="pt"
    )
    reference = models.reference(SMOLVLM, "AutoModelForImageTextToText")
    with LLM(SMOLVLM, quantization=quantization) as llm:
        answer = llm.chat(messages, **options)
    tokens = [token.id for token in answer.prompt_tokens + answer.tokens]
    assert tokens[:-12] == inputs["input_ids"][0].tolist() and "Hello" in answer.text
    with torch.no_grad():
        logits = reference(torch.tensor([tokens]), pixel_values=inputs["pixel_values"]).logits[0, -13:-1]
    ids = np.array([[top.id for top in token.top] for token in answer.tokens])
    got = np.array([[top.logprob for top in token.top] for token in answer.tokens])
    expected = np.take_along_axis(models.log_softmax(logits.numpy()), ids, axis=1)
    if quantization == "none":
        assert np.abs(got - expected).max() < 0.02
    else:
        # Quantizing moves unlikely tokens far, so it is judged by the KL divergence over these twenty.
        assert models.mean_kl(expected, got) < 0.02


@pytest.fixture(scope="module")
def client():
    with serving(SMOLVLM) as running:
        yield running


def test_the_sdks_get_right_descriptions(client):
    strip = sign("HELLO").crop((0, 64, 512, 192))  # few tiles, at the usual detail
    question = "What word is written here?"
    chat = client.sdk().chat.completions.create(model="m", messages=user(parts(strip, question)), **GREEDY)
    assert "hello" in chat.choices[0].message.content.lower() and chat.usage.prompt_tokens > 5 * 64
    sdk = anthropic.Anthropic(base_url=client.url, api_key=client.key, max_retries=0)
    messages = user(parts(strip, question, route=MESSAGES))
    message = sdk.messages.create(model="m", messages=messages, max_tokens=10, extra_body={"temperature": 0})
    assert message.content[0].text == chat.choices[0].message.content
    assert sdk.messages.count_tokens(model="m", messages=messages).input_tokens == chat.usage.prompt_tokens
    for colour in ("red", "blue"):
        content = parts(disc(colour), COLOUR, route=RESPONSES, detail="low")
        response = client.sdk().responses.create(model="m", input=user(content), temperature=0, max_output_tokens=16)
        assert colour in response.output_text.lower() and response.usage.input_tokens < 2 * 64
    assert client.http.get("/props").json()["modalities"]["vision"]


@pytest.mark.parametrize("stream", slow_except([False, True], True))
def test_schemas_tools_and_logprobs_act_on_an_image(client, stream):
    schema = record(colour={"enum": ["red", "green", "blue"]})
    fields = {"messages": user(parts(disc("green"), COLOUR, detail="low")), "max_tokens": 40, "stream": stream}
    choice = client.one(CHAT, **fields, response_format=json_format(schema), logprobs=True, top_logprobs=2)
    assert valid(choice.text, schema) == {"colour": "green"}
    assert "".join(entry["token"] for entry in choice.entries) == choice.text
    choice = client.one(
        CHAT, **fields, tools=[tool("report", schema)], tool_choice="required", parallel_tool_calls=False
    )
    assert valid(choice.calls[0]["arguments"], schema)


def test_a_stored_response_keeps_its_images(client):
    sdk = client.sdk().responses
    content = parts(disc("blue"), "Say OK.", route=RESPONSES, detail="low")
    first = sdk.create(model="m", input=user(content), temperature=0, max_output_tokens=16)
    second = sdk.create(model="m", input=COLOUR, previous_response_id=first.id, temperature=0, max_output_tokens=16)
    assert "blue" in second.output_text.lower() and second.usage.input_tokens_details.cached_tokens > 64
    assert [each.to_dict() for each in sdk.input_items.list(first.id).data[0].content] == content


def test_streams_go_on_while_an_image_is_encoded_and_a_hang_up_ends_that(client):
    expected = client.one(CHAT, max_tokens=3, logprobs=True)
    before = client.metric("encoded_images")
    with client.http.stream(
        "POST", CHAT, json={"messages": user(parts(blotches(500, 500, 9), "Hm?")), "stream": True}
    ) as _:
        eventually(lambda: client.metric("num_requests_running") == 1)
        assert client.one(CHAT, max_tokens=3, logprobs=True).entries == expected.entries
    eventually(lambda: client.metric("num_requests_running") == 0)
    assert client.one(CHAT, messages=user(parts(blotches(seed=10), "Hm?", detail="low")), max_tokens=1).usage
    assert client.metric("encoded_images") == before + 1
