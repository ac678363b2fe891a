"""Every kernel compiles for real GPUs at real model shapes, with no GPU present."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

KERNELS = {
    "_normalize",
    "_gated_norm",
    "_silu_and_mul",
    "_apply_rope",
    "_attend",
    "_merge",
    "_convolve",
    "_prepare",
    "_scan",
    "_dequantize",
    "_route",
    "_grouped",
    "_quantize",
    "_multiply",
}
# Each has a head size, or a number of heads per key head, that the others lack.
SHAPES = ["SmolLM2-360M", "Qwen3-4B", "Qwen3.5-0.8B", "Qwen3.5-4B", "Qwen3.8-27B"]
NF4, STORED, PLAIN = "Qwen3.6-35B-A3B:nf4", "Qwen3.6-35B-A3B:stored", "Qwen3.6-35B-A3B"
INT8, FP8 = "Qwen3.5-4B:int8", "Qwen3.5-4B:fp8"


def compiled(sm, dtype, shapes):
    """Each distinct launch, once it is known to fit in the GPU's shared memory."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "tests.support.triton_builds", str(sm), dtype, *shapes]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    builds = [json.loads(line) for line in output.splitlines()]
    assert [build for build in builds if not build["bytes"] or build["spare_shared"] < 0] == []
    return builds


@pytest.mark.parametrize(
    ("sm", "dtype", "shapes"),
    [
        (80, "bfloat16", [STORED, INT8]),  # sm_89 takes the same tiles for SHAPES, in less shared memory
        (89, "bfloat16", [*SHAPES, NF4, FP8]),
        (90, "bfloat16", [*SHAPES, PLAIN, STORED, INT8, FP8]),
        (89, "float32", ["Qwen3.5-4B", INT8, NF4]),
    ],
    ids=str,
)
def test_kernels_compile_and_fit_in_shared_memory(sm, dtype, shapes):
    builds = compiled(sm, dtype, shapes)
    assert {build["name"] for build in builds} == KERNELS | ({"_swiglu"} if sm == 90 else set())
    assert all(build["pipelined"] for build in builds if build["name"] == "_multiply")


def test_a_t4_compiles_only_the_kernels_that_hold_no_matmul():
    names = {build["name"] for build in compiled(75, "float16", ["Qwen3.5-4B:nf4"])}
    assert names == {"_normalize", "_gated_norm", "_silu_and_mul", "_apply_rope", "_convolve", "_dequantize"}


def test_a_b200_scans_with_two_warps_and_no_tensor_memory():
    builds = compiled(100, "bfloat16", ["Qwen3.5-4B"])
    assert {(b["warps"], b["tensor_memory"]) for b in builds if b["name"] == "_scan"} == {(2, 0)}
    assert 0 < max(build["tensor_memory"] for build in builds) <= 512  # columns
