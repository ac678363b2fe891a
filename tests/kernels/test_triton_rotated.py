"""The Triton kernels for int8 and fp8: on a GPU, and in Triton's interpreter where there is none."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.devices import needing
from tests.support.models import decoder_for, tiny

pytest.importorskip("triton")

import triton.language as tl
from triton.runtime import interpreter

from engine.errors import ModelError
from engine.loading.selfcheck import check_kernels
from engine.model.decoder import Decoder
from engine_kernels.cuda import Chip, rotated_matmul, with_row_quantized
from engine_kernels.quant import row as rotated
from engine_kernels.quant.row import RowQuantized
from tests.kernels.test_triton import CHIP, DEVICE, ON_GPU, PLAIN, TOLERANCE, TRITON, each_dtype, place, randn  # noqa: F401

CODES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
each_form = pytest.mark.parametrize("form", [needing(form) for form in CODES])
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
    return max(TOLERANCE[dtype], HOPPER_SUMS * (ON_GPU and form == "fp8"))


def assert_same_codes(ours, theirs, tolerance):
    steps = (ours.codes.view(torch.int8).int() - theirs.codes.view(torch.int8)).abs()
    assert steps.max() <= 1 and steps.float().mean() < 10 * tolerance + 1e-3
    torch.testing.assert_close(ours.scales, theirs.scales, rtol=tolerance, atol=0)


@each_form
@each_dtype
@pytest.mark.parametrize(("rows", "hidden", "width"), [(5, 48, 80), (20, 256, 384)])
def test_rows_get_the_references_codes(rows, hidden, width, dtype, form):
    tuned, plain = (
        with_row_quantized(TRITON, dtype, CHIP),
        rotated.with_row_quantized(PLAIN, dtype),
    )
    residual, norm, gate_up = (
        randn(rows, hidden),
        randn(hidden),
        plain.pack(randn(2 * width, hidden) / 9, CODES[form]),
    )
    residual[1] = 0
    x = plain.normalize(residual, norm, 1e-6, CODES[form])
    assert_same_codes(tuned.normalize(residual, norm, 1e-6, CODES[form]), x, TOLERANCE[dtype])
    ours, theirs = tuned.swiglu(x, gate_up).float(), plain.swiglu(x, gate_up).float()
    assert (ours - theirs).norm() <= tolerance_of(form, dtype) * theirs.norm()


@each_form
@pytest.mark.parametrize("hopper", {False, CHIP.hopper})
@pytest.mark.parametrize(
    ("rows", "width", "depth", "processors"),
    [(1, 20, 48, 4), (70, 200, 272, 8), (130, 200, 144, 4), (250, 520, 128, 1), (1100, 72, 16, 132)],
)
def test_every_tile_multiplies_its_codes(rows, width, depth, processors, hopper, form):
    chip = Chip(processors, 9 if hopper else 8)
    x, weight = (
        rotated.pack(randn(count, depth) * randn(count, 1), CODES[form]) for count in (rows, 2 * width)
    )
    product, residual = rotated.multiply(x, weight, torch.float32), randn(rows, 2 * width) / 99
    pairs = [
        (rotated_matmul.multiply(x, weight, torch.float32, chip=chip), product),
        (rotated_matmul.multiply(x, weight, residual.clone(), chip=chip), residual + product),
        (
            rotated_matmul.swiglu(x, weight, torch.float32, chip=chip),
            torch.nn.functional.silu(product[:, :width]) * product[:, width:],
        ),
    ]
    tolerance = tolerance_of(form, torch.float32)
    for ours, theirs in pairs:
        assert ((ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1)).all()


@each_form
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_that_is_not_finite_spoils_its_row_alone(form):
    x, weight = randn(3, 128), rotated.pack(randn(16, 128), CODES[form])
    x[1, 7], x[2, 9] = torch.nan, torch.inf
    out = with_row_quantized(TRITON, torch.float32, CHIP).add_linear(randn(3, 16), x, weight)
    assert out[0].isfinite().all() and not out[1:].isfinite().any()


@each_form
def test_the_self_check_passes_good_kernels_and_names_a_bad_one(form, tmp_path):
    reference = rotated.with_row_quantized(PLAIN, torch.float32)
    plain = decoder_for(tiny("qwen3-moe"), tmp_path, reference, device=DEVICE, quantize=form)
    tuned = with_row_quantized(PLAIN, torch.float32, CHIP)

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

    check(linear=tuned.linear, normalize=altered(a_step_nearer_zero))
    for fault in (
        lambda x: replace(x, scales=x.scales * 1.1),
        lambda x: replace(x, codes=x.codes.view(torch.int8).flip(1).view(x.codes.dtype)),
    ):
        with pytest.raises(ModelError, match="normalize"):
            check(normalize=altered(fault))
