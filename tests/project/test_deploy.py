"""The Dockerfile and the systemd unit agree with the real command and the real server."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command

from engine.cli.commands import app
from engine.errors import UnavailableError
from engine.harness import Receipts
from engine.server.limits import SHUTDOWN_SECONDS
from tests.support.serving import StandIn, serving

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text().replace("\\\n", "")
UNIT = (ROOT / "deploy" / "forkscore.service").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def instruction(name):
    return re.search(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[1]


def setting(name):
    return re.search(rf"^{name}=(.*)", UNIT, re.MULTILINE)[1]


def parsed(program, command, *arguments):
    """The options that the command would run with. Raises if it would refuse them."""
    assert Path(program).name in PROJECT["project"]["scripts"]
    return get_command(app).commands[command].make_context(command, list(arguments)).params


def test_the_image_serves_on_the_port_that_it_exposes():
    options = parsed(json.loads(instruction("ENTRYPOINT"))[-1], *json.loads(instruction("CMD")))
    assert (options["host"], options["port"]) == ("0.0.0.0", int(instruction("EXPOSE")))
    assert not options["no_auth"]


def test_the_image_gets_all_that_the_wheel_is_made_of():
    copied = {
        path for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.MULTILINE) for path in line.split()[:-1]
    }
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert copied == {"pyproject.toml", PROJECT["project"]["readme"], *(Path(p).parts[0] for p in packages)}
    ignored = (ROOT / "deploy" / "Dockerfile.dockerignore").read_text().splitlines()
    assert {line[1:] for line in ignored if line.startswith("!")} == copied


@pytest.mark.parametrize(("unavailable", "status"), [(None, 0), (UnavailableError("The device failed."), 1)])
def test_the_images_health_check_follows_the_device_and_not_the_disk(tmp_path, unavailable, status):
    _, *arguments = json.loads(instruction("HEALTHCHECK").partition(" CMD ")[2])
    assert instruction("EXPOSE") in arguments[-1]
    engine = StandIn()
    engine.unavailable = unavailable
    receipts = Receipts(tmp_path / "receipts")
    with serving(engine, receipts=receipts) as client:
        shutil.rmtree(tmp_path)
        arguments[-1] = arguments[-1].replace(instruction("EXPOSE"), str(client.base_url.port))
        check = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert (check.returncode, check.stderr) == (status, "")


def test_the_unit_serves_with_keys_that_a_reload_can_change():
    options = parsed(*shlex.split(setting("ExecStart").replace("$FORKSCORE_OPTIONS", "")))
    assert options["api_keys_file"] and options["host"] == "127.0.0.1"


def test_the_server_is_given_longer_to_stop_than_it_takes():
    allowed = re.findall(r"--stop-timeout (\d+)", (ROOT / "docs" / "deploy.md").read_text())
    assert allowed and min(map(int, [*allowed, setting("TimeoutStopSec")])) > SHUTDOWN_SECONDS + 1


def test_version_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "engine", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert done.stdout == f"forkscore {PROJECT['project']['version']}\n"
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_commands_show_the_engines_progress_as_plain_lines():
    script = """
import logging
from engine.cli import commands

def app(prog_name):
    logging.getLogger("engine.model").info("Loaded")
    logging.getLogger("engine").warning("Slow")
    logging.getLogger("httpx2").info("GET")

commands.app = app
commands.run()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stderr == "Loaded\nWARNING: Slow\n"
