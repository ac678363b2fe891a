"""Running a token tree on the device, pass by pass."""

import numpy as np
import torch
from torch import Tensor

from engine.errors import NumericalError
from engine.model.decoder import Decoder, Memory
from engine.runtime.graphs import Graphs
from engine.runtime.plan import Pass, plan
from engine.runtime.tree import TokenTree
from engine_kernels.layout import Capacity, Layout, tabulate


class Runner:
    """Not thread-safe: one thread owns it, and with it the device."""

    def __init__(self, decoder: Decoder, token_budget: int, graphs: Graphs | None = None) -> None:
        self.decoder, self.token_budget, self.graphs = decoder, token_budget, graphs

    @torch.inference_mode()
    def logits(self, tree: TokenTree, token_ids: list[int]) -> np.ndarray:
        """The fp32 logits [prompts, token_ids] of the token after each of the tree's prompts."""
        blocks: list[Tensor] = []
        prompts: list[list[int]] = []
        for step in plan(tree, self.token_budget, recurrent=any(self.decoder.config.recurrent)):
            hidden = self._run(step)[: len(step.answers)]
            ids = torch.tensor(token_ids, dtype=torch.int32).to(self.decoder.device, non_blocking=True)
            blocks.append(self.decoder.logits(hidden, ids))
            prompts += step.prompts
        rows = {prompt: row for row, group in enumerate(prompts) for prompt in group}
        order = [rows[prompt] for prompt in range(tree.prompts)]
        logits = torch.cat(blocks).cpu().numpy()[order]  # the first wait for the device
        if not np.isfinite(logits).all():
            advice = "; float16 may have overflowed, so try bfloat16" * (self.decoder.dtype == torch.float16)
            raise NumericalError(f"the model produced a logit that is not finite{advice}")
        return logits

    def _run(self, step: Pass) -> Tensor:
        decoder = self.decoder
        if self.graphs and self.graphs.fits(step):
            memory = _restore(step, self.graphs.memory)
            hidden = self.graphs.replay(step)
        else:
            kv = decoder.new_kv(len(step.tokens), lasting=bool(step.kept))
            memory = _restore(step, decoder.new_memory(step.past, kv, step.slots))
            capacity = Capacity(len(step.tokens), len(step.runs))
            tables = torch.from_numpy(tabulate(step.runs, step.tokens, step.answers, capacity))
            hidden = decoder.forward(Layout.over(tables.to(decoder.device), capacity, step.runs), memory)
        _save(step, memory)
        return hidden


def _restore(step: Pass, memory: Memory) -> Memory:
    for slot, (states, tails) in enumerate(step.snapshots, start=1):
        memory.states[:, slot], memory.tails[:, slot] = states, tails
    return memory


def _save(step: Pass, memory: Memory) -> None:
    """Branches get copies, which no later pass can overwrite."""
    for branch, run in step.kept:
        branch.kv = memory.kv[:, run.start : run.stop].clone()
        if run.target > 0:
            branch.snapshot = memory.states[:, run.target].clone(), memory.tails[:, run.target].clone()
