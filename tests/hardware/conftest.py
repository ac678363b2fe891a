import pytest

from engine.hardware import may_tune_process, native


@pytest.fixture
def tune_process(monkeypatch):
    """Sets FORKSCORE_TUNE_PROCESS, which a process otherwise reads only once."""

    def forget():
        may_tune_process.cache_clear()
        native._function.cache_clear()

    def set_to(value):
        monkeypatch.setenv("FORKSCORE_TUNE_PROCESS", value)
        forget()

    yield set_to
    forget()
