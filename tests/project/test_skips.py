"""CI's own pytest options fail on every skip but those for hardware."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = {
    "test_hardware.py": "@pytest.mark.skip(reason='needs a CUDA GPU')\ndef test_a(): pass",
    "test_marked.py": "@pytest.mark.skipif(True, reason='needs node')\ndef test_a(): pass",
    "test_called.py": "def test_a(): pytest.skip('no model')",
    "test_silent.py": "def test_a(): pytest.skip()",
    "test_fixture.py": "@pytest.fixture\ndef browser(): pytest.skip('no browser')\ndef test_a(browser): pass",
    "test_module.py": "pytest.importorskip('absent_triton')\ndef test_a(): pass",
}


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "1"])
def test_only_a_skip_for_hardware_passes(workers, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(f"import pytest\n{text}\n")
    script = (ROOT / ".ci" / "run").read_text()
    (expected,) = re.findall(r"^skips='(.*)'$", script, re.MULTILINE)
    runs = re.findall(r"^(?:pytest|scripts/quick-tests) .*", script, re.MULTILINE)
    assert [run.endswith('--expected-skips "$skips"') for run in runs] == [True, True]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(*arguments):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--expected-skips",
            expected,
            "-p",
            "xdist.plugin",
            "-p",
            "tests.support.skips",
            "-n",
            workers,
        ]
        return subprocess.run(
            [*command, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert run("test_hardware.py").returncode == 0
    assert run("test_hardware.py", "test_module.py").returncode != 0
    result = run("--continue-on-collection-errors")
    failed = set(re.findall(r"^(?:FAILED|ERROR) (test_\w+\.py)", result.stdout, re.MULTILINE))
    assert (result.returncode, failed) == (1, FILES.keys() - {"test_hardware.py"})
