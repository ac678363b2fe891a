"""The doctor, on stand-ins with one known fault each and on real models."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from engine import Engine
from engine.cli.commands import app
from engine.errors import ModelError, SettingError
from engine.evaluation.doctor.measure import ask_probes, examine
from engine.evaluation.doctor.probes import PROBES
from engine.prompt import Prompt
from engine.schema import option_keys
from tests.support.serving import tiny_folder

RIGHT = {id(probe.request): probe.right for probe in PROBES}
PROSE, FIRST = 0, 1  # token ids: something other than a label, and the first label


class Fake:
    """Its prompts end in the right label, on which it puts the logit `skill`."""

    name, kernels, vocab, device = "fake\x1b[2J", "cpu", 8, torch.device("cpu")

    def __init__(self, skill=9.0, first=0.0, prose=-9.0, leak=0.0, orders=2, dtype="float32", quantized=None):
        self.skill, self.first, self.prose, self.leak, self.orders = skill, first, prose, leak, orders
        self.prompter = SimpleNamespace(encode=self.encode)
        self.info = SimpleNamespace(weight_bytes=1_500_000_000, quantized=quantized)
        self.setup = SimpleNamespace(precision=dtype)
        self.calls = []

    def encode(self, request):
        suffixes, labels = [], []
        for question, right in zip(request.questions.values(), RIGHT[id(request)], strict=True):
            keys = option_keys(question)
            given = list(range(FIRST, FIRST + len(keys)))
            for order in [given, given[::-1]][: self.orders]:
                suffixes.append([len(keys), order[keys.index(right)]])
                labels.append(order)
        return Prompt([7], suffixes, labels, [self.orders] * len(request.questions), [], [])

    def next_token_logits(self, prompts, token_ids, scope):
        self.calls.append((len(prompts), scope))
        logits = torch.zeros(len(prompts), self.vocab)
        for row, (_, options, right) in zip(logits, prompts, strict=True):
            row[PROSE], row[FIRST + options :] = self.prose, -99
            row[right] += self.skill
            row[FIRST] += self.first + self.leak * (len(prompts) > 1)
        return logits[:, list(token_ids)]


def report_on(engine):
    return examine(engine, ask_probes(engine))


@pytest.fixture
def doctor(monkeypatch):
    """Runs the command, lending it engines in turn. An exception in place of one is raised by its load."""

    def run(*args, engines, model="any"):
        waiting, loads, held = list(engines), [], []

        @contextmanager
        def load(model, **options):
            assert not held, "two models at once"
            loads.append(options)
            if isinstance(engine := waiting.pop(0), Exception):
                raise engine
            held.append(engine)
            yield engine
            held.clear()

        monkeypatch.setattr(Engine, "load", load)
        result = CliRunner().invoke(app, ["doctor", "--model", model, *args], catch_exceptions=False)
        return SimpleNamespace(code=result.exit_code, out=result.stdout, loads=loads)

    return run


@pytest.mark.parametrize("orders", [1, 2])
@pytest.mark.parametrize(
    ("traits", "verdict", "checks"),
    [
        ({}, "ok", []),
        ({"skill": 0}, "warning", ["accuracy"]),
        ({"skill": 0, "first": 9}, "warning", ["accuracy", "first_option_bias"]),
        ({"prose": 12}, "warning", ["label_mass"]),
        ({"leak": 0.01}, "fault", ["parity"]),
        ({"leak": 0.2, "dtype": "bfloat16"}, "ok", []),
        ({"leak": 2, "dtype": "bfloat16", "prose": 14}, "fault", ["parity", "label_mass"]),
    ],
)
def test_each_fault_gets_its_own_finding(traits, verdict, checks, orders):
    report = report_on(Fake(**traits, orders=orders))
    assert (report.verdict, [finding.check for finding in report.findings]) == (verdict, checks)


def test_the_figures_are_those_of_the_logits():
    blind = report_on(Fake(skill=0, leak=0.5)), report_on(Fake(skill=0))
    assert blind[0].parity.logit == pytest.approx(0.5)
    assert blind[1].answers.accuracy == blind[1].answers.on_right == pytest.approx(blind[1].answers.chance)
    sure = report_on(Fake(skill=30, prose=30)).answers
    assert (sure.accuracy, sure.label_mass) == (1, pytest.approx(0.5))
    assert sure.first_option_bias == pytest.approx(0, abs=1e-6)


def test_a_prompt_that_is_read_by_letters_and_by_words_counts_both():
    class Wordy(Fake):
        def encode(self, request):
            prompt = super().encode(request)
            suffixes = [suffix for suffix in prompt.suffixes for _ in range(2)]
            labels = [ids for letters in prompt.labels for ids in (letters, [PROSE] * len(letters))]
            return Prompt(
                prompt.prefix, suffixes, labels, [2 * count for count in prompt.suffix_counts], [], []
            )

    answers = report_on(Wordy(skill=30, prose=30)).answers
    assert (answers.least_label_mass, answers.first_option_bias) == pytest.approx((1, 0), abs=1e-6)


def test_always_picking_the_first_option_scores_at_chance():
    answers = report_on(Fake(skill=0, first=30, orders=1)).answers
    assert answers.accuracy == pytest.approx(answers.chance, abs=0.06)
    assert answers.first_option_bias == pytest.approx(12 / 17)  # of 17 nouls and choices, 5 are right first


def test_each_whole_prompt_has_a_scope_of_its_own():
    report = report_on(fake := Fake())
    alone = [scope for count, scope in fake.calls if count == 1]
    assert len(set(alone) - {scope for count, scope in fake.calls if count > 1}) == report.parity.prompts == 4


@pytest.mark.parametrize(
    ("traits", "verdict", "code", "strict_code"),
    [({}, "ok", 0, 0), ({"skill": 0}, "warning", 0, 1), ({"leak": 1}, "fault", 1, 1)],
)
def test_the_exit_code_follows_the_verdict(doctor, traits, verdict, code, strict_code):
    text, data = (doctor(*args, engines=[Fake(**traits)]) for args in ([], ["--json", "--strict"]))
    assert (text.code, data.code) == (code, strict_code)
    assert f"Verdict: {verdict}." in text.out
    assert "weights 1.50 GB" in text.out
    assert "\x1b" not in text.out
    assert json.loads(data.out)["verdict"] == verdict


def test_quantisation_is_compared_with_the_unquantised_model_loaded_after_it(doctor):
    args = "--quantize", "nf4", "--calibration", "fitted.json", "--dtype", "float32", "--json"
    result = doctor(*args, engines=[Fake(skill=0, quantized="nf4"), Fake(skill=30)])
    report = json.loads(result.out)
    assert report["drift"] == pytest.approx({"mean": 1 - report["answers"]["chance"], "worst": 0.75})
    assert report["findings"][-1]["check"] == "drift"
    assert result.loads[0]["quantize"] == "nf4"
    assert result.loads[1] == {"dtype": "float32", "tune": False}


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (ModelError("it needs 60 GB"), "it needs 60 GB"),
        (MemoryError(), "it does not fit"),
        (Fake(quantized="nf4"), "the checkpoint itself is in nf4"),
    ],
)
def test_drift_that_cannot_be_measured_says_why(doctor, second, reason):
    result = doctor("--quantize", "nf4", engines=[Fake(), second])
    assert f"was not measured: {reason}" in result.out
    assert "Accuracy" in result.out
    assert result.code == 0


def test_a_decider_that_is_not_loaded_here_is_refused(doctor):
    with pytest.raises(SettingError, match="doctor needs a hub id or a folder"):
        doctor(model="null", engines=[])


@pytest.mark.parametrize("path", [[], ["--generic"]])
@pytest.mark.hub
def test_a_random_model_has_parity_and_gets_warnings(path):
    args = "doctor", "--model", str(tiny_folder()), "--device", "cpu", "--dtype", "float32", "--no-tune"
    result = CliRunner().invoke(app, [*args, "--json", *path], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert (report["kernels"] == "generic") == bool(path)
    assert report["verdict"] == "warning"
    assert {"accuracy", "label_mass"} <= {finding["check"] for finding in report["findings"]}
    assert 0 < report["memory"]["weights"] < report["memory"]["process"]


@pytest.mark.hub
@pytest.mark.slow
def test_real_quantisation_has_parity_and_a_drift():
    pytest.importorskip("bitsandbytes")
    args = "doctor", "--model", str(tiny_folder()), "--device", "cpu", "--dtype", "bfloat16", "--no-tune"
    result = CliRunner().invoke(
        app, [*args, "--json", "--generic", "--quantize", "nf4"], catch_exceptions=False
    )
    report = json.loads(result.stdout)
    assert (report["precision"], report["verdict"]) == ("bfloat16+nf4", "warning")
    assert 0 < report["drift"]["mean"] < report["drift"]["worst"] < 1
