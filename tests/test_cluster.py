"""Replicas on a local Ray cluster, and the routing between them."""

import re
import time

import httpx
import psutil
import pytest

from support import models, protocols
from support.client import CAT, CHAT, TEXT, force, together, user
from support.protocols import RESPONSES
from support.server import serving
from tokenloom.cluster.routing import ReplicaRouter, prefix_hashes


def test_a_conversation_returns_unless_its_replica_is_overloaded_or_gone():
    router, talk = ReplicaRouter(3, 2, by_prefix=True), [{"role": "system", "content": "s"}, *user("a")]
    home = router.pick(prefix_hashes("key", {"messages": talk}), [0, 1, 2])
    later = prefix_hashes("key", {"messages": [*talk, *user("b")]})
    router.load[home] = 2
    assert (
        router.pick(later, [0, 1, 2]) == home != router.pick(prefix_hashes("other key", {"messages": talk}), [0, 1, 2])
    )
    router.load[home] = 3
    moved = router.pick(later, [0, 1, 2])
    assert moved != home and router.pick(later, [home]) == home


def running(client):
    found = re.findall(
        r'^tokenloom:num_requests_running\{.*replica="(\d)"\} (\S+)', client.http.get("/metrics").text, re.MULTILINE
    )
    return {int(replica): float(count) for replica, count in found}


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def hit_rate(client):
    """Five conversations of four turns, taken in turn."""
    talks, cached, total = [[] for _ in range(5)], 0, 0
    for turn in range(4):
        for number, talk in enumerate(talks):
            talk += user(f"{number}: {models.PROSE[turn * 300 : turn * 300 + 300]}")
            choice = client.one(CHAT, messages=talk, max_tokens=2)
            talk.append({"role": "assistant", "content": choice.text})
            cached, total = (
                cached + choice.usage["prompt_tokens_details"]["cached_tokens"],
                total + choice.usage["prompt_tokens"],
            )
    return cached / total


@pytest.mark.extras
def test_two_replicas():
    with serving(models.SMALL, "--replicas", 2, "--routing", "round-robin", "--drain-seconds", 1) as client:
        in_turn = hit_rate(client)
    with serving(models.SMALL, "--replicas", 2, "--drain-seconds", 1) as client:
        by_prefix = hit_rate(client)
        print(f"prefix hit rate {by_prefix:.0%}, against {in_turn:.0%} in turn")
        assert by_prefix > in_turn + 0.1
        assert [choice.text for choice in client.both(CHAT, logit_bias=force(CAT), max_tokens=2)] == [" cat cat"] * 2
        assert httpx.post(client.url + CHAT, json={}, trust_env=False).status_code == 401 and client.refused(
            CHAT, top_p=9
        )
        for first in [protocols.post(client, RESPONSES, input=word, max_tokens=1).json()["id"] for word in "ab"] * 2:
            assert protocols.post(client, RESPONSES, previous_response_id=first, max_tokens=1).status_code == 200
            item = client.http.get(f"{RESPONSES}/{first}/input_items").json()["first_id"]
            reference = [{"type": "item_reference", "id": item}]
            assert protocols.post(client, RESPONSES, input=reference, max_tokens=1).status_code == 200
        for stream in (False, True):
            with client.open_socket(TEXT, max_tokens=2000, ignore_eos=True, temperature=2, stream=stream):
                wait_for(lambda: sum(running(client).values()) == 1)
            wait_for(lambda: sum(running(client).values()) == 0)
        assert (
            sum(
                map(
                    float,
                    re.findall(r"cancellations_total\S+ (\S+)\n", client.http.get("/metrics").text.replace("# ", "#")),
                )
            )
            == 2
        )

        def kill_one():
            wait_for(lambda: running(client) == {0: 2, 1: 2})
            children = psutil.Process(client.process.pid).children(recursive=True)
            next(child for child in children if "replica0" in " ".join(child.cmdline())).kill()

        load = [
            lambda n=n: client.chunks(TEXT, prompt=f"{n}", max_tokens=150, ignore_eos=True, temperature=2, stream=True)
            for n in range(4)
        ]
        *streams, _ = together(*load, kill_one)
        assert sorted("error" in chunks[-1] for chunks in streams) == [False, False, True, True]
        for number in range(4):
            assert client.one(TEXT, prompt=f"after {number}", logit_bias=force(CAT), max_tokens=1).text == " cat"
        wait_for(lambda: running(client).keys() == {0, 1})
