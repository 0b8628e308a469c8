"""A pytest plugin for the checks' stages. It appends each test's outcome, and the figures that it recorded."""

import os

import pytest
import torch

from benchmarks.gpu import results


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        why = {} if report.passed else {"why": report.longreprtext[-4000:]}
        outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
        figures = dict(report.user_properties)
        results.append("test", test=report.nodeid, outcome=outcome, seconds=report.duration, **figures, **why)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown() -> None:
    """After an illegal access, every call into CUDA fails. xdist replaces a worker that ends."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)
