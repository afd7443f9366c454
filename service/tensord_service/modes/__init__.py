"""The built-in modes. A request names one; it never sends one."""

from collections.abc import Callable
from typing import Any, Protocol

from tensord.spec.errors import InvalidArgumentError, show
from tensord_service.dispatch.state import Mode
from tensord_service.modes.trace import Trace


class ReportingMode(Mode, Protocol):
    def report(self) -> Any:
        """What the reply carries under the mode's name, as JSON."""


MODES: dict[str, Callable[[], ReportingMode]] = {"trace": Trace}


def new_mode(name: str) -> ReportingMode:
    if name not in MODES:
        raise InvalidArgumentError(f"there is no mode {show(name)}; use {', '.join(MODES)}")
    return MODES[name]()
