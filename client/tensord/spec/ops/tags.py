"""The properties that an op declares at its definition. Other layers read these, and never compare an op's name."""

from enum import StrEnum, auto


class Tag(StrEnum):
    """Test for one with `Tag.POINTWISE in op.tags`. Members are strings so that they hash without running Python."""

    POINTWISE = auto()
    """The operands broadcast, and each element of the result depends only on theirs at the same position."""

    REDUCTION = auto()
    """It combines the elements of `x` along `axis`, and takes `keepdims`."""

    SCAN = auto()
    """Each element of the result combines all the elements of `x` up to it along one dim."""

    KEEPS_POSITIONS = auto()
    """It is neither pointwise nor a scan, but a result with the shape of `x` has each element in its own place."""

    VIEW = auto()
    """Its results are elements of its operand, or their real or imaginary parts, and may share the operand's memory."""

    CONVERSION = auto()
    """It gives the values of `x` in another dtype, layout or device, and may have nothing to do."""

    FACTORY = auto()
    """It makes a new tensor on `device`, from a shape and a few numbers or a value to fill it with."""

    RANDOM = auto()
    """It draws its values from `seed`."""

    HOST_GENERATED = auto()
    """NumPy computes its values on the host, so that they are the same on every device."""

    DATA_DEPENDENT_SHAPE = auto()
    """For some arguments, the shape of a result is known only after the op has run."""

    EXACT_COMPARISON = auto()
    """It compares the values of `x1` and `x2`, which therefore must not be rounded to a common dtype."""

    SELECTS_INDEX = auto()
    """A reduction or scan that chooses the least or greatest element, and gives the index of that element."""

    FOURIER = auto()
    """A primitive Fourier transform along one dim."""

    FACTORIZATION = auto()
    """A primitive that factorizes each matrix of a batch, as LAPACK does."""

    BACKEND_INDEPENDENT = auto()
    """A primitive whose one kernel calls other ops, so that no backend implements it."""

    AUTOGRAD = auto()
    """It starts, cuts or reads the tape of a gradient."""

    AUTOCAST_LOW = auto()
    """The `autocast` mode rounds its floating operands to the low precision."""

    AUTOCAST_FLOAT32 = auto()
    """The `autocast` mode widens its half-precision operands to float32, as it does for every reduction and scan."""
