import os

import pytest
import torch

from engine import Engine

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

torch.set_num_threads(1)  # the models are tiny, and idle workers would only spin
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so it must precede their import


@pytest.fixture(scope="session")
def smol():
    with Engine.load(SMOL, dtype="float32", tune=False) as engine:
        yield engine
