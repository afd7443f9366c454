"""What has been recorded: values, and the steps that will make them."""

import itertools
import linecache
import operator
import os
import sys
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any

from tensord._lazy.failures import copy_error
from tensord._lazy.leases import Lease
from tensord._lazy.scopes import Scope
from tensord._lazy.signatures import Literals, Signature
from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import TensordError
from tensord.spec.sizes import Shape
from tensord.spec.tensor import Tensor

SMALL_BYTES = 64 << 10  # a value up to this size stays on the client too, once it has been here

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_numbers = itertools.count()
next_number = _numbers.__next__  # higher than that of any step so far


class Value(Tensor):
    """An immutable tensor. It is to be made by `node`, is resident under `lease`, is here in `local`, or has failed.

    A shape that depends on data is None until the value has been made. A value that `is_abstract` comes of a
    placeholder or a symbol, and is never made.
    """

    __slots__ = (
        "device", "dtype", "error", "is_abstract", "lease", "local", "name", "node", "origin", "page", "shape",
        "stored_as",
    )  # fmt: skip
    device: Any  # A `session.Device`. That module builds on this one, so the class cannot be named here.

    def __init__(self, shape: Shape, dtype: DType, device: str, node: "Node | None" = None) -> None:
        self.shape, self.dtype = shape, dtype
        self.device, self.node = device, node
        self.name = f"{next_number()}"
        self.is_abstract = False
        self.lease: Lease | None = None
        self.local: Array | None = None  # read-only
        self.error: TensordError | None = None
        self.stored_as: str | None = None  # the name that it was loaded from
        self.origin: Any = None  # for a pending element: the value that it is in, and the views that lead to it
        self.page: Any = None  # for a large value: the views that lead to the part last read, and that part

    @classmethod
    def of(cls, array: Array, device: str) -> "Value":
        """The array becomes the value's own."""
        value = cls(array.shape, dtypes.native(array.dtype), device)
        array.flags.writeable = False
        value.local = array
        return value

    @property
    def is_client_only(self) -> bool:
        """One element travels as cheaply as its ref would, so it lives on the client alone."""
        return self.shape is not None and (self.size <= 1) is True

    @property
    def upload_bytes(self) -> int:
        return self.nbytes + self.size if missing.is_masked(self.local) else self.nbytes

    def settle(self, error: TensordError | None = None) -> None:
        """Let go of the steps that led here."""
        self.error = error
        self.node = self.origin = None


class Node:
    """One recorded op. Its results refer to it, and it knows only their names.

    `replay` has the steps that must run in the same request as this one, even if they have run before.
    """

    __slots__ = (
        "code",
        "error",
        "line",
        "literals",
        "number",
        "offset",
        "operands",
        "out",
        "replay",
        "scope",
        "signature",
        "symbols",
    )  # fmt: skip

    def __init__(
        self,
        signature: Signature,
        operands: Sequence[Value],
        literals: Literals,
        scope: Scope | None,
        replay: Sequence["Node"],
    ) -> None:
        self.signature, self.operands, self.literals = signature, operands, literals
        self.scope, self.replay, self.number = scope, replay, next_number()
        self.out: list[str] = []
        self.symbols: Sequence[str] = ()  # of an abstract step's sizes that depend on data
        self.error: TensordError | None = None
        frame = sys._getframe(4)  # every way here passes at least that many frames of ours
        while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back:
            frame = frame.f_back
        self.code: CodeType = frame.f_code
        self.line, self.offset = frame.f_lineno, frame.f_lasti

    @property
    def is_watched(self) -> bool:
        """Whether a mode waits for it. It then runs even if nothing holds its results."""
        return self.scope is not None and self.scope.is_watched

    def silence(self) -> None:
        """It has run or failed, and its modes are to hear no more of it."""
        if self.scope is not None and self.scope.is_watched:
            if self.error is not None:
                self.scope.fail(self.error)
            self.scope = self.scope.silenced

    def fail(self, error: TensordError) -> None:
        self.error = self.located(error)

    def located(self, error: TensordError) -> TensordError:
        """The service's error, with the caller's line in it."""
        file = self.code.co_filename
        source = linecache.getline(file, self.line).strip()
        detail = f'{error.detail}\n  recorded in File "{file}", line {self.line}' + f"\n    {source}" * bool(source)
        return copy_error(error, detail)


def ancestry(last: Iterable[Node | None], *, replaying: bool = False) -> list[Node]:
    """These steps and those that they need, in the order of their recording."""
    found: set[Node] = set()
    unseen = list(last)
    while unseen:
        node = unseen.pop()
        if node is not None and node not in found:
            found.add(node)
            for operand in node.operands:
                unseen.append(operand.node)
            if replaying:
                unseen += node.replay
    return sorted(found, key=operator.attrgetter("number"))
