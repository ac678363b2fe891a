"""llama.cpp through its low-level Python binding, which can fork a sequence."""

from collections.abc import Iterator, Sequence
from typing import Any

import llama_cpp as lib
import numpy as np

from engine.errors import ModelError

BATCH = 512  # tokens: llama.cpp's own default for one pass
PREAMBLE, STATE, BRANCHES = 0, 1, range(2, 18)  # sequence ids


class Llama:
    """Keeps the preamble, evaluates the state once, and runs its questions a batch at a time."""

    def __init__(self, gguf: str, context: int, threads: int, offload: bool) -> None:
        lib._logger.set_verbose(False)
        lib.llama_backend_init()
        loading, running = lib.llama_model_default_params(), lib.llama_context_default_params()
        loading.n_gpu_layers = -1 if offload else 0
        running.n_ctx = running.n_batch = context + BATCH
        running.n_ubatch, running.n_seq_max, running.kv_unified = BATCH, BRANCHES.stop, True
        running.n_threads = running.n_threads_batch = threads
        model = lib.llama_model_load_from_file(gguf.encode(), loading)
        self._context = model and lib.llama_init_from_model(model, running)
        if not self._context:
            raise ModelError(f"llama.cpp cannot load {gguf}")
        self._memory = lib.llama_get_memory(self._context)
        self._batch = lib.llama_batch_init(running.n_batch, 0, 1)
        self._vocab = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        self._has_preamble = False

    def answer(self, prompt: dict[str, Any]) -> list[np.ndarray]:
        """Each question's probabilities, from the fields of the engine's `Prompt` and its `preamble`."""
        prefix, cut = prompt["prefix"], prompt["preamble"]
        if not self._has_preamble:
            self._decode([PREAMBLE], [prefix[:cut]], 0)
            self._has_preamble = True
        self._fork(PREAMBLE, [STATE])
        self._decode([STATE], [prefix[cut:]], cut)
        wanted: dict[tuple[int, ...], list[int]] = {}  # several questions or option orders can share a suffix
        for at, suffix in enumerate(prompt["suffixes"]):
            wanted.setdefault(tuple(suffix), []).append(at)
        logits: list[Any] = [None] * len(prompt["suffixes"])
        for group in _groups(list(wanted)):
            branches = BRANCHES[: len(group)]
            self._fork(STATE, branches)
            for suffix, end in zip(group, self._decode(branches, group, len(prefix), read=True), strict=True):
                row = np.ctypeslib.as_array(lib.llama_get_logits_ith(self._context, end), (self._vocab,))
                for at in wanted[suffix]:
                    logits[at] = row[prompt["labels"][at]]
            self._drop(branches)
        self._drop([STATE])
        ends = np.cumsum(prompt["suffix_counts"])
        means = (
            np.mean(logits[end - n : end], 0) for end, n in zip(ends, prompt["suffix_counts"], strict=True)
        )
        return [np.exp(mean - np.logaddexp.reduce(mean)) for mean in means]

    def _fork(self, parent: int, children: Sequence[int]) -> None:
        for child in children:
            lib.llama_memory_seq_cp(self._memory, parent, child, -1, -1)

    def _drop(self, sequences: Sequence[int]) -> None:
        for sequence in sequences:
            lib.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def _decode(
        self, sequences: Sequence[int], rows: Sequence[Sequence[int]], start: int, read: bool = False
    ) -> list[int]:
        """Continue each sequence with its row. Returns the batch indices of the rows' last tokens."""
        batch, at, ends = self._batch, 0, []
        for sequence, row in zip(sequences, rows, strict=True):
            for position, token in enumerate(row, start):
                batch.token[at], batch.pos[at], batch.logits[at] = token, position, False
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                at += 1
            batch.logits[at - 1] = read
            ends.append(at - 1)
        batch.n_tokens = at
        if status := lib.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return ends


def _groups(rows: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """Batches of rows of similar length, since a recurrent model steps through a batch's rows together."""
    group: list[tuple[int, ...]] = []
    for row in sorted(rows, key=len):
        if group and (len(group) == len(BRANCHES) or sum(map(len, group)) + len(row) > BATCH):
            yield group
            group = []
        group.append(row)
    yield group
