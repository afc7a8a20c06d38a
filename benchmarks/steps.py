"""Times the native backend's steps by their number of rows, with no server around them."""

import argparse
import time
from collections import defaultdict
from dataclasses import replace

from tokenloom.backends.native import NativeBackend, StageTimer
from tokenloom.backends.protocol import Capacity, Span, StateSpan
from tokenloom.backends.runtime import Cores
from tokenloom.models.architectures import build_graph
from tokenloom.models.graph import Linear
from tokenloom.models.locate import open_checkpoint


def span(backend: NativeBackend, start: int, rows: int, wanted: int) -> Span:
    pages = list(range(backend.traits.cache.pages_for(start + rows)))
    return Span(list(range(rows)), start, pages, wanted, window_pages=pages, state=StateSpan(0, start, start + rows))


def fill_cache(backend: NativeBackend, depth: int) -> None:
    """So that the cache is real memory. Beyond the first pages it is copied, which takes no time at any depth."""
    layout = backend.traits.cache
    backend.forward([span(backend, 0, 64, 0)])
    for kind, pool in layout.pools.items():
        for page in range(2, min(layout.pages_for(depth), pool.count)):
            backend.copy_page(1, page, kind)


def print_profile(timers: list[StageTimer]) -> None:
    by_kind = defaultdict(list)
    for timer in timers:
        by_kind[timer.kind].append(timer)
    for kind, own in by_kind.items():
        seconds = sum(timer.seconds for timer in own)
        serial = seconds - sum(timer.seconds_in_loops for timer in own)
        waiting = sum(timer.waiting_seconds for timer in own)
        loops = sum(timer.loops for timer in own)
        tasks = sum(timer.tasks for timer in own) / max(loops, 1)
        print(
            f"     {kind:15}{seconds * 1e3:8.2f} ms: {serial * 1e3:.2f} on one thread, {waiting * 1e3:.2f} at barriers;"
            f" {loops} loops of {tasks:.0f} tasks"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="q8_0")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--kernels")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--depth", type=int, nargs="+", default=[64], help="tokens already in the cache")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 128])
    parser.add_argument("--repeats", type=int, default=9, help="the fastest counts")
    parser.add_argument("--profile", action="store_true", help="show the time in each kind of operation")
    given = parser.parse_args()
    graph = build_graph(open_checkpoint(given.model))
    graph = replace(graph, context=max(given.depth) + max(given.rows))  # only the speed matters here
    capacity = Capacity(kv_types=(given.kv_cache_dtype, given.kv_cache_dtype))
    backend = NativeBackend(graph, capacity, given.quantization, Cores(given.threads), given.kernels)
    inner = sum(matrix.size for op in graph.operations if isinstance(op, Linear) for matrix in op.targets.values())
    fill_cache(backend, max(given.depth))
    print(f"{backend.traits.description}\ndepth rows  layers ms  head ms  G multiply-adds/s in the layers' products")
    for depth in given.depth:
        for rows in given.rows:
            runs = []
            for _ in range(given.repeats):
                backend.take_timers()
                started = time.perf_counter()
                output = backend.forward([span(backend, depth, rows, min(rows, 64))])
                layers = time.perf_counter() - started
                output.logits(0, min(rows, 64))
                runs.append((layers, time.perf_counter() - started - layers, backend.take_timers()))
            layers, _, timers = min(runs)
            head = min(run[1] for run in runs)
            rate = inner * rows / sum(timer.seconds for timer in timers if timer.kind == "linear") / 1e9
            print(f"{depth:5} {rows:4} {layers * 1e3:10.1f} {head * 1e3:8.1f} {rate:6.0f}")
            if given.profile:
                print_profile(timers)


if __name__ == "__main__":
    main()
