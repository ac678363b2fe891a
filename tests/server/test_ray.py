"""The commands on a Ray cluster of two workers, one of which is killed midway."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ipaddress import ip_address
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import psutil
import pytest
from ray.cluster_utils import Cluster
from typesafe_sdk import TypeSafeClient

from engine.cluster import LOCAL_NODE, kept_local
from engine.schema import Usage
from tests.support.batch import TOO_LONG, run, summary, write
from tests.support.scripted import lines
from tests.support.serving import (
    PATIENCE,
    QUESTIONS,
    REQUEST,
    ROUTE,
    metrics,
    refusal,
    tiny_engine,
    tiny_folder,
    wait_until,
)

pytestmark = [pytest.mark.slow, pytest.mark.hub]

ROOT = Path(__file__).parents[2]
NODE = LOCAL_NODE | {"object_store_memory": 80 * 2**20}
POLICY = " ".join(f"Rule {n}: report any leak in room {n}." for n in range(30))


@pytest.fixture(scope="module")
def cluster():
    """A head node that the tests share, since nodes are slow to start. Each adds the workers it lacks."""
    # Ray's sockets need a shorter path than pytest's.
    with (
        pytest.MonkeyPatch.context() as patch,
        kept_local(),
        TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        patch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'kernels'}", prepend=":")
        patch.setenv("RAY_memory_monitor_refresh_ms", "0")  # other tests' memory is no reason to kill
        patch.setenv("RAY_worker_niceness", "0")  # or tests that run alongside starve the workers
        patch.setenv("RAY_TMPDIR", folder)
        cluster = Cluster(enable_token_auth=False)
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
        try:
            cluster.add_node(num_cpus=0, _system_config=quick, no_monitor=True, **NODE)
            yield cluster
        finally:
            cluster.shutdown()


def add_workers(cluster, total):
    while len(cluster.worker_nodes) < total:
        cluster.add_node(num_cpus=1, **NODE)


@contextmanager
def started(cluster, *arguments):
    model = ["--model", tiny_folder().name, "--dtype", "float32", "--no-tune"]
    command = [sys.executable, "-m", "engine", *arguments, *model, "--ray", cluster.address]
    with subprocess.Popen(
        list(map(str, command)), cwd=tiny_folder().parent, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def kill_a_worker(cluster):
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)


def check_guards(client):
    asked = REQUEST | {"questions": dict.fromkeys("abc", QUESTIONS["leak"])}
    refusals = [
        (client.post(ROUTE, json=REQUEST, headers={"authorization": ""}), 403, "authentication_error"),
        (client.get("/metrics", headers={"authorization": "Bearer no"}), 401, "authentication_error"),
        (client.post(ROUTE, json=REQUEST, headers={"origin": "http://page.test"}), 403, "permission_error"),
        (client.post(ROUTE, content=iter([b" " * 2**20, b"{}"])), 413, "api_usage_error"),
        (client.post(ROUTE, json=REQUEST | {"state": TOO_LONG}), 400, "max_tokens_exceeded"),
    ]
    assert [refusal(reply) for reply, *_ in refusals] == [tuple(expected) for _, *expected in refusals]
    assert client.post(ROUTE, json=asked).status_code == 422
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in psutil.Process().children(recursive=True)
        if process.is_running() and "ray" in process.name() + " ".join(process.cmdline())
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    commands = [" ".join(process.cmdline()) for process in psutil.Process().children(recursive=True)]
    assert not [command for command in commands if "dashboard/dashboard.py" in command]
    assert listening and all(ip_address(address).is_loopback for address in listening)


def check_affinity(sdk):
    """Five conversations, so that taking turns among two replicas would move each of them every time."""
    chats = [[{"role": "system", "content": POLICY}] for _ in range(5)]
    shared = tiny_engine().system_one(chats[0], QUESTIONS).usage.input_tokens
    turns = []
    for turn in range(3):
        for number, chat in enumerate(chats):
            chat.append({"role": "user", "content": f"{number} " + f"Tap {turn} drips. " * 50})
        replies = [sdk.system_one(chat, QUESTIONS).raw_http_response.json() for chat in chats]
        turns.append([Usage(**reply["usage"]) for reply in replies])
    assert sum(usage.x_cached_tokens < shared / 2 for usage in turns[0]) == 2  # once on each replica
    for earlier, later in zip(turns[0] + turns[1], turns[1] + turns[2], strict=True):
        assert later.x_cached_tokens > earlier.input_tokens - 150 > shared


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def test_serve(cluster, tmp_path):
    add_workers(cluster, 2)
    port = free_port()
    keys, receipts, url = write(tmp_path / "keys", ["k"]), tmp_path / "receipts", f"http://127.0.0.1:{port}"
    options = ["--api-keys-file", keys, "--receipts", receipts, "--max-body-mib", 1, "--max-questions", 2]
    with (
        started(cluster, "serve", "--replicas", 2, "--port", port, "--token-budget", 256, *options) as server,
        httpx2.Client(
            base_url=url, headers={"authorization": "Bearer k"}, timeout=PATIENCE, trust_env=False
        ) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        expected = tiny_engine().answer(REQUEST).nouls["leak"].noul
        assert any(line.startswith("Serving") or print(line) for line in server.stderr)
        server.send_signal(signal.SIGHUP)
        assert any("only with a restart" in line for line in server.stderr)
        reply = client.post(ROUTE, json=REQUEST)
        assert client.get("/v1/models").json()["models"][0]["x_setup"] == reply.json()["x_setup"]
        assert reply.json()["answers"]["leak"]["noul"] == pytest.approx(expected, abs=1e-5)
        assert lines(receipts)[-1]["id"] == reply.headers["x-typesafe-request-id"]
        completion = client.post("/v1/completions", json={"prompt": "Ice is", "max_tokens": 1})
        assert completion.json()["usage"]["completion_tokens"] == 1
        check_guards(client)
        with TypeSafeClient(base_url=url, api_key="k", timeout=PATIENCE) as sdk:
            check_affinity(sdk)

        def under_way(word):
            """Eight requests, shared among the replicas, once the first is answered."""
            states = [f"{n} " + f"{word} " * (500 + 200 * n) for n in range(8)]
            calls = [pool.submit(client.post, ROUTE, json=REQUEST | {"state": state}) for state in states]
            wait_until(lambda: any(call.done() for call in calls))
            return calls

        calls = under_way("drip")
        kill_a_worker(cluster)
        assert [call.result().status_code for call in calls] == [200] * 8
        assert client.get("/health").status_code == 200
        wait_until(lambda: metrics(client)["forkscore_computed_tokens_total",] > 5000)

        calls = under_way("leak")
        server.terminate()
        assert [call.result().status_code for call in calls] == [200] * 8 and server.wait(PATIENCE) == 130
        with pytest.raises(httpx2.TransportError):
            client.get("/health")


def test_a_model_that_does_not_load_says_why(cluster):
    add_workers(cluster, 1)
    with started(cluster, "serve", "--port", free_port(), "--quantize", "fp8") as server:
        log = server.communicate(timeout=PATIENCE)[1]
    assert "Error: Ray could not start the server: fp8 needs a CUDA GPU" in log and server.returncode == 1


def test_batch(cluster, tmp_path):
    add_workers(cluster, 2)
    states = [{7: None, 500: TOO_LONG}.get(n, f"Tap {n} " + "drips " * (n % 40)) for n in range(900)]
    ids = ([n, "é"] if n % 2 else str(n) for n in count())
    rows = [{"id": next(ids), "state": state, "questions": QUESTIONS} for state in states]
    rows[300] = '{"id": "torn", "sta'
    out = run(source := write(tmp_path / "in.jsonl", rows), tiny_engine(), None)
    expected, errors = summary(out), [line for line in lines(out) if "error" in line]
    out.write_bytes(begun := b"".join(out.read_bytes().splitlines(keepends=True)[:5])[:-20])

    with started(cluster, "batch", source, "--out", out) as batch:
        wait_until(lambda: out.read_bytes().count(b"\n") > 200 or batch.poll() is not None)
        kill_a_worker(cluster)
        log = batch.communicate(timeout=PATIENCE)[1]
    assert "Resuming: 4 of 900" in log and '897 answered, 3 failed. See the rows with an "error".' in log
    assert batch.returncode == 3
    assert "A worker failed" in log
    assert summary(out) == [(name, pytest.approx(answer, abs=1e-5)) for name, answer in expected]
    assert [line for line in lines(out) if "error" in line] == errors

    out.write_bytes(begun)
    with started(cluster, "batch", source, "--out", out, "--orders", 5) as batch:
        assert "begun with a different prompt" in batch.communicate(timeout=PATIENCE)[1]
    assert (batch.returncode, out.read_bytes()) == (1, begun)
