"""Projects a step's time on many cores, from its time on one and from the tasks that it has for that many threads.

It is a model, not a measurement. A parallel loop takes the longer of two times, plus a barrier: that of its arithmetic,
in whole rounds of tasks; and that of reading its bytes. What runs on one thread takes as long as it does here.
"""

import argparse
import math
import time
from contextlib import closing
from typing import NamedTuple

from steps import fill_cache, span

from tokenloom.backends.formats import choose_formats, packed_bytes
from tokenloom.backends.native import NativeBackend, StageTimer
from tokenloom.backends.protocol import Capacity
from tokenloom.backends.runtime import Cores
from tokenloom.models.architectures import build_graph
from tokenloom.models.graph import Graph
from tokenloom.models.locate import open_checkpoint

DEPTH = 512
PROMPT_ROWS = 512


class Run(NamedTuple):
    timers: list[StageTimer]
    head_seconds: float


def fastest_run(backend: NativeBackend, rows: int, repeats: int) -> Run:
    runs = []
    for _ in range(repeats):
        backend.take_timers()
        output = backend.forward([span(backend, DEPTH, rows, 1)])
        started = time.perf_counter()
        output.logits(0, 1)
        runs.append(Run(backend.take_timers(), time.perf_counter() - started))
    return min(runs, key=lambda run: sum(timer.seconds for timer in run.timers))


def runs_on(graph: Graph, quantization: str, threads: int, repeats: int) -> dict[int, Run]:
    with closing(NativeBackend(graph, Capacity(), quantization, Cores(threads, pin=False))) as backend:
        fill_cache(backend, DEPTH)
        return {rows: fastest_run(backend, rows, repeats) for rows in (1, PROMPT_ROWS)}


def projected_seconds(alone: Run, many: Run, threads: int, reading_seconds: float, barrier_seconds: float) -> float:
    serial = sum(timer.seconds - timer.seconds_in_loops for timer in alone.timers)
    parallel = alone.head_seconds / threads
    for own, split in zip(alone.timers, many.timers, strict=True):
        tasks = split.tasks / split.loops if split.loops else 1
        parallel += own.seconds_in_loops * math.ceil(tasks / threads) / tasks
    barriers = 1 + sum(timer.loops for timer in many.timers)
    return serial + max(parallel, reading_seconds) + barriers * barrier_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="q8_0")
    parser.add_argument(
        "--machine",
        nargs=3,
        type=float,
        action="append",
        metavar=("CORES", "GB_PER_SECOND", "BARRIER_MICROSECONDS"),
        help="Repeatable. Default: 16 80 2, and 64 400 8.",
    )
    parser.add_argument("--python-ms", type=float, default=0.4, help="the engine's own time for a step")
    given = parser.parse_args()
    graph = build_graph(open_checkpoint(given.model))
    size = packed_bytes(choose_formats(graph, given.quantization))
    alone = runs_on(graph, given.quantization, 1, repeats=3)
    print("cores  rows  barriers  fewest tasks  tokens/s")
    for cores, bandwidth, barrier in given.machine or [(16, 80, 2), (64, 400, 8)]:
        for rows, many in runs_on(graph, given.quantization, int(cores), repeats=1).items():
            seconds = projected_seconds(alone[rows], many, int(cores), size / bandwidth / 1e9, barrier / 1e6)
            barriers = sum(timer.loops for timer in many.timers)
            fewest = min(timer.tasks // timer.loops for timer in many.timers if timer.loops and timer.kind != "rows")
            print(f"{cores:5.0f} {rows:5} {barriers:9} {fewest:13} {rows / (seconds + given.python_ms / 1e3):9.0f}")


if __name__ == "__main__":
    main()
