"""The derivative rules, by op and argument. `common.py` explains how to write one."""

from tensord_service.autograd.rules import elementwise, fft, linalg, manipulation, recurrences, reductions, scans
from tensord_service.autograd.rules.common import Derivative

RULES: dict[str, dict[str, Derivative]] = {
    name: {argument: Derivative(function) for argument, function in rule.items()}
    for family in (scans, recurrences, elementwise, manipulation, reductions, linalg, fft)
    for name, rule in family.RULES.items()
}
