"""`tokenloom chat`, on a pipe and on a terminal."""

import io
import json
import os
import signal
import sys

import pytest

from support.client import CAT, force
from support.pictures import disc
from support.server import COMMAND
from support.tiny import FEW_TOKENS, write_model
from support.waiting import eventually
from tokenloom.cli import main
from tokenloom.cli.terminal.conversation import Conversation


@pytest.fixture
def chat(capsys, monkeypatch):
    """Gives what was printed, and the messages of each request."""

    def chat(typed, *flags, status=0):
        sent, stream = [], Conversation._stream
        monkeypatch.setattr(Conversation, "_stream", lambda *given: sent.append(given[1]["messages"]) or stream(*given))
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        assert main(["chat", *map(str, flags)]) == status
        return *capsys.readouterr(), [[message["content"] for message in messages] for messages in sent]

    return chat


def attached(client):
    return ["--url", f"{client.url}/v1", "--api-key", client.key, "-n", "2"]


def test_commands_and_thinking_on_a_running_server(thinker, chat):
    typed = f'/help\n/hlep\n/set logit_bias {{"{CAT}": 100}}\n/set top_q 1\n"""a\n  b"""\n'
    typed += "/think on\nc\n/think off\n/retry\n"
    out, err, sent = chat(
        f"{typed}/undo\n/clear\n/usr/bin is full\n/bye\nunsent\n", *attached(thinker), "--system", "S", status=1
    )
    first = ["S", "a\n  b"]
    assert sent == [first, [*first, " cat cat", "c"], [*first, " cat cat", "c"], ["S", "/usr/bin is full"]]
    assert out.split() == ["cat"] * 6 and "Thinking: cat cat" in " ".join(err.split())
    for words in ("/image FILE", "did you mean /help?", "top_q is not an option", "still thinking", "tokens/s"):
        assert words in err


def test_a_refused_message_does_not_spoil_the_next(server, chat, tmp_path):
    disc("red").save(tmp_path / "a b.png")
    _, err, sent = chat(
        f"What is '{tmp_path}/a b.png'?\n/image nowhere.png\n{'a ' * 3000}\nHi\n", *attached(server), status=1
    )
    assert [part["type"] for part in sent[0][0]] == ["image_url", "text"] and sent[-1] == ["Hi"]
    assert "image" in err and "cannot read nowhere.png" in err and "too long" in err


def test_it_loads_a_model_itself_or_says_that_no_server_is_there(chat, tmp_path, capsys):
    out, err, sent = chat("a\nb\n", write_model(tmp_path, vocab=FEW_TOKENS), "-n", 3, "--temp", 0, "-c", 512)
    assert [len(messages) for messages in sent] == [1, 3] and err.count("[3 tokens") == 2 and out.strip()
    assert main(["chat", "--port", "1"]) == 1 and "name a model to load it here" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_editing_history_pasting_and_ctrl_c_on_a_terminal(server, tmp_path):
    import pexpect

    env = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    flags = [*attached(server), "--defaults", json.dumps({"logit_bias": force(CAT)})]
    command = [*COMMAND, "chat", *flags]

    def heed_ctrl_c():
        """Tests that a script has put in the background ignore it, and their children would too."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with pexpect.spawn(command[0], command[1:], env=env, timeout=60, preexec_fn=heed_ctrl_c) as terminal:

        def type_in(keys, then):
            terminal.expect_exact(b"\x1b[?2004h")  # the editor is listening
            terminal.send(keys)
            terminal.expect_exact(then)

        type_in("\x1b[200~one\rtwo\rthree\x1b[201~\r", "[2 tokens")
        type_in("/undo\r", "has 0 messages")
        type_in("ystem sage\x01/s\r", "System message: sage")
        type_in("\x1b[A!\r", "System message: sage!")
        type_in("/set max_tokens=1900\r", "max_tokens = 1900")
        cancelled = server.metric("request_cancellations")
        type_in("Go on.\r", " cat")
        terminal.sendintr()
        eventually(lambda: server.metric("request_cancellations") == cancelled + 1)
        type_in("\x04", "")
        terminal.expect(pexpect.EOF)
    (history,) = tmp_path.rglob("history*")
    assert terminal.exitstatus == 0 and "+one\n+two\n+three" in history.read_text()
    assert history.stat().st_mode & 0o777 == 0o600
