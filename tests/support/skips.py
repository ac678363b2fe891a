"""A pytest plugin: with --expected-skips, a test that skips for any other reason fails."""

import re

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--expected-skips",
        metavar="REGEX",
        help="Fail on a skip unless this matches its whole reason. An empty one allows no skip.",
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _checked((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _checked((yield), collector.config)


def _checked(report, config):
    """It changes the report where it is made, so xdist's workers pass on a failure."""
    expected = config.getoption("expected_skips")
    if expected is not None and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped").removeprefix(": ")
        if not (reason and re.fullmatch(expected, reason)):
            report.outcome, report.longrepr = "failed", f"Unexpected skip: {reason}"
    return report
