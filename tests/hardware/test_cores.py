"""Sharing the CPU: quotas, contention, and what the engine does about them."""

import os
import subprocess
import sys
import time
from itertools import count
from types import SimpleNamespace

import psutil
import pytest
import torch

from bench.harness.processes import busy_processes
from engine import Engine
from engine.hardware import cgroup, cores, native
from engine.hardware.cores import ContentionWatch, CpuUse
from tests.support.models import tiny


def within_groups(monkeypatch, tmp_path, *groups):
    folders = [tmp_path / str(index) for index in range(len(groups))]
    for folder, files in zip(folders, groups, strict=True):
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroup, "groups", lambda controller: folders)


@pytest.mark.parametrize(
    ("groups", "own_setting", "threads"),
    [
        ([], "", 64),
        ([{"cpu.max": "max 100000"}], "", 64),
        ([{"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}], "", 64),
        ([{"cpu.max": "400000 100000"}], "", 4),
        ([{"cpu.max": "25000 100000"}], "", 1),
        ([{"cpu.max": "9600000 100000"}], "", 64),
        ([{"cpu.cfs_quota_us": 125000, "cpu.cfs_period_us": 50000}], "", 3),
        ([{"cpu.max": "800000 100000"}, {"cpu.max": "200000 100000"}, {}], "", 2),
        ([{"cpu.max": "400000 100000"}], "64", 64),
    ],
)
def test_a_quota_sets_the_thread_count(monkeypatch, tmp_path, groups, own_setting, threads):
    within_groups(monkeypatch, tmp_path, *groups)
    counts = [64]
    monkeypatch.setenv("OMP_NUM_THREADS", own_setting)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    assert cores.keep_within_quota() == counts[-1] == threads


@pytest.mark.parametrize(
    ("available", "threads", "used_by_others", "contended"),
    [
        (2, 2, 0, False),
        (2, 2, 0.2, False),  # a client, or noise
        (2, 2, 0.7, True),
        (16, 8, 7, False),  # the others fit on the second hardware threads
        (16, 8, 12, True),
        (64, 4, 50, False),  # a container on a host with room
        (64, 4, 63, True),
        (2, 2, -2, False),  # a sandbox whose counters stand still
    ],
)
def test_contention_is_too_few_free_cores(available, threads, used_by_others, contended):
    before, after = CpuUse(5.0, available, 80.0), CpuUse(5.1, available, 80 + used_by_others / 10)
    assert after.is_contended(before, threads) is contended


@pytest.mark.parametrize(("switch", "tuned"), [("0", False), ("1", True)])
def test_one_switch_stops_every_change_to_the_process(switch, tuned, tune_process, monkeypatch, tmp_path):
    class Libc:
        def __getattr__(self, name):
            return lambda *_: changes.add(name)

    changes, model = set(), tiny("qwen3")
    model.config.save_pretrained(tmp_path)
    within_groups(monkeypatch, tmp_path, {"cpu.max": "200000 100000"})
    tune_process(switch)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(native, "ctypes", SimpleNamespace(CDLL=lambda _: Libc()))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: changes.add("set_num_threads"))
    monkeypatch.setattr(cores, "_WINDOW", 0.005)
    monkeypatch.setattr(CpuUse, "is_contended", lambda *_: True)
    with Engine.load(tmp_path, device="cpu", dtype="float32", weights=model.state_dict()) as engine:
        engine.next_token_logits([[1, 2, 3]], [4])
        eventually(lambda: "GOMP_parallel" in changes or not tuned)
    every_change = {"mallopt", "GOMP_parallel", "omp_pause_resource_all", "set_num_threads"}
    assert changes == (every_change if tuned else set())


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_real_busy_processes_are_seen():
    allowed = len(os.sched_getaffinity(0))
    with busy_processes(allowed):
        before = CpuUse.now()
        time.sleep(0.3)
        assert CpuUse.now().is_contended(before, allowed)


def test_spare_threads_last_as_long_as_the_contention(monkeypatch):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    busy, readings = [False], count()
    monkeypatch.setattr(cores, "_WINDOW", 0.005)
    monkeypatch.setattr(CpuUse, "is_contended", lambda *_: next(readings) >= 0 and busy[0])
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    watch = ContentionWatch(threads=2)
    alone = threads()
    busy[0] = True
    watch.computing.set()
    eventually(lambda: len(threads() - alone) == 5)  # with the two that compute, seven on six cores
    watch.computing.clear()
    busy[0] = False
    eventually(lambda: not threads() - alone)
    first = next(readings)
    time.sleep(0.1)
    assert next(readings) == first + 1  # an idle engine takes no readings
    watch.close()
    assert native.has_openmp()


@pytest.mark.parametrize(("limit", "teams"), [("max", [192]), (4096, [192]), (100, [])])
def test_spare_threads_keep_within_a_task_limit(monkeypatch, tmp_path, limit, teams):
    within_groups(monkeypatch, tmp_path, {"pids.max": limit, "pids.current": 20})
    started, readings = [], []
    monkeypatch.setattr(cores, "_WINDOW", 0.005)
    monkeypatch.setattr(CpuUse, "is_contended", lambda *_: not readings.append(None))
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(native, "start_helpers", started.append)
    watch = ContentionWatch(threads=2)
    eventually(lambda: len(readings) > 1)
    watch.close()
    assert started == teams


SPINNING = """
import threading, time, torch
from engine.hardware import native

def spun():
    '''The CPU time that this thread's helper burns while it has nothing to do.'''
    before = time.process_time() - time.thread_time()
    torch.ones(1 << 16).add_(1)
    time.sleep(0.3)
    return time.process_time() - time.thread_time() - before

torch.set_num_threads(2)
spun()
ready = threading.Event()
spare = lambda: (native.start_helpers(CORES), ready.set(), time.sleep(60))
spinning = spun()
threading.Thread(target=spare, daemon=True).start()
ready.wait()
print(spinning, spun())
"""


@pytest.mark.slow
def test_spare_threads_stop_openmp_from_spinning():
    """The runtime that comes with torch still behaves as its manual says. This spin would last seconds."""
    program = SPINNING.replace("CORES", str(os.cpu_count()))
    environment = os.environ | {"GOMP_SPINCOUNT": "1000000000", "OMP_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True)
    spinning, sleeping = map(float, done.stdout.split())
    assert sleeping < spinning / 5
