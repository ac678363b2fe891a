"""A contender's process: suspended between its turns, and killed when it passes a limit."""

import os
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import get_context, set_start_method
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench.wide.contenders import Ask, ContenderConfig, Contenders

SAMPLE_SECONDS = 0.02
SAMPLES_PER_SEARCH = 10  # finding the descendants costs far more than reading their sizes
RESERVE_BYTES = 1 << 30  # memory to leave free on the machine, whatever the limit


class NoAnswer(Exception):
    """Why a contender gave no answer."""


class OverLimit(NoAnswer):
    """A contender was killed for its time or its memory."""

    def __init__(self, reason: str, seconds: float | None = None) -> None:
        super().__init__(reason)
        self.seconds = seconds  # the time limit, or None if a memory limit was passed


class CallCost(NamedTuple):
    seconds: float
    answers: int
    peak_bytes: int  # resident, over the process and its descendants


class ContenderProcess:
    """A child process that runs contenders. It starts at the first call, and again after `stop`."""

    def __init__(self, config: ContenderConfig, log: Path) -> None:
        self._config, self._log = config, log
        self._family: list[psutil.Process] = []
        self.opened: set[tuple[str, ...]] = set()

    def call(self, contender: tuple[str, ...], request: object, limit: float) -> CallCost:
        """`contender` is the argument of `Contenders.open`. The first call's time includes the start."""
        started, is_new = time.perf_counter(), not self._family
        if is_new:
            self._start()
        self._each(psutil.Process.resume)
        try:
            self._pipe.send((contender, request))
            peak = self._watch(started, limit)
            reply = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            raise NoAnswer(f"its process died with status {self._child.exitcode}") from None
        except OverLimit:
            self.stop()
            raise
        whole = time.perf_counter() - started
        self._find_descendants()
        peak = max(peak, self._resident())
        self._each(psutil.Process.suspend)  # thread pools spin for a while after their work
        if isinstance(reply, str):
            raise NoAnswer(reply)
        self.opened.add(contender)
        seconds, answers = reply
        return CallCost(whole if is_new else seconds, answers, peak)

    def stop(self) -> None:
        if self._family:
            self._find_descendants()
            self._each(psutil.Process.kill)
            self._child.join()
            self._pipe.close()
        self._family, self.opened = [], set()

    def _start(self) -> None:
        context = get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs, self._config, self._log))
        self._child.start()
        theirs.close()
        self._family = [psutil.Process(self._child.pid)]

    def _watch(self, started: float, limit: float) -> int:
        """The peak of memory until the reply comes."""
        peak = samples = 0
        while not self._pipe.poll(SAMPLE_SECONDS):
            if (samples := samples + 1) % SAMPLES_PER_SEARCH == 0:
                self._find_descendants()
            peak = max(peak, self._resident())
            if peak > self._config.memory_bytes:
                raise OverLimit(f"over {self._config.memory_bytes / 1e9:g} GB")
            if psutil.virtual_memory().available < RESERVE_BYTES:
                raise OverLimit(f"the machine's memory ran out at {peak / 1e9:.1f} GB")
            if time.perf_counter() - started > limit:
                raise OverLimit(f"over {limit:g} s", limit)
        return peak

    def _find_descendants(self) -> None:
        with suppress(psutil.NoSuchProcess):
            found = self._family + self._family[0].children(recursive=True)
            self._family[1:] = [each for each in dict.fromkeys(found[1:]) if each.is_running()]

    def _resident(self) -> int:
        return sum(self._each(lambda member: member.memory_info().rss))

    def _each(self, act: Callable[[psutil.Process], Any]) -> list[Any]:
        results = []
        for member in self._family:
            with suppress(psutil.NoSuchProcess):
                results.append(act(member))
        return results


def _serve(pipe: Connection, config: ContenderConfig, log: Path) -> None:
    """Reply to each request with the seconds taken and the count of answers, or with what went wrong."""
    os.setpgrp()  # so that the suspended group gets SIGHUP if the parent is killed
    set_start_method(None, force=True)  # under spawn, a killed process's locks are reported as leaks
    os.environ.update(OMP_NUM_THREADS=str(config.threads), MKL_NUM_THREADS=str(config.threads))
    opened: dict[tuple[str, ...], Ask] = {}
    with log.open("a") as file, ExitStack() as stack, suppress(EOFError):
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
        contenders = Contenders(config, stack)
        while True:
            contender, request = pipe.recv()
            try:
                if contender not in opened:
                    opened[contender] = contenders.open(contender)
                started = time.perf_counter()
                answers = opened[contender](request)
                pipe.send((time.perf_counter() - started, len(answers)))
            except Exception as error:
                traceback.print_exc()
                pipe.send(f"{type(error).__name__}: {error}")
