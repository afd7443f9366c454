"""The registry of modes: the built-in ones, and those that installed packages add through an entry point."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any, Protocol

from tensord.spec.errors import InvalidArgumentError, StartupError, error_prefix, show
from tensord.spec.ops.parameters import ParameterType
from tensord_service.dispatch.state import Mode
from tensord_service.modes.autocast import Autocast
from tensord_service.modes.check_finite import CheckFinite
from tensord_service.modes.crosscheck import Crosscheck
from tensord_service.modes.no_grad import NoGrad
from tensord_service.modes.profile import Profile
from tensord_service.modes.trace import Trace

ENTRY_POINTS = "tensord.modes"

_BUILT_IN: dict[str, type] = {
    "trace": Trace, "profile": Profile, "check_finite": CheckFinite, "autocast": Autocast, "crosscheck": Crosscheck,
    "no_grad": NoGrad,
}  # fmt: skip
_log = logging.getLogger("tensord")


class ReportingMode(Mode, Protocol):
    def report(self) -> Any:
        """Return the mode's report for the reply, as a value that JSON can encode."""


class ModeDefinition:
    """A named mode class. Its settings are its constructor's parameters, which are checked by their annotations."""

    def __init__(self, name: str, cls: type) -> None:
        self.name, self._cls = name, cls
        self.doc = inspect.getdoc(cls) or ""
        parameters = inspect.signature(cls, eval_str=True).parameters
        self.parameter_types = {name: ParameterType(parameter.annotation) for name, parameter in parameters.items()}
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        for method in ("handle", "report"):
            if not callable(getattr(cls, method, None)):
                raise TypeError(f"it has no method {method}")
        for setting, kind in self.parameter_types.items():
            if setting in ("name", "id") or kind.holds_tensors or not (str(kind) or kind.is_dtype):
                raise TypeError(
                    f"{setting} cannot be a setting; use a name other than name and id, and annotate it with bool, "
                    "int, float, str, a Literal, a Sequence of these, or a union"
                )

    def new(self, settings: Mapping[str, Any]) -> ReportingMode:
        """Check a request's settings, and create an instance of the mode with them."""
        with error_prefix(f"the mode {self.name}"):
            if unknown := settings.keys() - self.parameter_types.keys():
                takes = ", ".join(self.parameter_types) or "none"
                raise InvalidArgumentError(f"there is no setting {show(min(unknown))}; it takes {takes}")
            if missing := self.parameter_types.keys() - settings.keys() - self.defaults.keys():
                raise InvalidArgumentError(f"the setting {min(missing)} is missing")
            checked = {name: self.parameter_types[name].convert(name, value, str) for name, value in settings.items()}
            mode: ReportingMode = self._cls(**checked)
        return mode


class ModeRegistry:
    """The modes that a request may name."""

    def __init__(self) -> None:
        self._definitions = {name: ModeDefinition(name, cls) for name, cls in _BUILT_IN.items()}

    def __iter__(self) -> Iterator[ModeDefinition]:
        return iter(self._definitions.values())

    def load_plug_ins(self) -> None:
        for plug_in in entry_points(group=ENTRY_POINTS):
            try:
                if plug_in.name in self._definitions:
                    raise ValueError("another mode has that name")
                self._definitions[plug_in.name] = ModeDefinition(plug_in.name, plug_in.load())
            except Exception as error:
                raise StartupError(
                    f"cannot load the mode {plug_in.name} from {plug_in.value}: {error}; fix or uninstall its package"
                ) from error
            _log.info("The mode %s comes from %s", plug_in.name, plug_in.value)

    def find(self, name: str) -> ModeDefinition:
        if name not in self._definitions:
            raise InvalidArgumentError(f"there is no mode {show(name)}; use {', '.join(self._definitions)}")
        return self._definitions[name]
