"""A pytest plugin that appends each result to a file at once, so that a time-out loses none."""

import textwrap

from bench.conftest import ROWS, describe


def pytest_addoption(parser):
    parser.addoption("--results", required=True)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers report to the main process
        config.pluginmanager.register(Recorder(config.getoption("results")))


class Recorder:
    def __init__(self, path):
        self.path = path

    def write(self, line, details=""):
        with open(self.path, "a", encoding="utf-8") as file:
            file.write(f"{line}\n{textwrap.indent(details, '    ')}".rstrip() + "\n")

    def pytest_collectreport(self, report):
        if report.failed:
            self.write(f"not run {report.nodeid}", report.longreprtext)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            details = "" if report.passed else report.longreprtext
            self.write(f"{report.outcome} {report.nodeid}", details)
        if report.when == "call":
            for _, text in report.user_properties:
                self.write(f"counted {text}")
        while ROWS:
            self.write(describe(ROWS.pop(0)))
