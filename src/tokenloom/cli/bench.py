"""`tokenloom bench`."""

import argparse
import json
import secrets
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from tokenloom.bench import report
from tokenloom.bench.client import Server
from tokenloom.bench.race import race
from tokenloom.bench.workloads import WORKLOADS
from tokenloom.errors import SetupError
from tokenloom.serving.settings import flag_of
from tokenloom.suggestions import did_you_mean


def run(arguments: Sequence[str]) -> int:
    listing = "; ".join(f"{name}: {workload.description}" for name, workload in WORKLOADS.items())
    parser = argparse.ArgumentParser("tokenloom bench", description="Races OpenAI-compatible servers.")
    parser.add_argument("urls", nargs="+", metavar="[NAME=]URL", help="The ratio is the first to the best other.")
    parser.add_argument(
        "--workload", "-w", action="append", choices=WORKLOADS, help=f"Repeatable; default: all but long. {listing}."
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="Default: new text on every run.")
    parser.add_argument("--api-key", help="Sent to every server.")
    parser.add_argument("--model", help="Default: the first that each server lists.")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="Also draw a chart.")
    given, stray = parser.parse_known_args(arguments)
    if stray:
        flag = stray[0].partition("=")[0]
        flags = [flag_of(name) for name in vars(given) if name != "urls"]
        parser.error(f"{flag} is not a flag{did_you_mean(flag, flags)}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    servers = [Server(url, given.api_key, given.model) for url in given.urls]
    for server in servers:
        server.chat("Be brief.", "Hello.", {"max_tokens": 4})
    results = []
    for name in given.workload or [name for name in WORKLOADS if name != "long"]:  # which needs a context of 8,192
        print(f"{name}...", file=sys.stderr)
        results.append(race(servers, name, given.rounds, given.seed))
    if given.json:
        print(json.dumps({"seed": given.seed, "rounds": given.rounds, "results": list(map(asdict, results))}, indent=2))
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(report.table(results))
    if given.chart:
        try:
            given.chart.write_text(report.chart(results), "utf-8")
        except OSError as error:
            raise SetupError(f"cannot write {given.chart}: {error.strerror}") from None
    return 0
