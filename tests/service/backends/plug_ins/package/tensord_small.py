"""Two devices: one that has the standard and nothing more, and one that has no namespace."""

import numpy as np

from tensord_service.plug_in import Device


def off_the_default_device(array):
    """There, an array that a kernel makes without naming the device cannot meet the others."""
    import array_api_strict as xp

    return xp.asarray(array, device=xp.Device("device1"))


strict = Device(key="PrivateUse2", namespace="tensord_frozen:xp", from_numpy=off_the_default_device)


class Box:
    """An array with nothing but what the service may ask of one."""

    def __init__(self, values):
        self._values, self.shape = np.asarray(values), np.shape(values)


def boxed(function):
    def kernel(*args, **kwargs):
        return Box(function(*[x._values if isinstance(x, Box) else x for x in args], **kwargs))

    return kernel


few = Device(
    key="PrivateUse3",
    kernels={
        **{name: boxed(getattr(np, name)) for name in ("add", "multiply", "divide", "sum", "broadcast_to")},
        "reshape": boxed(lambda x, shape, copy: x.reshape(shape)),
        "full": boxed(np.full),
    },
    from_numpy=Box,
    to_numpy=lambda box: box._values,
    dtypes=["int64", "float32", "float64"],
)
