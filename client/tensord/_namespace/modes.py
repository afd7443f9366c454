"""`td.mode` and `td.disable`, whose `with` blocks change how the ops inside them run."""

import contextlib
import typing
from collections.abc import Iterator
from typing import Any, Literal

from tensord._http.calls import as_setting
from tensord._lazy import scopes
from tensord._lazy.scopes import Mode
from tensord.spec import autocast
from tensord.spec.errors import InvalidArgumentError, error_prefix, show
from tensord.spec.program import DISABLE_OPTIONS


def mode(name: str, /, **settings: Any) -> Mode:
    """Run the ops of a `with` block under one of the service's modes, on top of those of the blocks around it.

        with td.mode("trace") as trace:
            y = td.cummin(x, dim=0)
        trace.report

    Every service has `trace`, `profile`, `check_finite`, `autocast`, `crosscheck` and `no_grad`.
    """
    with error_prefix("mode"):
        if not isinstance(name, str):
            raise InvalidArgumentError(f"{show(name)} is not a mode's name; pass a string, such as 'trace'")
        if reserved := settings.keys() & {"name", "id"}:
            raise InvalidArgumentError(f"no mode has the setting {min(reserved)}")
        settings = {setting: as_setting(setting, value) for setting, value in settings.items()}
        # The client infers dtypes as it records ops, so it must validate this setting itself.
        precisions = typing.get_args(autocast.Precision)
        if name == "autocast" and settings.get("dtype", autocast.DEFAULT_PRECISION) not in precisions:
            raise InvalidArgumentError(f"autocast's dtype is {show(settings['dtype'])}; use {', '.join(precisions)}")
    return Mode(name, settings)


@contextlib.contextmanager
def disable(what: Literal["subclasses", "all"], /) -> Iterator[None]:
    """Make the ops of a `with` block see a masked tensor's plain data. `"all"` also hides them from every mode."""
    if what not in DISABLE_OPTIONS:
        raise InvalidArgumentError(f"disable: it takes {' or '.join(map(repr, DISABLE_OPTIONS))}, not {show(what)}")
    scopes.enter(what)
    try:
        yield
    finally:
        scopes.leave(what)
