"""Create a request's modes, give each step its mode stack, and collect the modes' reports."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tensord.spec import limits
from tensord.spec.errors import InvalidArgumentError, TensordError, TooLargeError, show
from tensord.spec.program import ModeSpec, Program
from tensord.spec.reports import as_json
from tensord_service.dispatch.state import Disabled, Snapshot
from tensord_service.modes.registry import ModeRegistry, ReportingMode


class ModeStacks:
    """The modes of one request. `states` has the dispatch state of each step.

    Modes that are requested with the same id, or else with the same name and settings, are one instance with one
    report.
    """

    def __init__(self, program: Program, registry: ModeRegistry) -> None:
        self._registry = registry
        self._modes: dict[tuple[str, int], tuple[ModeSpec, ReportingMode]] = {}
        program_state = self._build_state(program.modes, program.disable)
        self.states: list[Snapshot] = []
        for position, step in enumerate(program.steps):
            if not (step.modes or step.disable):
                self.states.append(program_state)
                continue
            disable = "all" if program.disable == "all" else step.disable or program.disable
            try:
                self.states.append(self._build_state((*program.modes, *step.modes), disable))
            except TensordError as error:
                raise error.with_fields(step=position) from None

    def reports(self) -> dict[str, Any]:
        """Return each mode's report under its id, or else its name. A repeated key gets `.2`, `.3` and so on."""
        by_key = {spec.id: mode for (_, repeat), (spec, mode) in self._modes.items() if spec.id and repeat == 1}
        counts: Counter[str] = Counter()
        for (_, repeat), (spec, mode) in self._modes.items():
            if not spec.id or repeat > 1:
                key = name = spec.id or spec.name
                while key in by_key:
                    counts[name] += 1
                    key = f"{name}.{counts[name] + 1}"
                by_key[key] = mode
        return {key: as_json(mode.report()) for key, mode in by_key.items()}

    def _build_state(self, specs: Sequence[ModeSpec], disable: str | None) -> Snapshot:
        if len(specs) > (limit := limits.current.get().modes):
            raise TooLargeError(f"a stack may have {limit} modes, and this one has {len(specs)}")
        stack, repeats = [], Counter[str]()  # a mode that is on one stack twice is two modes
        for spec in specs:
            identity = repr(spec.id or (spec.name, sorted(spec.settings.items())))
            repeats[identity] += 1
            stack.append(self._get_mode(spec, (identity, repeats[identity])))
        return Snapshot(tuple(stack), Disabled(disable) if disable else Disabled.ENABLED)

    def _get_mode(self, spec: ModeSpec, key: tuple[str, int]) -> ReportingMode:
        try:
            if key not in self._modes:
                self._modes[key] = spec, self._registry.find(spec.name).new(spec.settings)
            elif self._modes[key][0] != spec:
                raise InvalidArgumentError(f"the id {show(spec.id)} stands for two different modes")
        except TensordError as error:
            raise error.with_fields(mode=spec.id or spec.name[:256]) from None
        return self._modes[key][1]
