"""Runs a workload on each server in turn, round by round, so that a noisy machine slows all alike."""

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from statistics import median

from tokenloom.bench.client import Reply, Server
from tokenloom.bench.workloads import TICKET, WORKLOADS, Round
from tokenloom.errors import SetupError


@dataclass(frozen=True)
class Figures:
    """What one server did in one workload."""

    server: str
    rate: float  # the median over rounds
    first_token_ms: float  # the median over requests
    gap_p50_ms: float | None  # between the chunks of a stream
    gap_p99_ms: float | None


@dataclass(frozen=True)
class Result:
    """One workload's figures, with the servers in the order in which they were given."""

    workload: str
    unit: str
    servers: list[Figures]
    ratio: float | None  # the median, over rounds, of the first server's rate to the best of the others'


def race(servers: Sequence[Server], name: str, rounds: int, seed: int) -> Result:
    workload = WORKLOADS[name]
    runs = [
        [_run(s, workload.make(Random(f"{seed} {name} {n}")), workload.unit) for s in servers] for n in range(rounds)
    ]
    figures = [_figures(server.name, own) for server, own in zip(servers, zip(*runs, strict=True), strict=True)]
    ratios = [first[0] / max(rate for rate, _ in others) for first, *others in runs if others]
    return Result(name, workload.unit, figures, median(ratios) if ratios else None)


def _run(server: Server, plan: Round, unit: str) -> tuple[float, list[Reply]]:
    for ask in plan.before:
        server.chat(ask.system, ask.prompt, ask.fields)
    started = time.perf_counter()
    with ThreadPoolExecutor(len(plan.asks)) as pool:
        replies = list(pool.map(lambda ask: server.chat(ask.system, ask.prompt, ask.fields), plan.asks))
    seconds = time.perf_counter() - started
    if unit == "requests/min":
        for reply in replies:
            _check_ticket(server, reply.text)
        return 60 * len(replies) / seconds, replies
    done = sum(reply.completion_tokens if unit == "tokens/s" else reply.prompt_tokens for reply in replies)
    return done / seconds, replies


def _check_ticket(server: Server, text: str) -> None:
    """A server that skips the schema would otherwise win."""
    try:
        complete = sorted(json.loads(text)) == sorted(TICKET["required"])
    except (ValueError, TypeError):
        complete = False
    if not complete:
        raise SetupError(f"{server.name} did not follow the schema: {text[:200]!r}")


def _figures(name: str, runs: Sequence[tuple[float, list[Reply]]]) -> Figures:
    replies = [reply for _, batch in runs for reply in batch]
    gaps = sorted(1000 * (after - before) for reply in replies for before, after in pairwise(reply.arrivals))
    p50, p99 = (gaps[int(share * len(gaps))] if gaps else None for share in (0.5, 0.99))
    return Figures(name, median(rate for rate, _ in runs), 1000 * median(r.arrivals[0] for r in replies), p50, p99)
