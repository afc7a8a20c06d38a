"""`tokenloom batch`."""

import asyncio
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from typing import Annotated

from pydantic import Field

from tokenloom.api.bodies import Json
from tokenloom.api.in_process import local_client
from tokenloom.api.settings import ServerSettings
from tokenloom.batch.output import ResultFile, is_stream, open_results
from tokenloom.batch.requests import Line, read_lines
from tokenloom.batch.runner import run_lines
from tokenloom.cli.flags import Command, SettingSources
from tokenloom.cli.local import loaded_registry
from tokenloom.cli.tables import harmless, span
from tokenloom.errors import SetupError
from tokenloom.files import open_text
from tokenloom.logs import set_up_logging
from tokenloom.progress import counting_bar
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
    source, target = (os.path.expanduser(name) for name in (files.input_file, files.output_file))
    if all(map(os.path.isfile, (source, target))) and os.path.samefile(source, target):
        raise SetupError("the output would replace the input; name another file")
    job = json.dumps([model.name, model.defaults], sort_keys=True, default=str)
    with open_text(source) as texts, open_results(target) as results:
        lines = read_lines(texts, job)
        if not (files.overwrite or is_stream(target)):
            results.resume(lines)
        if results.num_done:
            print(f"{target} has {results.num_done} results already", file=sys.stderr)
        first = list(itertools.islice(lines, 1))
        if first or files.overwrite:
            starts_again = files.overwrite and not is_stream(target)
            total = None if is_stream(source) else _count(source)
            asyncio.run(_answer(model, itertools.chain(first, lines), total, results, starts_again))
    print(f"{results.num_done - results.num_failed} succeeded, {results.num_failed} failed", file=sys.stderr)
    return 0


def _count(source: str) -> int:
    with open_text(source) as texts:
        return sum(1 for text in texts if text.strip().lstrip("\ufeff").strip())


async def _answer(
    model: EngineSettings, lines: Iterator[Line], total: int | None, results: ResultFile, starts_again: bool
) -> None:
    # One seed for all would give equal prompts equal samples, so each line's own is made from it.
    defaults = dict(model.defaults)
    seed = defaults.pop("seed", None)
    at_once = min(2 * model.max_num_seqs, model.max_queue)  # so that the next is ready when a place is free
    with loaded_registry(model.model_copy(update={"defaults": defaults})) as registry:
        if starts_again:  # only now, so that a mistyped model costs no earlier results
            results.clear()
        client = local_client(registry, ServerSettings(max_stored_bytes=0))
        news = _News(results, total)
        with counting_bar("Answering", total, results.num_done) as advance:
            async with aclosing(run_lines(client, lines, at_once, seed)) as answers:
                async for line, result in answers:
                    results.write(result)
                    advance()
                    news.tell(line, result)


class _News:
    """What the terminal hears while a batch runs. Each notice comes once, and only the first few do."""

    def __init__(self, results: ResultFile, total: int | None) -> None:
        self._results = results
        self._total = total
        self._told: set[str] = set()
        self._began = self._latest = time.monotonic()
        self._done_before = results.num_done

    def tell(self, line: Line, result: Json) -> None:
        ignored = (result["response"] or {}).get("ignored_fields", [])
        notices = {f"line {line.number}: {name} is ignored": name for name in ignored}
        if result["error"]:
            notices[f"line {line.number}: {result['error']['message']}"] = line.id
        for text, key in notices.items():
            if key not in self._told and len(self._told) < _MOST_NOTICES:
                self._told.add(key)
                print(harmless(text), file=sys.stderr)
        if not sys.stderr.isatty() and time.monotonic() - self._latest > _NEWS_SECONDS:
            self._latest = time.monotonic()
            print(self._progress(), file=sys.stderr)

    def _progress(self) -> str:
        done = self._results.num_done
        if self._total is None:
            return f"{done} done"
        seconds_for_one = (time.monotonic() - self._began) / (done - self._done_before)
        return f"{done} of {self._total} done, about {span(seconds_for_one * (self._total - done))} left"
