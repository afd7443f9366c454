"""What the scan loops need and Numba cannot say: raw pointers, the order of half-precision bits, and SIMD.

This is LLVM IR on generic vectors, so LLVM picks the instructions for whatever processor it runs on.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_typed: Callable[[Callable[..., Any]], Any] = intrinsic(prefer_literal=True)


@_typed
def row(typing: Any, array: Any, outer: Any, position: Any) -> Any:
    """A pointer to `array[outer, position, 0]`. Through it LLVM sees a stride of 1, and vectorizes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields = context.make_array(array)(context, builder, args[0])
        return cgutils.get_item_pointer(context, builder, array, fields, [args[1], args[2], _I64(0)])

    return types.CPointer(array.dtype)(array, types.int64, types.int64), generate


class _Order:
    """Emits the rule of cummin or cummax, for scalars and vectors alike.

    Half precision comes as int16 bits, with `infinity` the bits of its infinity; for other dtypes that is 0.
    """

    def __init__(self, builder: Any, element: Any, smallest: Any, infinity: Any) -> None:
        self._builder, self._element = builder, element
        self._compare = "<=" if smallest.literal_value else ">="
        self._infinity = infinity.literal_value

    def wins(self, later: Any, earlier: Any) -> Any:
        b = self._builder
        if self._infinity:
            (new, new_is_nan), (old, old_is_nan) = self._rank(later), self._rank(earlier)
            return b.or_(new_is_nan, b.and_(b.not_(old_is_nan), b.icmp_signed(self._compare, new, old)))
        if isinstance(self._element, types.Float):
            return b.or_(b.fcmp_unordered("uno", later, later), b.fcmp_ordered(self._compare, later, earlier))
        return (b.icmp_signed if self._element.signed else b.icmp_unsigned)(self._compare, later, earlier)

    def _rank(self, bits: Any) -> tuple[Any, Any]:
        """An integer that sorts as the float does, with both zeros equal, and whether the float is NaN."""
        b = self._builder
        magnitude = b.and_(bits, bits.type(0x7FFF))
        rank = b.select(b.icmp_signed("<", bits, bits.type(0)), b.sub(bits.type(0), magnitude), magnitude)
        return rank, b.icmp_signed(">", magnitude, bits.type(self._infinity))


@_typed
def wins(typing: Any, smallest: Any, infinity: Any, later: Any, earlier: Any) -> Any:
    """Whether `later` replaces `earlier` as the running extreme."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _Order(builder, later, smallest, infinity).wins(args[2], args[3])

    return types.boolean(smallest, infinity, later, earlier), generate


@_typed
def start_of(typing: Any, array: Any) -> Any:
    """A pointer to an array's first element."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate


@_typed
def lane_of(typing: Any, pointer: Any) -> Any:
    """How many elements `pointer` lies past the last address that is a whole number of vectors."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        elements = builder.udiv(builder.ptrtoint(args[0], _I64), _I64(pointer.dtype.bitwidth // 8))
        return builder.urem(elements, _I64(_alignment(pointer.dtype) * 8 // pointer.dtype.bitwidth))

    return types.int64(pointer), generate


@_typed
def fence(typing: Any) -> Any:
    """Make streamed stores visible to other threads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), generate


class _Lanes:
    """Emits moves of LANES elements, at one offset from each pointer."""

    def __init__(self, builder: Any, offset: Any) -> None:
        self._builder, self._offset = builder, offset

    def shuffle(self, source: Any, lanes: Iterable[int]) -> Any:
        return self._builder.shuffle_vector(source, source, ir.VectorType(_I32, LANES)(list(lanes)))

    def spread(self, scalar: Any) -> Any:
        vector = self._builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
        return self.shuffle(vector, [0] * LANES)

    def any(self, flags: Any) -> Any:
        bits = self._builder.bitcast(flags, ir.IntType(LANES))
        return self._builder.icmp_unsigned("!=", bits, bits.type(0))

    def is_aligned(self, pointer: Any, element: Any) -> Any:
        b = self._builder
        excess = b.and_(b.ptrtoint(self._address(pointer), _I64), _I64(_alignment(element) - 1))
        return b.icmp_unsigned("==", excess, _I64(0))

    def load(self, pointer: Any) -> Any:
        return self._builder.load(self._address(pointer), align=1)

    def store(self, vector: Any, pointer: Any) -> None:
        self._builder.store(vector, self._address(pointer), align=1)

    def store_result(self, vector: Any, pointer: Any, element: Any, stream: Any) -> None:
        """A streamed store goes around the cache, and so spares the read of the line that it overwrites."""
        b = self._builder
        with b.if_else(b.and_(stream, self.is_aligned(pointer, element))) as (streamed, cached):
            with streamed:
                store = b.store(vector, self._address(pointer), align=_alignment(element))
                store.set_metadata("nontemporal", b.module.add_metadata([_I32(1)]))
            with cached:
                self.store(vector, pointer)

    def _address(self, pointer: Any) -> Any:
        vector = ir.VectorType(pointer.type.pointee, LANES)
        return self._builder.bitcast(self._builder.gep(pointer, [self._offset]), vector.as_pointer())


def _alignment(element: Any) -> int:
    return min(LANES * int(element.bitwidth) // 8, 64)


def _join(builder: Any, skipped: Any, taken: Any, pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
    """The values after an `if`: of each pair, the first if its block was skipped, else the second."""
    joined = []
    for unchanged, changed in pairs:
        joined.append(phi := builder.phi(changed.type))
        phi.add_incoming(unchanged, skipped)
        phi.add_incoming(changed, taken)
    return joined


@_typed
def lanes_along(
    typing: Any, smallest: Any, infinity: Any, backward: Any, pointers: Any, offset: Any, first: Any, store: Any,
    stream: Any, best: Any, at: Any,
) -> Any:  # fmt: skip
    """Scan LANES elements of a line, from `offset` up. `pointers` are to x, values and indices. Gives `best, at`.

    A scalar loop is a chain of dependent compares, or of branches that falling data mispredicts. Here a vector with
    no new record is one compare, and any other is scanned in registers, in log2(LANES) steps.
    """

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        x, values, indices = cgutils.unpack_tuple(b, args[3])
        start, first_index, stores, streams, carried, carried_at = args[4:]
        order, lanes = _Order(b, best, smallest, infinity), _Lanes(b, start)
        toward, last = (1, _I32(0)) if backward.literal_value else (-1, _I32(LANES - 1))

        run, held, held_at, skipped = lanes.load(x), lanes.spread(carried), lanes.spread(carried_at), b.block
        with b.if_then(lanes.any(order.wins(run, held))):
            lane = ir.VectorType(ir.IntType(best.bitwidth), LANES)(list(range(LANES)))
            for distance in (1 << step for step in range(LANES.bit_length() - 1)):
                # A lane with nothing that far before it meets itself, which changes nothing.
                before = [j if 0 <= (j := i + toward * distance) < LANES else i for i in range(LANES)]
                earlier = lanes.shuffle(run, before)
                stays = order.wins(run, earlier)
                run, lane = b.select(stays, run, earlier), b.select(stays, lane, lanes.shuffle(lane, before))
            run_at = b.add(lanes.spread(b.add(first_index, start)), b.zext(lane, held_at.type))
            beats = order.wins(run, held)
            pairs = [(held, b.select(beats, run, held)), (held_at, b.select(beats, run_at, held_at))]
            # The last lane has seen the record, so the next vector need not wait for `beats`.
            pairs += [(carried, b.extract_element(run, last)), (carried_at, b.extract_element(run_at, last))]
            taken = b.block
        result, result_at, *carry = _join(b, skipped, taken, pairs)
        with b.if_then(stores):
            lanes.store_result(result, values, best, streams)
            lanes.store_result(result_at, indices, types.int64, streams)
        return context.make_tuple(b, signature.return_type, carry)

    whole, flag = types.int64, types.boolean
    arguments = (smallest, infinity, backward, pointers, whole, whole, flag, flag, best, whole)
    return types.Tuple((best, whole))(*arguments), generate


@_typed
def lanes_across(
    typing: Any, smallest: Any, infinity: Any, pointers: Any, carries: Any, offset: Any, position: Any, store: Any,
    stream: Any,
) -> Any:  # fmt: skip
    """Move LANES columns on by the row at `position`. `carries` point to the columns' extremes and their indices."""
    element = pointers[0].dtype

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        (x, values, indices), (carry, carry_at) = cgutils.unpack_tuple(b, args[2]), cgutils.unpack_tuple(b, args[3])
        start, index, stores, streams = args[4:]
        lanes = _Lanes(b, start)
        new, held, held_at = lanes.load(x), lanes.load(carry), lanes.load(carry_at)
        records = _Order(b, element, smallest, infinity).wins(new, held)
        result, result_at = b.select(records, new, held), b.select(records, lanes.spread(index), held_at)
        lanes.store(result, carry)
        lanes.store(result_at, carry_at)
        with b.if_then(stores):
            lanes.store_result(result, values, element, streams)
            lanes.store_result(result_at, indices, types.int64, streams)
        return context.get_dummy_value()

    whole, flag = types.int64, types.boolean
    return types.none(smallest, infinity, pointers, carries, whole, whole, flag, flag), generate
