"""Soak `forkscore serve` with mixed requests, bad clients and reloads; check every answer."""

import asyncio
import random
import resource
import signal
import socket
import sys
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from bench.harness.client import LightClient
from bench.harness.processes import FORKSCORE, LOOPBACK, started
from bench.harness.shapes import saved_shape, shrunk
from bench.harness.suite import closed_loop, suite_parser
from bench.harness.workloads import WORDS, words
from engine import Engine
from engine.readout.calibration import Calibration

CONTEXT = 1024
CLIENTS = 32
FILE_LIMIT = 512  # the server's limit on open files, which the held connections must reach
HELD = 1500  # idle and stalled connections to keep open; beyond this, the oldest is closed
TOLERANCE = 1e-4
KEYS = "first: soak-key-1\nsoak-key-2\n"

Answered = list[tuple[dict[str, Any], dict[str, float]]]


class Soak:
    """The clients of one server. Reloads write the two `calibrations` to its calibration file in turn."""

    def __init__(self, server: psutil.Process, port: int, work: Path, calibrations: list[str]) -> None:
        self.outcomes = Counter[str]()
        self.answered = defaultdict[str, Answered](list)  # by the calibration that the reply names
        self._server, self._port, self._work = server, port, work
        self._rng = random.Random(0)
        self._clients = [LightClient(port, f"soak-key-{number}") for number in (1, 2)]
        self._stranger = LightClient(port, "wrong")
        self._openings = [words(self._rng, 100) for _ in range(20)]
        self._held = deque[socket.socket]()
        whole, other = calibrations
        self._files = cycle(
            [(KEYS + "third: new\n", other), ("", other[:50]), (KEYS, whole), (KEYS[:12], "")]
        )

    async def run(self, count: int) -> None:
        for part in range(10):
            await closed_loop(self._send, range(count * part // 10, count * (part + 1) // 10), CLIENTS)
            memory, files = self._server.memory_info().rss / 2**20, self._server.num_fds()
            print(f"{(part + 1) * 10:3}%: {memory:.1f} MiB resident, {files} files open", flush=True)

    async def _send(self, number: int) -> None:
        rng = self._rng
        client, request, kind = rng.choice(self._clients), self._request(), rng.random()
        if number % 100 == 50:
            self._reload()
        if rng.random() < 0.3:
            await self._hold(client.message(request))
        body: object = request
        if kind < 0.02:
            client = self._stranger
        elif kind < 0.1:
            long = request | {"state": words(rng, CONTEXT)}
            body = rng.choice([b"{", b"\xff\x00", b"[" * 500, request | {"questions": {}}, long])
        try:
            patience = rng.uniform(0, 0.2) if kind > 0.9 else None
            status, reply = await asyncio.wait_for(client.post(body), patience)
        except TimeoutError:
            self.outcomes["vanished"] += 1
        except (ConnectionError, asyncio.IncompleteReadError):
            self.outcomes["dropped"] += 1
        else:
            self.outcomes[str(status)] += 1
            if status == 200:
                self.answered[reply["x_calibration"]].append((request, _first_options(reply)))

    async def _hold(self, message: bytes) -> None:
        """One more connection that sends nothing, half of its headers, or half of its body."""
        kind, size = self._rng.choice([("idle", 0), ("stalled headers", 30), ("stalled body", -20)])
        self._held.append(held := socket.socket())
        held.setblocking(False)
        await asyncio.get_running_loop().sock_connect(held, (LOOPBACK, self._port))
        with suppress(ConnectionError):
            held.send(message[:size])
        self.outcomes[kind] += 1
        if len(self._held) > HELD:
            self._held.popleft().close()

    def _reload(self) -> None:
        """Replace the keys and the calibration, and signal. Every second time they are empty or cut short."""
        for name, text in zip(("keys", "calibration.json"), next(self._files), strict=True):
            (self._work / "next").write_text(text)
            (self._work / "next").replace(self._work / name)
        self._server.send_signal(signal.SIGHUP)
        self.outcomes["SIGHUP"] += 1

    def _request(self) -> dict[str, Any]:
        rng, questions = self._rng, {}
        for number in range(rng.randint(1, 3)):
            kind, criteria = rng.choice(
                [("noul", None), ("choice", dict.fromkeys(rng.sample(WORDS, 2))), ("score", ["low", "high"])]
            )
            questions[f"q{number}"] = {"type": kind, "instructions": words(rng, 6), "criteria": criteria}
        state = [rng.choice([*self._openings, ""]), words(rng, rng.choice([1, 10, 60]))]
        return {"state": state, "questions": questions}


def _first_options(reply: dict[str, Any]) -> dict[str, float]:
    """The probability of each question's first option."""
    return {
        name: answer["noul"] if "noul" in answer else next(iter(answer["probabilities"].values()))
        for name, answer in reply["answers"].items()
    }


def _differ(a: dict[str, float], b: dict[str, float]) -> bool:
    return a.keys() != b.keys() or any(abs(a[name] - b[name]) > TOLERANCE for name in a)


def _check(engine: Engine, answered: Answered) -> Counter[str]:
    """Count the answers that a fresh engine contradicts; `control`, if each had been its neighbour's."""
    replies = engine.system_one_many(request for request, _ in answered)
    right = [_first_options(reply.model_dump()) for reply in replies]
    got = [numbers for _, numbers in answered]
    return Counter(
        checked=len(got),
        wrong=sum(map(_differ, got, right)),
        control=sum(map(_differ, got, right[1:] + right[:1])),
    )


def main() -> None:
    parser = suite_parser("bench.soak", __doc__)
    parser.add_argument("--count", type=int, default=10_000, help="requests")
    count = parser.parse_args().count
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with TemporaryDirectory() as folder:
        work = Path(folder)
        sizes = shrunk("SmolLM2-135M", num_hidden_layers=2, head_dim=16, max_position_embeddings=CONTEXT)
        model = saved_shape("SmolLM2-135M", work, **sizes).rename(work / "model")
        engine = Engine.load(model, device="cpu", dtype="float32", tune=False)
        kinds = ("noul:2", "choice:2", "score:2")
        fits = [Calibration(setup=engine.setup, temperatures=dict.fromkeys(kinds, t)) for t in (0.7, 1.5)]
        fits[0].save(calibration := work / "calibration.json")
        (work / "keys").write_text(KEYS)
        command: list[object] = [*FORKSCORE, "serve", "--model", model, "--no-tune"]
        command += ["--device", "cpu", "--dtype", "float32", "--cache-mib", 8]  # the cache soon fills
        command += ["--api-keys-file", work / "keys", "--calibration", calibration]
        command += ["--receipts", work / "receipts"]

        resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_LIMIT, most_files))
        with (work / "log").open("wb") as errors, started(command, errors) as (server, port):
            resource.setrlimit(resource.RLIMIT_NOFILE, (4 * HELD, most_files))
            soak = Soak(psutil.Process(server.pid), port, work, [fit.model_dump_json() for fit in fits])
            began = time.monotonic()
            asyncio.run(soak.run(count))
            print(f"In {time.monotonic() - began:.0f} s: {dict(sorted(soak.outcomes.items()))}", flush=True)
            server.kill()
        log = (work / "log").read_text()
        said = Counter(" ".join(line.split()[:5]).split(": /")[0].rstrip(":") for line in log.splitlines())
        print(f"The log has {len(log):,} bytes: {dict(said)}")

        checks = Counter[str]()
        for fit in fits:
            calibration.write_text(fit.model_dump_json())
            engine.load_calibration(calibration)
            checks.update(_check(engine, soak.answered.pop(fit.digest, [])))
    print(f"{checks['wrong']} of {checks['checked']:,} are wrong; crossed, {checks['control']:,} would be")
    failed = any(outcome.startswith("5") or outcome == "dropped" for outcome in soak.outcomes)
    sys.exit(bool(failed or checks["wrong"] or soak.answered))


if __name__ == "__main__":
    main()
