"""A streaming client that notes when each piece of an answer arrives."""

import http.client
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from tokenloom.errors import SetupError


@dataclass(frozen=True)
class Reply:
    """A streamed answer as the client saw it. The counts of tokens are the server's own."""

    text: str
    prompt_tokens: int
    completion_tokens: int
    arrivals: list[float]  # seconds from the request to each chunk of output


class Server:
    """`address` is a URL, with or without /v1, or NAME=URL."""

    def __init__(self, address: str, key: str | None, model: str | None) -> None:
        name, _, url = address.partition("=") if "=" in address.partition("://")[0] else ("", "", address)
        self._url = urlsplit(url if "://" in url else f"http://{url}")
        self.name = name or self._url.netloc
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        if model is None:
            with self._request("GET", "/models", None) as response:
                model = json.load(response)["data"][0]["id"]
        self.model = model

    def chat(self, system: str, prompt: str, fields: dict[str, Any]) -> Reply:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        body = {"model": self.model, "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
        arrivals: list[float] = []
        text = ""
        usage = None
        started = time.perf_counter()
        with self._request("POST", "/chat/completions", json.dumps(body | fields)) as response:
            for line in response:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise SetupError(f"{self.name} failed: {chunk['error']}")
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or []:
                    piece = choice["delta"].get("content") or choice["delta"].get("reasoning_content")
                    if piece or (choice.get("finish_reason") and not arrivals):
                        arrivals.append(time.perf_counter() - started)
                    text += choice["delta"].get("content") or ""
            if usage is None or not arrivals:
                raise SetupError(f"{self.name} ended a stream without output or usage")
            return Reply(text, usage["prompt_tokens"], usage["completion_tokens"], arrivals)

    @contextmanager
    def _request(self, method: str, path: str, body: str | None) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(kind(self._url.netloc, timeout=900)) as connection:
                connection.request(
                    method, self._url.path.rstrip("/").removesuffix("/v1") + f"/v1{path}", body, self._headers
                )
                response = connection.getresponse()
                if response.status != 200:
                    raise SetupError(
                        f"{self.name} answered {response.status}: {response.read(300).decode(errors='replace')}"
                    )
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise SetupError(f"cannot talk to {self.name}: {error}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise SetupError(f"{self.name} does not answer as OpenAI's API does: {error!r}") from None
