"""The default kernels, which the CPU and CUDA share.

A primitive runs its `array_api` kernel on NumPy or CuPy, unless this package overrides it. Each override has a comment
that says why it is faster or needed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Tag
from tensord.spec.ops.elementwise import Elementwise
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.table import Kernel
from tensord_service.kernels import array_api
from tensord_service.kernels.overrides import elementwise, generic


def register(dispatcher: Dispatcher, find_device: Callable[[str], Any]) -> None:
    """Register the default kernel of every primitive that has one."""
    for op in OPS.values():
        if isinstance(op.rule, Elementwise):
            dispatcher.register_default(op, Kernel("elementwise", partial(elementwise.run, find_device)))
        elif Tag.SCAN in op.tags:
            continue  # The CPU and CUDA each have their own scans.
        elif op.name in generic.FUNCTIONS or op.name in array_api.FUNCTIONS:
            dispatcher.register_default(op, Kernel("array API", partial(generic.run, find_device)))
