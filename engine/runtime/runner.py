"""Running one pass on the device."""

from array import array
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from engine.model.decoder import Decoder, PassState
from engine.runtime.branch import Branch
from engine.runtime.graphs import Graphs, staged
from engine.runtime.job import TokenIds
from engine.runtime.plan import Pass
from engine_kernels.layout import Capacity, Layout, tabulate


class Runner:
    def __init__(self, decoder: Decoder, graphs: Graphs | None = None, fallback: str | None = None) -> None:
        """fallback: why it is slower than was asked for."""
        self.decoder, self.graphs, self.fallback = decoder, graphs, fallback
        self.graph_passes = 0
        self.runs_ahead = decoder.device.type == "cuda"  # `launch` returns while the device still works

    @torch.inference_mode()
    def launch(
        self, step: Pass, reads: Mapping[TokenIds, list[Branch]], before_layer: Callable[[], None]
    ) -> Callable[[], dict[Branch, np.ndarray]]:
        """Start the pass, and the saving of what it keeps.

        The function returned waits for it, and gives each read branch's logits for its token ids.
        """
        hidden = self._forward(step, before_layer)
        answer = {branch: index for index, branch in enumerate(step.answers)}
        blocks = []
        for token_ids, branches in reads.items():
            rows = hidden.index_select(0, self._upload(_indices(answer[branch] for branch in branches)))
            logits = self.decoder.logits(rows, self._upload(_indices(token_ids)))
            blocks.append((branches, logits.to("cpu", non_blocking=self.runs_ahead)))
        finished = torch.cuda.current_stream().record_event() if self.runs_ahead else None

        def collect() -> dict[Branch, np.ndarray]:
            if finished:
                finished.synchronize()
            return {
                b: row for branches, block in blocks for b, row in zip(branches, block.numpy(), strict=True)
            }

        return collect

    def _forward(self, step: Pass, before_layer: Callable[[], None]) -> Tensor:
        decoder = self.decoder
        if self.graphs and self.graphs.fits(step):
            memory = _restore(step, self.graphs.memory)
            hidden = self.graphs.replay(step)
            self.graph_passes += 1
        else:
            kv = decoder.new_kv(len(step.tokens), lasting=bool(step.kept))
            memory = _restore(step, decoder.new_pass_state(step.past, kv, step.slots))
            capacity = Capacity(len(step.tokens), len(step.runs))
            tables = self._upload(tabulate(step.runs, step.tokens, list(step.answers.values()), capacity))
            hidden = decoder.forward(Layout.over(tables, capacity, step.runs), memory, before_layer)
        _save(step, memory)
        return hidden

    def _upload(self, tensor: Tensor) -> Tensor:
        tensor = staged(tensor) if self.runs_ahead else tensor
        return tensor.to(self.decoder.device, non_blocking=self.runs_ahead)


def _indices(values: Iterable[int]) -> Tensor:
    return torch.frombuffer(array("i", values), dtype=torch.int32)


def _restore(step: Pass, memory: PassState) -> PassState:
    for slot, (states, tails) in step.restored.items():
        memory.states[:, slot], memory.tails[:, slot] = states, tails
    return memory


def _save(step: Pass, memory: PassState) -> None:
    """Branches get copies, which no later pass can overwrite."""
    for branch, run in step.kept.items():
        branch.kv = memory.kv[:, run.start : run.stop].clone()
        if run.target > 0:
            branch.snapshot = memory.states[:, run.target].clone(), memory.tails[:, run.target].clone()
