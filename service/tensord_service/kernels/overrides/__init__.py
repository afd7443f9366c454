"""The default kernels, which the CPU and CUDA share: those of `array_api`, but for what NumPy and CuPy do better."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensord.spec.ops import OPS
from tensord.spec.ops.elementwise import Elementwise
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.table import Kernel
from tensord_service.kernels.overrides import elementwise, standard


def register(dispatcher: Dispatcher, find: Callable[[str], Any]) -> None:
    """`find` gives a device by its name."""
    for op in OPS.values():
        if isinstance(op.rule, Elementwise):
            dispatcher.register_default(op, Kernel("elementwise", partial(elementwise.run, find)))
        elif op.name in standard.FUNCTIONS:
            dispatcher.register_default(op, Kernel("array API", partial(standard.run, find)))
