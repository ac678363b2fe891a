import os

import pytest
import torch
from huggingface_hub.constants import HF_HOME

from engine import Engine
from tests.support.skips import pytest_addoption, pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

torch.set_num_threads(1)  # the models are tiny, and idle workers would only spin
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so it must precede their import


def pytest_collection_modifyitems(items):
    """Triton compiles or interprets for a whole process, so one of the two markers always skips."""
    if torch.cuda.is_available():
        marker, reason = "interpreter", "the GPU runs it instead"
    else:
        marker, reason = "gpu", "needs a CUDA GPU"
    for item in items:
        if item.get_closest_marker(marker):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session", autouse=True)
def _own_user_cache(tmp_path_factory):
    """Tests and the commands that they start share the user's downloaded models, and no other cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def smol():
    with Engine.load(SMOL, dtype="float32", tune=False) as engine:
        yield engine
