"""W8A8 matmuls: exact for their codes, and close to the unquantised model in spite of outliers."""

import copy

import pytest
import torch

from engine import Engine, ModelError, NumericalError
from engine.checkpoint import memory as fit
from engine.checkpoint.tensors import stored_tensors
from engine.loading import settings
from engine_kernels import Kernels
from engine_kernels.cpu import int8 as cpu_int8
from engine_kernels.quant import row
from engine_kernels.quant.row import RowQuantized
from engine_kernels.select import select_kernels
from tests.support.checkpoints import PROJECTIONS, fp8, quantized, save, wide
from tests.support.models import TOKEN_IDS, forked_prompts, tiny, unforked

# Many, because the drift of a few is mostly chance.
PROMPTS = [prompt for seed in range(6) for prompt in forked_prompts(40, [1, 5, 12, 33] * 2, seed)]
EVERY_EXPERT = {"num_experts_per_tok": 6}  # a changed choice would hide any other error
PATHS = {
    "portable": row.with_w8a8(Kernels(), torch.float32),
    "cpu": select_kernels("cpu", torch.float32, "int8")[0],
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
    ours = kernels.add_linear(torch.zeros(20, 300), x, kernels.pack(weight, torch.int8))
    assert error(ours) < error(unrotated) * 0.6 and not ours[3].any()


@pytest.mark.parametrize("rows", [1, 7, 200])
def test_the_cpu_never_saturates(rows):
    weight = torch.randn(200, 256)
    packed = cpu_int8._pack(weight, torch.int8)
    x = RowQuantized(torch.randint(2, (rows, 256)).mul(254).sub(127).to(torch.int8), torch.rand(rows))
    codes = row.rotate(weight, row.hadamard_matrix(256, weight.device, weight.dtype)) / 128
    codes /= packed.scales[:, None]
    expected = row.multiply(x, RowQuantized(codes.round().to(torch.int8), packed.scales), torch.float32)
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
        assert engine.info.quantized == "rotated int8"
    assert 1e-3 < drift(logits, model) < 0.1


def test_a_quantised_checkpoint_can_be_run_in_int8(tmp_path):
    tensors, plain = quantized(wide("hybrid"), fp8, PROJECTIONS)
    save(tmp_path, plain, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    with Engine.load(tmp_path, device="cpu", dtype="float32", quantize="int8") as engine:
        assert drift(engine.next_token_logits(PROMPTS, TOKEN_IDS), plain) < 0.1
        estimate = fit.ParameterCounts.of(stored_tensors(tmp_path)).bytes(engine.dtype, "int8")
        assert engine.info.weight_bytes == pytest.approx(estimate, rel=0.1)


def test_an_overflow_is_still_an_error(tmp_path):
    model = copy.deepcopy(tiny("llama"))
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e5
    save(tmp_path, model, model.state_dict())
    with (
        Engine.load(tmp_path, device="cpu", dtype="float16", quantize="int8") as engine,
        pytest.raises(NumericalError),
    ):
        engine.next_token_logits(PROMPTS, TOKEN_IDS)


@pytest.fixture
def any_device(monkeypatch):
    """Lets fp8 load here, with the portable operators."""
    monkeypatch.setattr(settings, "lacks", lambda device, quantize: None)


def test_fp8_keeps_an_outliers_error_from_the_rest():
    x, weight = torch.randn(20, 256), torch.randn(300, 256)
    x[:, 5], weight[:, 5] = 1000, 0
    kernels = row.with_w8a8(Kernels(), torch.float32)
    product = kernels.add_linear(torch.zeros(20, 300), x, kernels.pack(weight, torch.float8_e4m3fn))
    assert (product - x @ weight.T).norm() < 0.05 * product.norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3-moe", "hybrid-moe"])
@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.1), ("fp8", 0.3)])
def test_experts_stay_as_they_are(family, quantize, most, tmp_path, any_device):
    model = tiny(family, **EVERY_EXPERT)
    save(tmp_path, model, model.state_dict())
    with Engine.load(tmp_path, device="cpu", dtype="float32", quantize=quantize, tune=False) as engine:
        assert 1e-3 < drift(engine.next_token_logits(PROMPTS, TOKEN_IDS), model) < most
        estimate = fit.ParameterCounts.of(stored_tensors(tmp_path)).bytes(engine.dtype, quantize)
        assert engine.info.weight_bytes == pytest.approx(estimate, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "count"), [("hybrid", 3), ("hybrid-moe", 2)])  # experts are left alone
def test_fp8_matmuls_and_fp8_checkpoints_have_different_precisions(family, count, tmp_path, any_device):
    tensors, plain = quantized(wide(family, **EVERY_EXPERT if "moe" in family else {}), fp8, PROJECTIONS)
    save(tmp_path, plain, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    forms = set()
    for quantize in (None, "int8", "fp8"):
        with Engine.load(tmp_path, device="cpu", dtype="float32", quantize=quantize, tune=False) as engine:
            assert drift(engine.next_token_logits(PROMPTS, TOKEN_IDS), plain) < 0.3
            forms.add(engine.info.quantized)
    assert len(forms) == count


def test_fp8_is_refused_on_the_cpu_before_the_model_is_looked_for():
    with pytest.raises(ModelError, match=r"fp8 needs a CUDA GPU.*on cpu, use int8"):
        Engine.load("./absent", device="cpu", quantize="fp8")


@pytest.mark.parametrize(
    ("capability", "forms"),
    [((7, 5), []), ((8, 6), ["int8"]), ((8, 9), ["int8", "fp8"]), ((12, 0), ["int8", "fp8"])],
)
def test_a_gpu_has_the_forms_of_its_generation(capability, forms, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert [form for form in ("int8", "fp8") if not settings.lacks(torch.device("cuda:0"), form)] == forms
