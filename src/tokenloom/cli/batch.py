"""`tokenloom batch`."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing, nullcontext
from typing import Annotated

from pydantic import Field

from tokenloom.api.bodies import Json
from tokenloom.api.in_process import local_client
from tokenloom.api.settings import ServerSettings
from tokenloom.batch.output import ResultFile, is_stream, open_results
from tokenloom.batch.requests import Line, filled_lines, read_lines
from tokenloom.batch.runner import run_lines
from tokenloom.cli.flags import Command, SettingSources
from tokenloom.cli.local import loaded_registry
from tokenloom.cli.signals import handling
from tokenloom.cli.tables import harmless, span
from tokenloom.errors import SetupError
from tokenloom.files import open_text
from tokenloom.logs import set_up_logging
from tokenloom.progress import counting_bar
from tokenloom.serving.fingerprint import job_identity
from tokenloom.serving.loading import weight_digests
from tokenloom.serving.registry import ModelRegistry
from tokenloom.serving.settings import Also, EngineSettings, OnlyAsFlag, Settings

_MOST_NOTICES = 20
_NEWS_SECONDS = 30.0  # between two lines of progress, where there is no terminal for a bar


class _BatchSettings(Settings):
    input_file: Annotated[str, Also("-i", "--input")] = Field(min_length=1)
    """The requests: a JSON object on each line, with custom_id, method, url and body. - is standard input."""
    output_file: Annotated[str, Also("-o", "--output")] = Field(min_length=1)
    """The results, in the same order. If it has some already, the batch goes on after them. - is standard output."""
    overwrite: Annotated[bool, OnlyAsFlag()] = False
    """Start that file again."""


_BATCH = Command(
    "batch",
    "MODEL -i FILE -o FILE [flags]",
    [
        "Answers a file in the format of OpenAI's Batch API. A bad line gets an error, and the rest go on. After a"
        " kill, the same command finishes the job, with the same bytes as an unbroken run.",
        '  {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [...]}}',
    ],
    [_BatchSettings, EngineSettings],
    hidden_groups={"Limits", "Several models"},
)


def run(arguments: Sequence[str]) -> int:
    sources = SettingSources(_BATCH, arguments)
    files = sources.build(_BatchSettings)
    model = sources.first_model()
    set_up_logging("warning", as_json=False)
    sources.tell_of_idle_flags()
    source, target = (os.path.expanduser(name) for name in (files.input_file, files.output_file))
    texts = open_text(source)  # never closed, since a thread may be waiting on a pipe inside it
    if os.path.isfile(target) and os.path.samestat(os.fstat(texts.fileno()), os.stat(target)):
        raise SetupError("the output would replace the input; name another file")
    with (
        open_results(target) as results,
        loaded_registry(_for_a_batch(model)) as registry,
        handling([signal.SIGTERM], lambda number: signal.default_int_handler(number, None)),  # as for Ctrl-C
    ):
        lines = read_lines(texts, job_identity(weight_digests(model), model))
        if files.overwrite and not is_stream(target):
            results.clear()  # only now, so that a mistyped model costs no earlier results
        elif not is_stream(target):
            results.resume(lines)
        if results.num_done:
            print(f"{target} has {results.num_done} results already", file=sys.stderr)
        total = None if is_stream(source) else _count(source)
        shows_bar = not (is_stream(target) and sys.stdout.isatty())
        try:
            asyncio.run(_answer(registry, model, lines, _News(results, total, model.name), shows_bar))
        except KeyboardInterrupt:
            print("Stopped." if is_stream(target) else "Stopped. The same command goes on from here.", file=sys.stderr)
            raise
    print(f"{results.num_done - results.num_failed} succeeded, {results.num_failed} failed", file=sys.stderr)
    return 0


def _at_once(model: EngineSettings) -> int:
    """Twice as many requests as run, so that the next is ready when a place is free."""
    return 2 * model.max_num_seqs


def _for_a_batch(model: EngineSettings) -> EngineSettings:
    """Its queue has room for all that we send. It has no seed, which would give equal prompts equal samples."""
    defaults = {name: value for name, value in model.defaults.items() if name != "seed"}
    return model.model_copy(update={"defaults": defaults, "max_queue": _at_once(model) * model.max_choices})


def _count(source: str) -> int:
    with open_text(source) as texts:
        return sum(1 for _ in filled_lines(texts))


async def _answer(
    registry: ModelRegistry, model: EngineSettings, lines: Iterator[Line], news: "_News", shows_bar: bool
) -> None:
    client = local_client(registry, ServerSettings(max_stored_bytes=0))
    results = news.results
    with counting_bar("Answering", news.total, results.num_done) if shows_bar else nullcontext(lambda: None) as advance:
        async with aclosing(run_lines(client, lines, _at_once(model), model.defaults.get("seed"))) as answers:
            async for line, result in answers:
                results.write(result)
                advance()
                news.tell(line, result)


class _News:
    """What the terminal hears while a batch runs. Each notice comes once, and only the first few of a kind do."""

    def __init__(self, results: ResultFile, total: int | None, model: str) -> None:
        self.results = results
        self.total = total
        self._model = model
        self._told: set[str] = set()
        self._num_errors = 0
        self._began = self._latest = time.monotonic()
        self._done_before = results.num_done

    def tell(self, line: Line, result: Json) -> None:
        response = result["response"] or {}
        notices = [f"{name} is ignored" for name in response.get("ignored_fields", [])]
        asked = (line.body or {}).get("model")
        if asked and response.get("body", {}).get("model") == self._model != asked:
            notices.append(f"{self._model} answers in the place of {str(asked)[:200]}")
        for text in notices:
            if text not in self._told and len(self._told) < _MOST_NOTICES:
                self._told.add(text)
                print(harmless(f"line {line.number}: {text}"), file=sys.stderr)
        if result["error"] and self._num_errors < _MOST_NOTICES:
            self._num_errors += 1
            print(harmless(f"line {line.number}: {result['error']['message']}"), file=sys.stderr)
        if not sys.stderr.isatty() and time.monotonic() - self._latest > _NEWS_SECONDS:
            self._latest = time.monotonic()
            print(self._progress(), file=sys.stderr)

    def _progress(self) -> str:
        done = self.results.num_done
        if self.total is None:
            return f"{done} done"
        seconds_for_one = (time.monotonic() - self._began) / (done - self._done_before)
        return f"{done} of {self.total} done, about {span(seconds_for_one * (self.total - done))} left"
