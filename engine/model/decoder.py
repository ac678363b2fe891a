"""The forward pass of every supported family, over a packed token tree."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.model.config import Config, DeltaConfig
from engine.model.weights import Attention, DeltaNet, Mixture, Weights
from engine_kernels import Kernels
from engine_kernels.layout import TAIL, Layout
from engine_kernels.reference.layers import rms_norm

_HEAD_BLOCK = 8192  # rows of the head held in fp32 at once


@dataclass(frozen=True)
class PassState:
    """What a pass reads from earlier passes and leaves for later ones."""

    past: list[Tensor]  # [attention layers, tokens, 2 * Hkv, D] each; the layout indexes their concatenation
    kv: Tensor  # the same for this pass's rows
    states: Tensor  # [recurrent layers, slots, H, D, D]; slot 0 stays zero
    tails: Tensor  # [recurrent layers, slots, TAIL, conv heads, D]; likewise


class Decoder:
    """A model's weights and the operators that run them. It keeps no state between passes."""

    def __init__(self, config: Config, weights: Weights, kernels: Kernels) -> None:
        self.config, self.weights, self.kernels = config, weights, kernels
        self.device, self.dtype = weights.embedding.device, weights.embedding.dtype
        self._delta = config.delta or DeltaConfig(0, 0, 0)
        self._frequencies = torch.tensor(config.frequencies, dtype=torch.float32, device=self.device)

    def new_kv(self, rows: int, *, lasting: bool = True) -> Tensor:
        """Allocate keys and values. Unless they must outlast the pass, all layers share one buffer."""
        c = self.config
        layers = c.recurrent.count(False)
        kv = self.weights.embedding.new_empty(layers if lasting else 1, rows, 2 * c.kv_heads, c.head_dim)
        return kv.expand(layers, -1, -1, -1)

    def new_pass_state(self, past: list[Tensor], kv: Tensor, slots: int) -> PassState:
        """Allocate `slots` recurrent states and convolution tails, to go with these keys and values."""
        d, layers = self._delta, self.config.recurrent.count(True)
        states = kv.new_empty(layers, slots, d.value_heads, d.head_dim, d.head_dim, dtype=torch.float32)
        tails = kv.new_zeros(layers, slots, TAIL, d.conv_heads, d.head_dim)
        states[:, 0] = 0
        return PassState(past, kv, states, tails)

    def forward(
        self, layout: Layout, memory: PassState, before_layer: Callable[[], None] = lambda: None
    ) -> Tensor:
        """The final hidden states of the answer rows, in fp32. `before_layer` may raise to stop the pass."""
        ops, eps, layers = self.kernels, self.config.eps, self.weights.layers
        angles = layout.positions[:, None] * self._frequencies
        rope = angles.cos() * self.config.rope_scale, angles.sin() * self.config.rope_scale
        rotary = self.config.rotary
        no_rope = rope if all(rotary) else (torch.ones_like(angles), torch.zeros_like(angles))
        pasts = (_join([part[i] for part in memory.past], kv) for i, kv in enumerate(memory.kv))
        attention_memory = zip(memory.kv, pasts, strict=True)
        recurrent_memory = zip(memory.states, memory.tails, strict=True)

        residual = self.weights.embedding.index_select(0, layout.tokens).float()
        for layer, has_rope in zip(layers, rotary, strict=True):
            before_layer()
            x = ops.normalize(residual, layer.mixer_norm, eps, layer.mixer_dtype)
            if isinstance(layer.mixer, Attention):
                cos, sin = rope if has_rope else no_rope
                x = self._attention(layer.mixer, x, cos, sin, *next(attention_memory), layout)
            else:
                x = self._delta_net(layer.mixer, x, *next(recurrent_memory), layout)
            if layer is layers[-1]:  # only the answer rows are needed from here on
                x, residual = x.index_select(0, layout.answers), residual.index_select(0, layout.answers)
            ops.add_linear(residual, x.flatten(1), layer.mixer.out, layer.mixer.out_bias)
            x = ops.normalize(residual, layer.mlp_norm, eps, layer.mlp_dtype)
            if isinstance(layer.mlp, Mixture):
                self._add_mixture(layer.mlp, residual, x)
            else:
                ops.add_linear(residual, ops.swiglu(x, layer.mlp.gate_up), layer.mlp.down)
        return rms_norm(residual, self.weights.norm, eps)

    def logits(self, hidden: Tensor, token_ids: Tensor) -> Tensor:
        """The logits of these tokens only, in fp32, since half precision would round some into ties."""
        blocks = token_ids.split(_HEAD_BLOCK)
        return torch.cat([hidden @ self.weights.head.index_select(0, ids).float().T for ids in blocks], dim=1)

    def _attention(
        self, w: Attention, x: Tensor, cos: Tensor, sin: Tensor, kv: Tensor, past: Tensor, layout: Layout
    ) -> Tensor:
        c, ops = self.config, self.kernels
        heads = ops.linear(x, w.project, w.bias).unflatten(1, (-1, c.head_dim))
        qkv, gate = heads.tensor_split([c.heads + 2 * c.kv_heads], dim=1)
        q = ops.apply_rope(qkv, cos, sin, w.norm, c.eps, kv)
        return ops.attend(q, kv, past, gate if c.delta else None, layout)

    def _delta_net(self, w: DeltaNet, x: Tensor, states: Tensor, tails: Tensor, layout: Layout) -> Tensor:
        d, ops = self._delta, self.kernels
        heads, gates = ops.linear(x, w.project).tensor_split([-2 * d.value_heads], dim=1)
        qkv, z = heads.unflatten(1, (-1, d.head_dim)).split([d.conv_heads, d.value_heads], dim=1)
        qkv = ops.convolve(qkv, w.conv, tails, 2 * d.key_heads, layout)
        q, k, v = qkv.split([d.key_heads, d.key_heads, d.value_heads], dim=1)
        mixed = ops.delta_rule(q, k, v, gates.unflatten(1, (2, -1)), w.decay, states, layout)
        return ops.gated_norm(mixed, z, w.norm, self.config.eps)

    def _add_mixture(self, w: Mixture, residual: Tensor, x: Tensor) -> None:
        ops, count = self.kernels, len(w.experts.down)
        # Accumulate in fp32 where the device can, because rounded scores would choose other experts.
        scores = ops.add_linear(residual.new_zeros(len(x), len(w.router)), x, w.router)
        ops.add_experts(residual, x, scores[:, :count], w.experts)
        if w.shared:
            gate = scores[:, count, None].sigmoid()
            ops.add_linear(residual, ops.swiglu(x, w.shared.gate_up).mul_(gate), w.shared.down)


def _join(parts: list[Tensor], like: Tensor) -> Tensor:
    """One layer's past as one tensor. Joining a layer at a time avoids a second copy of the whole past."""
    return parts[0] if len(parts) == 1 else torch.cat([like[:0], *parts])
