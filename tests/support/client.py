"""A client for a running server, which folds streamed and unstreamed answers into one shape."""

import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx
import jsonschema
import openai

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
CONTEXT = 2048
# Token ids of the SmolLM2 vocabulary. A bias of +100 makes the output known in advance.
VOCAB, EOS, CAT, DOG, GREEN, BYTE_F0, NEWLINE, SPACE, TAB = 49152, 2, 2644, 2767, 2654, 187, 198, 216, 197

NO_EOS = {str(EOS): -100}


def force(*tokens):
    return {str(token): 100 for token in tokens}


def user(text):
    return [{"role": "user", "content": text}]


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": True, "schema": schema}}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


def named(name):
    return {"type": "function", "function": {"name": name}}


FLAG = record(ok={"type": "boolean"})
LAMP = tool("set_lamp", record(on={"type": "boolean"}))
PING = tool("ping", record())


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def valid(text, schema):
    value = strict_json(text)
    jsonschema.validate(value, schema)
    return value


def same(got, expected):
    assert got == expected, f"got {got!r}, expected {expected!r}"


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


@dataclass
class Choice:
    """One choice, the same whether it was streamed or not."""

    text: str = ""
    reasoning: str = ""
    finish: str | None = None
    entries: list = field(default_factory=list)  # chat logprobs
    columns: dict = field(default_factory=dict)  # completions logprobs
    calls: dict = field(default_factory=dict)
    usage: dict | None = None
    prompt_logprobs: list | None = None

    def add(self, part):
        message = part.get("message") or part.get("delta") or {}
        self.text += part.get("text") or message.get("content") or ""
        self.reasoning += message.get("reasoning_content") or ""
        self.prompt_logprobs = part.get("prompt_logprobs") or self.prompt_logprobs
        self.finish = part.get("finish_reason") or self.finish
        logprobs = part.get("logprobs") or {}
        self.entries += logprobs.get("content") or []
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
            self.columns.setdefault(name, []).extend(logprobs.get(name) or [])
        for position, call in enumerate(message.get("tool_calls") or []):
            merged = self.calls.setdefault(call.get("index", position), {"id": "", "name": "", "arguments": ""})
            merged["id"] += call.get("id") or ""
            for name in ("name", "arguments"):
                merged[name] += (call.get("function") or {}).get(name) or ""


class Client:
    def __init__(self, port, key):
        self.port, self.key = port, key
        self.url = f"http://127.0.0.1:{port}"
        headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.model = next((card["id"] for card in self.http.get("/v1/models").json()["data"]), None)

    def sdk(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, timeout=120)

    def prompt_tokens(self, messages, **fields):
        return self.one(CHAT, messages=messages, max_tokens=1, **fields).usage["prompt_tokens"]

    def metric(self, name):
        return float(re.search(rf"^\w+:{name}\S* (\S+)", self.http.get("/metrics").text, re.MULTILINE)[1])

    def body(self, route, **fields):
        """Greedy and short unless the check says otherwise; `...` leaves a field out."""
        prompt = {"messages": user("Name a colour.")} if route == CHAT else {"prompt": "Name a colour."}
        body = {"model": self.model, "temperature": 0, "max_tokens": 48, **prompt, **fields}
        return {name: value for name, value in body.items() if value is not ...}

    def post(self, route, **fields):
        content = json.dumps(self.body(route, **fields))
        return self.http.post(route, content=content, headers={"Content-Type": "application/json"})

    def chunks(self, route, **fields):
        response = self.post(route, **fields)
        assert response.status_code == 200, f"HTTP {response.status_code}: {response.text[:160]}"
        text = response.content.decode()
        if not fields.get("stream"):
            return [strict_json(text)]
        events = [line[5:].strip() for line in text.split("\n") if line.startswith("data:")]
        same(events[-1:], ["[DONE]"])
        return [strict_json(event) for event in events[:-1]]

    def choices(self, route, **fields):
        merged, usage = {}, None
        for chunk in self.chunks(route, **fields):
            assert "error" not in chunk, chunk["error"]
            usage = chunk.get("usage") or usage
            for part in chunk["choices"]:
                merged.setdefault(part["index"], Choice()).add(
                    {"prompt_logprobs": chunk.get("prompt_logprobs"), **part}
                )
        same(sorted(merged), list(range(len(merged))))
        for choice in merged.values():
            choice.usage = usage
        return [merged[index] for index in sorted(merged)]

    def one(self, route, **fields):
        (choice,) = self.choices(route, **fields)
        return choice

    def both(self, route, **fields):
        return self.one(route, **fields), self.one(route, stream=True, **fields)

    def refused(self, route, **fields):
        response = self.post(route, **fields)
        assert response.status_code == 400, f"HTTP {response.status_code}, expected 400: {response.text[:120]}"
        self.alive()
        return response.json()["error"]

    def alive(self):
        same(self.one(TEXT, logit_bias=force(CAT), max_tokens=1).text, " cat")

    def open_socket(self, route, **fields):
        content = json.dumps(self.body(route, **fields)).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        head = (
            f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1:{self.port}\r\nAuthorization: Bearer {self.key}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        connection.sendall(head.encode() + content)
        return connection

    def wait_running(self, count, seconds=20):
        deadline = time.monotonic() + seconds
        while (running := self.metric("num_requests_running")) != count:
            assert time.monotonic() < deadline, f"{running} requests running after {seconds} s, expected {count}"
            time.sleep(0.02)
