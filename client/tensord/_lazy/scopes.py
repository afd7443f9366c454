"""The client's stack of open `td.mode` and `td.disable` blocks.

The stack is a context variable. Each recorded op keeps the `Scope` under which it was recorded, since it runs later.
"""

import contextlib
import functools
import itertools
import json
import os
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol, Self

from tensord._display.blocks import Heading, error_block
from tensord._display.markup import to_html
from tensord._display.reports import report_blocks
from tensord._lazy.failures import raise_copy, was_raised
from tensord.spec import autocast, dtypes, reports
from tensord.spec.errors import TensordError, TooLargeError
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.program import MAX_MODES

_OBSERVING_MODES = ("trace", "profile", "check_finite", "crosscheck")  # They never change a result.
_ids = itertools.count(1)


class _Session(Protocol):
    """The part of a `Session` that a mode uses to run its pending ops."""

    def run_unreported(self) -> None: ...


class Mode:
    """A mode for the ops of a `with` block, from `td.mode`. Leaving the block runs them, and raises any error."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name = name
        self._config = {"name": name, **settings}
        self._config_with_id = {**self._config, "id": f"#{next(_ids)}"}
        self._report: Any = None
        self._sessions: weakref.WeakSet[_Session] = weakref.WeakSet()
        self._errors: dict[int, TensordError] = {}  # Keyed by id, since one error fails many dependent steps.
        self._depth = 0

    @property
    def report(self) -> Any:
        """The mode's report on this block's ops, as JSON. Reading it runs any of them that are pending."""
        self._run()
        if self._report is not None:
            return self._report
        return [] if self.name == "trace" else {}

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a JSON file. Perfetto can open the report of `profile`."""
        Path(path).write_text(json.dumps(self.report), "utf-8")

    def __enter__(self) -> Self:
        enter(self)
        self._depth += 1
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        leave(self)
        self._depth -= 1
        if exc_type is None:
            self._run()
            errors, self._errors = self._errors, {}
            for error in errors.values():
                if not was_raised(error):
                    raise_copy(error)

    def __repr__(self) -> str:
        return f"<mode {self.name}>"

    def _repr_html_(self) -> str:
        try:
            return to_html(report_blocks(self.name, self.report))
        except TensordError as error:
            return to_html([Heading(self.name), error_block(error)])

    def _run(self) -> None:
        for session in list(self._sessions):
            session.run_unreported()

    def _add_report(self, report: Any) -> None:
        self._report = reports.merge(self._report, report)
        if self.name == "crosscheck":
            top = self._config.get("top", reports.DEFAULT_TOP)
            self._report["differences"] = reports.largest_differences(self._report["differences"], top)


class Scope:
    """An immutable snapshot of the open blocks.

    `entries` has a `Mode` or a `td.disable` option for each block, outermost first. `needs_report` says whether its
    modes are waiting to report on its ops. `wire_modes` and `fields` are its JSON in a request.
    """

    def __init__(self, entries: tuple[Mode | str, ...], *, skips_reports: bool = False) -> None:
        self.entries = entries
        self.disable = "subclasses" if "subclasses" in entries else None
        if "all" in entries:
            self.disable = "all"
        self.modes = [entry for entry in entries if isinstance(entry, Mode) and self.disable != "all"]
        self.needs_report = bool(self.modes) and not skips_reports
        self.is_no_grad = any(mode.name == "no_grad" for mode in self.modes)
        autocast_modes = [mode for mode in reversed(self.modes) if mode.name == "autocast"]
        self.precisions = tuple([str(mode._config.get("dtype", autocast.DEFAULT_PRECISION)) for mode in autocast_modes])
        self.wire_modes = [mode._config if skips_reports else mode._config_with_id for mode in self.modes]
        fields: dict[str, Any] = {"modes": self.wire_modes, "disable": self.disable}
        self.fields = {name: value for name, value in fields.items() if value}

    @functools.cached_property
    def without_reports(self) -> "Scope | None":
        """The scope for an op that runs a second time: only what affects its result, with no reports."""
        remaining = [entry for entry in self.entries if isinstance(entry, str) or entry.name not in _OBSERVING_MODES]
        return Scope(tuple(remaining), skips_reports=True) if remaining else None

    @functools.cached_property
    def for_views(self) -> "Scope | None":
        """The scope for a view's steps, which are recorded again at each use: only what affects their result."""
        return _for_views(self.is_no_grad, bool(self.disable))

    @functools.cached_property
    def with_grad(self) -> "Scope":
        """The same scope without `no_grad`."""
        return Scope(tuple([entry for entry in self.entries if isinstance(entry, str) or entry.name != "no_grad"]))

    @property
    def is_open(self) -> bool:
        return any(mode._depth for mode in self.modes)

    def apply_autocast(self, op: Op, arguments: Arguments) -> Arguments:
        """Return the arguments with the dtypes that the open `autocast` blocks will give them."""
        for precision in self.precisions:
            arguments = autocast.cast_types(op, arguments, dtypes.from_name(precision))
        return arguments

    def has_mode(self, name_or_id: str) -> bool:
        """Return whether this scope has the mode that an error names."""
        return any(mode.get("id", mode["name"]) == name_or_id for mode in self.wire_modes)

    def add_session(self, session: _Session) -> None:
        """Tell the modes that this session has pending ops of theirs, which must run before they can report."""
        for mode in self.modes:
            mode._sessions.add(session)

    def fail(self, error: TensordError) -> None:
        for mode in self.modes:
            mode._errors[id(error)] = error

    def collect_reports(self, reply_reports: dict[str, Any]) -> None:
        """Move these modes' reports from a reply to the `Mode` objects."""
        for mode in self.modes:
            if mode._config_with_id["id"] in reply_reports:
                mode._add_report(reply_reports.pop(mode._config_with_id["id"]))


@functools.cache
def _for_views(no_grad: bool, disables_subclasses: bool) -> Scope | None:
    entries: tuple[Any, ...] = (*[Mode("no_grad", {})] * no_grad, *["subclasses"] * disables_subclasses)
    return Scope(entries, skips_reports=True) if entries else None


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
current = _current.get


def enter(entry: Mode | str) -> None:
    scope = current()
    entries = (*(scope.entries if scope else ()), entry)
    if sum(isinstance(entry, Mode) for entry in entries) > MAX_MODES:
        raise TooLargeError(f"mode: a stack may have at most {MAX_MODES} modes")
    _current.set(Scope(entries))


def leave(entry: Mode | str) -> None:
    """Close a block. It need not be the innermost one, since generators may leave their blocks in any order."""
    scope = current()
    entries = list(reversed(scope.entries if scope else ()))
    if entry in entries:
        entries.remove(entry)
    _current.set(Scope(tuple(reversed(entries))) if entries else None)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Hide the open blocks, for ops that the SDK runs for itself and that no mode should see."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)
