"""The Triton kernels for int8 and fp8: on a GPU, and in Triton's interpreter where there is none."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.devices import needing
from tests.support.models import decoder_for, tiny
from tests.support.triton_kernels import (
    DEVICE,
    GPU,
    ON_GPU,
    PLAIN,
    TOLERANCE,
    each_dtype,
    randn,
    triton_kernels,
)

pytest.importorskip("triton")

import triton.language as tl
from triton.runtime import interpreter

from engine.errors import ModelError
from engine.loading.selfcheck import check_kernels
from engine.model.decoder import Decoder
from engine_kernels.cuda import Gpu, row_quantized
from engine_kernels.quant import row
from engine_kernels.quant.row import W8A8_DTYPES, RowQuantized

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("place")]

each_form = pytest.mark.parametrize("form", [needing(form) for form in W8A8_DTYPES])
HOPPER_SUMS = 1e-2  # of fp8 products, which the tensor cores truncate


@pytest.fixture(autouse=True)
def exact_fp8(monkeypatch):
    """The interpreter's own conversion loses the carry when it rounds up, and misreads subnormals."""
    types = {tl.float32: torch.float32, tl.float16: torch.float16, tl.float8e4nv: torch.float8_e4m3fn}

    def convert(data, source, target, rounding):
        values = torch.tensor(np.frombuffer(data.tobytes(), np.uint8)).view(types[source]).to(types[target])
        return values.view(torch.uint8).numpy().view(f"u{values.itemsize}").reshape(data.shape)

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def tolerance_of(form, dtype):
    return max(TOLERANCE[dtype], HOPPER_SUMS) if ON_GPU and form == "fp8" else TOLERANCE[dtype]


def assert_same_codes(ours, theirs, tolerance):
    steps = (ours.codes.view(torch.int8).int() - theirs.codes.view(torch.int8)).abs()
    assert steps.max() <= 1 and steps.float().mean() < 10 * tolerance + 1e-3
    torch.testing.assert_close(ours.scales, theirs.scales, rtol=tolerance, atol=0)


@each_form
@each_dtype
@pytest.mark.parametrize(("rows", "hidden", "width"), [(5, 48, 80), (20, 256, 384)])
def test_rows_get_the_references_codes(rows, hidden, width, dtype, form):
    fast, plain = triton_kernels(GPU, dtype, form), row.with_w8a8(PLAIN, dtype)
    residual, norm = randn(rows, hidden), randn(hidden)
    gate_up = plain.pack(randn(2 * width, hidden) / 9, W8A8_DTYPES[form])
    residual[1] = 0
    x = plain.normalize(residual, norm, 1e-6, W8A8_DTYPES[form])
    assert_same_codes(fast.normalize(residual, norm, 1e-6, W8A8_DTYPES[form]), x, TOLERANCE[dtype])
    ours, theirs = fast.swiglu(x, gate_up).float(), plain.swiglu(x, gate_up).float()
    assert (ours - theirs).norm() <= tolerance_of(form, dtype) * theirs.norm()


@each_form
@pytest.mark.parametrize("hopper", {False, GPU.hopper})
@pytest.mark.parametrize(
    ("rows", "width", "depth", "sms"),
    [(1, 20, 48, 4), (70, 200, 272, 8), (130, 200, 144, 4), (250, 520, 128, 1), (1100, 72, 16, 132)],
)
def test_every_tile_multiplies_its_codes(rows, width, depth, sms, hopper, form):
    gpu = Gpu(sms, 9 if hopper else 8)
    x, weight = (
        row.pack(randn(count, depth) * randn(count, 1), W8A8_DTYPES[form]) for count in (rows, 2 * width)
    )
    product, residual = row.multiply(x, weight, torch.float32), randn(rows, 2 * width) / 99
    pairs = [
        (row_quantized.multiply(gpu, x, weight, torch.float32), product),
        (row_quantized.multiply(gpu, x, weight, residual.clone()), residual + product),
        (
            row_quantized.swiglu(gpu, x, weight, torch.float32),
            torch.nn.functional.silu(product[:, :width]) * product[:, width:],
        ),
    ]
    tolerance = tolerance_of(form, torch.float32)
    for ours, theirs in pairs:
        assert ((ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1)).all()


@each_form
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_that_is_not_finite_spoils_its_row_alone(form):
    x, weight = randn(3, 128), row.pack(randn(16, 128), W8A8_DTYPES[form])
    x[1, 7], x[2, 9] = torch.nan, torch.inf
    out = triton_kernels(quantize=form).add_linear(randn(3, 16), x, weight)
    assert out[0].isfinite().all() and not out[1:].isfinite().any()


@each_form
def test_the_self_check_passes_good_kernels_and_names_a_bad_one(form, tmp_path):
    reference = row.with_w8a8(PLAIN, torch.float32)
    plain = decoder_for(tiny("qwen3-moe"), tmp_path, reference, device=DEVICE, quantize=form)
    fast = triton_kernels(quantize=form)

    def check(**operators):
        check_kernels(Decoder(plain.config, plain.weights, replace(reference, **operators)), 130, reference)

    def altered(change):
        def normalize(*arguments):
            x = reference.normalize(*arguments)
            return change(x) if isinstance(x, RowQuantized) else x

        return normalize

    def a_step_nearer_zero(x):
        codes = x.codes.view(torch.int8)
        return replace(x, codes=(codes - (codes > 0).to(torch.int8)).view(x.codes.dtype))

    check(linear=fast.linear, normalize=altered(a_step_nearer_zero))
    for fault in (
        lambda x: replace(x, scales=x.scales * 1.1),
        lambda x: replace(x, codes=x.codes.view(torch.int8).flip(1).view(x.codes.dtype)),
    ):
        with pytest.raises(ModelError, match="normalize"):
            check(normalize=altered(fault))
