"""A pytest plug-in that writes each failure to a file as it happens, so that a run that is killed leaves a report."""

from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--report-dir", type=Path, required=True, help="the folder for failures.txt and progress.txt")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to the main process
        config.pluginmanager.register(Reporter(config.getoption("--report-dir")))


class Reporter:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._failures, self._progress = folder / "failures.txt", folder / "progress.txt"
        for file in (self._failures, self._progress):
            file.write_text("")

    def pytest_collectreport(self, report):
        if report.failed:
            self._record_failure(report)

    def pytest_runtest_logstart(self, nodeid):
        _append(self._progress, f"started {nodeid}\n")

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._record_failure(report)
        if report.when == "call" or not report.passed:
            _append(self._progress, f"{report.outcome} {report.nodeid}\n")

    def _record_failure(self, report):
        _append(self._failures, f"FAILED {report.nodeid} ({report.when})\n{report.longreprtext}\n\n")


def _append(path, text):
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
