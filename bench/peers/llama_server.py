"""llama.cpp through its HTTP server."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from bench.harness.processes import LOOPBACK, started
from bench.harness.workloads import Contender


@contextmanager
def llama_server(binary: Path, gguf: Path, context: int, threads: int) -> Iterator[Contender]:
    """llama-server on a loopback port, asked once per question with its prompt cache on."""

    def complete(prompt: list[int]) -> Any:
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "temperature": 0, "cache_prompt": True}
        connection = HTTPConnection(LOOPBACK, port)
        connection.request("POST", "/completion", json.dumps(body))
        with connection.getresponse() as reply:
            if reply.status != 200:
                raise ConnectionError(f"llama-server answered {reply.status}: {reply.read().decode()}")
            return json.load(reply)

    command = [binary, "-m", gguf, "-np", 1, "-c", context, "-t", threads]
    with started(command, subprocess.DEVNULL) as (_, port):
        yield lambda state, questions: [complete(state + question) for question in questions]
