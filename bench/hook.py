"""The time that the hook's process adds to the server's, and the time of `--help`."""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

from bench.harness.processes import LOOPBACK, run_forkscore
from bench.harness.suite import interleaved, print_times, suite_parser
from engine.harness.hook.judge import Check
from engine.harness.hook.policy import BUILT_IN, read_policy
from engine.receipts.records import read_decisions

ROUNDS = 20
EVENT = json.dumps({"cwd": "/project", "tool_name": "Bash", "tool_input": {"command": "make test"}})


class InstantServer(BaseHTTPRequestHandler):
    """Answers no at once, so that a model's jitter does not hide the hook's time."""

    def do_POST(self) -> None:
        questions = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["questions"]
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"answers": {name: {"noul": 0.0} for name in questions}}).encode())


def main() -> None:
    suite_parser("bench.hook", __doc__).parse_args()
    with HTTPServer((LOOPBACK, 0), InstantServer) as stand_in, TemporaryDirectory() as folder:
        Thread(target=stand_in.serve_forever, daemon=True).start()
        url, receipts = f"http://{LOOPBACK}:{stand_in.server_port}", Path(folder, "receipts.jsonl")
        check, policy = Check(), read_policy(BUILT_IN)
        check.read(BytesIO(EVENT.encode()))
        calls = {
            "bare interpreter": lambda: subprocess.run([sys.executable, "-c", ""], capture_output=True),
            "server": lambda: check.judge(policy, url),
            "hook": lambda: run_forkscore(["hook", "--url", url, "--receipts", receipts], EVENT),
            "--help": lambda: run_forkscore(["--help"]),
        }
        times = interleaved(calls, [()] * (1 + ROUNDS))  # the first round warms up
        stand_in.shutdown()
        if errors := {decision.error for decision in read_decisions(receipts)} - {None}:
            sys.exit(f"the hook failed: {errors}")
    times["added by the hook"] = [a - b for a, b in zip(times["hook"], times["server"], strict=True)]
    print_times("Call", {name: samples[1:] for name, samples in times.items()})


if __name__ == "__main__":
    main()
