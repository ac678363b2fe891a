"""Measure the engine under real traffic: conversations, HTTP clients, and a wide request's memory."""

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

from bench import peers
from bench.client import Client, serving
from bench.compare import load_pair, seconds
from bench.load import closed_loop
from bench.shapes import TOKENIZER
from engine import Engine
from engine.schema import parse_request
from engine.tokens import shared_length

WORDS = [
    "order",
    "late",
    "refund",
    "box",
    "van",
    "door",
    "rain",
    "price",
    "card",
    "phone",
    "help",
    "week",
    "lost",
    "broken",
    "thanks",
    "again",
]
TINY: dict[str, Any] = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "max_position_embeddings": 4096,
}


def draw(rng: random.Random, state: int = 20, questions: int = 6) -> dict[str, Any]:
    """A request of new text. By default it has about as many tokens as the short workload."""

    def words(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count))

    asked = {f"q{i}": {"type": "noul", "instructions": words(28)} for i in range(questions)}
    return {"state": words(state), "questions": asked}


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
        peer = seconds(peers.forked, model, prompt.prefix, distinct)
        again = max(shared_length(before, prompt.prefix) - usage.x_cached_tokens, 0)
        print(
            f"{usage.input_tokens:6} tokens, {usage.x_cached_tokens:6} cached, {again:3} seen before:",
            end="",
        )
        print(f"{1000 * took:10,.1f} ms against {1000 * peer:,.1f}", flush=True)
        ours, theirs, before = ours + took, theirs + peer, prompt.prefix
    print(f"In all {ours:.2f} s against {theirs:.2f} s for forked transformers: {theirs / ours:.2f}x")


def http(engine: Engine, _: Any, args: argparse.Namespace) -> None:
    """One client's latency beside a direct call, and 64 clients' throughput beside `system_one_many`."""
    rng, count = random.Random(0), args.count or 256

    async def measure(client: Client) -> None:
        direct, served = [], []
        for _ in range(min(count, 200)):
            direct.append(1000 * seconds(engine.answer, draw(rng)))
            served.append((await closed_loop(client.answer, [draw(rng)], 1))["median_ms"])
        usage = engine.answer(draw(rng)).usage
        print(f"One client, {usage.input_tokens - usage.x_cached_tokens} tokens computed:", end=" ")
        print(f"{statistics.median(direct):.2f} ms direct, {statistics.median(served):.2f} ms over HTTP")
        for _ in range(2):
            replies = engine.system_one_many([draw(rng) for _ in range(count)])
            many = count / await asyncio.to_thread(seconds, list, replies)
            crowd = (await closed_loop(client.answer, [draw(rng) for _ in range(count)], 64))["per_second"]
            print(
                f"system_one_many {many:.2f}/s, 64 HTTP clients {crowd:.2f}/s ({crowd / many:.0%})",
                flush=True,
            )

    with serving(engine) as client:
        asyncio.run(measure(client))


def memory(engine: Engine, _: Any, args: argparse.Namespace) -> None:
    """The peak that 200 questions on a state of about 4,000 tokens add to this process."""
    request = draw(random.Random(0), 3970, args.count or 200)
    before = peak = _resident()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(engine.answer, request)
        while wait([reply], timeout=0.002).not_done:
            peak = max(peak, _resident())
    print(f"{reply.result().usage.input_tokens:,} tokens added {(peak - before) / 1e6:.0f} MB at the peak")


def _resident() -> int:
    return psutil.Process().memory_info().rss


def main() -> None:
    measures = {measure.__name__: measure for measure in (conversations, http, memory)}
    parser = argparse.ArgumentParser(prog="python -m bench.traffic", description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model", help="a hub id, a folder, or a shape as for `python -m bench`")
    parser.add_argument(
        "--file", type=Path, help="for conversations: rows of conversation_id, state, questions"
    )
    parser.add_argument("--count", type=int, help="conversations, requests or questions")
    parser.add_argument("--tiny", action="store_true", help="shrink a shape, so that the host's work shows")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="for a shape")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    if args.measure == "conversations" and not args.file:
        parser.error("conversations needs --file")
    engine, model = load_pair(
        args.model, args.device, args.dtype, args.tokenizer, **TINY if args.tiny else {}
    )
    with engine:
        measures[args.measure](engine, model, args)


if __name__ == "__main__":
    main()
