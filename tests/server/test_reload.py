"""Keys files, and SIGHUP."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from starlette.datastructures import Headers

from engine import SettingError
from engine.readout.calibration import Calibration
from engine.server.access import KEYS_VARIABLE, Access, KeySources
from engine.server.hangups import reload
from tests.support.serving import PATIENCE, REQUEST, ROUTE, tiny_engine, tiny_folder

# The first key is revoked, and the signal sent, while the model loads.
HUNG_UP_ON_WHILE_LOADING = """
import os, pathlib, signal, sys, engine.cli
from engine import Engine

def load(*args, real=Engine.load, **options):
    pathlib.Path(sys.argv[sys.argv.index("--api-keys-file") + 1]).write_text("steady\\nold\\n")
    os.kill(os.getpid(), signal.SIGHUP)
    return real(*args, **options)

Engine.load = load
engine.cli.main()
"""
HUNG_UP_ON_AT_ONCE = """
import os, signal, sys, engine.__main__

def hang_up(event, arguments):
    if event == "import" and arguments[0] == "typer":
        os.kill(os.getpid(), signal.SIGHUP)

signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.addaudithook(hang_up)
engine.__main__.process()
"""


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    return tmp_path / "keys"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("a: secret-1\n", None, "No such file"),
        ("a: secret-1\n", "", "holds no API key"),
        ("a: secret-1\n", "# all retired\n", "holds no API key"),
        ("a: secret-1\n", "b: secret-2\nc: sec", "half-written"),
        ("a: secret-1", "a: secret", "half-written"),
        ("a: secret-1\n", "secret-2\n\0\0\0\n", "NAME: KEY"),
        ("a: secret-1\n", "b: \n", "NAME: KEY"),
        ("a: secret-1\n", "secret-2 b\n", "NAME: KEY"),
        ("a: secret-1\n", "b: secret-2\nc: secret-2\n", "same API key"),
        ("a: secret-1\n", "secret-2: secret-2\n", "itself an API key"),
    ],
)
def test_a_bad_keys_file_leaves_the_old_keys_and_says_why(keys, monkeypatch, caplog, before, after, cause):
    monkeypatch.setenv(KEYS_VARIABLE, "another")
    keys.write_text(before)
    sources = KeySources(keys)
    access = Access(sources.read())
    keys.unlink() if after is None else keys.write_text(after)
    for _ in range(2):
        reload({"keys": lambda: sources.read(access)})
    assert access.keys == ("another", "a: secret-1")
    assert access.check_key(Headers(bearer("secret-1"))).name == "a"
    assert caplog.text.count(cause) == 2 and "secret" not in caplog.text


def test_a_file_that_never_ends_with_a_newline_reloads(keys):
    sources = KeySources(keys)
    for text in ("long-1\nlong", "long-1\nlong", "other"):
        keys.write_text(text)
        assert sources.read() == tuple(text.split())


@pytest.mark.parametrize("ending", ["", "\r\n# two has left", "\r\n  "])
def test_revoking_the_last_key_needs_no_last_newline(keys, ending):
    keys.write_bytes(b"\xef\xbb\xbf# Team\r\nuser:pass\r\none: secret-1\r\ntwo: secret-2\r\n")
    sources = KeySources(keys)
    access = Access(sources.read())
    keys.write_bytes(keys.read_bytes().replace(b"\r\ntwo: secret-2\r\n", ending.encode()))
    sources.read(access)
    assert access.keys == ("user:pass", "one: secret-1")


@pytest.mark.slow
def test_sighup_before_the_command_line_is_read_does_not_end_the_server():
    command = [sys.executable, "-c", HUNG_UP_ON_AT_ONCE, "serve", "--keep-state"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode > 0 and "needs --receipts" in ended.stderr


def test_a_keyed_server_cannot_become_open():
    with pytest.raises(SettingError):
        (access := Access(("secret",))).replace_keys(())
    assert access.keys == ("secret",)


@pytest.mark.hub
@pytest.mark.slow
def test_sighup_swaps_good_files_keeps_the_old_for_bad_ones_and_drops_no_request(keys, tmp_path):
    setup, file = tiny_engine().setup, tmp_path / "calibration.json"
    first, second = (Calibration(setup=setup, temperatures={"noul:2": t}) for t in (0.5, 2.0))
    foreign = Calibration(setup=setup.model_copy(update={"precision": "float16"}))
    first.save(file)
    keys.write_text("revoked\n")
    command = [sys.executable, "-c", HUNG_UP_ON_WHILE_LOADING, "serve", "--model", tiny_folder(), "--no-tune"]
    command += ["--device=cpu", "--dtype=float32", "--port=0", "--api-keys-file", keys, "--calibration", file]
    done = threading.Event()

    def keep_asking():
        replies = []
        while not done.is_set():
            replies.append(client.post(ROUTE, json=REQUEST))
        return replies

    def hang_up(keys_text, calibration_text):
        keys.write_text(keys_text)
        file.write_text(calibration_text)
        server.send_signal(signal.SIGHUP)
        return server.stderr.readline() + server.stderr.readline()

    def state():
        known = ("revoked", "old", "new", "any")
        taken = [key for key in known if client.get("/metrics", headers=bearer(key)).is_success]
        (card,) = client.get("/v1/models").json()["models"]
        reply = client.post(ROUTE, json=REQUEST).json()
        assert (card["x_setup"], card["x_calibration"]) == (reply["x_setup"], reply["x_calibration"])
        return taken, card["x_calibration"]

    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        try:
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))
            client = httpx2.Client(base_url=url, headers=bearer("steady"), timeout=PATIENCE, trust_env=False)
            asking = [pool.submit(keep_asking) for _ in range(3)]
            assert state() == (["old"], first.digest)
            assert "kept the old keys" in hang_up("", second.model_dump_json())
            assert state() == (["old"], second.digest)
            for text, cause in [
                (first.model_dump_json()[:40], "Cannot read"),
                (foreign.model_dump_json(), "float16"),
            ]:
                assert cause in hang_up("steady\nteam: new\n", text)
                assert state() == (["new"], second.digest)
            done.set()
            replies = [reply for calls in asking for reply in calls.result()]
        finally:
            done.set()
            server.kill()
    assert {reply.status_code for reply in replies} == {200}
    plain = tiny_engine().answer(REQUEST).nouls["leak"].noul
    for reply in (reply.json() for reply in replies):
        odds = (plain / (1 - plain)) ** {first.digest: 2, second.digest: 0.5}[reply["x_calibration"]]
        assert reply["answers"]["leak"]["noul"] == pytest.approx(odds / (1 + odds), abs=1e-4)
