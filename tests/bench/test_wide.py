"""The wide benchmark, with a tiny model and a server of ours as its peer."""

import socket
from xml.etree import ElementTree

import psutil
import pytest

from bench.chart import chart
from bench.wide.__main__ import main
from bench.wide.cases import CASES
from bench.wide.contenders import ContenderConfig
from bench.wide.process import ContenderProcess, OverLimit
from bench.wide.results import CaseResult, Results, Timing
from tests.support.serving import REQUEST, serving, tiny_engine, tiny_folder, url


@pytest.mark.hub
@pytest.mark.slow
def test_a_run_times_new_states_and_says_why_a_peer_is_missing(tmp_path, capsys, monkeypatch):
    text, out, engine, asked = tmp_path / "text.txt", tmp_path / "wide.json", tiny_engine(), []
    text.write_text("Water is pooling under the sink. " * 9)
    answer = engine.aanswer
    monkeypatch.setattr(engine, "aanswer", lambda request, **more: asked.append(request) or answer(request))
    others = set(psutil.Process().children())
    with serving(engine) as client:
        options = "--cases usual questions-1 state-32000 --interfaces library async --peers llama.cpp"
        options += f" --rounds 2 --device cpu --dtype float32 --url other={url(client)}"
        main([str(tiny_folder()), *options.split(), "--text", str(text), "--out", str(out)])
    assert all("resource_tracker" in p.cmdline()[-1] for p in set(psutil.Process().children()) - others)
    assert [len(request.questions) for request in asked[1:]] == [1, 1, 10, 10]
    assert len({request.state[:40] for request in asked}) == 5 and "under the sink" in asked[-1].state
    usual = Results.model_validate_json(out.read_bytes()).cases["usual"]
    assert [len(t.seconds) for t in (*usual.ours.values(), usual.peers["other"])] == [2, 2, 2]
    assert usual.ours["library"].peak_bytes > 100e6
    printed = capsys.readouterr().out
    assert all(part in printed for part in ["needs --gguf", "state-32000 was not run", "questions, 1 to 10"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "limit", "reason"), [(10**6, 60, "over 0.001 GB"), (10**10, 1, "over 1 s")]
)
def test_a_contender_past_a_limit_is_killed(tmp_path, memory, limit, reason):
    process = ContenderProcess(
        ContenderConfig("", "cpu", "float32", None, 1, 0, memory, str(tmp_path)), tmp_path / "log"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(OverLimit, match=reason):
        contender = ("url", f"http://127.0.0.1:{silent.getsockname()[1]}")
        process.call(contender, {key: REQUEST[key] for key in ("state", "questions")}, limit)
    assert not psutil.pid_exists(process._child.pid)


def test_rows_compare_with_the_best_peer_worst_first(capsys):
    late, broken = Timing(failure="over 8 s", over_seconds=8), Timing(seconds=[0.1], failure="<broke>")
    one, two = Timing(seconds=[1], peak_bytes=1), Timing(seconds=[2, 2, 9], peak_bytes=1)
    fields = {
        "random": (one, {"a": broken}),
        "usual": (two, {"a": late, "b, x": broken}),
        "options-2": (two, {"a": late, "b, x": two, "b, y": one}),
        "cold": (late, {"a": one}),
    }
    cases = {
        name: CaseResult(case=CASES[name], ours={"library": a}, peers=b) for name, (a, b) in fields.items()
    }
    results = Results(model="<model>", setting="cpu", cases=cases)
    verdicts = [("cold", ""), ("options-2", "0.50x"), ("usual", "over 4.00x"), ("random", "")]
    assert [(row.name, row.verdict) for row in results.rows()] == verdicts
    results.print_tables()
    printed = " ".join(capsys.readouterr().out.split())
    assert "| 0.50x | 2.00 s, 0.0 GB | over 8 s | 2.00 s, 0.0 GB | 1.00 s, 0.0 GB |" in printed
    bars = {mark.get("class"): mark.get("width") for mark in ElementTree.fromstring(chart([results]))}
    assert float(bars["ahead bound"]) == 2 * float(bars["behind"]) > 0
