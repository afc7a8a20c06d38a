"""Replicas on a local Ray cluster, and the routing between them."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from support import models, protocols
from support.client import CAT, CHAT, TEXT, force, strict_json, together, user
from support.protocols import RESPONSES
from support.server import COMMAND, serving
from support.two_machines import can_be_made, two_machines
from support.waiting import eventually
from tokenloom.cli.configuration import Configuration
from tokenloom.cluster.launch import running_replicas
from tokenloom.cluster.routing import ReplicaRouter, prefix_hashes
from tokenloom.errors import SetupError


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
    """Ray is slow to start a replica, and each look goes through the cluster."""
    eventually(condition, seconds=180, pause=0.2)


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
        stored = [protocols.post(client, RESPONSES, input=word, max_tokens=1).json() for word in "abcd"]
        *streams, _ = together(*load, kill_one)
        assert {each["id"][:8] for each in stored} == {"resp_r0x", "resp_r1x"}
        for each in stored:
            assert client.http.get(f"{RESPONSES}/{each['id']}").json() == each
            assert client.http.delete(f"{RESPONSES}/{each['id']}").status_code == 200
            assert client.http.get(f"{RESPONSES}/{each['id']}").status_code == 404
        assert sorted("error" in chunks[-1] for chunks in streams) == [False, False, True, True]
        for number in range(4):
            assert client.one(TEXT, prompt=f"after {number}", logit_bias=force(CAT), max_tokens=1).text == " cat"
        wait_for(lambda: running(client).keys() == {0, 1})


@pytest.mark.extras
def test_ray_cannot_pick_the_servers_port_for_itself(instant, monkeypatch):
    def init(**options):
        socket.create_server(address).close()
        raise RuntimeError("the port was free")

    monkeypatch.setattr("ray.init", init)
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the launcher sets Ray's variables
    config = Configuration.read([str(instant), "--replicas", "1"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        replicas = running_replicas(config.catalog, config.keys, config.settings, listener)
        with pytest.raises(SetupError, match="already in use"), replicas:
            pass


# Ray gives a machine up after half a minute of silence with these, and after a minute without.
RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_health_check_timeout_ms": "1000", "RAY_health_check_period_ms": "1000"}
RAY |= {"RAY_health_check_failure_threshold": "18", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "HF_HUB_OFFLINE": "1"}


def start_ray(machine, *flags):
    ray = [Path(sys.executable).with_name("ray"), "start", "--num-cpus", "1", "--node-ip-address", machine.address]
    flags = ["--object-store-memory", str(1 << 28), "--disable-usage-stats", *flags]
    subprocess.run([*machine.prefix, *ray, *flags], env=os.environ | RAY, check=True, capture_output=True, timeout=120)


def count_machines(address):
    """Those that Ray takes to be alive. The count comes in a file, since Ray prints its own news at any moment."""
    with tempfile.NamedTemporaryFile() as file:
        count = "sum(node['Alive'] for node in ray.nodes())"
        code = f"import pathlib, ray; ray.init({address!r}); pathlib.Path({file.name!r}).write_text(str({count}))"
        subprocess.run([sys.executable, "-c", code], env=os.environ | RAY, check=True, timeout=60)
        return int(file.read())


@pytest.fixture
def cluster():
    """Two machines, with Ray running on the head. `flags` and `env` are for a server there."""
    if not can_be_made():
        pytest.skip("making network namespaces takes root and iproute2")
    with two_machines() as (head, other), tempfile.TemporaryDirectory() as folder:  # Ray needs a short path
        address = f"{head.address}:6379"
        start_ray(head, "--head", "--include-dashboard", "false", "--temp-dir", folder)
        flags = ["--ray-address", address, "--threads", "1", "--drain-seconds", "1"]
        yield SimpleNamespace(head=head, other=other, address=address, flags=flags, env=RAY | {"RAY_TMPDIR": folder})


@pytest.mark.extras
def test_a_server_that_fails_or_stops_frees_its_port(cluster, instant):
    flags = [*cluster.flags, "--port", "8000"]

    def serve():
        command = [*COMMAND, "serve", instant, *flags, "--lora-modules", f"absent={instant}"]
        failed = subprocess.run(command, env=os.environ | cluster.env, capture_output=True, text=True, timeout=300)
        assert "the replicas could not start" in failed.stderr
        for _ in range(2):
            with serving(instant, *flags, env=cluster.env) as client:
                client.alive()

    cluster.head.run(serve)


@pytest.mark.extras
def test_a_proxy_that_was_already_running_is_used_and_left_running(cluster, instant, tmp_path):
    env = os.environ | cluster.env
    start = f"import ray.serve; ray.init({cluster.address!r}); ray.serve.start(http_options={{'port': 9000}})"

    def status():
        return httpx.get("http://127.0.0.1:9000/health", trust_env=False).status_code

    def serve():
        subprocess.run([sys.executable, "-c", start], env=env, check=True, timeout=120)
        with (log := tmp_path / "log").open("w") as file:
            server = subprocess.Popen([*COMMAND, "serve", instant, *cluster.flags], env=env, stderr=file)
        wait_for(lambda: "Serving " in log.read_text() or server.poll() is not None)
        assert "--port have no effect" in log.read_text() and ":8000" not in log.read_text()
        assert status() == 200
        server.terminate()
        assert server.wait(60) == 0
        wait_for(lambda: status() == 404)

    cluster.head.run(serve)


@pytest.mark.extras
def test_a_machine_that_is_cut_off_costs_only_its_open_requests_and_rejoins(cluster, instant, tmp_path):
    (keys := tmp_path / "keys").write_text("old")
    start_ray(cluster.other, "--address", cluster.address)
    flags = [*cluster.flags, "--replicas", 2, "--api-key-file", keys, "--max-model-len", 32768]

    def serve():
        with serving(instant, *flags, env=cluster.env) as client:
            cut_off_twice(client, cluster.other, cluster.address)
            keys.write_text("new")
            client.process.send_signal(signal.SIGHUP)
            wait_for(lambda: client.http.get("/models", headers={"authorization": "Bearer old"}).status_code == 401)
            assert client.http.get("/models", headers={"authorization": "Bearer new"}).status_code == 200

    cluster.head.run(serve)


def cut_off_twice(client, other, address):
    def respond(word, **fields):
        response = protocols.post(client, RESPONSES, input=word, max_tokens=2, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(number):
        """Its last chunk: an error, or the first to come after the other stream has had one."""
        body = client.body(TEXT, prompt=f"{number}", seed=number, **endless)
        with client.http.stream("POST", TEXT, json=body) as response:
            chunks = (strict_json(line[5:]) for line in response.iter_lines() if line.startswith("data: {"))
            last = next(chunk for chunk in chunks if "error" in chunk or one_has_ended.is_set())
        one_has_ended.set()
        return last

    def cut():
        wait_for(lambda: running(client) == {0: 1, 1: 1})
        other.plug(False)

    endless = {"max_tokens": 32000, "ignore_eos": True, "stream": True, "temperature": 2}
    one_has_ended = threading.Event()
    stored = [respond(word) for word in "abcd"]
    assert {each["id"][:8] for each in stored} == {"resp_r0x", "resp_r1x"}
    expected = [respond("e", previous_response_id=each["id"])["usage"]["input_tokens"] for each in stored]
    jobs = [lambda number=number: stream(number) for number in range(2)]
    *last_chunks, _ = together(*jobs, cut)
    errors = [chunk["error"]["message"] for chunk in last_chunks if "error" in chunk]
    assert errors == ["the replica that was answering has failed"]
    assert [respond("e", previous_response_id=each["id"])["usage"]["input_tokens"] for each in stored] == expected
    other.plug(True)  # before Ray has given it up
    wait_for(lambda: running(client).keys() == {0, 1})

    other.plug(False)
    wait_for(lambda: respond("f") and count_machines(address) == 1)
    other.switch_off()  # as its raylet does by itself, once it hears that
    other.plug(True)
    start_ray(other, "--address", address)
    wait_for(lambda: running(client).keys() == {0, 1})
    assert {respond(word)["id"][:8] for word in "ghij"} == {"resp_r0x", "resp_r1x"}
    assert [client.http.get(f"{RESPONSES}/{each['id']}").json() for each in stored] == stored
