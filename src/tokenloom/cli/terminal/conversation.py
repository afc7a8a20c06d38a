"""The chat so far, and asking a server to go on with it."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import httpx2
from PIL import Image

from tokenloom.api.bodies import Json, ignored_names
from tokenloom.cli.remote import check_status, reaching
from tokenloom.cli.terminal.display import AnswerDisplay, aside
from tokenloom.errors import RequestError, SetupError

_STREAM = {"stream": True, "return_progress": True}
_LARGEST_IMAGE = 64 << 20


class Conversation:
    """A request that fails before any answer leaves it as it was."""

    def __init__(self, client: httpx2.AsyncClient, options: Mapping[str, object]) -> None:
        self.client = client
        self.options = dict(options)  # request fields
        self.model = ""
        self.system = ""
        self.messages: list[Json] = []
        self.images: list[Json] = []  # parts that go with the next message
        self._named_as_ignored: set[str] = set()

    async def models(self) -> list[Json]:
        """The cards of those that chat."""
        cards = (await self._get("/v1/models")).get("data", [])
        return [card for card in cards if card.get("task", "generate") == "generate"]

    async def choose_model(self, name: str | None) -> None:
        """With no name, one that is in memory, or else the only one."""
        if name is not None:
            self.model = (await self._get(f"/v1/models/{quote(name, safe='')}")).get("id", name)
            return
        cards = await self.models()
        names = [card["id"] for card in cards]
        ready = [card["id"] for card in cards if card.get("state") == "ready"]
        if not ready and len(names) != 1:
            served = ", ".join(names) or "it has none that chats"
            raise SetupError(f"name one of the server's models, and give --port or --url too: {served}")
        self.model = (ready or names)[0]

    def attach(self, path: Path) -> None:
        try:
            if path.stat().st_size > _LARGEST_IMAGE or not path.is_file():
                raise RequestError(f"{path} is not an image's file, or is too large")
            with Image.open(path):  # or the message that goes with it would be refused too
                data = base64.b64encode(path.read_bytes()).decode()
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise RequestError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
        self.images.append({"type": "image_url", "image_url": {"url": f"data:;base64,{data}"}})

    async def say(self, text: str) -> None:
        images, self.images = self.images, []  # one that is refused would otherwise fail every later message
        content = [*images, {"type": "text", "text": text}] if images else text
        await self.answer([*self.messages, {"role": "user", "content": content}])

    async def answer(self, messages: list[Json]) -> None:
        """These, and as much of an answer as comes, become the chat."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        body = {**self.options, "model": self.model, "messages": system + messages, **_STREAM}
        display = AnswerDisplay()
        display.status("Waiting for the model")
        is_whole = False
        try:
            with reaching(self.client.base_url):
                await self._stream(body, display)
            is_whole = True
        finally:
            display.close()
            if is_whole or display.text:
                thinking = {"reasoning_content": display.thinking} if display.thinking else {}
                self.messages = [*messages, {"role": "assistant", "content": display.text, **thinking}]

    async def _stream(self, body: Json, display: AnswerDisplay) -> None:
        headers = {"Content-Type": "application/json"}
        data = json.dumps(body).encode()
        async with self.client.stream("POST", "/v1/chat/completions", content=data, headers=headers) as response:
            await check_status(response)
            ignored = set(ignored_names(response.headers))
            if news := sorted(ignored - self._named_as_ignored):
                display.status("")
                aside(f"[These have no effect here: {', '.join(news)}]")
                self._named_as_ignored |= ignored
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise RequestError(chunk["error"]["message"])
                    display.take(chunk)

    async def _get(self, path: str) -> Json:
        with reaching(self.client.base_url):
            response = await self.client.get(path)
        await check_status(response)
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise SetupError(f"what answers at {self.client.base_url} does not speak OpenAI's API") from None
