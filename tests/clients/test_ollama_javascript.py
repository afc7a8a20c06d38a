"""Ollama's own client for JavaScript. `make test-extras` installs it."""

import json
import subprocess
from pathlib import Path

import pytest

from support.server import ROOT

pytestmark = pytest.mark.extras
LIBRARY = ROOT / "build/javascript/node_modules/ollama/dist/index.mjs"


def test_the_client_lists_chats_thinks_calls_and_hangs_up(thinker):
    script = Path(__file__).with_name("ollama_client.mjs")
    got = json.loads(subprocess.check_output(["node", script, LIBRARY, thinker.url, thinker.key], timeout=120))
    assert got["model"] == got["ps"]["models"][0]["name"] == thinker.model and "thinking" in got["show"]["capabilities"]
    assert got["pull"] == [{"status": "success"}] and got["version"]["version"].count(".") == 2
    assert "Paris" in got["whole"]["message"]["content"] == "".join(p["message"]["content"] for p in got["streamed"])
    assert got["thought"]["message"]["thinking"] and got["thought"]["done_reason"] == "length"
    (call,) = [call for part in got["called"] for call in part["message"].get("tool_calls", ())]
    assert list(call["function"]["arguments"]) == list(json.loads(got["shaped"]["response"])) == ["on"]
    assert "".join(entry["token"] for entry in got["shaped"]["logprobs"]) == got["shaped"]["response"]
    assert got["refused"][0] == 400 and "/v1/embeddings" in got["refused"][1]
    thinker.wait_running(0)
    assert thinker.metric("request_cancellations_total") >= 1
