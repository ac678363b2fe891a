"""Where the Triton kernels run in tests: on a GPU, or in Triton's interpreter where there is none."""

import pytest
import torch

from engine_kernels import Kernels
from engine_kernels.cuda import Gpu
from engine_kernels.select import select_kernels

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# Few SMs, so that small inputs reach the tiles meant for large ones.
GPU = Gpu(4, torch.cuda.get_device_capability()[0] if ON_GPU else 9)
PLAIN = Kernels()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3}
if ON_GPU and GPU.major >= 8:
    TOLERANCE[torch.bfloat16] = 1.5e-2
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def triton_kernels(gpu=GPU, dtype=torch.float32, quantize=None):
    kernels, _ = select_kernels("cuda", dtype, quantize, gpu=gpu)
    assert kernels.name == "triton"
    return kernels


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE, dtype=dtype)
