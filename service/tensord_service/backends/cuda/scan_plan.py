"""Which kernel scans a tensor, and how it is launched. Plain arithmetic, with no card in sight."""

import functools
from importlib import resources
from typing import NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import DType

THREADS = 256
PARTIAL_BYTES = 32  # room for any rule's state
WIDE_INDEX_FROM = 1 << 30  # a shorter line keeps its positions in 32 bits, which saves registers
COLUMNS_PER_SM = 2048  # threads that fill a multiprocessor

_C_TYPES = {
    dtypes.bool_: "bool",
    dtypes.int8: "signed char", dtypes.int16: "short", dtypes.int32: "int", dtypes.int64: "i64",
    dtypes.uint8: "unsigned char", dtypes.uint16: "unsigned short", dtypes.uint32: "unsigned", dtypes.uint64: "u64",
    dtypes.float16: "f16", dtypes.bfloat16: "bf16", dtypes.float32: "float", dtypes.float64: "double",
    dtypes.complex64: "c64", dtypes.complex128: "c128",
}  # fmt: skip
RULES = {
    "cummin": "Extreme<{value}, Index, true>",
    "cummax": "Extreme<{value}, Index, false>",
    "cumsum": "Fold<{value}, {wide}, Add>",
    "cumprod": "Fold<{value}, {wide}, Multiply>",
    "logcumsumexp": "Fold<{value}, {wide}, LogAdd>",
}


class Variant(NamedTuple):
    """One instance of the template. It reads `loaded`, and casts each element to the `dtype` that it declares."""

    op: str
    loaded: DType
    dtype: DType
    width: int  # the columns of a tile; 0 for a thread to each column
    items: int  # rows that a thread holds at once
    wide_index: bool
    strided: bool

    @property
    def blocks_per_sm(self) -> int:
        return 32 // self.items

    @functools.cache  # noqa: B019  # the variants are few, and worth keeping
    def source(self) -> str:
        """Made of our own text and numbers alone: nothing from a request gets in."""
        wide = "c128" if self.dtype in dtypes.COMPLEXES else "double" if self.dtype in dtypes.FLOATS else "u64"
        rule = "Product<{value}, {wide}>" if self.op == "cumprod" and wide != "u64" else RULES[self.op]
        settings = f"""
typedef {_C_TYPES[self.loaded]} In;
typedef {"i64" if self.wide_index else "int"} Index;
typedef {rule.format(value=_C_TYPES[self.dtype], wide=wide)} State;
constexpr int C = {self.width or 1}, ITEMS = {self.items}, BLOCKS_PER_SM = {self.blocks_per_sm};
constexpr bool STRIDED = {int(self.strided)};
#define COLUMNS {int(not self.width)}
"""
        return _text("elements.cu") + _text("rules.cu") + settings + _text("scan.cu")


@functools.cache
def _text(name: str) -> str:
    return f'#line 1 "{name}"\n' + resources.files(__package__).joinpath(name).read_text()


class Plan(NamedTuple):
    variant: Variant
    blocks: int
    length: int  # the rows that one block walks
    pieces: int  # of each line; more than 1 needs a first pass, which totals them


def plan_scan(
    op: str, loaded: DType, dtype: DType, shape: tuple[int, int, int], *, strided: bool, multiprocessors: int
) -> Plan:
    outer, n, inner = shape
    variant = Variant(op, loaded, dtype, 0, 8, n >= WIDE_INDEX_FROM, strided)
    if inner >= 32 and outer * inner >= COLUMNS_PER_SM * multiprocessors:
        return Plan(variant, _parts(outer * inner, THREADS), n, 1)

    width = min(32, 1 << (inner - 1).bit_length())
    strips = _parts(inner, width)
    has_lines_enough = 2 * outer * strips >= 3 * multiprocessors
    # On an H200, float32 cummin was faster with 16 items along the last dim and in two passes, but slower elsewhere.
    # Wider elements would not fit that many into shared memory.
    takes_more = op in ("cummin", "cummax") and dtype.itemsize <= 4 and loaded.itemsize <= 4 and not variant.wide_index
    variant = variant._replace(width=width, items=16 if takes_more and (inner == 1 or not has_lines_enough) else 8)
    tile = THREADS // width * variant.items
    if has_lines_enough or n <= 2 * tile:  # a block takes whole lines
        length = n * _parts(4 * tile, n)
        return Plan(variant, _parts(outer * n, length) * strips, length, 1)
    wave = multiprocessors * variant.blocks_per_sm // (outer * strips)  # pieces whose blocks all run at once
    if wave < 2:  # blocks of this size fill the card with one line each
        return Plan(variant, outer * strips, n, 1)
    length = tile * _parts(n, tile * wave)
    pieces = _parts(n, length)
    return Plan(variant, outer * pieces * strips, length, pieces)


def _parts(whole: int, part: int) -> int:
    return -(-whole // part)
