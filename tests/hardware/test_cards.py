"""What is decided from a card's reported properties, and from a container's limits. No card is used."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

from bench.harness.shapes import shape_config
from engine import ModelError, UnavailableError
from engine.checkpoint import memory as fit
from engine.checkpoint.source import ModelSource
from engine.hardware import cgroup
from engine.loading import startup
from engine.loading.settings import Settings
from engine.model.config import read_config
from engine.model.decoder import Decoder
from engine.model.weights import Weights
from engine.runtime.graphs import GraphLimits
from engine_kernels import Kernels

GB = 10**9
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
DEFAULT = fit.ParameterCounts(matrices=3_570_000_000, others=636_000_000)  # Qwen3.5-4B
OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver."
)
NO_IMAGE = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might"


def raising(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.fixture
def card(monkeypatch):
    """Makes torch report one card, under a build for CUDA 13."""

    def plug(name, major, minor, free=15 * GB, total=16 * GB, integrated=False):
        properties = SimpleNamespace(name=name, major=major, minor=minor, is_integrated=integrated)
        reports = {
            "init": None,
            "empty_cache": None,
            "set_device": None,
            "device_count": 1,
            "current_device": 0,
            "get_device_properties": properties,
            "get_device_capability": (major, minor),
            "get_arch_list": ["sm_75", "sm_80", "sm_90"],
            "mem_get_info": (free, total),
        }
        for function, value in reports.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, value=value: value)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch, "ones", lambda size, **_: torch.zeros(size) + 1)

    return plug


@pytest.mark.parametrize(
    ("name", "major", "minor", "dtype"),
    [
        ("GTX 1080", 6, 1, torch.float32),
        ("Tesla T4", 7, 5, torch.float16),
        ("RTX 3080", 8, 6, torch.bfloat16),
        ("B200", 10, 0, torch.bfloat16),
    ],
)
def test_auto_is_the_fastest_dtype_that_a_card_has(card, name, major, minor, dtype):
    card(name, major, minor)
    settings = Settings.resolve("auto", "auto")
    assert (settings.device, settings.dtype) == (GPU, dtype)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_forked_child_is_not_told_to_update_its_driver(card, device, monkeypatch):
    init = torch.cuda.init
    card("RTX 3080", 8, 6)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(UnavailableError, match=r"forked.*spawn"):
        Settings.resolve(device, "auto")


def test_the_default_model_fits_a_t4_and_the_advice_is_a_dtype_that_it_has(card):
    card("Tesla T4", 7, 5)
    fit.require_fit("4B", DEFAULT, GPU, Settings.resolve("auto", "auto").dtype, None, as_stored=False)
    with pytest.raises(ModelError, match=r"fit: --dtype float16 \(9\.3 GB\)") as refusal:
        fit.require_fit("4B", DEFAULT, GPU, torch.float32, None, as_stored=False)
    assert "bfloat16" not in str(refusal.value)


@pytest.mark.parametrize(("asked", "dtype"), [("auto", torch.float32), ("float16", torch.float16)])
def test_the_generic_path_takes_fp16_only_when_asked(card, asked, dtype, tmp_path, monkeypatch):
    card("Tesla T4", 7, 5)
    shape_config("SmolLM2-135M").save_pretrained(tmp_path)
    judged, settings = [], Settings.resolve("auto", asked, generic=True, weights={})
    monkeypatch.setattr(
        startup, "require_fit", lambda _, __, ___, dtype, *rest, **named: judged.append(dtype)
    )
    monkeypatch.setattr("engine.loading.generic.start_generic", lambda source, settings: settings.dtype)
    startup.require_room(settings, ModelSource("135M", tmp_path), [])
    assert judged == [startup.start(ModelSource("135M", tmp_path), settings)] == [dtype]


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        ({"torch.cuda.init": raising(OLD_DRIVER)}, ["driver for CUDA 13.0", "(found version 12020). Update"]),
        ({"torch.ones": raising(NO_IMAGE)}, ["V100 is sm_70", "built for sm_75, sm_80, sm_90"]),
        ({"torch.ones": raising("CUDA error: out of memory")}, ["V100 cannot be used", "out of memory"]),
        (
            {"torch.backends.cuda.is_built": lambda: False, "torch.cuda.device_count": lambda: 0},
            [f"torch {torch.__version__} is built without CUDA"],
        ),
    ],
)
def test_an_unusable_card_is_explained(card, faults, said, monkeypatch, caplog):
    card("Tesla V100", 7, 0)
    monkeypatch.setattr("shutil.which", {"nvidia-smi": "nvidia-smi.exe"}.get)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for target, fault in faults.items():
        monkeypatch.setattr(target, fault)
    with pytest.raises(ModelError, match="cuda is not available") as refusal:
        Settings.resolve("cuda", "auto")
    assert Settings.resolve("cpu", "auto").device == CPU and not caplog.text
    assert Settings.resolve("auto", "auto").device == CPU
    assert caplog.records[0].levelno == logging.WARNING
    assert all(words in caplog.text and words in str(refusal.value) for words in said)


@pytest.mark.parametrize(("tool", "visible"), [(None, "0"), ("nvidia-smi", ""), ("nvidia-smi", "-1")])
def test_no_card_or_a_hidden_one_needs_no_warning(card, tool, visible, monkeypatch, caplog):
    card("Tesla T4", 7, 5)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("shutil.which", lambda _: tool)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Settings.resolve("auto", "auto").device == CPU and not caplog.text


def test_a_second_card_that_is_not_there_is_refused(card):
    card("Tesla T4", 7, 5)
    with pytest.raises(ModelError, match="cuda:1 is not available: torch sees 1 CUDA GPU"):
        Settings.resolve("cuda:1", "auto")


@pytest.mark.parametrize(("integrated", "free"), [(True, 115 * GB), (False, 5 * GB)])
def test_unified_memory_counts_the_page_cache_as_free(card, integrated, free, monkeypatch):
    card("GB10", 12, 1, free=5 * GB, total=128 * GB, integrated=integrated)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=115 * GB))
    assert fit.free_bytes(GPU) == free


@pytest.fixture
def default_model(tmp_path):
    """A decoder that knows only its shapes."""
    shape_config("Qwen3.5-4B").save_pretrained(tmp_path)
    blank = torch.empty(0, dtype=torch.bfloat16, device="meta")
    return Decoder(read_config(tmp_path), Weights(blank, [], blank, blank), Kernels())


@pytest.mark.parametrize("free", [0.84 * GB, 1.9 * GB, 3.8 * GB], ids=["least allowed", "10 GB", "12 GB"])
def test_graph_buffers_shrink_on_a_small_card(default_model, free):
    limits = GraphLimits.within(free, default_model, 4096)
    memory = default_model.new_pass_state([], default_model.new_kv(limits.rows + limits.past), limits.slots)
    assert free / 8 < memory.kv.nbytes + memory.states.nbytes + memory.tails.nbytes <= free / 3
    assert limits.rows >= 256 and limits.past >= 2048 and limits.slots >= 3


def test_graph_buffers_are_whole_on_a_large_card(default_model):
    assert GraphLimits.within(15 * GB, default_model, 4096) == GraphLimits(4096, 32768, 13)
    short = replace(default_model.config, context=1000)
    assert GraphLimits.within(15 * GB, Decoder(short, default_model.weights, Kernels()), 64).past == 1000


def v1(limit, used, cache=0):
    stat = f"inactive_file 0\ntotal_inactive_file {cache // 2}\ntotal_active_file {cache // 2}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def v2(limit, used, cache=0):
    stat = f"anon {used - cache}\ninactive_file {cache // 2}\nactive_file {cache // 2}\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat}


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"
NO_LIMIT = 9223372036854771712


@pytest.mark.parametrize(
    ("membership", "root", "kind", "groups", "free"),
    [
        ("0::/", "/", V2, {".": v2(4 * GB, GB)}, 3 * GB),
        ("0::/", "/", V2, {".": v2("max", GB)}, 64 * GB),
        ("0::/", "/", V2, {".": v2(4 * GB, 4 * GB, cache=3 * GB)}, 3 * GB),
        ("0::/a/b", "/", V2, {"a": v2(8 * GB, 6 * GB), "a/b": v2(4 * GB, GB)}, 2 * GB),
        ("0::/a/b", "/", V2, {"a": v2("max", GB), "a/b": v2(4 * GB, GB), "c": v2(GB, 0)}, 3 * GB),
        ("4:memory:/docker/x\n0::/", "/docker/x", V1, {".": v1(4 * GB, 3 * GB, cache=2 * GB)}, 3 * GB),
        ("4:memory:/a/b\n1:cpu,cpuacct:/", "/", V1, {"a": v1(2 * GB, GB), "a/b": v1(NO_LIMIT, GB)}, GB),
        ("", "/", V2, {}, 64 * GB),
    ],
    ids=["v2", "no limit", "page cache", "parent", "own group", "v1 container", "v1 parent", "no cgroups"],
)
def test_the_tightest_cgroup_limits_the_cpus_memory(
    membership, root, kind, groups, free, tmp_path, monkeypatch
):
    mount = tmp_path / "mount"
    for group, files in groups.items():
        (mount / group).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (mount / group / name).write_text(f"{value}".rstrip() + "\n")
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(
        f"37 36 0:33 / /elsewhere rw - cgroup cgroup rw,cpu\n40 36 0:36 {root} {mount} rw shared:9 - {kind}\n"
    )
    monkeypatch.setattr(cgroup, "_PROC", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB, total=64 * GB))
    assert fit.free_bytes(CPU, swap=False) == free
