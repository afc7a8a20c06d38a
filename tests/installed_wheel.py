"""Serves a real model from whatever Tokenloom is installed, and asks it a question. It needs nothing else.

cibuildwheel runs it on each wheel, and so does test_wheel.py.
"""

import json
import re
import subprocess
import sys
import urllib.request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


def main():
    command = [sys.executable, "-m", "tokenloom", "serve", MODEL, "--port", "0", "--max-model-len", "512"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if found := re.search(r"Serving .* at (\S+)", line):
                    break
            else:
                sys.exit("the server did not start")
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            answer = json.load(fetch(f"{found[1]}/v1/chat/completions", json.dumps(QUESTION).encode()))
            assert "Paris" in answer["choices"][0]["message"]["content"], answer
            assert b"import" in fetch(f"{found[1]}/playground/app.js").read()
        finally:
            server.kill()


if __name__ == "__main__":
    main()
