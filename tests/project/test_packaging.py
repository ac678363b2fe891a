"""The wheel works away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.serving import REQUEST, tiny_folder

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.hub
def test_the_installed_wheel_answers_and_holds_every_file(tmp_path):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True
    )
    for package in (ROOT / "engine", ROOT / "kernels" / "engine_kernels"):
        files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        assert [path for path in files if not (site / path.relative_to(package.parent)).exists()] == []
    assert not (site / "kernels").exists()

    command = [sys.executable, site / "bin" / "forkscore", "ask", "--model", tiny_folder()]
    environment = os.environ | {"PYTHONPATH": str(site)}
    reply = subprocess.check_output(
        command, input=json.dumps(REQUEST), text=True, cwd=tmp_path, env=environment
    )
    assert 0 < json.loads(reply)["answers"]["leak"]["noul"] < 1
