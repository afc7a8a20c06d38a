"""Races running servers to the first token about a picture that they have never seen. The first one is the baseline."""

import argparse
import base64
import io
import json
import statistics
import time

import httpx2
import numpy as np
from PIL import Image


def new_picture(size: list[int]) -> str:
    """As a data URL. What it shows makes no difference to the time."""
    coarse = np.random.default_rng().integers(0, 256, (12, 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize((size[0], size[1])).save(file, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def first_token(url: str, picture: str, question: str) -> tuple[float, int]:
    """The seconds, and the prompt's tokens."""
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    with httpx2.Client(timeout=600) as client:
        started = time.perf_counter()
        answer = client.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
        return time.perf_counter() - started, json.loads(answer.content)["usage"]["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--size", type=int, nargs=2, default=[1024, 1024], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    cold: dict[str, list[float]] = {url: [] for url in given.urls}
    warm: dict[str, list[float]] = {url: [] for url in given.urls}
    tokens = {}
    for _ in range(given.rounds):
        picture = new_picture(given.size)
        for url in given.urls:
            seconds, tokens[url] = first_token(url, picture, "Describe this image.")
            cold[url].append(seconds)
            warm[url].append(first_token(url, picture, "Which colours are in it?")[0])
    print("server                        tokens  seconds  ratio  a second question")
    for url in given.urls:
        ratio = statistics.median(own / first for own, first in zip(cold[url], cold[given.urls[0]], strict=True))
        first, second = statistics.median(cold[url]), statistics.median(warm[url])
        print(f"{url:30}{tokens[url]:6} {first:8.2f} {ratio:6.2f} {second:8.2f}")


if __name__ == "__main__":
    main()
