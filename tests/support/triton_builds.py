"""Compile every kernel launch of a model's forward pass for a GPU that need not be present.

Run as a script, because kernels defined under TRITON_INTERPRET cannot be compiled. It prints one JSON
line for each distinct launch. The pass runs on meta tensors, which hold no data: that it finishes shows
that nothing in it waits for the device or takes a shape from a value.
"""

import json
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from bench.harness.shapes import shape_config
from engine.checkpoint.loader import Loader
from engine.model.config import read_config
from engine.model.decoder import Decoder
from engine_kernels.cuda import Gpu
from engine_kernels.cuda.block_quantized import expand
from engine_kernels.layout import Capacity, Layout, Run, tabulate
from engine_kernels.quant.block import BlockQuantized
from engine_kernels.quant.row import W8A8_DTYPES
from engine_kernels.reference.experts import stack
from engine_kernels.reference.layers import add_linear
from engine_kernels.select import select_kernels

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that a program may ask
SIZES = (64, 64), (16, 4096), (4096, 4096)  # rows and earlier tokens, which choose the tiles


class Blank:
    """A checkpoint that has every tensor it is asked for."""

    def __contains__(self, name):
        return False

    def take(self, name, *shape):
        return torch.empty(shape, device="meta")

    def finish(self):
        pass


class BlankLoader(Loader):
    def _matrix(self, at, rows, columns):
        if self.quantize is None or self.quantize in W8A8_DTYPES:
            return super()._matrix(at, rows, columns)
        values, block = (2, 64) if self.quantize == "nf4" else (1, 128)
        with torch.device("meta"):
            codes = torch.empty(rows, columns // values, dtype=torch.uint8)
            return BlockQuantized(
                "nf4" if values == 2 else "fp8",
                torch.empty(256, values),
                codes,
                torch.empty(rows, columns // block),
            )


def first_expert(matrices, count):
    """Reading every expert would take minutes."""
    return stack([next(matrices)], count)


def meta_add_linear(residual, x, weight, bias=None):
    """cuBLAS's mixed-precision addmm has no meta version."""
    return add_linear(residual, x, expand(weight, x.dtype), bias)


@cache
def blank_decoder(name, sm, dtype):
    """name: a shape, and after a colon a `quantize`, or "stored" for an FP8 checkpoint."""
    shape, _, form = name.partition(":")
    with tempfile.TemporaryDirectory() as folder:
        shape_config(shape, num_hidden_layers=4, tie_word_embeddings=True).save_pretrained(folder)
        config = read_config(Path(folder))
    kernels, _ = select_kernels("cuda", dtype, form, gpu=Gpu(132, sm // 10))
    kernels = replace(kernels, stack=first_expert)
    if form not in W8A8_DTYPES:
        kernels = replace(kernels, add_linear=meta_add_linear)
    weights = BlankLoader(Blank(), config, torch.device("meta"), dtype, kernels, form or None).load()
    return Decoder(config, weights, kernels)


def launches(shape, sm, dtype, rows, past):
    decoder = blank_decoder(shape, sm, dtype)
    capacity = Capacity(rows, 32)
    tables = tabulate([Run(0, 1)], [0], [0], capacity).to("meta")
    memory = decoder.new_pass_state([decoder.new_kv(past)], decoder.new_kv(rows), 2)
    seen = []
    JITFunction.run = lambda kernel, *arguments, grid, warmup, **named: seen.append(
        (kernel, arguments, named)
    )
    decoder.forward(Layout.over(tables, capacity, runs=()), memory)
    return seen


def build(kernel, arguments, named, sm):
    options = {name: value for name, value in named.items() if name not in kernel.arg_names}
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    signature, constants, hints = {}, {}, {}
    for parameter in kernel.params:
        name, value = parameter.name, values[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = mangle_type(value)
        address = value.storage_offset() * value.itemsize if torch.is_tensor(value) else value
        if isinstance(address, int) and address % 16 == 0 and not parameter.do_not_specialize:
            hints[(parameter.num,)] = [["tt.divisibility", 16]]
    return triton.compile(ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", sm, 32), options)


if __name__ == "__main__":
    sm, dtype, *shapes = int(sys.argv[1]), getattr(torch, sys.argv[2]), *sys.argv[3:]
    builds = {}
    for shape in shapes:
        for launch in (x for size in SIZES for x in launches(shape, sm, dtype, *size)):
            binary = build(*launch, sm)
            builds[binary.hash] = binary
    for binary in builds.values():
        spare = SHARED_KIB[sm] * 1024 - binary.metadata.shared
        info = {"name": binary.name, "bytes": len(binary.asm["cubin"]), "spare_shared": spare}
        info |= {"warps": binary.metadata.num_warps, "tensor_memory": binary.metadata.tmem_size or 0}
        print(json.dumps(info | {"pipelined": "cp.async" in binary.asm["ptx"]}))
