"""Settings, start-up and shut-down."""

import itertools
import re
import runpy
import signal
import socket

import pytest

from support import models
from support.client import CAT, CHAT, TEXT, force
from support.server import ROOT, serving
from tokenloom.api.keys import read_keys
from tokenloom.api.settings import ServerSettings
from tokenloom.cli import main
from tokenloom.cli.configuration import SERVE
from tokenloom.cli.flags import SettingSources
from tokenloom.cli.foreign_flags import REQUEST_DEFAULTS
from tokenloom.cli.help import GROUPS
from tokenloom.serving.settings import EngineSettings


def read(*arguments):
    sources = SettingSources(SERVE, list(map(str, arguments)))
    return sources.build(EngineSettings), sources.build(ServerSettings), sources.idle_flags


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "a.toml"
    config.write_text('model = "m"\r\nport = 1\r\nthreads = 1\r\nmax-model-len = 99\r\napi_key = "k"\r\n', "utf-8-sig")
    monkeypatch.setenv("TOKENLOOM_PORT", "2")
    monkeypatch.setenv("TOKENLOOM_THREADS", "2")
    engine, server, _ = read("--config", config, "--port", 3)
    assert (engine.model, engine.max_model_len, engine.threads, server.port, server.api_key) == ("m", 99, 2, 3, ["k"])


def test_the_port_variable_that_kubernetes_sets_is_passed_over(monkeypatch):
    monkeypatch.setenv("TOKENLOOM_PORT", "tcp://10.0.0.11:8000")
    _, server, idle = read("m")
    assert (server.port, idle) == (8000, ["TOKENLOOM_PORT"])


def test_a_llama_server_command_line_works():
    engine, _, idle = read(
        *[
            "-m",
            "m",
            "-a",
            "name",
            "-c",
            "0",
            "-np",
            "4",
            "-t",
            "-1",
            "--metrics",
            "-fa",
            "on",
            "--temp",
            ".5",
            "-n",
            "9",
        ]
    )
    assert (engine.served_model_name, engine.max_model_len, engine.max_num_seqs, engine.threads) == (
        "name",
        None,
        4,
        None,
    )
    assert idle == ["--metrics", "-fa"] and engine.defaults == {"temperature": 0.5, "n_predict": 9}


VLLM = """org/m --dtype auto --max_model_len 4k --gpu-memory-utilization 0.9 --tensor-parallel-size=1
    --trust-remote-code --enable-auto-tool-choice --tool-call-parser hermes --max-num-batched-tokens 8192
    --served-model-name a b --lora-modules x=./x y=./y --api-key k1 k2
    --generation-config auto --compilation-config.level 3"""
LLAMA_SERVER = """-fa org/m -c4000 --cache-reuse 256 --no-context-shift --cache-ram -1 --slot-save-path /s -ncmoe 9 -v
    --reasoning off --chat-template chatml -md d.gguf --dry-multiplier 0.8 --keep-alive -1s --no-mmproj"""


def test_the_usual_command_lines_of_other_servers_work():
    engine, server, idle = read(*VLLM.split())
    assert (engine.model, engine.max_model_len, engine.name, list(engine.loras)) == ("org/m", 4000, "a", ["x", "y"])
    assert server.api_key == ["k1", "k2"] and {"--gpu-memory-utilization", "--trust-remote-code"} < set(idle)
    engine, server, idle = read(*LLAMA_SERVER.split())
    assert (engine.model, engine.max_model_len, engine.draft_model, engine.vision) == ("org/m", 4000, "d.gguf", False)
    assert engine.defaults == {"enable_thinking": False, "dry_multiplier": 0.8} and engine.keep_alive == float("inf")
    assert server.log_level == "debug" and {"-ncmoe", "--slot-save-path (see --prefix-cache-dir)"} < set(idle)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--model m --served-model-name a b -O3", {"served_model_name": "a"}),
        ("m -amy -np4 -fa enabled", {"served_model_name": "my", "max_num_seqs": 4}),
        ("m --speculative-config.method mtp --speculative-config.num_speculative_tokens 1", {"max_draft_tokens": 1}),
        ('m --lora-modules {"name":"a","path":"x"}', {"lora": ["a=x"]}),
    ],
)
def test_rarer_spellings(line, expected):
    assert read(*line.split())[0].model_dump(exclude_unset=True) == {"model": "m", **expected}


def test_all_that_is_wrong_is_reported_at_once(capsys):
    wrong = "m --max-model-length 9 --api-kye hunter2 --ssl-keyfile k --threads x --port 99999 --temp hot --host"
    assert main(["serve", *wrong.split()]) == 1
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 7 and "hunter2" not in "".join(lines)
    assert [line.rpartition("; ")[2] for line in lines[:3]] == [
        "did you mean --max-model-len?",
        "did you mean --api-key?",
        "use a proxy for TLS",
    ]
    assert main(["serv"]) == 2 and "did you mean serve?" in capsys.readouterr().err


def test_help_has_every_flag_in_its_group_and_fits_the_terminal(capsys, monkeypatch):
    def help_of(command):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "80")
    settings = EngineSettings.model_fields | ServerSettings.model_fields
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(settings)
    flags = [*(f"--{name.replace('_', '-')}" for name in settings), *itertools.chain(*REQUEST_DEFAULTS.values())]
    text = help_of("serve")
    assert set(flags) <= set(re.findall(r"-[\w-]+", text)) and max(map(len, text.splitlines())) <= 80
    assert "--system TEXT" in help_of("chat") and "--max-queue" not in help_of("chat")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "keys").write_bytes("# team\r\none \r\n\r\ntwo\t# Zoë B\r\nth#ree".encode(encoding))
    keys = read_keys(ServerSettings(api_key_file=str(tmp_path / "keys")))
    assert [keys.caller_for([key]).label for key in ("one", "two", "th#ree")] == ["key-1", "Zoë B", "key-3"]
    assert len(keys.callers) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--alias", "a"], "none is named"),
        (["m", "--threads", "many"], "--threads"),
        (["m", "--quantization", "q1"], "q8_0"),
        (["m", "--nonsense"], "--nonsense"),
        (["--api-key", "one", "two", "--model", "m"], "an argument too many"),
        (["m", "--api-key", ""], "API key"),
        (["m", "--defaults", '{"temprature": 1}'], "temprature"),
        (["m", "--config", "missing.toml"], "missing.toml"),
        ([models.SMALL, "--chat-template", "{% for messages %}"], "line 1"),
        ([models.SMALL, "--chat-template", "missing.jinja"], "missing.jinja"),
    ],
)
def test_a_bad_setting_gives_one_line(arguments, message, capsys):
    assert main(["serve", "--port", "0", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "/no/such/model", "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen" in capsys.readouterr().err


def test_strictness_defaults_and_ctrl_c_in_a_long_prompt():
    with serving(models.SMALL, "--strict", "--alias", "mine", "--defaults", '{"n_predict": 3}') as client:
        assert client.one(TEXT, logit_bias=force(CAT), max_tokens=...).text == " cat" * 3
        assert client.refused(CHAT, temprature=1)["param"] == "temprature"
        assert (client.model, client.post(CHAT, model="other").status_code) == ("mine", 404)
        with client.open_socket(TEXT, prompt=[[n] * 2000 for n in range(9, 40)], stream=True) as stream:
            client.wait_running(31)
            client.process.send_signal(signal.SIGINT)
            assert client.process.wait(10) == 0
            assert b"shutting down" in stream.makefile("rb").read()
        assert "Traceback" not in client.log.read_text()


def test_the_reference_page_is_up_to_date():
    lines = runpy.run_path(str(ROOT / "docs/generate.py"))["lines"]
    assert (ROOT / "docs/reference.md").read_text("utf-8") == "\n".join(lines()) + "\n"
