"""Time the hook's whole process against the server's own time for the same request, and `--help`."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread

from engine.harness.hook.judge import Check
from engine.harness.hook.policy import BUILT_IN, read_policy
from engine.receipts.records import read_decisions

EVENT = json.dumps({"cwd": "/project", "tool_name": "Bash", "tool_input": {"command": "make test"}}).encode()


class Instant(BaseHTTPRequestHandler):
    """Answers no at once, so that a model's jitter does not hide the hook's time."""

    def do_POST(self) -> None:
        questions = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["questions"]
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"answers": {name: {"noul": 0.0} for name in questions}}).encode())


def python(*arguments: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, *arguments], input=EVENT, capture_output=True, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.hook", description=__doc__)
    parser.add_argument("--url", help="a running server; by default, a stand-in that answers at once")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    with HTTPServer(("127.0.0.1", 0), Instant) as stand_in, TemporaryDirectory() as folder:
        Thread(target=stand_in.serve_forever, daemon=True).start()
        url, receipts = args.url or f"http://127.0.0.1:{stand_in.server_port}", Path(folder, "receipts.jsonl")
        check, policy = Check(), read_policy(BUILT_IN)
        check.read(BytesIO(EVENT))
        field = {
            "server": lambda: check.judge(policy, url),
            "hook": python("-m", "engine", "hook", "--url", url, "--receipts", str(receipts)),
            "--help": python("-m", "engine", "--help"),
            "bare interpreter": python("-c", ""),
        }
        times: dict[str, list[float]] = {name: [] for name in field}
        for _ in range(1 + args.rounds):
            for name, work in field.items():
                started = time.perf_counter()
                work()
                times[name].append(1000 * (time.perf_counter() - started))
        stand_in.shutdown()
        if errors := {decision.error for decision in read_decisions(receipts)} - {None}:
            sys.exit(f"the hook failed: {errors}")
    times["added by the hook"] = [a - b for a, b in zip(times["hook"], times["server"], strict=True)]
    for name, (_, *warm) in times.items():
        print(f"{name:<18} median {median(warm):6.1f} ms, worst {max(warm):6.1f} ms")


if __name__ == "__main__":
    main()
