"""The short way for a program that has run before, with inputs of the same types, wholly on `xla`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tensord.spec.program import Program
from tensord_service.backends import Device
from tensord_service.backends.xla import replays
from tensord_service.backends.xla.device import XlaDevice
from tensord_service.dispatch.tensor import Tensor
from tensord_service.modes.masked.tensor import Masked


@dataclass
class Memo:
    """What the runs of one program have found out. None of it depends on the inputs' values."""

    replay: replays.Replay | None = None
    seconds: float = 0  # of work, as estimated
    forecasts: dict[bool, Any] = field(default_factory=dict)  # by whether the reply is text


def compute(
    memo: Memo, program: Program, device: Device, values: dict[str, Tensor], step_by_step: Callable[[], None]
) -> None:
    """As `step_by_step`, which leaves what is wanted in `values`."""
    if not isinstance(device, XlaDevice) or not _are_plain(values, device):
        return step_by_step()
    inputs = {name: x.data for name, x in values.items()}
    if memo.replay and memo.replay.fits(inputs):
        values.update(
            {name: device.tensor(value) for name, value in device.start().replay(memo.replay, inputs).items()}
        )
        return None
    if any(step.args.get("device") not in (None, device.name) for step in program.steps):
        return step_by_step()
    with replays.recording(inputs) as recording:
        del inputs
        step_by_step()
    if _are_plain(values, device):
        memo.replay = recording.replay({name: x.data for name, x in values.items()})
    return None


def _are_plain(values: dict[str, Tensor], device: Device) -> bool:
    return all(x.device == device.name and not isinstance(x, Masked) for x in values.values())
