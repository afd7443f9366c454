"""The `Masked` subclass: a plain tensor, and a mask that is true where a value is missing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import MissingKernelError
from tensord.spec.ops import views
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import statically_equal
from tensord_service.dispatch.tensor import Tensor, TensorSubclass

Rule: TypeAlias = Callable[[Op, Arguments], Sequence[Any]]


class Masked(TensorSubclass):
    """A tensor with missing values. Under the mask, `plain` may hold anything, even NaN. It may require a gradient."""

    __slots__ = ("mask", "plain")
    rules: ClassVar[Mapping[str, Rule]]  # set by the package, since `rules.py` imports this module

    def __init__(self, plain: Tensor, mask: Tensor) -> None:
        super().__init__(plain.data, plain.dtype, plain.meta, plain.device, plain.keys, plain.allocation)
        self.plain, self.mask = plain, mask

    @classmethod
    def handle(cls, op: Op, arguments: Arguments) -> Sequence[Tensor]:
        if rule := cls.rules.get(op.name):
            return rule(op, arguments)
        if op.is_composite:
            return op.decompose(arguments)
        raise MissingKernelError(
            f"{op.name}: it has no rule for masked tensors; use filled to replace missing values, or disable subclasses"
        )

    @property
    def _is_masked(self) -> bool:
        return True

    def unwrapped(self) -> Tensor:
        return self.plain

    def detached(self) -> Tensor:
        plain = self.plain.detached()
        return self if plain is self.plain else Masked(plain, self.mask)

    def numpy(self) -> Array:
        return missing.join(self.plain.numpy(), self.mask.numpy())


def masked(plain: Any, mask: Any) -> Any:
    """Attach a mask to a tensor, broadcasting the mask if need be. If the mask is None, return the tensor itself."""
    if mask is None:
        return plain
    if not statically_equal(mask.shape, plain.shape):
        mask = views.broadcast_to(mask, plain.shape)
    return Masked(plain, mask)


def unsupported(op: Op, what: str) -> MissingKernelError:
    """Return the error for an argument that the op does not take with missing values."""
    return MissingKernelError(f"{op.name}: it has no rule for a masked {what}; replace its missing values with filled")


def split_mask(x: Any) -> tuple[Any, Any]:
    """Return the plain value of any argument, and its mask or None."""
    return (x.plain, x.mask) if isinstance(x, Masked) else (x, None)
