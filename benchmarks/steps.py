"""Times the native backend's steps by their number of rows, with no server around them."""

import argparse
import time

from tokenloom.backends.native import NativeBackend
from tokenloom.backends.protocol import Capacity, Span, StateSpan
from tokenloom.models.architectures import build_graph
from tokenloom.models.graph import Linear
from tokenloom.models.locate import open_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="q8_0")
    parser.add_argument("--kernels")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--depth", type=int, default=64, help="tokens already in the cache")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 128])
    given = parser.parse_args()
    graph = build_graph(open_checkpoint(given.model))
    backend = NativeBackend(graph, Capacity(), given.quantization, given.threads, given.kernels)
    inner = sum(matrix.size for op in graph.operations if isinstance(op, Linear) for matrix in op.targets.values())
    pages = list(range(backend.traits.cache.pages_for(given.depth + max(given.rows))))

    def span(start: int, rows: int) -> Span:
        state = StateSpan(0, start, start + rows)
        return Span(list(range(rows)), start, pages, rows, window_pages=pages, state=state)

    for start in range(0, given.depth, 256):  # so that the cache is real memory
        backend.forward([span(start, min(256, given.depth - start))])
    print(f"{backend.traits.description}\nrows  layers ms  head ms  G multiply-adds/s in the layers")
    for rows in given.rows:
        layers, head = [], []
        for _ in range(15 if rows < 32 else 5):
            started = time.perf_counter()
            output = backend.forward([span(given.depth, rows)])
            layers.append(time.perf_counter() - started)
            output.logits(0, rows)
            head.append(time.perf_counter() - started - layers[-1])
        print(f"{rows:4} {min(layers) * 1e3:10.1f} {min(head) * 1e3:8.1f} {inner * rows / min(layers) / 1e9:6.0f}")


if __name__ == "__main__":
    main()
