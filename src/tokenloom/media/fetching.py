"""Fetches an image from a host that the operator has listed."""

import asyncio
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import aclosing

import httpx2

from tokenloom import cancellation
from tokenloom.errors import RequestError, SetupError, first_line

_ENTRY = re.compile(r"(?P<host>\*|(\*\.)?[\w.-]+|\[[\da-f:.]+\])(:(?P<port>\d{1,5}))?")
_USUAL_PORTS = {"http": 80, "https": 443}
_MOST_REDIRECTS = 5
_POLL_SECONDS = 0.05
# A compressed body could unpack to any size. Some hosts refuse a client that does not name itself.
_HEADERS = {"Accept-Encoding": "identity", "Accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1"}
_HEADERS["User-Agent"] = "tokenloom"


class Fetcher:
    """`allowed` has entries of the forms NAME, *.NAME and *, each with or without :PORT. Any thread may use it."""

    def __init__(self, allowed: Sequence[str], max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._allowed: list[tuple[str, int | None]] = []
        for entry in (part.strip() for listed in allowed for part in listed.split(",")):
            found = _ENTRY.fullmatch(entry.lower())
            if found is None:
                raise SetupError(f"--allowed-media-domains takes NAME, *.NAME or NAME:PORT, which {entry!r} is not")
            self._allowed.append((found["host"].strip("[]"), int(found["port"]) if found["port"] else None))

    def fetch(self, address: str, deadline: float) -> bytes:
        """Raises a RequestError that says why it cannot. The deadline holds however slowly bytes come."""
        try:
            url = httpx2.URL(address)
            self._check(url)
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise RequestError(f"the image's URL is not valid: {first_line(error, 200)}") from None
        if time.monotonic() > deadline:
            raise RequestError("the image cannot be fetched: the request's other images took all the time")
        # Only a coroutine can be stopped at any point. It has a thread of its own, since ours may be running a loop.
        abandoned = threading.Event()
        thread = ThreadPoolExecutor(1, "tokenloom-fetch")
        result = thread.submit(asyncio.run, self._fetch_until(url, abandoned))
        thread.shutdown(wait=False)
        try:
            while not wait([result], _POLL_SECONDS).done:
                cancellation.check()
                if time.monotonic() > deadline:
                    raise RequestError("the image cannot be fetched: it took too long")
            return result.result()
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError, OverflowError, ExceptionGroup) as error:
            reason = first_line(error, 200) or type(error).__name__
            raise RequestError(f"the image cannot be fetched: {reason}") from None
        finally:
            abandoned.set()

    def _check(self, url: httpx2.URL) -> None:
        if url.scheme not in _USUAL_PORTS:
            raise RequestError("an image must be a data URL, or an http or https one; local files are never read")
        port = url.port or _USUAL_PORTS[url.scheme]
        if not any(_covers(host, url.host) and wanted in (None, port) for host, wanted in self._allowed):
            raise RequestError(
                f"this server fetches no images from {url.netloc.decode()[:200]!r}; send the image as a data URL,"
                " or have the operator list the host with --allowed-media-domains"
            )

    async def _fetch_until(self, url: httpx2.URL, abandoned: threading.Event) -> bytes:
        task = asyncio.create_task(self._follow(url))
        while not task.done():
            if abandoned.is_set():
                task.cancel()
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        return task.result()

    async def _follow(self, url: httpx2.URL) -> bytes:
        async with httpx2.AsyncClient(headers=_HEADERS, timeout=None) as client:
            request = client.build_request("GET", url)
            for _ in range(1 + _MOST_REDIRECTS):
                self._check(request.url)
                async with aclosing(await client.send(request, stream=True)) as response:
                    if response.next_request is None:
                        return await self._read(response)
                    request = response.next_request
        raise RequestError(f"the image cannot be fetched: it is redirected more than {_MOST_REDIRECTS} times")

    async def _read(self, response: httpx2.Response) -> bytes:
        if response.status_code != httpx2.codes.OK:
            raise RequestError(f"the image cannot be fetched: its host answers with {response.status_code}")
        data = bytearray()
        async for chunk in response.aiter_raw():
            data += chunk
            if len(data) > self._max_bytes:
                raise RequestError(f"the image has more than {self._max_bytes} bytes, which is the limit")
        return bytes(data)


def _covers(entry: str, host: str) -> bool:
    return host.endswith(entry[1:]) if entry.startswith("*") else host == entry
