from dataclasses import replace
from functools import cache

import pytest
import torch


@pytest.fixture(params=[pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("gpu", "interpreter")])
def place(request, monkeypatch):
    """Names each test after where its kernels run, so that the interpreter never passes for a GPU."""
    torch.manual_seed(0)
    if request.param == "interpreter":
        skip_unused_work(monkeypatch)


def skip_unused_work(monkeypatch):
    """Spare Triton's interpreter two steps that take half of its time and change no result."""
    from triton.runtime import interpreter

    # It checks each integer operation for overflow, and outside debug mode discards the verdict.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    # It patches triton.language again at each call of a device function. Once per launch is enough.
    patch_once, launch = cache(interpreter._patch_lang), interpreter.GridExecutor.__call__

    def launch_afresh(*arguments, **named):
        patch_once.cache_clear()
        return launch(*arguments, **named)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
