"""`eval`'s report claims no more than its answers show."""

import pytest

from engine.evaluation.cases import Case
from engine.evaluation.report import captions
from engine.evaluation.report.summary import build_report
from engine.evaluation.run import run_cases
from engine.readout.calibration import Calibration, Entry
from engine.schema import parse_request, wording_hash
from tests.support.scripted import RISKY, SETUP, TEAM, Scripted

COVERAGE = next(figure for figure in captions.SECTIONS["Probabilities"] if figure.key == "coverage")
SCRIPT = {"risky": [0.9, 0.1], "team": [0.8, 0.1, 0.1]}


def report_of(decider, states):
    """The decider is always right."""
    requests = [
        parse_request({"state": str(n), "questions": {"risky": RISKY, "team": TEAM}}) for n in range(states)
    ]
    cases = [Case(n, r.state, r.state, r, {"risky": 0, "team": 0}) for n, r in enumerate(requests)]
    return build_report("cases", run_cases(decider, cases, resume=False))


@pytest.mark.parametrize(("states", "said"), [(3, "too few"), (71, "too few"), (72, "1.00\N{EN DASH}1.00")])
def test_coverage_has_an_interval_or_says_too_few(states, said):
    for summary in captions.summaries(report_of(Scripted(**SCRIPT), states)):
        assert captions.interval(COVERAGE, summary.figures["coverage"]) == said


def test_it_names_the_questions_that_a_calibration_left_alone():
    fitted = Calibration(setup=SETUP, questions={wording_hash(RISKY): Entry(id="risky", temperature=2)})
    report = report_of(Scripted(calibration=fitted, raw=True, **SCRIPT), 3)
    assert report.notes == ["The calibration has no fit for answers to: team."]
    assert captions.source(report.sources[0]).endswith("not calibrated for some or all questions")
    assert report_of(Scripted(**SCRIPT), 3).notes == []
