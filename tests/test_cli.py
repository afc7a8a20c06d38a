"""Settings, start-up and shut-down."""

import runpy
import signal
import socket

import pytest

from support import models
from support.client import CAT, CHAT, TEXT, force
from support.server import ROOT, serving
from tokenloom.api.access import read_keys
from tokenloom.api.settings import ServerSettings
from tokenloom.cli import main
from tokenloom.cli.flags import SettingSources
from tokenloom.serving.settings import EngineSettings


def read(*arguments):
    sources = SettingSources("serve", [EngineSettings, ServerSettings], list(map(str, arguments)))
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "keys").write_bytes("# team\r\none \r\n\r\ntwo".encode(encoding))
    assert read_keys(ServerSettings(api_key_file=str(tmp_path / "keys"))) == ["one", "two"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a model"),
        (["m", "--threads", "many"], "--threads"),
        (["m", "--quantization", "q1"], "q8_0"),
        (["m", "--nonsense"], "--nonsense"),
        (["--model", "m", "--api-key", "one", "two"], "an argument too many"),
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
