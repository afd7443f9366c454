"""Shell completion. Nothing here makes a request to a service."""

import functools
from typing import Any

from typer.core import TyperCommand, TyperOption

from tensord import _launcher
from tensord.spec.dtypes import BY_NAME

SCANS = {
    "cummin": "The lowest value so far, and where it is.",
    "cummax": "The highest value so far, and where it is.",
    "cumsum": "The sum so far.",
    "cumprod": "The product so far.",
    "logcumsumexp": "The log of the sum of the exponentials so far.",
}


def scans() -> list[tuple[str, str]]:
    return list(SCANS.items())


def dtypes() -> list[str]:
    return list(BY_NAME)


def devices() -> list[str]:
    """Return the built-in devices, and the plug-in devices that are installed on this machine."""
    from importlib.metadata import entry_points  # It is slow to import.

    return ["cpu", "cuda", "xla", "cluster", *sorted(entry_points(group="tensord.devices").names)]


class PassthroughCommand(TyperCommand):
    """A command whose flags are parsed by the service's package. Typer is told about them only for completion."""

    def get_params(self, ctx: Any) -> list[Any]:
        return list(self._flags) if ctx.resilient_parsing else super().get_params(ctx)

    @functools.cached_property
    def _flags(self) -> list[TyperOption]:
        return [
            TyperOption(
                param_decls=[name],
                help=help_text,
                is_flag=values is None,
                autocompletion=functools.partial(lambda choices, *_: choices, values or ()),
            )
            for name, help_text, values in (*_launcher.flags(str(self.name)), ("--help", "show the flags", None))
        ]
