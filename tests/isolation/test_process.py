"""The real process against its surroundings: pipes, file limits, silent clients and signals."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import httpx
import psutil
import pytest

from support.client import CHAT, TEXT, user
from support.server import COMMAND, serving
from support.waiting import eventually
from tokenloom import logs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs a POSIX shell, and the size of a pipe")
SMALL = {"prompt": "a", "max_tokens": 1}


@contextlib.contextmanager
def started(shell, *arguments, stderr=None):
    """The server under a line of shell, in which "$@" is its command."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["sh", "-c", shell, "sh", *COMMAND, "serve", *map(str, arguments), "--port", str(port)]
    with (
        subprocess.Popen(command, stderr=stderr) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as http,
    ):
        try:
            eventually(lambda: is_listening(port) or process.poll() is not None, 60)
            yield process, http
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_full_log_pipe_stops_neither_requests_nor_signals(instant):
    import fcntl

    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    with open(reading), open(writing, "w"), started('exec "$@"', instant, stderr=writing) as (process, http):
        assert {http.post(TEXT, json=SMALL).status_code for _ in range(60)} == {200}
        process.terminate()
        assert process.wait(30) == 0


def test_log_lines_that_find_no_room_are_dropped_and_counted(monkeypatch):
    written, readable = [], threading.Event()
    monkeypatch.setattr(logs, "_MOST_UNWRITTEN", 5)
    monkeypatch.setattr(
        "sys.stderr", SimpleNamespace(write=lambda line: (readable.wait(), written.append(line)), flush=list)
    )
    handler = logs._BackgroundHandler()
    for number in range(20):
        handler.emit(logging.makeLogRecord({"msg": f"line {number}"}))
    readable.set()
    eventually(lambda: len(written) >= 5 and handler._lines.empty())
    handler.emit(logging.makeLogRecord({"msg": "last"}))
    eventually(lambda: written[-1] == "last\n")
    assert written[-2].startswith(f"{20 - len(written[:-2])} log lines were dropped")


def test_it_serves_with_closed_streams_and_few_files_beside_silent_connections(instant):
    with started('ulimit -n 128 && exec "$@" <&- >&- 2>&-', instant) as (_, http), contextlib.ExitStack() as stack:
        assert "date" in http.post(TEXT, json=SMALL).headers
        for number in range(200):
            stack.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port)))
            if number % 20 == 0:  # on a new connection, and so also behind all those before it
                assert http.get("/health", headers={"Connection": "close"}).status_code == 200


def test_the_soft_limit_on_files_is_raised(instant):
    with started('ulimit -S -n 128 && exec "$@"', instant, stderr=subprocess.DEVNULL) as (process, _):
        soft, hard = psutil.Process(process.pid).rlimit(psutil.RLIMIT_NOFILE)
        assert soft == min(hard, 1 << 16)


def test_sigterm_during_the_first_load_ends_the_process_cleanly(instant, tmp_path):
    os.mkfifo(tmp_path / "template")
    with (
        started('exec "$@"', instant, "--chat-template", tmp_path / "template") as (process, _),
        open(tmp_path / "template", "w"),  # it opens once the server is reading it
    ):
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


@pytest.fixture(scope="module")
def impatient(instant):
    with serving(instant, "--max-stall-seconds", 0.5, "--max-model-len", 30_000, key=None) as client:
        yield client


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (b"POST /v1/completions HTTP/1.1\r\nHost: loc", b""),
        (b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{", b"HTTP/1.1 408"),
    ],
    ids=["nothing", "half its headers", "half its body"],
)
def test_a_client_that_stops_sending_is_dropped(impatient, sent, answer):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=30) as connection:
        connection.sendall(sent)
        assert connection.makefile("rb").read()[:12] == answer


def test_a_blank_line_after_a_request_does_not_keep_a_connection(impatient):
    with socket.create_connection(("127.0.0.1", impatient.port), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        answer = b""
        while not answer.endswith(b"}"):
            answer += connection.recv(1000)
        connection.sendall(b"\r\n")
        assert connection.recv(1) == b""


def test_a_client_that_stops_reading_is_dropped_and_one_that_waits_is_not(impatient):
    fields = {"messages": user("Hi"), "max_tokens": ..., "ignore_eos": True, "logprobs": True, "top_logprobs": 100}
    with impatient.open_socket(TEXT, max_tokens=29_000, ignore_eos=True) as waiting:
        with impatient.open_socket(CHAT, stream=True, **fields):
            eventually(lambda: impatient.metric("request_cancellations") == 1)
        waiting.setblocking(False)
        with pytest.raises(BlockingIOError):
            waiting.recv(1)
