"""The time that the hook's process adds to the server's, and the time of `--help`."""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread

from bench.harness.options import suite_parser
from bench.harness.processes import LOOPBACK, run_forkscore
from bench.harness.timing import interleaved
from engine.harness.hook.judge import Check
from engine.harness.hook.policy import BUILT_IN, read_policy
from engine.receipts.records import read_decisions

EVENT = json.dumps({"cwd": "/project", "tool_name": "Bash", "tool_input": {"command": "make test"}})


class InstantServer(BaseHTTPRequestHandler):
    """Answers no at once, so that a model's jitter does not hide the hook's time."""

    def do_POST(self) -> None:
        questions = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["questions"]
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"answers": {name: {"noul": 0.0} for name in questions}}).encode())


def main() -> None:
    parser = suite_parser("bench.hook", __doc__)
    parser.add_argument("--url", help="a running server; by default, a stand-in that answers at once")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    with HTTPServer((LOOPBACK, 0), InstantServer) as stand_in, TemporaryDirectory() as folder:
        Thread(target=stand_in.serve_forever, daemon=True).start()
        url, receipts = (
            args.url or f"http://{LOOPBACK}:{stand_in.server_port}",
            Path(folder, "receipts.jsonl"),
        )
        check, policy = Check(), read_policy(BUILT_IN)
        check.read(BytesIO(EVENT.encode()))
        calls = {
            "server": lambda: check.judge(policy, url),
            "hook": lambda: run_forkscore(["hook", "--url", url, "--receipts", receipts], EVENT),
            "--help": lambda: run_forkscore(["--help"]),
            "bare interpreter": lambda: subprocess.run([sys.executable, "-c", ""], capture_output=True),
        }
        times = interleaved(calls, [()] * (1 + args.rounds))  # the first round warms up
        stand_in.shutdown()
        if errors := {decision.error for decision in read_decisions(receipts)} - {None}:
            sys.exit(f"the hook failed: {errors}")
    times["added by the hook"] = [a - b for a, b in zip(times["hook"], times["server"], strict=True)]
    for name, (_, *warm) in times.items():
        print(f"{name:<18} median {1000 * median(warm):6.1f} ms, worst {1000 * max(warm):6.1f} ms")


if __name__ == "__main__":
    main()
