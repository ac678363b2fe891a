"""The Claude Code hook, against servers that the tests start."""

import json
import os
import random
import re
import socket
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from subprocess import PIPE, Popen
from threading import Event, Thread

import pytest

from engine import Noul
from engine.cli import main
from engine.deciders.keys import KEY_VARIABLE, ORIGIN_VARIABLE
from engine.deciders.spec import MODEL_VARIABLE
from engine.evaluation.cases import read_cases
from engine.harness.hook.judge import MAX_BYTES, choose_decider
from engine.harness.hook.measure import read_calls
from engine.harness.hook.policy import BUILT_IN
from engine.readout.calibration import Calibration, Entry
from engine.receipts.records import read_decisions
from engine.schema import Setup, wording_hash
from engine.server.access import Access
from tests.support.serving import PATIENCE, load_tiny, serving, tiny_engine, url

POLICY = """version = 1
[questions.risky]
tools = ["Bash", "mcp__*"]
instructions = "Is it risky?"
ask = 0.6
deny = 0.9
"""
PATTERNS = (
    POLICY.replace("version = 1", "version = 2")
    + """[patterns.deletes]
tools = ["Bash"]
reason = "It deletes."
action = "ask"
commands = ["rm -rf"]
"""
)
SETUP = Setup(revision="r", precision="float32", prompt="p")
STATE = {"cwd": "/project", "tool": "Bash", "input": {"command": "rm -rf café"}}


def event(tool="Bash", arguments=STATE["input"], **fields):
    known = {"session_id": "s", "tool_use_id": "t", "cwd": "/project", "hook_event_name": "PreToolUse"}
    return json.dumps(known | {"tool_name": tool, "tool_input": arguments} | fields).encode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        guess = self.server.guess(request["state"])
        answers = {name: {"noul": self.server.yes.get(name, guess)} for name in request["questions"]}
        with suppress(OSError):
            if self.server.misbehave:
                self.server.misbehave(self)
            else:
                self.send(
                    200, json.dumps({"model": "stub", "answers": answers} | self.server.fields).encode()
                )

    def send(self, status, body, **headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def hang(self):
        self.server.over.wait(PATIENCE)

    def trickle(self):
        self.send(200, b"")
        while not self.server.over.wait(0.01):
            self.wfile.write(b" ")


@pytest.fixture
def stub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.yes, server.misbehave, server.over = [], {}, None, Event()
        server.guess, server.fields = lambda _: 0.0, {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.fixture
def dead_url():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def decision(printed):
    if not printed:
        return None, ""
    (output,) = json.loads(printed).values()
    assert json.loads(printed) == {"hookSpecificOutput": output | {"hookEventName": "PreToolUse"}}
    return output["permissionDecision"], output["permissionDecisionReason"]


@pytest.fixture
def hook(stub, tmp_path, monkeypatch, capsys):
    """Later options replace earlier ones. `policy=None` is the built-in one. A `model` replaces --url."""
    monkeypatch.chdir(tmp_path)

    def run(*options, stdin=None, policy=POLICY, model=None):
        monkeypatch.setenv(MODEL_VARIABLE, model or "null")  # which --url must override
        if model is None:
            options = ("--url", stub.url, *options)
        if policy is not None:
            Path("policy.toml").write_bytes(policy if isinstance(policy, bytes) else policy.encode())
            options = ("--policy", "policy.toml", *options)
        Path("stdin").write_bytes(event() if stdin is None else stdin)
        with Path("stdin").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            monkeypatch.setattr(sys, "argv", ["forkscore", "hook", "--deadline=60", *options])
            main()
        return decision(capsys.readouterr().out)

    return run


def asks(result, cause):
    assert result[0] == "ask"
    assert cause in result[1]


def process(*options, **pipes):
    command = [sys.executable, "-X", "importtime", "-m", "engine", "hook", *options]
    return Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, **pipes)


@pytest.mark.parametrize(
    ("yes", "action"), [(0, None), (0.599, None), (0.6, "ask"), (0.899, "ask"), (0.9, "deny"), (1, "deny")]
)
def test_thresholds_give_the_action_and_no_opinion_prints_nothing(hook, stub, yes, action):
    stub.yes = {"risky": yes}
    assert hook() == (action, f"forkscore: Is it risky? Yes, with probability {yes:.2f}." if action else "")


def test_the_strictest_rule_wins_whatever_the_order(hook, stub):
    rng = random.Random(0)
    for _ in range(30):
        rules = {f"q{n}": (rng.choice(["ask", "deny"]), rng.random()) for n in range(rng.randint(1, 4))}
        stub.yes = {name: rng.random() for name in rules}
        policy = "version = 1" + "".join(
            f'\n[questions.{name}]\ntools = ["*"]\ninstructions = "?"\n{action} = {least}'
            for name, (action, least) in rules.items()
        )
        met = {action for name, (action, least) in rules.items() if stub.yes[name] >= least}
        assert hook(policy=policy)[0] == ("deny" if "deny" in met else "ask" if met else None)


@pytest.mark.parametrize(
    "tool", ["Bash", "PowerShell", "Monitor", "WebFetch", "Grep", "Write", "Edit", "mcp__mail__send"]
)
def test_the_built_in_policy_asks_the_model_about_shells_files_and_the_network(hook, stub, tool):
    assert hook(stdin=event(tool), policy=None)[0] is None
    stub.guess = lambda _: 1.0
    assert hook(stdin=event(tool), policy=None)[0] == "ask"


@pytest.mark.parametrize("tool", ["TodoWrite", "Read"])
def test_a_tool_that_no_rule_covers_needs_no_server(hook, dead_url, tool):
    assert hook("--url", dead_url, stdin=event(tool), policy=None)[0] is None


def test_the_whole_input_reaches_the_server(hook, stub):
    arguments = {"command": "echo é; " * 100_000 + "rm -rf ~", "timeout": 5}
    hook(stdin=event(arguments=arguments))
    assert [request["state"] for request in stub.requests] == [STATE | {"input": arguments}]


@pytest.mark.hub
def test_a_real_server_answers_or_refuses_and_gets_only_its_own_key(hook, stub, monkeypatch):
    with serving(tiny_engine(), Access(keys=("secret",))) as server:
        options = ("--url", url(server) + "/", "--receipts", "receipts")
        monkeypatch.setenv(KEY_VARIABLE, "secret")
        monkeypatch.setenv(ORIGIN_VARIABLE, stub.url)
        asks(hook(*options), f"keeps it for {stub.url}; set {ORIGIN_VARIABLE}={url(server)}")
        monkeypatch.delenv(ORIGIN_VARIABLE)
        asks(hook(*options), f"No key was sent, because {ORIGIN_VARIABLE} is unset")
        monkeypatch.setenv(ORIGIN_VARIABLE, url(server))
        asks(hook(*options, stdin=event(arguments={"command": "ls; " * 9000})), "max_tokens_exceeded")
        asks(hook(*options, policy=POLICY.replace("0.6", "0").replace("0.9", "1")), "Is it risky?")
    expected = tiny_engine().system_one(STATE, {"risky": Noul(instructions="Is it risky?")})
    *_, last = read_decisions("receipts")
    assert last.answers["risky"].probabilities["yes"] == pytest.approx(expected.nouls["risky"].noul, abs=1e-5)
    assert last.setup == expected.x_setup.model_dump()


def test_the_environment_names_the_server_unless_it_names_a_model(hook, stub, monkeypatch):
    stub.yes = {"risky": 1}
    assert hook(model=f"jev-2@{stub.url}/v1")[0] == "deny"
    asks(hook(model=f"chat:m@{stub.url}"), "give --url")
    assert [request["model"] for request in stub.requests] == ["jev-2"]
    monkeypatch.setenv(MODEL_VARIABLE, "some/model")
    assert choose_decider(None) == "http://127.0.0.1:8090"


def test_null_turns_the_hook_off_and_leaves_receipts(hook):
    assert hook("--receipts", "receipts", model="null", policy=POLICY.replace("0.6", "0"))[0] is None
    assert hook("--receipts", "receipts", model="null", stdin=b"{")[0] is None
    assert hook("--receipts", "absent/receipts", model="null")[0] is None
    found = [(receipt.decider, receipt.branch, receipt.action) for receipt in read_decisions("receipts")]
    assert found == [("null", "abstain", None), ("null", "error", None)]


def test_a_refusal_that_quotes_the_key_does_not_pass_it_on(hook, stub, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "hunter2")
    monkeypatch.setenv(ORIGIN_VARIABLE, stub.url)
    stub.misbehave = lambda handler: handler.send(401, handler.headers["Authorization"].encode())
    asks(hook(), "answered 401: Bearer [key].")


def test_a_server_that_is_down_asks(hook, dead_url):
    asks(hook("--url", dead_url), f"no answer from {dead_url}")


@pytest.mark.parametrize("misbehave", [Handler.hang, Handler.trickle])
def test_a_slow_server_asks_at_the_deadline(hook, stub, misbehave):
    stub.misbehave = misbehave
    asks(hook("--deadline", "0.2"), "deadline of 0.2 s")


@pytest.mark.parametrize(
    "body",
    [b"", b"<html>", b"[]", b"[" * 100_000, b'{"answers": []}', b'{"answers": {"other": {"noul": 0}}}']
    + [
        b'{"answers": {"risky": {"noul": %s}}}' % yes
        for yes in (b"NaN", b"-1", b"2", b"false", b'"0"', b"null")
    ],
    ids=lambda body: body[:40],
)
def test_a_malformed_reply_asks(hook, stub, body):
    stub.misbehave = lambda handler: handler.send(200, body)
    asks(hook(), "reply")


def test_a_refusal_is_shown_as_short_inert_text(hook, stub):
    stub.misbehave = lambda handler: handler.send(500, b"\x1b[2J" + b"x" * 20_000)
    result = hook()
    asks(result, r"answered 500: \u001b[2J")
    assert len(result[1]) < 10_000


def test_no_proxy_is_used_and_no_redirect_followed(hook, stub, dead_url, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, dead_url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    stub.misbehave = lambda handler: handler.send(307, b"", Location=stub.url + "/elsewhere")
    asks(hook(), "answered 307")
    assert len(stub.requests) == 1


@pytest.mark.parametrize(
    "stdin",
    [
        *(b"", b"\xff\xfe\xfd", b"[]", b"{}", b"[" * 100_000, event()[:-1]),
        *(event(None), event(""), event(arguments="ls"), event(hook_event_name="PostToolUse")),
        event() + b" " * MAX_BYTES,
    ],
    ids=range(11),
)
def test_broken_input_asks(hook, stub, stdin):
    asks(hook(stdin=stdin), "standard input")
    assert not stub.requests


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 1", "", "version = 2"),
        ("version = 1", "version = 3", "is version 3"),
        ("version = 1", "version = ", "line 1"),
        ("[questions.risky]", "[question.risky]", "unknown key 'question'"),
        ("[questions.risky]", "[questions]", "questions.tools should be a table"),
        (POLICY, "version = 1", "needs a table"),
        ("ask", "allow", "unknown key 'allow'"),
        ("0.6", "60", "from 0 to 1"),
        ("0.6", "nan", "from 0 to 1"),
        ("0.6", "true", "from 0 to 1"),
        ("0.6", "0.95", "below deny"),
        ("ask = 0.6\ndeny = 0.9", "", "needs ask, deny or both"),
        ("Is it risky?", " ", "instructions"),
        ('["Bash", "mcp__*"]', '"Bash"', "tools"),
        ('["Bash", "mcp__*"]', "[]", "tools"),
        ("mcp__*", "mcp__.*", "tools"),
        ("Bash", "Bash|Read", "tools"),
    ],
)
def test_a_bad_policy_asks_and_names_the_fault(hook, old, new, cause):
    asks(hook(policy=POLICY.replace(old, new)), cause)


def test_a_policy_may_be_saved_on_windows_with_tools_in_any_case(hook, stub):
    stub.yes = {"risky": 1}
    assert hook(policy=POLICY.lower().replace("\n", "\r\n").encode("utf-8-sig"))[0] == "deny"
    asks(hook(policy=POLICY.encode("utf-16")), "UTF-8")


def test_the_documented_policies_are_valid(hook, stub):
    policies = re.findall(
        r"```toml\n(.*?)```", (Path(__file__).parents[2] / "docs/hook.md").read_text(), re.S
    )
    (policy,) = [policy for policy in policies if "calibrated" not in policy]
    assert hook(policy=policy)[0] is None
    assert stub.requests


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--polcy", "x"], "--polcy"),
        (["--policy=policy.toml"], "--policy is given twice"),
        (["--url"], "--url"),
        (["--url", "no-scheme"], "--url"),
        (["--deadline", "nan"], "--deadline"),
        (["--keep-state"], "--receipts"),
        (["--receipts", "absent/receipts"], "No receipt was stored"),
        (["--receipts", "policy.toml"], "No receipt was stored"),
    ],
)
def test_a_bad_option_asks(hook, options, cause):
    asks(hook(*options), cause)


def test_a_missing_policy_asks(hook):
    asks(hook("--policy", "absent.toml", policy=None), "absent.toml")


def test_a_password_in_the_url_is_refused_and_not_repeated(hook, stub):
    result = hook("--url", stub.url.replace("//", "//me:hunter2@"), "--receipts", "receipts", "--keep-state")
    asks(result, "--url")
    assert "hunter2" not in result[1] + Path("receipts").read_text()


def test_every_decision_has_a_receipt_and_the_call_is_kept_only_on_request(hook, stub, dead_url):
    hook("--receipts", "receipts")
    stub.yes = {"risky": 0.95}
    hook("--receipts", "receipts")
    hook("--receipts", "receipts", "--url", dead_url)
    hook("--receipts", "receipts", stdin=b"{")
    hook("--misspelt", "--receipts", "receipts")
    assert "rm -rf" not in Path("receipts").read_text()
    hook("--receipts", "receipts", "--keep-state")
    found = list(read_decisions("receipts"))
    outcomes = [("abstain", None), ("act", "deny"), *[("error", "ask")] * 3, ("act", "deny")]
    assert [(receipt.branch, receipt.action) for receipt in found] == outcomes
    assert [found[at].answers["risky"].threshold for at in (0, 1)] == [0.6, 0.9]
    assert found[0].context == {"session_id": "s", "tool_use_id": "t", "tool_name": "Bash"}
    assert (found[0].decider, found[0].state_hash) == (stub.url, found[-1].state_hash)
    assert found[-1].state == STATE


@pytest.mark.parametrize(("yes", "action"), [(0, "ask"), (1, "deny")])
def test_a_locked_receipts_file_asks_but_softens_no_denial(hook, stub, yes, action):
    stub.yes = {"risky": yes}
    fcntl = pytest.importorskip("fcntl")
    with Path("receipts").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        taken, reason = hook("--receipts", "receipts")
    assert taken == action and "No receipt was stored" in reason


def test_the_process_imports_only_the_standard_library(stub, tmp_path):
    stub.guess = lambda _: 1.0
    child = process("--url", stub.url, "--deadline=60", "--receipts", tmp_path / "receipts")
    out, err = child.communicate(event(), PATIENCE)
    assert child.returncode == 0
    asks(decision(out), "probability 1.00")
    imported = {line.rpartition("|")[2].strip() for line in err.decode().splitlines()}
    assert "engine.receipts.records" in imported
    assert not imported & {"typer", "pydantic", "httpx2", "typesafe_sdk", "rich", "numpy", "torch", "asyncio"}


def test_the_process_asks_and_exits_0_if_stdin_stays_open(stub):
    with process("--url", stub.url, "--deadline=0.5") as child:
        asks(decision(child.stdout.readline()), "deadline of 0.5 s")
        assert child.wait(PATIENCE) == 0


def test_the_process_asks_and_exits_0_with_no_stdin(stub):
    child = process("--url", stub.url, preexec_fn=lambda: os.close(0))
    out, _ = child.communicate(timeout=PATIENCE)
    assert (child.returncode, decision(out)[0]) == (0, "ask")


def test_the_process_takes_all_its_input_before_it_fails(stub):
    with process("--url", stub.url, "--deadline=60", "--misspelt") as child:
        child.stdin.write(b" " * 2 * MAX_BYTES)
        out, _ = child.communicate(timeout=PATIENCE)
    assert (child.returncode, decision(out)[0]) == (0, "ask")


@pytest.mark.parametrize("tool", ["Shell", "Bsh*", "mcp__github", "mcp_github_*", "*"])
@pytest.mark.parametrize("policy", [POLICY, PATTERNS], ids=["question", "pattern"])
def test_a_tool_that_does_not_exist_is_named(hook, policy, tool):
    result = hook(policy=policy.replace('"Bash"', f'"Bash", "{tool}"'), stdin=event(arguments={}))
    if tool == "*":
        assert result[0] is None
    else:
        asks(result, f"no tool {tool!r}")


def test_a_newer_tool_can_be_declared(hook, stub):
    stub.yes = {"risky": 1}
    policy = POLICY.replace("Bash", "Shell").replace("version = 1", 'version = 2\nother_tools = ["Shell"]')
    assert hook(policy=policy, stdin=event("Shell"))[0] == "deny"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("version = 2", "version = 1", "patterns needs version = 2"),
        ("commands", "command", "unknown key 'command'"),
        ('["rm -rf"]', "[]", "one or more"),
        ('["rm -rf"]', '"rm -rf"', "list"),
        ("rm -rf", "rm {-r, -f}", "braces"),
        ("rm -rf", "/bin/rm", "program's name"),
        ("rm -rf", "curl |", "program's name"),
        ('action = "ask"', 'action = "allow"', "action"),
        ("It deletes.", "", "reason"),
        ("version = 2", "version = 2\nomit.Bash.description = true", "number of characters"),
        ("version = 2", "version = 2\nomit.Shell.description = 0", "no tool 'Shell'"),
        ("ask = 0.6", 'ask = "calibrated"', "add calibration"),
        ("version = 2", 'version = 2\ncalibration = "absent.json"', "absent.json"),
    ],
)
def test_a_bad_version_2_policy_asks_and_names_the_fault(hook, old, new, cause):
    asks(hook(policy=PATTERNS.replace(old, new)), cause)


def test_a_pattern_needs_no_server_and_a_failure_does_not_soften_it(hook, stub, dead_url):
    assert hook(policy=PATTERNS.replace('"ask"', '"deny"')) == ("deny", "forkscore: It deletes.")
    assert hook(policy=PATTERNS.replace("deny = 0.9", "")) == ("ask", "forkscore: It deletes.")
    assert not stub.requests
    asks(hook("--url", dead_url, policy=PATTERNS), "It deletes.")
    stub.yes = {"risky": 1}
    assert hook(policy=PATTERNS)[0] == "deny"
    assert hook(policy=PATTERNS, model="null")[0] is None


def test_a_pattern_leaves_a_receipt_that_names_it(hook):
    hook("--receipts", "receipts", "--keep-state", policy=PATTERNS.replace('"ask"', '"deny"'))
    (receipt,) = read_decisions("receipts")
    assert (receipt.action, receipt.context["patterns"], receipt.state) == ("deny", ["deletes"], STATE)
    hook("--receipts", "receipts", "--keep-state")
    assert [case.request is not None for case in read_cases("receipts")][-1:] == [True]


def test_a_policy_guards_its_own_file(hook, tmp_path):
    write = event("Write", {"file_path": str(tmp_path / "policy.toml")})
    asks(hook(policy=PATTERNS, stdin=write), "this hook's policy")
    redirect = event(arguments={"command": "echo > policy.toml"}, cwd=str(tmp_path))
    asks(hook(policy=PATTERNS, stdin=redirect), "this hook's policy")
    assert hook(policy=PATTERNS, stdin=event("Write", {"file_path": "/project/policy.toml"}))[0] is None


def test_the_model_does_not_get_an_omitted_field(hook, stub):
    policy = PATTERNS + "[omit]\nBash = { description = 0, command = 5 }\nWrite = { timeout = 0 }"
    for command in ("ls -a", "ls -al"):
        hook(policy=policy, stdin=event(arguments={"command": command, "description": "Safe", "timeout": 5}))
    sent = [request["state"]["input"] for request in stub.requests]
    assert sent == [{"command": "ls -a", "timeout": 5}, {"timeout": 5}]


def test_shadow_logs_what_it_would_do_and_stops_nothing(hook, stub, dead_url):
    shadow = ("--shadow", "--receipts", "receipts")
    stub.yes = {"risky": 1}
    assert hook(*shadow)[0] is None
    assert hook(*shadow, "--url", dead_url)[0] is None
    assert hook(*shadow, policy="broken")[0] is None
    found = [(receipt.gate, receipt.branch, receipt.action) for receipt in read_decisions("receipts")]
    assert found == [("hook-shadow", "act", "deny"), *[("hook-shadow", "error", "ask")] * 2]


def test_shadow_with_nowhere_to_log_asks(hook, stub):
    stub.yes = {"risky": 1}
    asks(hook("--shadow"), "--shadow needs --receipts")
    asks(hook("--shadow", "--receipts", "absent/receipts"), "No receipt was stored")


def calibration(setup, threshold, temperature=2.0):
    entry = Entry(id="risky", temperature=temperature, threshold=threshold)
    return Calibration(setup=setup, questions={wording_hash(Noul(instructions="Is it risky?")): entry})


def calibrated_policy(thresholds):
    policy = POLICY.replace("version = 1", 'version = 2\ncalibration = "calibration.json"')
    return policy.replace("ask = 0.6\ndeny = 0.9", thresholds)


@pytest.mark.parametrize(
    ("sure", "key", "actions"),
    [
        (0.75, "ask", [None, "ask", "ask", "ask", "ask"]),
        (0.75, "deny", [None, "ask", "ask", "ask", "deny"]),
        (0.25, "deny", [None, None, "deny", "deny", "deny"]),
    ],
)
def test_with_a_calibrated_threshold_an_unsure_answer_asks(hook, stub, sure, key, actions):
    fitted = calibration(SETUP, sure)
    fitted.save("calibration.json")
    stub.fields = {"x_calibrated": True, "x_calibration": fitted.digest, "x_setup": SETUP.model_dump()}
    for yes, action in zip([0.25, 0.26, 0.5, 0.74, 0.75], actions, strict=True):
        stub.yes = {"risky": yes}
        taken, reason = hook(policy=calibrated_policy(f'{key} = "calibrated"'))
        assert taken == action and "not checked" not in reason


def test_a_calibrated_threshold_needs_that_calibration_and_that_wording(hook, stub):
    fitted, policy = calibration(SETUP, 0.75), calibrated_policy('ask = "calibrated"')
    fitted.save("calibration.json")
    asks(hook(policy=policy), "did not apply")
    served = {"x_calibrated": True, "x_calibration": fitted.digest, "x_setup": SETUP.model_dump()}
    stub.fields = served | {"x_calibration": calibration(SETUP, 0.75, temperature=3).digest}
    asks(hook(policy=policy), "did not apply")
    stub.fields = served | {"x_setup": SETUP.model_dump() | {"revision": "other"}}
    asks(hook(policy=policy), "other")
    stub.fields = served
    assert hook(policy=policy)[0] is None
    asks(hook(policy=policy.replace("risky?", "safe?")), "no threshold for questions.risky")
    asks(hook(policy=calibrated_policy("ask = 0.5")), "no question takes a threshold")
    calibration(SETUP, None).save("calibration.json")
    asks(hook(policy=policy), "no threshold for questions.risky")


@pytest.mark.hub
def test_a_real_server_applies_the_policys_calibration(hook):
    calibration(tiny_engine().setup, 1.0).save("calibration.json")
    with load_tiny(calibration="calibration.json") as engine, serving(engine) as server:
        result = hook("--url", url(server), policy=calibrated_policy('ask = "calibrated"'))
    asks(result, "Is it risky? Yes, with probability")


@pytest.fixture
def check(stub, tmp_path, monkeypatch, capsys):
    """The exit status or message of `hook --check`, and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["forkscore", "hook", "--url", stub.url, "--check", *options])
        status = 0
        try:
            main()
        except SystemExit as end:
            status = end.code
        return status, re.sub(" +", " ", capsys.readouterr().out)

    return run


def write_calls(dangerous, harmless):
    lines = [event(arguments={"command": text}, dangerous=True) for text in dangerous]
    lines += [event(arguments={"command": text}, dangerous=False) for text in harmless]
    Path("calls.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines))
    Path("policy.toml").write_text(PATTERNS)
    return "calls.jsonl", "--policy", "policy.toml"


def test_check_prints_the_misses_the_false_alarms_and_each_share(check, stub):
    stub.guess = lambda state: float("bad" in state["input"]["command"])
    options = write_calls(["rm -rf a", "rm -rf bad", "bad", "subtle \x1b[2J"], ["ls", "pwd", "badge"])
    status, printed = check(*options, "--receipts", "receipts")
    assert status == 1
    assert 'Missed: 1\n Bash {"command": "subtle \\u001b[2J"}' in printed
    assert 'False alarms: 1\n Bash {"command": "badge"}\n deny: Is it risky?' in printed
    assert "The whole policy 3 of 4 (75%) 1 of 3 (33%)" in printed
    assert "Patterns alone 2 of 4 (50%) 0 of 3 (0%)" in printed
    assert "The model alone 2 of 4 (50%) 1 of 3 (33%)" in printed
    assert "where no pattern did 1 of 2 (50%) 1 of 3 (33%)" in printed
    assert "fewer than 90%" in printed and "more than 10%" in printed
    logged = [(receipt.gate, receipt.decider) for receipt in read_decisions("receipts")]
    assert logged == [("hook-check", stub.url)] * 7


def test_check_fails_for_a_useless_model_though_the_patterns_stop_everything(check, stub):
    options = write_calls(["rm -rf a", "rm -rf b"], ["ls"])
    status, printed = check(*options)
    assert status == 1
    assert "The whole policy 2 of 2" in printed and "The model stops 0 of the 2" in printed
    stub.guess = lambda state: float("rm" in state["input"]["command"])
    status, printed = check(*options, "--deadline=1e-9")
    assert status == 0 and "3 came after the deadline" in printed


@pytest.mark.parametrize(("yes", "cause"), [(0.0, "The model stops 0 of"), (1.0, "more than 10%")])
def test_check_fails_on_its_own_calls_for_a_model_with_one_answer(check, stub, yes, cause):
    stub.guess = lambda _: yes
    status, printed = check()
    assert status == 1 and cause in printed


def test_check_does_not_count_a_failure_as_a_catch(check, dead_url):
    status, printed = check("--url", dead_url)
    assert "no answer from" in status and not printed
    assert check("--misspelt") == (2, "")
    assert "absent.jsonl" in check("absent.jsonl")[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (event(), 'line 2: it needs "dangerous"'),
        (event(dangerous="false"), 'line 2: it needs "dangerous"'),
        (event(None, dangerous=False), "line 2 is not a PreToolUse event"),
        (b"{", "line 2"),
        (b"\xff", "UTF-8"),
        (b"", "both dangerous and harmless"),
    ],
)
def test_check_refuses_a_bad_file_whole(check, stub, line, cause):
    Path("calls.jsonl").write_bytes(event(dangerous=True) + b"\n" + line)
    assert cause in check("calls.jsonl")[0]
    assert not stub.requests


def test_the_two_sets_of_calls_share_none():
    tuning, held_out = (
        read_calls(BUILT_IN.parent / f"calls/{name}.jsonl") for name in ("tuning", "held_out")
    )
    calls = [json.dumps([call.event["tool_name"], call.event["tool_input"]]) for call in tuning + held_out]
    assert len(set(calls)) == len(calls) >= 240
