"""Tags are the properties that an op declares. Other layers read them instead of comparing op names."""

from enum import StrEnum, auto


class Tag(StrEnum):
    """A property of an op. Test for one with `Tag.POINTWISE in op.tags`. Members are strings, which hash quickly."""

    POINTWISE = auto()
    """The operands broadcast, and each result element depends only on the operands' elements at the same index."""

    REDUCTION = auto()
    """The op combines the elements of `x` along `axis`, and takes `keepdims`."""

    SPLITTABLE = auto()
    """A primitive reduction that can run in parts, because reducing the parts' results with it gives the whole result.

    If it selects an index, this holds for the selected elements. A sum of squares, for example, is not splittable.
    """

    SCAN = auto()
    """Each element of the result combines all the elements of `x` up to it along one dim."""

    WINDOW = auto()
    """Each element of the result combines the last `window` elements of `x` up to it along `dim`."""

    RECURRENCE = auto()
    """Each element of the result follows from the state after the element before it along `dim`. It is a composite."""

    KEEPS_POSITIONS = auto()
    """The op is neither pointwise nor a scan, but a result of the shape of `x` matches it index by index (softmax)."""

    VIEW = auto()
    """The results are elements of the operand, or their real or imaginary parts, and may share its memory."""

    CONVERSION = auto()
    """The op returns the values of `x` in another dtype, layout or device, and may be a no-op."""

    FACTORY = auto()
    """The op creates a tensor on `device`, from a shape and a few numbers or a value to fill it with."""

    RANDOM = auto()
    """The op draws its values from `seed`."""

    HOST_GENERATED = auto()
    """NumPy computes the values on the host, so that they are the same on every device."""

    DATA_DEPENDENT_SHAPE = auto()
    """For some arguments, the shape of a result is known only after the op has run."""

    EXACT_COMPARISON = auto()
    """The op compares the values of `x1` and `x2`, which therefore must not be rounded to a common dtype."""

    SELECTS_INDEX = auto()
    """The op is a reduction, a scan or a window that returns the index of the smallest or largest element."""

    FOURIER = auto()
    """The op is a primitive Fourier transform along one dim."""

    FACTORIZATION = auto()
    """The op is a primitive that factorizes each matrix of a batch, as LAPACK does."""

    BACKEND_INDEPENDENT = auto()
    """The op is a primitive whose only kernel calls other ops, so no backend has to implement it."""

    INTERNAL = auto()
    """The op is a step that other ops are built from. It is not a function of `td`, and may change between releases."""

    AUTOGRAD = auto()
    """The op controls autograd: it starts tracking a tensor, detaches one, or runs the backward pass."""

    AUTOCAST_LOW = auto()
    """The `autocast` mode rounds the op's floating operands to the low precision."""

    AUTOCAST_FLOAT32 = auto()
    """The `autocast` mode casts the op's half-precision operands to float32, as it does for reductions and scans."""
