"""Quantised matrices: `block` for weights alone, and `row` for weights and activations (W8A8)."""
