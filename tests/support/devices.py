"""Skipping what the GPU at hand cannot run."""

import pytest
import torch

from engine.loading.settings import lacks


def needing(form):
    """The quantised form as a parameter, which skips on a GPU that is too old for it."""
    too_old = torch.cuda.is_available() and lacks(torch.device("cuda"), form)
    return pytest.param(form, marks=pytest.mark.skipif(bool(too_old), reason=f"needs a CUDA GPU with {form}"))
