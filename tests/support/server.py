"""Runs `tokenloom serve` as users do, on a free port of loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.client import CONTEXT, Client

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tokenloom"]


@contextlib.contextmanager
def serving(model, *flags, key="secret", env=None):
    flags = ["--port", "0", "--max-model-len", str(CONTEXT), *(["--api-key", key] if key else []), *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as file:
            process = subprocess.Popen(
                [*COMMAND, "serve", *([str(model)] if model else []), *flags], stderr=file, env=os.environ | (env or {})
            )
        try:
            deadline = time.monotonic() + 600  # the model may have to be downloaded
            while not (found := re.search(r"Serving .* at http://[^ ]+?:(\d+)\D", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            client = Client(int(found[1]), key or "none")
            client.process, client.log = process, log
            with contextlib.closing(client.http):
                yield client
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(40)
            finally:
                process.kill()
