"""Run the benchmarks, print their tables, and exit with 1 if a target is missed."""

import argparse
import os
import platform
import sys
from importlib.metadata import version

from benchmarks import calls, kernels
from benchmarks.report import Report

PARTS = {"kernels": kernels.run, "calls": calls.run}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    only = parser.parse_args().only
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "torch", "distributed"))
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}")
    report = Report()
    for name, part in PARTS.items():
        if only in (None, name):
            part(report)
    return report.conclude()


if __name__ == "__main__":
    sys.exit(main())
