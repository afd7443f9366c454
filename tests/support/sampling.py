"""What the quick pass (`scripts/test`) leaves to the full pass (`scripts/test-full`).

The marker `sampled` chooses among a test's parametrized cases. `is_full_pass` and `some` are for loops inside one case.
"""

import zlib
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import settings


def mark_unsampled_cases(items):
    """Mark as `full` the cases that a test's `sampled` marker leaves out of the quick pass.

    `sampled(5)` keeps five cases for each device, and `sampled(5, xla=1)` keeps only one for xla. A device that has no
    count keeps all its cases. A marker on a function adds to the one on its module. The choice depends only on the
    cases' names, so it is the same in every run.
    """
    groups = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("full"):
            groups[item.function, device_of(item)].append(item)

    for (_, device), cases in groups.items():
        count = _sample_size(cases[0], device)
        if count is not None:
            for item in sorted(cases, key=lambda item: zlib.crc32(item.name.encode()))[count:]:
                item.add_marker(pytest.mark.full)


def device_of(item):
    """Return a test case's `device` parameter, or None if it has none."""
    return item.callspec.params.get("device") if hasattr(item, "callspec") else None


def _sample_size(item, device):
    markers = list(item.iter_markers("sampled"))  # the closest comes first
    counts = [marker.kwargs[device] for marker in markers if device in marker.kwargs]
    counts += [marker.args[0] for marker in markers if marker.args]
    return counts[0] if counts else None


def is_full_pass():
    """Return whether pytest was started with `--full`."""
    return settings.get_current_profile_name() == "full"


def is_exhaustive(device="cpu"):
    """Return whether a loop should take every dtype and layout on this device.

    On xla each takes a compilation, and on cluster a graph of tasks, so even the full pass takes a sample there.
    """
    return is_full_pass() and device not in ("xla", "cluster")


def repeats_another_dtype(device, dtype):
    """Return whether a dtype adds nothing on a device on which each costs a compilation or a graph of tasks.

    These devices have no code of their own for a width, so the narrowest and the widest integers stand for the others.
    """
    return device in ("xla", "cluster") and np.dtype(dtype).name in ("int16", "uint16", "uint32")


def some(cases, count, in_full_pass=None):
    """Return a seeded sample of `count` cases. The full pass takes `in_full_pass` of them, or by default all."""
    cases = list(cases)
    size = in_full_pass if is_full_pass() else count
    return [cases[i] for i in sorted(np.random.default_rng(len(cases)).permutation(len(cases))[:size])]
