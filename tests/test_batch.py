"""`tokenloom batch`."""

import json
import signal
import subprocess

import pytest

from support import models
from support.client import CHAT, LAMP, TEXT, user
from support.server import COMMAND
from support.tiny import FEW_TOKENS, write_model
from support.waiting import eventually
from tokenloom.batch.output import open_results
from tokenloom.cli import main


def request(name, url=CHAT, **body):
    prompt = {CHAT: {"messages": user(f"Zoë\u2028{name}")}, TEXT: {"prompt": "The"}}.get(url, {"input": "Hi"})
    line = {"custom_id": str(name), "method": "POST", "url": url, "body": {**prompt, "max_tokens": 3, **body}}
    return json.dumps(line, ensure_ascii=False)


def mixed(count):
    """Sampled answers on every route, a few long ones that hold the others up, and some bad lines."""
    lines = [request(n, (CHAT, TEXT, "/v1/responses")[n % 3], max_tokens=3 if n % 97 else 60) for n in range(count)]
    lines[5] = request(5, tools=[LAMP], tool_choice="required", max_tokens=200, parallel_tool_calls=False)
    lines[7::50] = ["{not json"] * len(lines[7::50])
    return lines


@pytest.fixture
def batch(small, tmp_path):
    def batch(data, *flags, status=0):
        (tmp_path / "in").write_bytes(data if isinstance(data, bytes) else "".join(f"{x}\n" for x in data).encode())
        files = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
        assert main(["batch", str(small), *files, "-c", "2k", *flags]) == status
        return (tmp_path / "out").read_bytes()

    return batch


def parsed(output):
    return [json.loads(line) for line in output.decode().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, True])
def test_a_batch_that_is_killed_twice_gives_the_bytes_of_an_unbroken_one(small, tmp_path, is_real):
    count = 150 if is_real else 2000
    (tmp_path / "in").write_text("\n".join(mixed(count)), "utf-8")
    command = [*COMMAND, "batch", models.SMALL if is_real else small, "-c", "2k", "-i", tmp_path / "in", "-o"]
    subprocess.run([*command, tmp_path / "whole"], check=True, capture_output=True)
    whole, broken = (tmp_path / "whole").read_bytes(), tmp_path / "broken"
    for share in (0.05, 0.3):
        with subprocess.Popen([*command, broken], stderr=subprocess.DEVNULL) as process:
            eventually(lambda share=share: broken.exists() and broken.stat().st_size > share * len(whole), 300)
            process.kill()
        assert broken.stat().st_size < len(whole)
        broken.write_bytes(broken.read_bytes()[:-9])  # as if the kill had come in mid-line
    subprocess.run([*command, broken, "-np", "5"], check=True, capture_output=True)
    assert broken.read_bytes() == whole
    results = parsed(whole)
    assert [each["custom_id"] for each in results] == [None if n % 50 == 7 else str(n) for n in range(count)]
    assert [each["error"] is None for each in results] == [n % 50 != 7 for n in range(count)]
    assert results[5]["response"]["body"]["choices"][0]["message"]["tool_calls"]
    assert len({each["response"]["body"]["choices"][0]["text"] for each in results[1::3] if each["response"]}) > 20


def test_a_file_as_people_save_it_gives_the_same_result(batch):
    lines = mixed(9)
    clean = batch(lines)
    untidy = "\r\n" + "\r\n \r\n".join(lines)
    joined = "\n".join(lines[:4]).encode() + b"\n" + "\n".join(lines[4:]).encode("utf-8-sig")
    for data in (untidy.encode("utf-8-sig"), untidy.encode("utf-16"), joined):
        assert batch(data, "--overwrite") == clean
    assert batch(lines, "--overwrite", "--seed", "1") != clean


def test_each_bad_line_gets_its_error_and_the_rest_go_on(batch, capsys):
    bad = {
        "not valid JSON": "{",
        "can't decode": request("x").replace("ë", "\udceb"),
        "a JSON object": "[]",
        "custom_id is required": '{"url": "/v1/completions", "body": {}}',
        "the same custom_id": request("good"),
        "did you mean /v1/completions?": request(1, "/v1/completion"),
        "cannot stream": request(2, stream=True),
        "top_p": request(3, top_p=9),
        "too long": request(4, messages=user("a " * 3000)),
        "--embedding-model": request(5, "/v1/embeddings"),
    }
    lines = [request("good", temprature=1), "", *bad.values(), request("last", "/chat/completions", messages=user("a"))]
    first, *failed, last = parsed(batch("\n".join(lines).encode(errors="surrogateescape")))
    assert all(words in each["error"]["message"] for words, each in zip(bad, failed, strict=True))
    assert (first["response"]["ignored_fields"], last["response"]["status_code"]) == (["temprature"], 200)
    said = capsys.readouterr().err
    assert "line 3: the line is not valid JSON" in said and said.endswith("2 succeeded, 10 failed\n")


def test_many_choices_never_fill_the_queue(batch):
    results = parsed(batch([request(number, TEXT, n=9) for number in range(6)], "-np", "2", "--max-queue", "9"))
    assert [len(each["response"]["body"]["choices"]) for each in results] == [9] * 6


def test_a_pipe_is_answered_as_it_comes_and_a_signal_ends_the_wait(small):
    command = [*COMMAND, "batch", small, "-i", "-", "-o", "-"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # Ctrl-C is ignored, as in a job that a script has started with &.
    with subprocess.Popen(command, **pipes, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)) as process:
        process.stdin.write(f"{request(1)}\n".encode())
        process.stdin.flush()
        assert json.loads(process.stdout.readline())["error"] is None
        process.terminate()
        assert process.wait(60) == 130 and process.stderr.read() == b"Stopped.\n"  # a pipe cannot be resumed


def test_a_file_that_is_not_this_jobs_is_left_as_it_is(batch, small, tmp_path, capsys):
    lines = [request(n) for n in range(3)]
    done = batch(lines[:2])
    assert batch(lines).startswith(done)  # more lines may be added
    done = batch(lines)
    for other, flags in (([request(0, seed=1), *lines[1:]], ()), (lines[:1], ()), (lines, ("-q", "q4_0"))):
        assert batch(other, *flags, status=1) == done
    files = ["-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
    assert main(["batch", f"{small}/", *files]) == 0
    assert main(["batch", str(write_model(tmp_path / "other", 1, vocab=FEW_TOKENS)), "-a", str(small), *files]) == 1
    assert batch(lines, "--overwrite", "--lora", "a=./nowhere", status=1) == done
    with open_results(str(tmp_path / "out")):
        assert batch(lines, "--overwrite", status=1) == done and "another batch" in capsys.readouterr().err
    (tmp_path / "out").write_text("my notes")
    assert batch(lines, status=1) == b"my notes"
    assert main(["batch", str(small), "-i", str(tmp_path / "in"), "-o", str(tmp_path / "in"), "--overwrite"]) == 1
    assert (tmp_path / "in").read_text("utf-8").count("\n") == 3
