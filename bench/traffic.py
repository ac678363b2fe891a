"""The engine under real traffic: conversations, HTTP clients, a wide request's memory."""

import argparse
import asyncio
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil

from bench.harness.client import LightClient, serving
from bench.harness.compare import load_pair
from bench.harness.shapes import SHAPES, TOKENIZER, shrunk
from bench.harness.suite import closed_loop, duration, seconds, suite_parser
from bench.harness.workloads import noul_request
from bench.peers.transformers import forked
from engine import Engine
from engine.schema import parse_request
from engine.tokens import shared_length


def conversations(engine: Engine, model: Any, args: argparse.Namespace) -> None:
    """Every turn of the first conversations in a JSON Lines file, beside forked transformers."""
    rows = [json.loads(line) for line in args.file.read_bytes().splitlines()]
    names = list(dict.fromkeys(row["conversation_id"] for row in rows))[: args.count or 2]
    ours = theirs = 0.0
    before: list[int] = []
    for row in (row for row in rows if row["conversation_id"] in names):
        started = time.perf_counter()
        usage = engine.answer(row).usage
        took = time.perf_counter() - started
        prompt = engine.prompter.encode(parse_request(row))
        distinct = list(map(list, dict.fromkeys(map(tuple, prompt.suffixes))))
        peer = seconds(forked, model, prompt.prefix, distinct)
        again = max(shared_length(before, prompt.prefix) - usage.x_cached_tokens, 0)
        sizes = f"{usage.input_tokens:,} tokens, {usage.x_cached_tokens:,} cached, {again} computed again"
        print(f"{sizes}: {duration(took)} against {duration(peer)}", flush=True)
        ours, theirs, before = ours + took, theirs + peer, prompt.prefix
    print(f"In all {ours:.2f} s against {theirs:.2f} s for forked transformers: {theirs / ours:.2f}x")


def http(engine: Engine, _: Any, args: argparse.Namespace) -> None:
    """One client's latency beside a direct call, and 64 clients' throughput beside `system_one_many`."""
    rng, count = random.Random(0), args.count or 256

    async def measure(client: LightClient) -> None:
        direct, served = [], []
        for _ in range(min(count, 200)):
            direct.append(1000 * seconds(engine.answer, noul_request(rng)))
            served.append((await closed_loop(client.answer, [noul_request(rng)], 1))["median_ms"])
        usage = engine.answer(noul_request(rng)).usage
        print(f"One client, {usage.input_tokens - usage.x_cached_tokens} tokens computed:", end=" ")
        print(f"{statistics.median(direct):.2f} ms direct, {statistics.median(served):.2f} ms over HTTP")
        for _ in range(2):
            replies = engine.system_one_many([noul_request(rng) for _ in range(count)])
            many = count / await asyncio.to_thread(seconds, list, replies)
            requests = [noul_request(rng) for _ in range(count)]
            rate = (await closed_loop(client.answer, requests, 64))["per_second"]
            print(f"system_one_many {many:.2f}/s, 64 HTTP clients {rate:.2f}/s ({rate / many:.0%})")

    with serving(engine) as client:
        asyncio.run(measure(client))


def memory(engine: Engine, _: Any, args: argparse.Namespace) -> None:
    """The peak that 200 questions on a state of about 4,000 tokens add to this process."""
    request = noul_request(random.Random(0), 3970, args.count or 200)
    process = psutil.Process()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.answer, request)
        while wait([reply], timeout=0.002).not_done:
            peak = max(peak, process.memory_info().rss)
    print(f"{reply.result().usage.input_tokens:,} tokens added {(peak - before) / 1e6:.0f} MB at the peak")


def main() -> None:
    measures = {measure.__name__: measure for measure in (conversations, http, memory)}
    parser = suite_parser("bench.traffic", __doc__, "--device", "--dtype")
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model", help="a hub id, a folder, or a shape as for `python -m bench`")
    parser.add_argument("--file", type=Path, help="JSON Lines of conversation_id, state and questions")
    parser.add_argument("--count", type=int, help="conversations, requests or questions")
    parser.add_argument("--tiny", action="store_true", help="shrink a shape, so that the host's work shows")
    args = parser.parse_args()
    if args.measure == "conversations" and not args.file:
        parser.error("conversations needs --file")
    changes = shrunk(args.model) if args.tiny and args.model in SHAPES else {}
    engine, model = load_pair(args.model, args.device, args.dtype, TOKENIZER, **changes)
    with engine:
        measures[args.measure](engine, model, args)


if __name__ == "__main__":
    main()
