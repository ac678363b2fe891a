"""Running one forward pass on the device."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.model.decoder import Decoder, PassState
from engine.runtime.branch import Branch, Saved
from engine.runtime.graphs import Graphs, staged
from engine.runtime.job import Job, TokenIds, stop_if_abandoned
from engine.runtime.plan import Pass
from engine_kernels.layout import Capacity, Layout, tabulate


@dataclass(frozen=True)
class LaunchedPass:
    """A pass that the device may still be running."""

    ends: Mapping[Job, list[Branch]]  # for each job in the pass, its branches that end a prompt
    logits: list[tuple[list[Branch], Tensor]]  # those branches in groups, each with its rows on the host
    finished: torch.cuda.Event | None = None
    in_graph: bool = False

    def wait(self) -> dict[Branch, np.ndarray]:
        """Wait for the device, and return the logits after each branch of `ends`."""
        if self.finished:
            self.finished.synchronize()
        return {end: row for ends, rows in self.logits for end, row in zip(ends, rows.numpy(), strict=True)}


class Runner:
    """Runs passes, in a CUDA graph where one fits. `fallback` says why it is slower than was asked for."""

    def __init__(self, decoder: Decoder, graphs: Graphs | None = None, fallback: str | None = None) -> None:
        self.decoder, self.graphs, self.fallback = decoder, graphs, fallback
        self.runs_ahead = decoder.device.type == "cuda"  # `launch` returns while the device still works

    @torch.inference_mode()
    def launch(
        self, plan: Pass, ends: Mapping[Job, list[Branch]]
    ) -> tuple[LaunchedPass, dict[Branch, Saved]]:
        """Start the pass and the copy of its logits to the host. Also returns the copies for `plan.kept`."""
        graphs = self.graphs if self.graphs and self.graphs.fits(plan) else None
        hidden, saved = self._forward(plan, graphs, partial(stop_if_abandoned, ends))
        groups: defaultdict[TokenIds, list[Branch]] = defaultdict(list)  # the head runs once for each
        for job, branches in ends.items():
            if branches:
                groups[job.token_ids] += branches
        row_of = {branch: row for row, branch in enumerate(plan.answers)}
        logits = []
        for token_ids, branches in groups.items():
            rows = hidden.index_select(0, self._upload(_indices(row_of[branch] for branch in branches)))
            block = self.decoder.logits(rows, self._upload(_indices(token_ids)))
            logits.append((branches, block.to("cpu", non_blocking=self.runs_ahead)))
        finished = torch.cuda.current_stream().record_event() if self.runs_ahead else None
        return LaunchedPass(ends, logits, finished, in_graph=graphs is not None), saved

    def _forward(
        self, plan: Pass, graphs: Graphs | None, before_layer: Callable[[], None]
    ) -> tuple[Tensor, dict[Branch, Saved]]:
        if graphs:
            state = _restore(plan, graphs.memory)
            return graphs.replay(plan), _save(plan, state)
        kv = self.decoder.new_kv(len(plan.tokens), lasting=bool(plan.kept))
        state = _restore(plan, self.decoder.new_pass_state(plan.past, kv, plan.slots))
        capacity = Capacity(len(plan.tokens), len(plan.runs))
        tables = self._upload(tabulate(plan.runs, plan.tokens, list(plan.answers.values()), capacity))
        hidden = self.decoder.forward(Layout.over(tables, capacity, plan.runs), state, before_layer)
        return hidden, _save(plan, state)

    def _upload(self, tensor: Tensor) -> Tensor:
        tensor = staged(tensor) if self.runs_ahead else tensor
        return tensor.to(self.decoder.device, non_blocking=self.runs_ahead)


def _indices(values: Iterable[int]) -> Tensor:
    return torch.frombuffer(array("i", values), dtype=torch.int32)


def _restore(plan: Pass, state: PassState) -> PassState:
    for slot, (states, tails) in plan.restored.items():
        state.states[:, slot], state.tails[:, slot] = states, tails
    return state


def _save(plan: Pass, state: PassState) -> dict[Branch, Saved]:
    """Copy out what later passes need, since the next pass may overwrite these buffers."""
    saved: dict[Branch, Saved] = {}
    for branch, run in plan.kept.items():
        slot = run.target
        snapshot = (state.states[:, slot].clone(), state.tails[:, slot].clone()) if slot > 0 else None
        saved[branch] = state.kv[:, run.start : run.stop].clone(), snapshot
    return saved
