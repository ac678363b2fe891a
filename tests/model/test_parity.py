"""The tree pass against transformers on whole, unforked prompts."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine_kernels import Kernels, cpu
from engine_kernels.reference import convolution
from tests.support.models import (
    FAMILIES,
    decoder_for,
    error,
    forked_prompts,
    job_of,
    scheduler_for,
    tangled_prompts,
    tiny,
    unforked,
)

TOLERANCE = 1e-3
PATHS = {"portable": Kernels(), "cpu": cpu.cpu_kernels(torch.float32, prepack=True)}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, path, tmp_path):
    prompts = forked_prompts(70, [1, 2, 3, 31, 32, 33, 63, 64, 65, 257])
    prompts += [prompts[2], prompts[0][:70], prompts[0][:1], prompts[-1][:200]]
    scheduler = scheduler_for(decoder_for(tiny(family), tmp_path, PATHS[path]), 1024)
    assert error(scheduler, tiny(family), prompts) < TOLERANCE


@pytest.mark.parametrize("state", [1, 2, 3, 31, 32, 33, 63, 64, 65, 127, 128, 129])
@pytest.mark.parametrize("budget", [64, 1024])
def test_states_on_both_sides_of_each_chunk_edge(state, budget, tmp_path):
    scheduler = scheduler_for(decoder_for(tiny("hybrid"), tmp_path), budget)
    assert error(scheduler, tiny("hybrid"), forked_prompts(state, [1, 2, 65])) < TOLERANCE


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", ["qwen3", "hybrid"])
def test_any_tree_under_any_budget(family, path, seed, tmp_path):
    scheduler = scheduler_for(
        decoder_for(tiny(family), tmp_path, PATHS[path]), [1, 7, 40, 100, 200, 1024][seed]
    )
    prompts = tangled_prompts(seed, count=4 if seed == 0 else 14)
    assert error(scheduler, tiny(family), prompts) < TOLERANCE


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("rows", [2, 7])
def test_forks_at_the_edges_of_the_convolutions_blocks(rows, path, tmp_path, monkeypatch):
    monkeypatch.setattr(convolution, "_ROWS", rows)
    scheduler = scheduler_for(decoder_for(tiny("hybrid"), tmp_path, PATHS[path]), 100)
    assert error(scheduler, tiny("hybrid"), tangled_prompts(rows)) < TOLERANCE


def forget_state(kernels):
    def delta_rule(*arguments):
        *tensors, layout = arguments
        return kernels.delta_rule(*tensors, replace(layout, runs=[r._replace(source=0) for r in layout.runs]))

    return replace(kernels, delta_rule=delta_rule)


def forget_tail(kernels):
    def convolve(*arguments):
        *tensors, layout = arguments
        history = layout.history.clone()
        for run in layout.runs:
            rows = history[run.start : run.stop]
            rows[rows < run.start] = -1
        return kernels.convolve(*tensors, replace(layout, history=history))

    return replace(kernels, convolve=convolve)


@pytest.mark.parametrize("fault", [forget_state, forget_tail])
def test_parity_notices_a_lost_recurrent_state(fault, tmp_path):
    scheduler = scheduler_for(decoder_for(tiny("hybrid"), tmp_path, fault(Kernels())), 1024)
    for suffix in (1, 2, 65):
        assert error(scheduler, tiny("hybrid"), forked_prompts(70, [suffix] * 2)) > 10 * TOLERANCE


@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_parity_notices_a_lost_position_offset(family, tmp_path):
    decoder = decoder_for(tiny(family), tmp_path)
    forward = decoder.forward

    def restart_positions(layout, *rest):
        positions = torch.cat([torch.arange(run.stop - run.start) for run in layout.runs])
        return forward(replace(layout, positions=positions), *rest)

    decoder.forward = restart_positions
    assert error(scheduler_for(decoder, 1024), tiny(family), forked_prompts(70, [1, 2, 65])) > 10 * TOLERANCE


def test_parity_notices_rope_in_a_layer_that_has_none(tmp_path):
    decoder = decoder_for(tiny("smollm3"), tmp_path)
    decoder.config = replace(decoder.config, rotary=(True,) * 3)
    assert error(scheduler_for(decoder), tiny("smollm3"), forked_prompts(70, [1, 2, 65])) > 10 * TOLERANCE


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("family", ["llama", "qwen3", "hybrid"])
def test_bf16_is_no_further_from_fp32_than_transformers(family, path, tmp_path):
    half = copy.deepcopy(tiny(family))
    for weight in half.parameters():  # not the rope frequencies, which from_pretrained also keeps in fp32
        weight.data = weight.data.bfloat16()
    prompts = forked_prompts(100, [5, 20, 40] * 12)
    kernels = Kernels() if path == "portable" else cpu.cpu_kernels(torch.bfloat16, prepack=True)
    ours = scheduler_for(decoder_for(half, tmp_path, kernels, torch.bfloat16), 1024).run(job_of(prompts))
    theirs = unforked(half, prompts)
    exact = torch.from_numpy(unforked(half.float(), prompts)).softmax(-1)

    def drift(logits):
        return (torch.from_numpy(logits).softmax(-1) - exact).abs().amax(-1).mean()

    assert drift(ours) <= drift(theirs)


def test_prompt_order_changes_no_bit(tmp_path):
    scheduler = scheduler_for(decoder_for(tiny("hybrid"), tmp_path), 200)
    prompts = tangled_prompts(7)
    forward, backward = (scheduler.run(job_of(order)) for order in (prompts, prompts[::-1]))
    np.testing.assert_array_equal(forward, backward[::-1])
