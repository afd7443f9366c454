"""The SDK's own mode stack. It is a context variable, and a recorded op keeps the scope that it was recorded under."""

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

from tensord._display.blocks import Heading, failure
from tensord._display.markup import to_html
from tensord._display.reports import report_blocks
from tensord._lazy.failures import raise_again, was_raised
from tensord.spec import autocast, dtypes, reports
from tensord.spec.errors import TensordError, TooLargeError
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.program import MAX_MODES

_ONLY_WATCHING = ("trace", "profile", "check_finite", "crosscheck")
_ids = itertools.count(1)


class _Session(Protocol):
    """The part of a `Session` that a mode uses to run its pending ops."""

    def run_watched(self) -> None: ...


class Mode:
    """A mode for the ops of a `with` block, from `td.mode`. Leaving the block runs them, and raises their failure."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name = name
        self._silent = {"name": name, **settings}
        self._wire = {**self._silent, "id": f"#{next(_ids)}"}
        self._report: Any = None
        self._sessions: weakref.WeakSet[_Session] = weakref.WeakSet()
        self._failures: dict[int, TensordError] = {}  # by identity, since one failure fails all that depends on it
        self._depth = 0

    @property
    def report(self) -> Any:
        """What the mode has found in this block's ops, as JSON. Reading it runs those that are pending."""
        self._run()
        return self._report if self._report is not None else [] if self.name == "trace" else {}

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a JSON file. Perfetto opens that of `profile`."""
        Path(path).write_text(json.dumps(self.report), "utf-8")

    def __enter__(self) -> Self:
        enter(self)
        self._depth += 1
        return self

    def __exit__(self, kind: type[BaseException] | None, *raised: object) -> None:
        leave(self)
        self._depth -= 1
        if kind is None:
            self._run()
            failures, self._failures = self._failures, {}
            for error in failures.values():
                if not was_raised(error):
                    raise_again(error)

    def __repr__(self) -> str:
        return f"<mode {self.name}>"

    def _repr_html_(self) -> str:
        try:
            return to_html(report_blocks(self.name, self.report))
        except TensordError as error:
            return to_html([Heading(self.name), failure(error)])

    def _run(self) -> None:
        for session in list(self._sessions):
            session.run_watched()

    def _add(self, report: Any) -> None:
        self._report = reports.merge(self._report, report)
        if self.name == "crosscheck":
            top = self._wire.get("top", reports.DEFAULT_TOP)
            self._report["differences"] = reports.largest_differences(self._report["differences"], top)


class Scope:
    """`entries` are the open blocks, outermost first: a `Mode`, or the word for what is disabled.

    A scope is watched while its modes want their reports. An op that runs a second time does so under `silenced`.
    """

    def __init__(self, entries: tuple[Mode | str, ...], *, is_silent: bool = False) -> None:
        self.entries = entries
        self.disable = "all" if "all" in entries else "subclasses" if "subclasses" in entries else None
        self.modes = [entry for entry in entries if isinstance(entry, Mode) and self.disable != "all"]
        self.is_watched = bool(self.modes) and not is_silent
        self.is_no_grad = any(mode.name == "no_grad" for mode in self.modes)
        casting = [mode for mode in reversed(self.modes) if mode.name == "autocast"]
        self.precisions = tuple([str(mode._wire.get("dtype", autocast.DEFAULT_PRECISION)) for mode in casting])
        self.wire_modes = [mode._silent if is_silent else mode._wire for mode in self.modes]
        fields: dict[str, Any] = {"modes": self.wire_modes, "disable": self.disable}
        self.fields = {name: value for name, value in fields.items() if value}

    @functools.cached_property
    def silenced(self) -> "Scope | None":
        left = [entry for entry in self.entries if isinstance(entry, str) or entry.name not in _ONLY_WATCHING]
        return Scope(tuple(left), is_silent=True) if left else None

    @functools.cached_property
    def for_views(self) -> "Scope | None":
        """A view is derived anew at each use, under only what changes its result."""
        return _for_views(self.is_no_grad, bool(self.disable))

    @functools.cached_property
    def with_grad(self) -> "Scope":
        return Scope(tuple([entry for entry in self.entries if isinstance(entry, str) or entry.name != "no_grad"]))

    @property
    def is_open(self) -> bool:
        return any(mode._depth for mode in self.modes)

    def retyped(self, op: Op, arguments: Arguments) -> Arguments:
        """The arguments as they will reach the op."""
        for precision in self.precisions:
            arguments = autocast.cast_types(op, arguments, dtypes.from_name(precision))
        return arguments

    def names(self, refused: str) -> bool:
        """Whether it has the mode that an error is about."""
        return any(mode.get("id", mode["name"]) == refused for mode in self.wire_modes)

    def expect(self, session: _Session) -> None:
        for mode in self.modes:
            mode._sessions.add(session)

    def fail(self, error: TensordError) -> None:
        for mode in self.modes:
            mode._failures[id(error)] = error

    def collect_reports(self, found: dict[str, Any]) -> None:
        """Move the reports of these modes out of a reply's."""
        for mode in self.modes:
            if mode._wire["id"] in found:
                mode._add(found.pop(mode._wire["id"]))


@functools.cache
def _for_views(no_grad: bool, is_plain: bool) -> Scope | None:
    entries: tuple[Any, ...] = (*[Mode("no_grad", {})] * no_grad, *["subclasses"] * is_plain)
    return Scope(entries, is_silent=True) if entries else None


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)
current = _current.get


def enter(entry: Mode | str) -> None:
    scope = current()
    entries = (*(scope.entries if scope else ()), entry)
    if sum(isinstance(entry, Mode) for entry in entries) > MAX_MODES:
        raise TooLargeError(f"mode: a stack may have {MAX_MODES} modes")
    _current.set(Scope(entries))


def leave(entry: Mode | str) -> None:
    """Generators may leave their blocks in any order."""
    scope = current()
    entries = list(reversed(scope.entries if scope else ()))
    if entry in entries:
        entries.remove(entry)
    _current.set(Scope(tuple(reversed(entries))) if entries else None)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For the SDK's own ops, which no mode is to see."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)
