"""The operators that MPS runs, run on the CPU and checked against what torch implements for MPS."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine import ModelError
from engine.checkpoint.loader import Loader
from engine.checkpoint.source import ModelSource
from engine.checkpoint.tensors import Checkpoint, stored_tensors
from engine.generic.config import load_config
from engine.generic.loader import load_model
from engine.hardware.devices import find_device
from engine.loading.selfcheck import check_against_cpu
from engine.loading.settings import Settings
from engine.model.config import read_config
from engine.model.decoder import Decoder
from engine.options import checked_options
from engine_kernels import Kernels
from tests.support.checkpoints import PROJECTIONS, fp8, quantized, save, wide
from tests.support.models import decoder_for, forked_prompts, job_of, scheduler_for, tiny

SDPA = torch.ops.aten.scaled_dot_product_attention.default  # torch picks its MPS kernel inside
DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool}
WRONG_OR_SLOW = {"histc", "linalg_solve_triangular", "triangular_solve", "linalg_inv_ex", "_grouped_mm"}
IN_PLACE_MATMULS = {"addmm_", "addmv_", "addbmm_", "baddbmm_"}


@cache
def declarations():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {
        entry["func"].partition("(")[0]: entry for entry in yaml.load(path.read_bytes(), yaml.CSafeLoader)
    }


def runs_on_mps(name):
    entry = declarations()[name]
    if "structured_delegate" in entry and runs_on_mps(entry["structured_delegate"]):
        return True
    if "dispatch" not in entry:  # written in other operators, unless it has only generated loops
        return not entry.keys() & {"structured_delegate", "ufunc_inner_loop"}
    backends = {backend.strip() for key in entry["dispatch"] for backend in key.split(",")}
    return any(backend == "MPS" or backend.startswith("Composite") for backend in backends)


def is_whole(tensor):
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes, self.attention = set(), set(), []
        self.matmuls_into_views = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is SDPA:
            self.attention.append((args, kwargs))
            return operator(*args, **kwargs)
        if operator.overloadpacket.__name__ in IN_PLACE_MATMULS and not is_whole(args[0]):
            self.matmuls_into_views.add(operator.name())
        with self:
            result = operator.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = operator(*args, **kwargs)
            self.names.add(operator.name().removeprefix("aten::"))
        self.dtypes |= {x.dtype for x in tree_leaves((args, result)) if torch.is_tensor(x)}
        return result


def test_the_table_tells_what_mps_lacks():
    assert runs_on_mps("mm") and runs_on_mps("add.Tensor")
    assert not runs_on_mps("_scaled_dot_product_flash_attention_for_cpu") and not runs_on_mps("_scaled_mm")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("family", "form"), [("qwen2", None), ("hybrid", "nf4"), ("hybrid-moe", "fp8")])
def test_every_operator_and_dtype_exists_on_mps(family, form, dtype, tmp_path):
    model = wide(family)
    tensors = quantized(model, fp8, PROJECTIONS)[0] if form == "fp8" else model.state_dict()
    save(tmp_path, model, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    checkpoint, config = Checkpoint(stored_tensors(tmp_path)), read_config(tmp_path)
    weights = Loader(
        checkpoint, config, torch.device("cpu"), dtype, Kernels(), form if form == "nf4" else None
    ).load()
    scheduler = scheduler_for(Decoder(config, weights, Kernels()), 64, cache_bytes=1 << 24)
    with Recording() as seen:
        for suffixes in ([1, 2, 65], [3, 4]):  # several passes, and then the cache
            scheduler.run(job_of(forked_prompts(70, suffixes)))

    assert weights.form == form and "mm" in seen.names
    assert {name for name in seen.names if not runs_on_mps(name)} == set()
    assert not {name.partition(".")[0] for name in seen.names} & WRONG_OR_SLOW
    # The table lists these, but cannot say whether a device writes into a slice or keeps an integer's bits.
    assert not {name for name in seen.names if name == "view.dtype" or name.endswith(".out")}
    assert not seen.matmuls_into_views  # macOS 14 would write a temporary
    assert seen.dtypes <= DTYPES
    assert seen.attention
    for (q, k, _, mask, *more), named in seen.attention:  # is_causal leaks, and masked GQA is missing
        assert mask.dtype == torch.bool and q.shape[1] == k.shape[1] and not any([*more, *named.values()])


@pytest.fixture
def mac(monkeypatch):
    """Makes torch report MPS alone. Returns the caps that are put on its memory."""
    caps = []
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": ""})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", caps.append)
    return caps


@pytest.mark.parametrize(("new_macos", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_mps_is_picked_when_there_is_no_cuda(new_macos, dtype, mac, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: new_macos)
    settings = Settings.resolve("auto", "auto")
    assert (settings.device.type, settings.dtype) == ("mps", dtype)


def test_memory_is_capped_at_the_working_set(mac):
    Settings.resolve("mps", "float32")
    assert mac == [1.0] and float(os.environ["PYTORCH_MPS_LOW_WATERMARK_RATIO"]) < 1


def test_the_users_own_cap_stands(mac):
    os.environ["PYTORCH_MPS_HIGH_WATERMARK_RATIO"] = "1.5"
    Settings.resolve("mps", "float32")
    assert mac == [] and "PYTORCH_MPS_LOW_WATERMARK_RATIO" not in os.environ


def test_the_switch_leaves_the_cap_and_the_environment_alone(mac, tune_process):
    tune_process("0")
    before = dict(os.environ)
    assert find_device("mps").type == "mps"
    assert mac == [] and os.environ == before


@pytest.mark.parametrize(
    ("before", "switch", "during"), [(None, "1", "1"), ("0", "1", "1"), (None, "0", None)]
)
def test_transformers_loads_on_one_thread_and_the_environment_is_put_back(
    before, switch, during, tune_process, tmp_path, monkeypatch
):
    name, seen = "HF_DEACTIVATE_ASYNC_LOAD", {}
    tiny("qwen2").save_pretrained(tmp_path)
    tune_process(switch)
    monkeypatch.setattr(os, "environ", {**os.environ, name: before} if before else dict(os.environ))
    monkeypatch.setattr(
        "transformers.core_model_loading.is_env_variable_true", lambda key: seen.update({key: os.getenv(key)})
    )
    source, options = ModelSource("tiny", tmp_path), checked_options({"device_map": {"": "cpu"}})
    load_model(source, load_config(tmp_path), options, torch.device("mps"), torch.float32, None)
    assert (seen[name], os.getenv(name)) == (during, before)


@pytest.mark.parametrize(("held", "releases"), [(8.5e9, 0), (11e9, 1)])
def test_an_idle_engine_gives_back_much_freed_memory(held, releases, tmp_path, monkeypatch):
    scheduler, emptied = scheduler_for(decoder_for(tiny("qwen2"), tmp_path), 16), []
    scheduler.info = replace(scheduler.info, device=torch.device("mps"))
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 8.4e9)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: held)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(scheduler.totals.passes))
    scheduler.run(job_of(forked_prompts(40, [1, 2])))
    assert emptied == [3] * releases  # after the last pass, and not between them


def test_the_self_check_reaches_the_kernel_for_few_queries_over_many_keys(tmp_path, monkeypatch):
    decoder, sdpa = decoder_for(tiny("hybrid"), tmp_path), F.scaled_dot_product_attention

    def faulty(q, k, *rest):
        return sdpa(q, k, *rest) * (2 if q.shape[2] <= 8 and k.shape[2] >= 1024 else 1)

    monkeypatch.setattr(
        "engine_kernels.reference.attention.F", SimpleNamespace(scaled_dot_product_attention=faulty)
    )
    with pytest.raises(ModelError, match="attend is off"):
        check_against_cpu(decoder)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_self_check_passes_a_sound_device_and_catches_a_causal_leak(dtype, tmp_path):
    decoder = decoder_for(tiny("hybrid-moe"), tmp_path, dtype=dtype)
    check_against_cpu(decoder)

    def sees_the_next_token(q, kv, past, gate, layout):
        return Kernels().attend(q, kv.roll(-1, 0), past, gate, layout)

    decoder.kernels = replace(Kernels(), attend=sees_the_next_token)
    with pytest.raises(ModelError, match=r"attend is off.*--device cpu"):
        check_against_cpu(decoder)
