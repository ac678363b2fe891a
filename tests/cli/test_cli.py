"""The command line, through `main` and as a process."""

import io
import json
import os
import re
import signal
import socket
import sys
from pathlib import Path
from subprocess import PIPE, Popen
from types import SimpleNamespace
from typing import NamedTuple

import httpx2
import pytest
from typer.main import get_command

import engine
from engine import Choice, Engine, ModelError, Noul, Score
from engine.cli import main
from engine.cli.commands import app
from engine.cli.inputs.request import read_request
from engine.cli.render.ask import print_bars
from engine.files import load_prompter
from engine.prompt import Prompt
from engine.readout.calibration import Calibration, Entry
from engine.schema import Response, parse_request, wording_hash
from engine.server.access import KEYS_VARIABLE, KeySources
from tests.conftest import SMOL
from tests.support.scripted import RISKY, SETUP, TEAM, Scripted
from tests.support.serving import (
    PATIENCE,
    ROUTE,
    begin,
    finish,
    refusal,
    serving,
    tiny_engine,
    tiny_folder,
    url,
    wait_until,
)

REQUEST = {
    "state": "Water is pooling in the café",
    "questions": {
        "leak": {"type": "noul", "instructions": "Is something leaking?"},
        "trade": {"type": "choice", "instructions": "Who?", "criteria": {"pipes": "Taps", "roof": None}},
        "harm": {"type": "score", "instructions": "How wet?", "criteria": ["dry", "damp", "flooded"]},
    },
}
FLAGS = [
    *("--state", REQUEST["state"]),
    *("--noul", "leak=Is something leaking?"),
    *("--choice", "trade=Who?|pipes:Taps,roof"),
    *("--score", "harm=How wet?|dry,damp,flooded"),
]
TEXT = json.dumps(REQUEST, indent=2, ensure_ascii=False)
NO_MODEL = "reached the model"


class Result(NamedTuple):
    failed: bool
    out: str
    err: str


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for name in (KEYS_VARIABLE, "FORKSCORE_MODEL", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def forkscore(monkeypatch, capsys):
    def run(*args, stdin=b"", terminal=False):
        monkeypatch.setattr(sys, "argv", ["forkscore", *args])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        for stream in (sys.stdin, sys.stdout):
            monkeypatch.setattr(stream, "isatty", lambda: terminal)
        with pytest.raises(SystemExit) as stopped:
            main()
        code = stopped.value.code
        out, err = capsys.readouterr()
        return Result(bool(code), out, err + (code if isinstance(code, str) else ""))

    return run


@pytest.fixture(scope="module")
def tiny():
    return tiny_engine()


@pytest.fixture
def loads(monkeypatch, tiny):
    """Lend the shared engine to commands, and record what they asked to load."""
    calls = []

    def load(model, **options):
        calls.append({"model": model, **options})
        return SimpleNamespace(name=model, system_one=tiny.system_one, close=lambda: None)

    monkeypatch.setattr(Engine, "load", load)
    return calls


@pytest.fixture
def no_model(monkeypatch):
    def load(*_, **__):
        raise ModelError(NO_MODEL)

    monkeypatch.setattr(Engine, "load", load)


def process(*args):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    return Popen([sys.executable, *args], env=env, stdout=PIPE, stderr=PIPE, text=True)


@pytest.mark.hub
def test_flags_stdin_and_file_give_the_engines_wire_response(forkscore, loads, tiny):
    Path("request.json").write_text(TEXT, encoding="utf-8")
    results = [
        forkscore("ask", *FLAGS),
        forkscore("ask", stdin=TEXT.encode()),
        forkscore("ask", "-", stdin=TEXT.encode()),
        forkscore("ask", "request.json", "--json", terminal=True),
    ]
    expected = tiny.system_one(**REQUEST)
    for result in results:
        reply = type(expected).model_validate_json(result.out)
        assert (result.failed, result.err, reply.model) == (False, "", tiny.name)
        assert reply.usage.input_tokens == expected.usage.input_tokens
        assert reply.nouls["leak"].noul == pytest.approx(expected.nouls["leak"].noul, abs=1e-3)


@pytest.mark.hub
def test_ask_passes_its_options_on_and_skips_the_warm_up(forkscore, loads):
    forkscore("ask", *FLAGS, "--model", "m", "--device", "cpu", "--dtype", "float32", "--token-budget", "64")
    assert loads == [
        {"model": "m", "device": "cpu", "dtype": "float32", "token_budget": 64, "tune": True, "graphs": False}
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.hub
def test_show_prompt_is_exact_however_the_file_was_saved(forkscore, no_model, encoding):
    Path("request.json").write_text(TEXT, encoding=encoding, newline="\r\n")
    result = forkscore("ask", "request.json", "--show-prompt", "--model", SMOL)
    prompter = load_prompter(SMOL)
    prompt = prompter.encode(parse_request(REQUEST))
    shown = re.split(r"\n?==> .* <==\n", result.out.removesuffix("\n"))[1:]
    assert shown == list(dict.fromkeys(prompter.decode(prompt.prefix + suffix) for suffix in prompt.suffixes))


@pytest.mark.parametrize(
    ("args", "options"),
    [
        (["--model", "m", "--adapter", "a", "--dtype", "float32"], {"adapter": "a"}),
        (["--model", "logprobs:m@http://127.0.0.1:1", "--trust-remote-code"], {"trust_remote_code": True}),
    ],
)
def test_show_prompt_follows_the_prompt_options_and_shows_each_prompt_once(
    forkscore, monkeypatch, args, options
):
    def load(model, **given):
        assert (model, given) == ("m", {"template": Path("t"), "orders": 2, **options})
        prompt = Prompt([0], [[1], [1], [2], [2], [3, 4], [5]], [], [2, 3, 1], [], [])
        return SimpleNamespace(encode=lambda _: prompt, decode=str)

    monkeypatch.setattr("engine.files.load_prompter", load)
    assert forkscore("ask", *FLAGS, "--show-prompt", "--template", "t", "--orders", "2", *args).out == (
        "==> leak: 2 tokens, 1 shared <==\n[0, 1]\n"
        "==> trade, prompt 1 of 2: 2 tokens, 1 shared <==\n[0, 2]\n"
        "==> trade, prompt 2 of 2: 3 tokens, 1 shared <==\n[0, 3, 4]\n"
        "==> harm: 2 tokens, 1 shared <==\n[0, 5]\n"
    )


def test_the_environment_selects_the_decider_unless_an_option_does(forkscore, no_model, monkeypatch):
    monkeypatch.setenv("FORKSCORE_MODEL", "null")
    assert json.loads(forkscore("ask", *FLAGS).out)["model"] == "null"
    assert NO_MODEL in forkscore("ask", *FLAGS, "--model", "m").err


@pytest.mark.hub
def test_compare_prints_both_wire_responses_in_order(forkscore, tiny):
    with serving(tiny) as client:
        result = forkscore("ask", *FLAGS, "--url", url(client), "--compare", "null")
    served, null = map(Response.model_validate, json.loads(result.out))
    assert (served.model, served.x_setup, null.model) == (tiny.name, tiny.setup, "null")
    assert null.nouls["leak"].noul == 0.5 != served.nouls["leak"].noul


@pytest.mark.slow
def test_no_command_drops_an_option_that_is_given_twice(forkscore):
    tried = set()
    for name, command in get_command(app).commands.items():
        for option in command.params:
            if option.param_type_name == "option" and not (option.multiple or option.is_flag):
                flag = option.opts[0]
                result = forkscore(name, flag, "1", f"{flag}=2")
                assert result.failed and flag in result.err and "is given 2 times" in result.err
                tried.add((name, flag))
    assert {("ask", "--calibration"), ("serve", "--calibration"), ("calibrate", "--out")} <= tried
    assert "--tune / --no-tune is given 2 times" in forkscore("eval", "f", "--tune", "--no-tune").err


def test_a_list_option_may_repeat_and_a_value_may_look_like_an_option(forkscore):
    result = forkscore("ask", "--model", "null", "--state", "--model", "--noul", "a=A?", "--noul", "b=B?")
    assert list(json.loads(result.out)["answers"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("script", "footer"),
    [
        ({"risky": RISKY}, "tokens, calibrated\n"),
        ({"risky": RISKY, "team": TEAM}, "tokens, calibrated only for risky\n"),
        ({"team": TEAM}, "tokens, not calibrated: the calibration has no fit"),
    ],
)
def test_the_bars_say_which_answers_were_calibrated(capsys, monkeypatch, script, footer):
    monkeypatch.setenv("COLUMNS", "120")
    fitted = Calibration(setup=SETUP, questions={wording_hash(RISKY): Entry(id="risky", temperature=2)})
    decider = Scripted(calibration=fitted, raw=True, risky=[0.7, 0.3], team=[0.5, 0.3, 0.2])
    print_bars(parse_request({"state": "s", "questions": script}), [("m", decider.system_one("s", script))])
    assert footer in capsys.readouterr().out


@pytest.mark.hub
def test_compare_gives_the_other_decider_only_the_placement(forkscore, loads):
    forkscore("ask", *FLAGS, "--model", "a", "--compare", "b", "--device", "cpu", "--calibration", "c")
    assert loads == [
        {"model": "a", "device": "cpu", "calibration": Path("c"), "tune": True, "graphs": False},
        {"model": "b", "device": "cpu", "tune": True, "graphs": False},
    ]


@pytest.mark.hub
def test_compare_puts_each_options_probabilities_on_one_line(forkscore, loads, tiny):
    result = forkscore("ask", *FLAGS, "--model", "null", "--compare", "other", terminal=True)
    shown, reply = re.sub(r"\x1b\[[\d;]*m", "", result.out), tiny.system_one(**REQUEST)
    assert shown.split()[:2] == ["null", "other"]
    rows = {label: pair for label, *pair in re.findall(r"(\w+) +([\d.]+)%[^\d\n]+([\d.]+)%", shown)}
    assert len(rows) == 7
    for option, probability in reply.choices["trade"].probabilities.items():
        assert list(map(float, rows[option])) == pytest.approx([50, 100 * probability], abs=0.2)


def test_flags_keep_separators_that_belong_to_the_text():
    request = read_request(
        None,
        "",
        noul=[r"pipe=Is a=b | c, or C:\dir?"],
        choice=[r"when=Is ls | wc safe? | 9\:00: early\, at 9:00 , A, a"],
        score=[r"size=How big?|1\,000: small,a\|b"],
    )
    assert request.questions == {
        "pipe": Noul(instructions=r"Is a=b | c, or C:\dir?"),
        "when": Choice(
            instructions="Is ls | wc safe?", criteria={"9:00": "early, at 9:00", "A": None, "a": None}
        ),
        "size": Score(instructions="How big?", criteria=["1,000: small", "a|b"]),
    }


@pytest.mark.hub
def test_a_terminal_gets_a_bar_for_each_probability(forkscore, loads, tiny):
    shown = re.sub(r"\x1b\[[\d;]*m", "", forkscore("ask", *FLAGS, terminal=True).out)
    reply = tiny.system_one(**REQUEST)
    percents = {label: float(value) for label, value in re.findall(r"(\w+) +([\d.]+)%", shown)}
    expected = {
        "yes": reply.nouls["leak"].noul,
        "no": 1 - reply.nouls["leak"].noul,
        **reply.choices["trade"].probabilities,
        **dict(zip(["dry", "damp", "flooded"], reply.scores["harm"].probabilities.values(), strict=True)),
    }
    assert percents == pytest.approx({label: 100 * p for label, p in expected.items()}, abs=0.2)
    assert "━━━━━" in shown


@pytest.mark.parametrize("mode", [[], ["--json"], ["--show-prompt"]])
@pytest.mark.hub
def test_users_text_stays_text_on_a_terminal(forkscore, loads, mode):
    text = "[/red]:smile:\x1b[2J\x9b\u202e"
    questions = {
        text: {"type": "choice", "instructions": text, "criteria": {text: None, "b": None}},
        "s": {"type": "score", "criteria": [text, {"k": text}]},
    }
    stdin = json.dumps({"state": text, "questions": questions}).encode()
    result = forkscore("ask", "-", "--model", SMOL, *mode, stdin=stdin, terminal=True)
    assert result.out.count("[/red]:smile:") >= 4
    assert not re.search("\x1b\\[2J|\x9b|\u202e", result.out)
    if mode == ["--json"]:
        assert json.loads(result.out)["answers"][text]["probabilities"].keys() == {text, "b"}


@pytest.mark.parametrize(
    ("args", "stdin", "cause"),
    [
        (["--state", "s", "--noul", "a=x", "--score", "a=y|1,2"], b"", "'a' appears twice"),
        (["--state", "s", "--choice", "a=x|k:one, k:two"], b"", "'k' appears twice"),
        (["--state", "s", "--noul", "Is it wet?"], b"", "id=question"),
        (["--state", "s", "--choice", "a=Who?"], b"", "id=question|key"),
        (["--state", "s", "--score", "a=How?|low,,high"], b"", "id=question|low"),
        (["--state", "s", "--score", "a=How?|" + ",".join("abcdefghijk")], b"", "at most 10"),
        (["--state", "s"], b"", "--noul"),
        (["--noul", "a=x"], b"", "--state"),
        (["request.json", *FLAGS], b"", "not both"),
        (["absent.json"], b"", "absent.json"),
        ([*FLAGS, "--model", "m", "--url", "http://127.0.0.1:1"], b"", "not both"),
        ([*FLAGS, "--url", "127.0.0.1:1"], b"", "http://"),
        ([*FLAGS, "--url", "http://127.0.0.1:1", "--calibration", "c"], b"", "calibration: only for"),
        ([*FLAGS, "--compare", "chat:m"], b"", "chat:MODEL@URL"),
        ([*FLAGS, "--show-prompt", "--model", "null"], b"", "not null"),
        ([*FLAGS, "--show-prompt", "--compare", "null"], b"", "--show-prompt or --compare"),
        ([], b"\n", "empty"),
        ([], b'{\n"state": "s",}', "line 2"),
        ([], TEXT.encode("cp1252"), "UTF-8"),
        ([], TEXT.replace('"trade"', '"leak"').encode(), "'leak' appears twice"),
        ([], b'{"state": ' + b"[" * 600 + b"]" * 600 + b"}", "64 levels"),
        ([], rb'{"state": "s", "questions": {"\u001b[2J": 1}}', r"questions.\u001b[2J"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_one_line_before_the_model_loads(forkscore, no_model, args, stdin, cause):
    result = forkscore("ask", *args, stdin=stdin)
    assert (result.failed, result.out, result.err.count("\n")) == (True, "", 0)
    assert cause in result.err


def test_ask_alone_on_a_terminal_does_not_wait_for_input(forkscore, no_model):
    assert "nothing to ask" in forkscore("ask", terminal=True).err


@pytest.mark.parametrize(
    ("args", "keys", "outcome"),
    [
        ([], None, NO_MODEL),
        (["--host", "0.0.0.0"], None, "--no-auth"),
        (["--host", "0"], None, "--no-auth"),
        (["--host", "0.0.0.0", "--no-auth"], None, NO_MODEL),
        (["--host", "0.0.0.0"], "secret", NO_MODEL),
        (["--no-auth"], "secret", "contradicts"),
        (["--host", "a..b"], None, "--host"),
        (["--allow-host", "http://scorer"], None, "--allow-host"),
        (["--port", "65536"], None, "--port"),
        (["--token-budget", "0"], None, "--token-budget"),
        (["--max-body-mib", "0"], None, "--max-body-mib"),
        (["--max-depth", "201"], None, "--max-depth"),
        (["--max-questions", "many"], None, "--max-questions"),
        (["--max-request-tokens", "0"], None, "--max-request-tokens"),
        (["--max-queue", "0"], None, "--max-queue"),
        (["--cache-mib", "-1"], None, "--cache-mib"),
        (["--api-keys-file", "absent.txt"], None, "absent.txt"),
        ([], " , ", "holds no API key"),
        ([], "secret secret", "no spaces"),
    ],
)
def test_serve_checks_its_settings_before_the_model_loads(
    forkscore, no_model, monkeypatch, args, keys, outcome
):
    if keys is not None:
        monkeypatch.setenv(KEYS_VARIABLE, keys)
    result = forkscore("serve", "--port", "0", *args)
    assert result.failed
    assert outcome in result.err
    assert "secret" not in result.err


def test_serve_gives_the_engine_its_queue_and_cache(forkscore, monkeypatch):
    def load(model, *, cache_bytes, max_queue, tune, **__):
        assert tune
        raise ModelError(f"{cache_bytes} {max_queue}")

    monkeypatch.setattr(Engine, "load", load)
    assert forkscore("serve", "--port", "0", "--cache-mib", "2", "--max-queue", "7").err == "Error: 2097152 7"
    assert forkscore("serve", "--port", "0", "--cache-mib", "0").err == "Error: 0 1024"
    assert forkscore("serve", "--port", "0").err == "Error: None 1024"


def test_serve_names_a_port_that_is_taken(forkscore, no_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"--port {port}" in forkscore("serve", "--port", port).err


def test_keys_come_from_the_environment_and_a_file(monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "a, b")
    Path("keys").write_text("c\n\n# retired\n d \n", encoding="utf-8-sig", newline="\r\n")
    assert KeySources(Path("keys")).read() == ("a", "b", "c", "d")


def test_help_imports_nothing_heavy():
    out, err = process("-X", "importtime", "-m", "engine", "serve", "--help").communicate()
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert "--port" in out
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "engine.schema", "fastapi", "uvicorn", "rich"}


def test_every_public_name_is_there_when_asked_for():
    assert all(getattr(engine, name).__name__ == name for name in engine.__all__)
    assert set(engine.__all__) <= set(dir(engine))
    assert not hasattr(engine, "parse_request")


@pytest.mark.slow
def test_a_model_that_cannot_be_had_is_a_short_error(tmp_path):
    ask = process("-m", "engine", "ask", *FLAGS, "--model", str(tmp_path))
    out, err = ask.communicate()
    assert (ask.returncode, out) == (1, "")
    assert "--model" in err
    assert "Traceback" not in err


def test_engine_warnings_reach_stderr():
    script = (
        "import atexit, logging, engine.cli;"
        "atexit.register(logging.getLogger('engine.model').warning, 'slow path');"
        "engine.cli.main()"
    )
    assert process("-c", script, "--help").communicate()[1] == "WARNING: slow path\n"


def refuses_connections(client):
    with socket.socket() as probe:
        return probe.connect_ex((client.base_url.host, client.base_url.port)) != 0


@pytest.mark.hub
@pytest.mark.slow
def test_serve_keeps_its_key_and_limits_and_drains_quietly_on_sigterm(monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, "secret")
    key, body = {"authorization": "Bearer secret"}, json.dumps(REQUEST).encode()
    limits = ("--max-body-mib=1", "--max-depth=2", "--max-questions=3", "--max-request-tokens=500")
    excesses = [
        ({"padding": " " * 2**20}, (413, "api_usage_error")),
        ({"state": [[[]]]}, (422, "too_deep")),
        ({"questions": dict.fromkeys("abcd", REQUEST["questions"]["leak"])}, (422, "too_long")),
        ({"state": "drip " * 500}, (400, "max_tokens_exceeded")),
    ]
    serve = ("serve", "--model", str(tiny_folder()), "--device", "cpu", "--no-tune", "--port", "0", *limits)
    with process("-m", "engine", *serve) as server:
        try:
            address = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))
            assert address.startswith("http://127.0.0.1:")
            client = httpx2.Client(base_url=address, timeout=PATIENCE, trust_env=False)
            under_way = begin(client, body[:-1], key | {"content-length": len(body)})
            with client:
                assert client.post(ROUTE, json=REQUEST).status_code == 403
                for excess, expected in excesses:
                    assert refusal(client.post(ROUTE, json=REQUEST | excess, headers=key)) == expected
        finally:
            server.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(client))
        under_way.send(body[-1:])
        assert finish(under_way).json()["answers"].keys() == REQUEST["questions"].keys()
        assert server.stderr.read() + server.stdout.read() == ""
