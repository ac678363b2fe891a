"""The decoder's operators over a packed token tree.

`operators` gives their signatures, `reference` has each in plain torch, `cpu` and `cuda` have the fast
versions, and `select` chooses among them.
"""

from dataclasses import dataclass, fields

from engine_kernels import operators
from engine_kernels.reference import attention, convolution, delta, experts, layers


@dataclass(frozen=True)
class Kernels:
    """One implementation of every operator. The defaults are the references, which run on any device.

    Only this table's linear layers can read what its `pack` and `normalize` return.
    """

    name: str = "portable"
    pack: operators.PackOp = layers.pack
    stack: operators.StackOp = experts.stack
    linear: operators.LinearOp = layers.linear
    add_linear: operators.AddLinearOp = layers.add_linear
    swiglu: operators.SwigluOp = layers.swiglu
    add_experts: operators.AddExpertsOp = experts.add_experts
    normalize: operators.NormalizeOp = layers.normalize
    gated_norm: operators.GatedNormOp = layers.gated_norm
    apply_rope: operators.ApplyRopeOp = attention.apply_rope
    attend: operators.AttendOp = attention.attend
    convolve: operators.ConvolveOp = convolution.convolve
    delta_rule: operators.DeltaRuleOp = delta.delta_rule

    @property
    def portable(self) -> tuple[str, ...]:
        """The names of the forward pass's operators for which this table uses the reference."""
        forward = (field for field in fields(self) if field.name not in ("name", "pack", "stack"))
        return tuple(field.name for field in forward if getattr(self, field.name) is field.default)
