"""The Triton kernels: on a GPU, and in Triton's interpreter where there is none."""

from dataclasses import replace

import pytest
import torch

from engine.errors import ModelError
from engine.loading.selfcheck import check_graphs, check_kernels
from engine.model.decoder import Decoder
from engine.runtime.graphs import GraphCapture, GraphLimits, Graphs
from engine.runtime.runner import Runner
from engine_kernels.cuda import Gpu
from engine_kernels.layout import LONG_PAST, TAIL, Capacity, Layout, Run, tabulate
from engine_kernels.operators import Experts
from engine_kernels.quant.block import BlockQuantized
from engine_kernels.reference.experts import stack
from tests.support.models import decoder_for, error, forked_prompts, scheduler_for, tangled_prompts, tiny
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
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("place")]

TRITON = triton_kernels()
needs_graphs = pytest.mark.skipif(GPU.major < 8, reason="needs a CUDA GPU from Ampere on")

# Two runs from an earlier pass, nested forks, kept and scratch states, chunk edges and a second root.
RUNS = [
    Run(0, 70, past=True),
    Run(70, 75, 0, past=True),
    Run(0, 1, 1, source=1, target=2),
    Run(1, 66, 2, source=2, target=-1),
    Run(66, 68, 3, source=-1),
    Run(68, 132, 3, source=-1),
    Run(132, 195, 0, source=3),
    Run(195, 200, target=4),
]
ROWS, PAST, SLOTS = 200, 75, 5


@pytest.fixture
def layout():
    capacity = Capacity(ROWS, len(RUNS))
    tables = tabulate(RUNS, [0] * ROWS, [0], capacity)
    return Layout.over(tables.to(DEVICE), capacity, RUNS)


def strided(rows, heads, dim, dtype):
    """Like the projections that the decoder slices: contiguous rows with a gap between them."""
    return randn(rows, heads + 1, dim, dtype=dtype)[:, 1:]


def assert_matches(name, dtype, *arguments, fast=TRITON, plain=PLAIN):
    """Compare the result, and every argument that the operator may have written to."""
    copies = [x.clone() if torch.is_tensor(x) else x for x in arguments]
    ours, theirs = getattr(fast, name)(*arguments), getattr(plain, name)(*copies)
    for actual, expected in zip((ours, *arguments), (theirs, *copies), strict=True):
        if torch.is_tensor(actual):
            assert actual.shape == expected.shape and actual.dtype == expected.dtype
            errors, sizes = (x.norm(dim=-1) for x in (actual.float() - expected.float(), expected.float()))
            assert errors.max() <= TOLERANCE[dtype] * sizes.max()  # by vector, so one bad row fails


@each_dtype
@pytest.mark.parametrize("width", [48, 2560])
def test_normalize(width, dtype):
    assert_matches("normalize", dtype, randn(5, width), randn(width), 1e-6, dtype)


# Mixed types need cuBLAS.
@pytest.mark.parametrize("dtype", TOLERANCE if ON_GPU else [torch.float32], ids=str)
def test_add_linear(dtype):
    layer = randn(5, 80, dtype=dtype), randn(48, 80, dtype=dtype) / 9, randn(48, dtype=dtype)
    assert_matches("add_linear", dtype, randn(5, 48), *layer)


@each_dtype
@pytest.mark.parametrize("heads", [2, 24])
def test_gated_norm(heads, dtype):
    x, gate = randn(5, heads, 128, dtype=dtype), strided(5, heads, 128, dtype)
    assert_matches("gated_norm", dtype, x, gate, randn(128), 1e-6)


@each_dtype
@pytest.mark.parametrize(("rows", "width"), [(5, 80), (2100, 144)])
def test_swiglu(rows, width, dtype):
    assert_matches("swiglu", dtype, randn(rows, 48, dtype=dtype), randn(2 * width, 48, dtype=dtype) / 7)


def matrix(rows, columns, form, dtype):
    weight = randn(rows, columns) / columns**0.5
    if form == "plain":
        return weight.to(dtype)
    if form == "nf4":
        pairs = torch.cartesian_prod(*[torch.linspace(-1, 1, 16, device=DEVICE)] * 2)
        codes = torch.randint(256, (rows, columns // 2), device=DEVICE, dtype=torch.uint8)
        return BlockQuantized(form, pairs, codes, weight.view(rows, -1, 64).abs().amax(-1))
    kind, largest = {"fp8": (torch.float8_e4m3fn, 448), "int8": (torch.int8, 127)}[form]
    blocks = weight.view(rows, -1, 32)
    scales = blocks.abs().amax(-1) / largest
    codes = (blocks / scales[..., None]).to(kind).view(torch.uint8).flatten(1)
    return BlockQuantized(
        form, torch.arange(256, device=DEVICE).byte().view(kind).float()[:, None], codes, scales
    )


@each_dtype
def test_linear_expands_every_form(dtype):
    weight = [matrix(70, 128, form, dtype) for form in ("nf4", "plain", "fp8", "int8")]
    assert_matches("linear", dtype, randn(5, 128, dtype=dtype), weight)


def mixture(form, dtype, count, top, renormalize=True):
    gate_up, down = (
        stack((matrix(*shape, form, dtype) for _ in range(count)), count) for shape in [(128, 192), (192, 64)]
    )
    return Experts(gate_up, down, top, renormalize)


@each_dtype
@pytest.mark.parametrize(
    ("form", "rows", "count", "top"),
    [("plain", 1, 8, 3), ("plain", 150, 3, 2), ("nf4", 20, 6, 2), ("fp8", 20, 4, 4)],
)
def test_add_experts(form, rows, count, top, dtype):
    scores = randn(rows, count + 8)[:, :count]
    scores[:, 1] += 3  # one expert takes more than a tile
    experts = mixture(form, dtype, count, top, renormalize=rows != 150)
    assert_matches("add_experts", dtype, randn(rows, 192) / 9, randn(rows, 192, dtype=dtype), scores, experts)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_graphs_padding_rows_cannot_disturb_the_experts():
    x, scores, experts = randn(6, 192), randn(6, 5), mixture("plain", torch.float32, 5, 3)
    expected = PLAIN.add_experts(torch.zeros_like(x[:3]), x[:3], scores[:3], experts)
    x[3:], scores[3], scores[4], scores[5] = torch.nan, torch.nan, torch.inf, -torch.inf
    actual = TRITON.add_experts(torch.zeros_like(x), x, scores, experts)
    torch.testing.assert_close(actual[:3], expected, rtol=0, atol=2e-5)
    assert actual[3:].isnan().all()


@each_dtype
@pytest.mark.parametrize(("dim", "rotated", "normed"), [(64, 64, False), (128, 128, True), (256, 64, True)])
def test_apply_rope(dim, rotated, normed, dtype):
    angles = randn(5, rotated // 2) * 3
    norm = randn(9 + 3, dim) if normed else None
    qkv, kv = strided(5, 9 + 6, dim, dtype), randn(5, 6, dim, dtype=dtype)
    assert_matches("apply_rope", dtype, qkv, angles.cos(), angles.sin(), norm, 1e-6, kv)


@each_dtype
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(3, 1, 64), (2, 2, 128), (4, 1, 256)])
def test_attend(heads, kv_heads, dim, dtype, layout):
    q, gate = randn(ROWS, heads, dim, dtype=dtype), strided(ROWS, heads, dim, dtype) if dim == 256 else None
    kv, past = (randn(rows, 2 * kv_heads, dim, dtype=dtype) for rows in (ROWS, PAST))
    assert_matches("attend", dtype, q, kv, past, gate, layout)


@each_dtype
@pytest.mark.parametrize("sms", [12, 132])
def test_attend_splits_a_long_past(sms, dtype):
    runs = [Run(0, LONG_PAST + 9, past=True), Run(0, 3, 0), Run(3, 12, 1), Run(12, 14)]
    capacity = Capacity(14, 4)
    layout = Layout.over(tabulate(runs, [0] * 14, [0], capacity).to(DEVICE), capacity, runs)
    q, gate = randn(14, 4, 256, dtype=dtype), strided(14, 4, 256, dtype)
    kv, past = (randn(rows, 2, 256, dtype=dtype) for rows in (14, LONG_PAST + 9))
    fast = triton_kernels(replace(GPU, sms=sms))
    assert_matches("attend", dtype, q, kv, past, gate, layout, fast=fast)


@each_dtype
def test_convolve(dtype, layout):
    tails = randn(SLOTS, TAIL, 4, 128, dtype=dtype)
    assert_matches("convolve", dtype, strided(ROWS, 4, 128, dtype), randn(TAIL + 1, 4, 128), tails, 2, layout)


@each_dtype
@pytest.mark.parametrize("keys", ["spread", "nearly parallel"])
def test_delta_rule(keys, dtype, layout):
    qkv = randn(ROWS, 4, 128) + (randn(128) * 5 if keys == "nearly parallel" else 0)
    qkv[:, :2] = torch.nn.functional.normalize(qkv[:, :2], dim=-1)
    q, k, v = qkv.to(dtype).split([1, 1, 2], dim=1)
    decay = torch.tensor([[0.01, 1.0], [-3.0, 0.5]], device=DEVICE)
    gates, states = randn(ROWS, 2, 2, dtype=dtype) * 2, randn(SLOTS, 2, 128, 128)
    assert_matches("delta_rule", dtype, q, k, v, gates, decay, states, layout)


# Two layers halve the time. The test of buckets below takes four through several passes.
ONE_OF_EACH = {"num_hidden_layers": 2, "layer_types": ("linear_attention", "full_attention")}


@pytest.mark.parametrize(
    ("family", "changes", "budget", "prompts"),
    [
        ("qwen2", {}, 1024, tangled_prompts(1, count=5)),
        ("hybrid", ONE_OF_EACH, 100, tangled_prompts(1, count=5)),
        ("hybrid-moe", {}, 1024, forked_prompts(9, [1, 3])),  # routing takes a program per row
    ],
    ids=["qwen2", "hybrid", "hybrid-moe"],
)
def test_whole_model_matches_transformers(family, changes, budget, prompts, tmp_path):
    model = tiny(family, **changes)
    scheduler = scheduler_for(decoder_for(model, tmp_path, TRITON, device=DEVICE), budget)
    assert error(scheduler, model, prompts) < 1e-3


def test_the_mix_of_triton_and_torch_for_a_t4_matches_transformers_in_fp16(tmp_path):
    model, kernels = tiny("hybrid-moe"), triton_kernels(Gpu(40, major=7))
    assert kernels.portable == ("attend", "delta_rule")
    kernels = kernels if ON_GPU else replace(kernels, add_linear=PLAIN.add_linear)  # mixed types need cuBLAS
    scheduler = scheduler_for(decoder_for(model, tmp_path, kernels, torch.float16, DEVICE), 8)
    assert error(scheduler, model, forked_prompts(9, [1, 3])) < 2e-2


@needs_graphs
def test_a_bucket_serves_different_trees(tmp_path):
    """The interpreter has no graphs: there it shows only that the kernels read the tree from the tables."""
    decoder = decoder_for(tiny("hybrid"), tmp_path, TRITON, device=DEVICE)
    graphs = Graphs(
        decoder, GraphLimits.full(decoder, 32), GraphCapture() if ON_GPU else lambda forward: forward
    )
    replay, replayed = graphs.replay, []
    graphs.replay = lambda step: replayed.append(len(step.tokens)) or replay(step)
    for prompts in (forked_prompts(20, [3, 1, 7]), forked_prompts(0, [9, 9]), forked_prompts(40, [2, 8])):
        assert error(scheduler_for(decoder, 32, graphs=graphs), tiny("hybrid"), prompts) < 1e-3
    assert replayed == [31, 18, 25, 25]  # all in the 32-row bucket


def test_the_self_check_passes_good_kernels_and_names_a_bad_one(tmp_path):
    plain = decoder_for(tiny("hybrid", **ONE_OF_EACH), tmp_path, device=DEVICE)
    good = replace(PLAIN, convolve=TRITON.convolve, delta_rule=TRITON.delta_rule)
    check_kernels(Decoder(plain.config, plain.weights, good), 200, PLAIN)

    def ignores_the_past(q, kv, past, gate, layout):
        return PLAIN.attend(q, kv, torch.zeros_like(past), gate, layout)

    def saves_no_tail(x, weight, tails, *rest):
        return PLAIN.convolve(x, weight, tails.clone(), *rest)

    for name, bad in (("attend", ignores_the_past), ("convolve", saves_no_tail)):
        with pytest.raises(ModelError, match=name):
            check_kernels(Decoder(plain.config, plain.weights, replace(PLAIN, **{name: bad})), 200, PLAIN)


@needs_graphs
def test_the_self_check_notices_a_mock_graph_that_replays_stale_tables(tmp_path):
    decoder = decoder_for(tiny("qwen2"), tmp_path, TRITON, device=DEVICE)

    def stale(forward):
        result = forward()
        return lambda: result

    check_graphs(Runner(decoder, Graphs(decoder, GraphLimits.full(decoder, 16), lambda forward: forward)))
    with pytest.raises(ModelError, match="graph"):
        check_graphs(Runner(decoder, Graphs(decoder, GraphLimits.full(decoder, 16), stale)))
