"""What the scan loops need and Numba cannot say: raw pointers, the order of half-precision bits, and SIMD.

This is LLVM IR on generic vectors, so LLVM picks the instructions for whatever processor it runs on.
"""

from collections.abc import Callable, Iterable, Sequence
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
        self._better = "<" if smallest.literal_value else ">"
        self._infinity = infinity.literal_value
        self.has_nan = bool(self._infinity) or isinstance(element, types.Float)

    def wins(self, later: Any, earlier: Any) -> Any:
        b, as_good = self._builder, self._compare(f"{self._better}=", later, earlier)
        if self._infinity:
            as_good = b.and_(as_good, b.not_(self.is_nan(earlier)))
        return b.or_(self.is_nan(later), as_good) if self.has_nan else as_good

    def pick(self, later: Any, earlier: Any) -> Any:
        """The winner, where neither is NaN. Written so, it is one instruction on x86, signed zeros included."""
        return self._builder.select(self._compare(self._better, earlier, later), earlier, later)

    def pick_with_nan(self, later: Any, earlier: Any) -> Any:
        return self._builder.select(self.wins(later, earlier), later, earlier)

    def is_nan(self, value: Any) -> Any:
        if self._infinity:
            return self._builder.icmp_signed(">", self._magnitude(value), value.type(self._infinity))
        return self._builder.fcmp_unordered("uno", value, value)

    def _compare(self, relation: str, left: Any, right: Any) -> Any:
        b = self._builder
        if self._infinity:
            return b.icmp_signed(relation, self._rank(left), self._rank(right))
        if isinstance(self._element, types.Float):
            return b.fcmp_ordered(relation, left, right)
        return (b.icmp_signed if self._element.signed else b.icmp_unsigned)(relation, left, right)

    def _magnitude(self, bits: Any) -> Any:
        return self._builder.and_(bits, bits.type(0x7FFF))

    def _rank(self, bits: Any) -> Any:
        """An integer that sorts as the half does, with both zeros equal."""
        b, magnitude = self._builder, self._magnitude(bits)
        return b.select(b.icmp_signed("<", bits, bits.type(0)), b.sub(bits.type(0), magnitude), magnitude)


@_typed
def wins(typing: Any, smallest: Any, infinity: Any, later: Any, earlier: Any) -> Any:
    """Whether `later` replaces `earlier` as the running extreme."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _Order(builder, later, smallest, infinity).wins(args[2], args[3])

    return types.boolean(smallest, infinity, later, earlier), generate


@_typed
def pointer_to(typing: Any, array: Any, position: Any) -> Any:
    """A pointer into a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), generate


@_typed
def any_set(typing: Any, flags: Any, offset: Any) -> Any:
    """Whether any of LANES bytes is not zero, from `offset` up."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = _Lanes(builder, args[1])
        vector = lanes.load(args[0])
        return lanes.any(builder.icmp_unsigned("!=", vector, vector.type(None)))

    return types.boolean(flags, types.int64), generate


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

    def shuffle(self, source: Any, lanes: Iterable[int], more: Any = None) -> Any:
        return self._builder.shuffle_vector(
            source, source if more is None else more, ir.VectorType(_I32, LANES)(list(lanes))
        )

    def spread(self, scalar: Any) -> Any:
        vector = self._builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
        return self.shuffle(vector, [0] * LANES)

    def any(self, flags: Any) -> Any:
        bits = self._builder.bitcast(flags, ir.IntType(LANES))
        return self._builder.icmp_unsigned("!=", bits, bits.type(0))

    def prefixes(self, vector: Any, pick: Callable[[Any, Any], Any], backward: bool) -> Any:
        """Each lane's winner among itself and the lanes before it, in log2(LANES) steps."""
        for step in range(LANES.bit_length() - 1):
            distance = 1 << step if backward else -(1 << step)
            # A lane with nothing that far before it meets itself, which changes nothing.
            before = [i + distance if 0 <= i + distance < LANES else i for i in range(LANES)]
            vector = pick(vector, self.shuffle(vector, before))
        return vector

    def latest(self, flags: Any, backward: bool) -> tuple[Any, Any]:
        """For each lane, the nearest one so far whose flag is set, and whether there is one."""
        b, words = self._builder, ir.VectorType(_I32, LANES)
        so_far = words([(1 << LANES) - (1 << i) if backward else (2 << i) - 1 for i in range(LANES)])
        seen = b.and_(self.spread(b.zext(b.bitcast(flags, ir.IntType(LANES)), _I32)), so_far)
        nearest = b.and_(seen, b.sub(words(0), seen)) if backward else seen  # backward, it is the lowest bit
        # The highest bit's position is the exponent as a float. Unlike a count of zeros, every SIMD unit has that.
        exponent = b.lshr(b.bitcast(b.sitofp(nearest, ir.VectorType(ir.FloatType(), LANES)), words), words(23))
        return b.sub(exponent, words(127)), b.icmp_unsigned("!=", seen, words(0))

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


def _first_case(
    builder: Any, cases: Sequence[tuple[Callable[[], Any], Callable[[], list[Any]]]], otherwise: Callable[[], list[Any]]
) -> list[Any]:
    """Emit `if`, `elif` and `else`. Each case is two emitters: of its condition, and of the values that it gives."""
    if not cases:
        return otherwise()
    (condition, values), *rest = cases
    with builder.if_else(condition()) as (holds, fails):
        with holds:
            first, first_block = values(), builder.block
        with fails:
            second, second_block = _first_case(builder, rest, otherwise), builder.block
    joined = [builder.phi(value.type) for value in first]
    for phi, one, other in zip(joined, first, second, strict=True):
        phi.add_incoming(one, first_block)
        phi.add_incoming(other, second_block)
    return joined


@_typed
def lanes_along(
    typing: Any, smallest: Any, infinity: Any, backward: Any, pointers: Any, offset: Any, first: Any, store: Any,
    stream: Any, best: Any, at: Any,
) -> Any:  # fmt: skip
    """Scan LANES elements of a line, from `offset` up. `pointers` are to x, values and indices. Gives `best, at`.

    A scalar loop is a chain of dependent compares, or of branches that noisy data mispredicts. Here a vector with no
    new record is one compare, one with nothing but records is two, and any other is scanned in registers.
    """

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        x, values, indices = cgutils.unpack_tuple(b, args[3])
        start, first_index, stores, streams, carried, carried_at = args[4:]
        order, lanes = _Order(b, best, smallest, infinity), _Lanes(b, start)
        is_backward = backward.literal_value
        last, base = _I32(0 if is_backward else LANES - 1), lanes.spread(b.add(first_index, start))
        run, held, held_at = lanes.load(x), lanes.spread(carried), lanes.spread(carried_at)

        def ended(extremes: Any, at: Any, scanned: Any, found_at: Any) -> list[Any]:
            # The last lane has seen the record, so the next vector's `held` need not wait for this one's.
            return [extremes, at, b.extract_element(scanned, last), b.extract_element(found_at, last)]

        def all_records() -> list[Any]:
            own_at = b.add(base, base.type(list(range(LANES))))
            return ended(run, own_at, run, own_at)

        def some_records(pick: Callable[[Any, Any], Any]) -> list[Any]:
            scanned = lanes.prefixes(run, pick, is_backward)
            extremes = pick(scanned, held)
            lane, is_found = lanes.latest(order.wins(run, extremes), is_backward)
            found_at = b.add(base, b.zext(lane, base.type))
            return ended(extremes, b.select(is_found, found_at, held_at), scanned, found_at)

        previous = [*range(1, LANES + 1)] if is_backward else [LANES, *range(LANES - 1)]  # LANES is `held`'s first
        cases = [
            (lambda: b.not_(lanes.any(order.wins(run, held))), lambda: [held, held_at, carried, carried_at]),
            (lambda: b.not_(lanes.any(b.not_(order.wins(run, lanes.shuffle(run, previous, held))))), all_records),
        ]
        if order.has_nan:
            cases.append((lambda: lanes.any(order.is_nan(run)), lambda: some_records(order.pick_with_nan)))
        result, result_at, *carry = _first_case(b, cases, otherwise=lambda: some_records(order.pick))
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
    """Move LANES columns on by the row at `position`.

    `carries` point to the columns' extremes and their indices, and perhaps to what each adds to `position`.
    """
    element = pointers[0].dtype

    def generate(context: Any, b: Any, signature: Any, args: Any) -> Any:
        x, values, indices = cgutils.unpack_tuple(b, args[2])
        carry, carry_at, *bases = cgutils.unpack_tuple(b, args[3])
        start, index, stores, streams = args[4:]
        lanes = _Lanes(b, start)
        new, held, held_at = lanes.load(x), lanes.load(carry), lanes.load(carry_at)
        records = _Order(b, element, smallest, infinity).wins(new, held)
        new_at = b.add(lanes.spread(index), lanes.load(*bases)) if bases else lanes.spread(index)
        result, result_at = b.select(records, new, held), b.select(records, new_at, held_at)
        lanes.store(result, carry)
        lanes.store(result_at, carry_at)
        with b.if_then(stores):
            lanes.store_result(result, values, element, streams)
            lanes.store_result(result_at, indices, types.int64, streams)
        return context.get_dummy_value()

    whole, flag = types.int64, types.boolean
    return types.none(smallest, infinity, pointers, carries, whole, whole, flag, flag), generate
