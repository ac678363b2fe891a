"""Which table of operators each device gets. Nothing is compiled or launched."""

import subprocess
import sys

import pytest
import torch

from engine_kernels.cuda import Gpu
from engine_kernels.quant.row import RowQuantized
from engine_kernels.select import select_kernels

T4, H100 = Gpu(40, major=7), Gpu(132, major=9)


@pytest.mark.parametrize(
    ("device", "gpu", "dtype", "quantize", "fast", "name", "falls_back"),
    [
        ("cpu", None, torch.float32, None, False, "cpu", False),
        ("mps", None, torch.bfloat16, "nf4", True, "portable", False),
        ("cuda", None, torch.bfloat16, "int8", True, "portable", False),
        ("cuda", H100, torch.bfloat16, None, True, "triton", False),
        ("cuda", H100, torch.bfloat16, "nf4", False, "portable", False),
        ("cuda", H100, torch.bfloat16, "int8", False, "triton", False),
        ("cuda", T4, torch.float16, None, True, "triton", False),
        ("cuda", T4, torch.bfloat16, None, True, "portable", True),
        ("cuda", T4, torch.bfloat16, None, False, "portable", False),
    ],
)
def test_the_table_follows_the_device_and_the_options(device, gpu, dtype, quantize, fast, name, falls_back):
    if name == "triton":
        pytest.importorskip("triton")
    kernels, fallback = select_kernels(device, dtype, quantize, fast=fast, gpu=gpu)
    assert (kernels.name, bool(fallback)) == (name, falls_back)
    assert isinstance(kernels.pack(torch.ones(16, 32), torch.int8), RowQuantized) == (quantize == "int8")


@pytest.mark.slow
def test_the_cpus_table_needs_no_triton():
    program = (
        f"import sys; sys.path[:] = {sys.path!r}; sys.modules['triton'] = None; import torch;"
        "from engine_kernels.select import select_kernels; select_kernels('cpu', torch.float32, 'int8')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
