"""A request's modes: the dispatch state of each step, and the reports."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensord.spec import limits
from tensord.spec.errors import InvalidArgumentError, TensordError, TooLargeError, show
from tensord.spec.program import ModeSpec, Program
from tensord.spec.reports import as_json
from tensord_service.dispatch.state import Disabled, Snapshot
from tensord_service.modes.registry import ModeRegistry, ReportingMode


class Stacks:
    """Uses with the same id, or else the same name and settings, are one mode with one report."""

    def __init__(self, program: Program, known: ModeRegistry) -> None:
        self._known = known
        self._modes: dict[tuple[str, int], tuple[ModeSpec, ReportingMode]] = {}
        own = self._state(program.modes, program.disable)
        self.states: list[Snapshot] = []
        for position, step in enumerate(program.steps):
            try:
                disable = "all" if program.disable == "all" else step.disable or program.disable
                self.states.append(
                    self._state((*program.modes, *step.modes), disable) if step.modes or step.disable else own
                )
            except TensordError as error:
                raise error.with_fields(step=position) from None

    def reports(self) -> dict[str, Any]:
        """Each under its mode's id, or else its name. Later ones of a name get `.2`, `.3` and so on."""
        found = {use.id: mode for (_, repeat), (use, mode) in self._modes.items() if use.id and repeat == 1}
        counts: Counter[str] = Counter()
        for (_, repeat), (use, mode) in self._modes.items():
            if not use.id or repeat > 1:
                key = name = use.id or use.name
                while key in found:
                    counts[name] += 1
                    key = f"{name}.{counts[name] + 1}"
                found[key] = mode
        return {key: as_json(mode.report()) for key, mode in found.items()}

    def _state(self, uses: Sequence[ModeSpec], disable: str | None) -> Snapshot:
        if len(uses) > (most := limits.current.get().modes):
            raise TooLargeError(f"a stack may have {most} modes, and this one has {len(uses)}")
        stack, repeats = [], Counter[str]()  # a mode that is on one stack twice is two modes
        for use in uses:
            identity = repr(use.id or (use.name, sorted(use.settings.items())))
            repeats[identity] += 1
            stack.append(self._mode(use, (identity, repeats[identity])))
        return Snapshot(tuple(stack), Disabled(disable) if disable else Disabled.ENABLED)

    def _mode(self, use: ModeSpec, key: tuple[str, int]) -> ReportingMode:
        try:
            if key not in self._modes:
                self._modes[key] = use, self._known.find(use.name).new(use.settings)
            elif self._modes[key][0] != use:
                raise InvalidArgumentError(f"the id {show(use.id)} stands for two different modes")
        except TensordError as error:
            raise error.with_fields(mode=use.id or use.name[:256]) from None
        return self._modes[key][1]
