"""A pytest plugin that ends a run by saying what was skipped and which command installs it. In CI a skip fails."""

import os
import re
from collections import Counter

import pytest

# The first pattern that is found in a skip's reason gives the remedy.
_REMEDIES = {
    "stock client": "make stock-client",
    "SeaweedFS": "make s3-server",
    "peers": "make .venv-peers/.peers",
    "Chromium": "sudo apt-get install chromium",
    "PostgreSQL": "sudo apt-get install postgresql",
    "Compose": "micromamba install -c conda-forge docker-compose",
    "iproute2": "sudo apt-get install iproute2, then run the tests as root",
    "sample data": "export NRA_SAMPLE_DATA=FOLDER",
    "the Hub": "nothing to install: the tests need to reach huggingface.co",
    "Linux": "nothing to install: the tests need Linux",
    "could not import|is not installed": "make .venv/.dev",
}
_ANY_OTHER_REMEDY = ".ci/run installs every optional part"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _failed_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped_in_ci((yield))


# As the outermost wrapper, this writes after pytest's own summaries.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    reasons = Counter(_reason_of(report) for report in terminalreporter.stats.get("skipped", []))
    if reasons:
        terminalreporter.section("what was skipped, and how to install it", yellow=True)
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason}")
        terminalreporter.line(f"    {_remedy_for(reason)}")


def _failed_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        reason = _reason_of(report)
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI: {reason}\n    {_remedy_for(reason)}"
    return report


def _reason_of(report):
    if hasattr(report, "wasxfail"):
        return report.wasxfail
    _file, _line, message = report.longrepr
    return message.removeprefix("Skipped: ")


def _remedy_for(reason):
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, reason):
            return remedy
    return _ANY_OTHER_REMEDY
