"""From a checkpoint's tensors to the decoder's weights."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.checkpoint.lora import Adapter
from engine.checkpoint.quantized import read_matrix, to_nf4
from engine.checkpoint.tensors import Checkpoint
from engine.model.config import Config, DeltaConfig, MoeConfig
from engine.model.weights import Attention, DeltaNet, Layer, Mixture, Mlp, Weights
from engine_kernels import Kernels
from engine_kernels.layout import TAIL
from engine_kernels.quant.block import Matrix, Part, expand, join, parts_of
from engine_kernels.quant.row import W8A8_DTYPES
from engine_kernels.reference.experts import Experts

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Loader:
    """Reads, merges and quantises a matrix at a time. Norms and the recurrence's parameters stay fp32."""

    checkpoint: Checkpoint
    config: Config
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    quantize: str | None = None
    adapter: Adapter = field(default_factory=Adapter)
    w8a8: torch.dtype | None = None  # set on a copy of the loader, to read matrices for 8-bit matmuls

    def load(self) -> Weights:
        """Read the whole model. Raises if the checkpoint or the adapter has a tensor left over."""
        c = self.config
        embedding, head = self._vocabulary()  # first, while there is most room to convert them
        layers = [self._layer(index) for index in range(len(c.recurrent))]
        weights = Weights(embedding, layers, self._norm("norm", c.hidden), head)
        self.checkpoint.finish()
        self.adapter.finish()
        return weights

    def _vocabulary(self) -> tuple[Tensor, Tensor]:
        """The embedding and the head, which are one tensor if they are tied."""
        c = self.config
        if c.tied and _HEAD not in self.checkpoint and (_HEAD in self.adapter or _EMBEDDING in self.adapter):
            self.checkpoint.copy(_EMBEDDING, _HEAD)  # an adapter changes each on its own
        embedding = self._dense(_EMBEDDING, c.vocab, c.hidden)
        if c.tied and _HEAD not in self.checkpoint:
            return embedding, embedding
        head = self._dense(_HEAD, c.vocab, c.hidden)
        return embedding, embedding if c.tied and torch.equal(head, embedding) else head

    def _layer(self, index: int) -> Layer:
        c, module = self.config, f"layers.{index}"
        moe = c.moe if c.moe and index in c.moe.layers else None
        # The experts' matmuls are never 8-bit, so `self` reads those.
        rounded = replace(self, w8a8=torch.int8 if self.quantize in W8A8_DTYPES else None)
        return Layer(
            mixer_norm=self._norm(f"{module}.input_layernorm", c.hidden),
            mixer=rounded._delta_net(f"{module}.linear_attn", c.delta)
            if c.delta and c.recurrent[index]
            else rounded._attention(f"{module}.self_attn"),
            mixer_dtype=rounded.w8a8 or self.dtype,
            mlp_norm=self._norm(f"{module}.post_attention_layernorm", c.hidden),
            mlp=self._mixture(f"{module}.mlp", moe) if moe else rounded._mlp(f"{module}.mlp", c.mlp),
            mlp_dtype=self.dtype if moe else rounded.w8a8 or self.dtype,
        )

    def _attention(self, module: str) -> Attention:
        c = self.config
        widths = [c.head_dim] * (2 if c.delta else 1)  # hybrids store each query head with its gate
        rows = {"q": c.heads * sum(widths), "k": c.kv_heads * c.head_dim, "v": c.kv_heads * c.head_dim}

        def in_order(q: Part, k: Part, v: Part) -> list:
            q, *gate = _deinterleave(q, widths)
            return [q, k, v, *gate]

        def head_norm(name: str, heads: int) -> Tensor:
            return self._norm(f"{module}.{name}_norm", c.head_dim).expand(heads, -1)

        weights = (self._matrix(f"{module}.{x}_proj", count, c.hidden) for x, count in rows.items())
        biases = (self._fp32(f"{module}.{x}_proj.bias", count) for x, count in rows.items())
        return Attention(
            project=self._fuse(*in_order(*weights)),
            bias=torch.cat(in_order(*biases)).to(self.dtype) if c.qkv_bias else None,
            norm=torch.cat([head_norm("q", c.heads), head_norm("k", c.kv_heads)]) if c.qk_norm else None,
            out=self._fuse(self._matrix(f"{module}.o_proj", c.hidden, c.heads * c.head_dim)),
            out_bias=self._fp32(f"{module}.o_proj.bias", c.hidden).to(self.dtype) if c.out_bias else None,
        )

    def _delta_net(self, module: str, d: DeltaConfig) -> DeltaNet:
        hidden, channels, values = self.config.hidden, d.conv_heads * d.head_dim, d.value_heads * d.head_dim
        # The gates b and a are tiny, and an error in them lasts as long as the state: nf4 leaves them.
        if d.interleaved:
            group = d.value_heads // d.key_heads
            qkvz = self._matrix(f"{module}.in_proj_qkvz", channels + values, hidden)
            heads = _deinterleave(qkvz, [d.head_dim * count for count in (1, 1, group, group)])
            ba = self._dense(f"{module}.in_proj_ba.weight", 2 * d.value_heads, hidden)
            gates = _deinterleave(ba, [group] * 2)
        else:
            rows = {"qkv": channels, "z": values}
            heads = [self._matrix(f"{module}.in_proj_{x}", count, hidden) for x, count in rows.items()]
            gates = [self._dense(f"{module}.in_proj_{x}.weight", d.value_heads, hidden) for x in "ba"]
        conv = self._fp32(f"{module}.conv1d.weight", channels, 1, TAIL + 1)
        rate = self._fp32(f"{module}.A_log", d.value_heads).exp()
        return DeltaNet(
            project=self._fuse(*heads, *gates),
            conv=conv.view(d.conv_heads, d.head_dim, -1).permute(2, 0, 1).flip(0).contiguous(),
            decay=torch.stack([rate, self._fp32(f"{module}.dt_bias", d.value_heads)]),
            norm=self._fp32(f"{module}.norm.weight", d.head_dim),
            out=self._fuse(self._matrix(f"{module}.out_proj", hidden, values)),
        )

    def _mixture(self, module: str, m: MoeConfig) -> Mixture:
        router = self._dense(f"{module}.gate.weight", m.experts, self.config.hidden)
        if m.shared:
            gate = self._dense(f"{module}.shared_expert_gate.weight", 1, self.config.hidden)
            router = torch.cat([router, F.pad(gate, (0, 0, 0, 7))])  # tensor cores want a multiple of 8
        names = [f"{module}.experts.{index}" for index in range(m.experts)]
        gate_up, down = (
            self.kernels.stack((read(name, m.width) for name in names), m.experts)
            for read in (self._gate_up, self._down)
        )
        return Mixture(
            router=self.kernels.pack(router, self.dtype),
            experts=Experts(gate_up, down, m.top, m.renormalize),
            shared=self._mlp(f"{module}.shared_expert", m.shared) if m.shared else None,
        )

    def _mlp(self, module: str, width: int) -> Mlp:
        # Only the down projection may be fp8. The other matrices stay int8: fp8 would double the drift.
        down = replace(self, w8a8=W8A8_DTYPES[self.quantize]) if self.w8a8 else self
        return Mlp(self._gate_up(module, width), down._down(module, width))

    def _gate_up(self, module: str, width: int) -> Matrix:
        gate, up = (self._matrix(f"{module}.{x}_proj", width, self.config.hidden) for x in ("gate", "up"))
        return self._fuse(gate, up)

    def _down(self, module: str, width: int) -> Matrix:
        return self._fuse(self._matrix(f"{module}.down_proj", self.config.hidden, width))

    def _fuse(self, *parts: Part) -> Matrix:
        """Stack projections of the same input into one matrix, in the layout that the kernels want."""
        joined = join(list(parts))
        if isinstance(joined, Tensor):
            return self.kernels.pack(joined, self.w8a8 or self.dtype)
        if self.w8a8:
            return self.kernels.pack(expand(joined, torch.float32), self.w8a8)
        return join([part.to(self.dtype) if isinstance(part, Tensor) else part for part in parts_of(joined)])

    def _matrix(self, module: str, rows: int, columns: int) -> Part:
        part = self._merged(f"{module}.weight", rows, columns)
        return (to_nf4(part, self.device) if self.quantize == "nf4" else part).to(self.device)

    def _dense(self, name: str, rows: int, columns: int) -> Tensor:
        return expand(self._merged(name, rows, columns), self.dtype).to(self.device)

    def _merged(self, name: str, rows: int, columns: int) -> Part:
        part = read_matrix(self.checkpoint, name, rows, columns, self.config.fp8_block)
        return self.adapter.merge(name, expand(part, torch.float32)) if name in self.adapter else part

    def _norm(self, module: str, size: int) -> Tensor:
        weight = self._fp32(f"{module}.weight", size)
        return weight + 1 if self.config.delta else weight  # hybrids store the offset from 1

    def _fp32(self, name: str, *shape: int) -> Tensor:
        return self.adapter.merge(name, self.checkpoint.take(name, *shape).float()).to(self.device)


def _deinterleave(part: Part, widths: list[int]) -> list[Part]:
    """De-interleave rows that repeat a pattern of `widths[i]` rows of kind i, into one part per kind."""
    if len(widths) == 1:
        return [part]
    rows_by_kind = torch.arange(len(part)).view(-1, sum(widths)).split(widths, dim=1)
    return [part[rows.flatten()] for rows in rows_by_kind]
