"""An engine in a process that forks, or that is interrupted while it loads."""

import logging
import re
import subprocess
import sys
from textwrap import dedent

import pytest

from engine import Engine
from tests.support.models import tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny("hybrid").save_pretrained(folder)
    return folder


def run(program, *arguments):
    command = [sys.executable, "-c", dedent(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.mark.slow
def test_a_forked_child_is_told_why_and_can_load_its_own(folder):
    done = run(
        """
        import asyncio, os, signal, sys, torch
        from engine import Engine, UnavailableError

        torch.set_num_threads(2)
        ask = lambda engine: engine.next_token_logits([[1, 2, 3]], [4]).item()
        inherited = Engine.load(sys.argv[1], device="cpu")
        expected = ask(inherited)
        torch.ones(1 << 20).add_(1)  # gives this thread an OpenMP team, which the fork loses
        if not os.fork():
            signal.alarm(60)
            for call in ask, lambda engine: asyncio.run(engine.asystem_one("", {})):
                try:
                    call(inherited)
                except UnavailableError as error:
                    print(error)
            inherited.close()
            with Engine.load(sys.argv[1], device="cpu") as own:
                print(ask(own) == expected, flush=True)
            os._exit(0)
        print(os.wait()[1], ask(inherited) == expected)
        """,
        folder,
    )
    *refusals, child, parent = done.stdout.splitlines()
    assert ["loaded before this process forked" in line for line in refusals] == [True, True]
    assert (child, parent) == ("True", "0 True")


@pytest.mark.slow
def test_a_fork_waits_for_openmp_threads_that_are_ending():
    """They hold a lock of MKL's, on which the child's first matmul would hang."""
    done = run(
        """
        import os, threading, time
        from engine.hardware import native

        began, ended = threading.Event(), threading.Event()
        native._function = lambda name: lambda kind: (began.set(), time.sleep(0.3), ended.set())
        threading.Thread(target=native.release_helpers).start()
        began.wait()
        if not os.fork():
            had_ended = ended.is_set()
            native._was_forked = lambda pid: False
            native.release_helpers()  # the child does not inherit the lock either
            os._exit(0 if had_ended else 1)
        print(os.wait()[1])
        """
    )
    assert done.stdout == "0\n"


@pytest.mark.slow
def test_ctrl_c_inside_torch_stops_the_load_with_status_130(folder):
    done = run(
        """
        import os, signal, sys, torch
        from engine.__main__ import process
        from engine.checkpoint.loader import Loader

        def load(self):
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                torch.ones(300, 300) @ torch.ones(300, 300)

        Loader.load = load
        sys.argv = ["forkscore", "serve", "--port", "0", "--device", "cpu", "--model", sys.argv[1]]
        process()
        """,
        folder,
    )
    assert done.returncode == 130
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_ctrl_c_during_close_drops_the_work_and_waits_for_the_thread(folder):
    done = run(
        """
        import os, signal, sys, threading, time
        from engine import Engine
        from engine.model.decoder import Decoder

        engine, forward = Engine.load(sys.argv[1], device="cpu"), Decoder.forward
        inside, closing = threading.Event(), threading.Event()

        def interrupted(*arguments):
            inside.set()
            closing.wait()
            for _ in range(3):
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.3)
            print("left torch", flush=True)
            return forward(*arguments)

        def ask():
            try:
                engine.next_token_logits([[1, 2, 3]], [4])
            except Exception as error:
                print(error, flush=True)

        Decoder.forward = interrupted
        threading.Thread(target=ask).start()
        inside.wait()
        try:
            closing.set()
            engine.close()
        except KeyboardInterrupt:
            print("closed", flush=True)
        """,
        folder,
    )
    assert done.stdout.splitlines() == ["the engine was interrupted while it closed", "left torch", "closed"]
    assert done.returncode == 0


def test_one_line_says_what_was_loaded(folder, caplog):
    with caplog.at_level(logging.INFO, "engine"):
        Engine.load(folder, device="cpu", dtype="float32").close()
    [line] = caplog.messages
    assert re.fullmatch(
        rf"Loaded {folder.name} on cpu in float32: tree pass with cpu kernels \(.* s\)\.", line
    )
