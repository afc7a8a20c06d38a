"""`tokenloom chat`."""

import sys
from collections.abc import Sequence

from tokenloom.cli.flags import SettingSources
from tokenloom.errors import RequestError, SetupError
from tokenloom.llm import LLM
from tokenloom.logs import set_up_logging
from tokenloom.serving.loading import known_task
from tokenloom.serving.settings import EngineSettings

_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)])  # an answer must not drive the terminal


def run(arguments: Sequence[str]) -> int:
    settings = SettingSources("chat", [EngineSettings], arguments).models()[0]
    set_up_logging("warning", as_json=False)
    messages: list[dict[str, str]] = []
    if known_task(settings) not in (None, "generate"):
        raise SetupError(f"{settings.model} cannot chat; `tokenloom serve` serves its embeddings or scores")
    with LLM(settings.model, **settings.model_dump(exclude_unset=True, exclude={"model"})) as llm:
        print("Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves.", file=sys.stderr)
        while True:
            try:
                text = input("> " if sys.stdin.isatty() else "").strip()
            except EOFError:
                return 0
            if text == "/clear":
                messages.clear()
            elif text:
                messages += _exchange(llm, messages, text)


def _exchange(llm: LLM, earlier: list[dict[str, str]], text: str) -> list[dict[str, str]]:
    question = {"role": "user", "content": text}
    answer = ""
    try:
        for piece in llm.stream([*earlier, question]):
            answer += piece
            print(piece.translate(_CONTROLS), end="", flush=True)
    except KeyboardInterrupt:
        pass
    except RequestError as error:
        print(error, file=sys.stderr)
        return []
    print("\n")
    return [question, {"role": "assistant", "content": answer}]
