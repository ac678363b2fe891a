"""Int8 matmuls: exact for their codes, and close to the unquantised model in spite of outliers."""

import copy

import pytest
import torch
from checkpoints import PROJECTIONS, PROMPTS, fp8, quantized, save, wide
from models import TOKEN_IDS, tiny, unforked

from engine import Engine, ModelError, NumericalError
from engine.model import fit
from engine.model.checkpoint import stored_tensors
from engine_kernels import Kernels, cpu_int8, rotated
from engine_kernels.cpu import cpu_kernels
from engine_kernels.rotated import Rotated

PATHS = {
    "portable": rotated.with_rotated(Kernels(), torch.float32, torch.int8),
    "cpu": cpu_kernels(torch.float32, prepack=True, int8=True),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("width", [48, 960, 2048])
def test_outliers_leave_bits_for_the_rest(width, path):
    x, weight, kernels = torch.randn(20, width), torch.randn(300, width), PATHS[path]
    x[:, 5] *= 30
    weight[:, 5] = 0  # so that the product shows what became of the other columns
    x[3] = 0

    def error(product):
        return (product - x @ weight.T).norm() / (x @ weight.T).norm()

    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-9) / 127
    unrotated = (x / scales).round() * scales @ weight.T
    ours = kernels.add_linear(torch.zeros(20, 300), x, kernels.pack(weight, torch.float32))
    assert error(ours) < error(unrotated) * 0.6 and not ours[3].any()


@pytest.mark.parametrize("rows", [1, 7, 200])
def test_the_cpu_never_saturates(rows):
    weight = torch.randn(200, 256)
    packed = cpu_int8._pack(weight, torch.int8)
    x = Rotated(torch.randint(2, (rows, 256)).mul(254).sub(127).to(torch.int8), torch.rand(rows))
    codes = (
        rotated.turn(weight, rotated.rotation(256, weight.device, weight.dtype))
        / 128
        / packed.scales[:, None]
    )
    expected = rotated.multiply(x, Rotated(codes.round().to(torch.int8), packed.scales), torch.float32)
    torch.testing.assert_close(cpu_int8._multiply(x, packed, torch.float32), expected)


def drift(logits, model):
    exact = torch.from_numpy(unforked(model, PROMPTS))
    return float((logits - exact).norm() / exact.norm())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama3", "qwen2", "hybrid"])
def test_a_model_stays_close(family, dtype, tmp_path):
    model = tiny(family)
    save(tmp_path, model, model.state_dict())
    with Engine.load(tmp_path, device="cpu", dtype=dtype, quantize="int8") as engine:
        logits = engine.next_token_logits(PROMPTS, TOKEN_IDS)
        assert engine.facts.quantized == "rotated int8"
    assert 1e-3 < drift(logits, model) < 0.1


def test_a_quantised_checkpoint_can_be_run_in_int8(tmp_path):
    tensors, plain = quantized(wide("hybrid"), fp8, PROJECTIONS)
    save(tmp_path, plain, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    with Engine.load(tmp_path, device="cpu", dtype="float32", quantize="int8") as engine:
        assert drift(engine.next_token_logits(PROMPTS, TOKEN_IDS), plain) < 0.1
        estimate = fit.Census.of(stored_tensors(tmp_path)).bytes(engine.dtype, "int8")
        assert engine.facts.weight_bytes == pytest.approx(estimate, rel=0.1)


def test_an_overflow_is_still_an_error(tmp_path):
    model = copy.deepcopy(tiny("llama"))
    model.model.layers[0].mlp.up_proj.weight.data *= 1e5
    save(tmp_path, model, model.state_dict())
    with (
        Engine.load(tmp_path, device="cpu", dtype="float16", quantize="int8") as engine,
        pytest.raises(NumericalError),
    ):
        engine.next_token_logits(PROMPTS, TOKEN_IDS)


def test_experts_are_refused(tmp_path):
    with pytest.raises(ModelError, match=r"int8.*experts.*nf4"):
        Engine.load(save(tmp_path, tiny("qwen3-moe"), tiny("qwen3-moe").state_dict()), quantize="int8")
