"""Which kernel scans a tensor, and how it is launched. Plain arithmetic, with no card in sight."""

import functools
from importlib import resources
from typing import NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Tag
from tensord.spec.ops.scans import carry_dtype

THREADS = 256
PARTIAL_BYTES = 48  # room for any rule's state, and a flag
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
    "cummin": "Extreme<{value}, Wide, Index, true>",
    "cummax": "Extreme<{value}, Wide, Index, false>",
    "cumsum": "Fold<{value}, Wide, Add>",
    "cumprod": "Fold<{value}, Wide, Multiply>",
    "logcumsumexp": "Fold<{value}, Wide, LogAdd>",
}
_INEXACT_RULES = RULES | {"cumprod": "Product<{value}, Wide>"}


class Work(NamedTuple):
    """What a kernel does. It reads `loaded`, and casts each element to the `dtype` that it declares."""

    op: str
    loaded: DType
    dtype: DType
    strided: bool = False
    resets: bool = False
    carries: bool = False


class Variant(NamedTuple):
    """One instance of the template."""

    work: Work
    wide_index: bool
    width: int  # the columns of a tile; 0 for a thread to each column
    items: int  # rows that a thread holds at once

    @property
    def blocks_per_sm(self) -> int:
        """This caps a thread's registers, of which resets and carries need more."""
        if self.work.resets or self.work.carries:
            return 2
        return 32 // self.items if self.width else 3

    @functools.cache  # noqa: B019  # the variants are few, and worth keeping
    def source(self) -> str:
        """Made of our own text and numbers alone: nothing from a request gets in."""
        work = self.work
        rule = (_INEXACT_RULES if dtypes.is_inexact(work.dtype) else RULES)[work.op]
        settings = f"""
typedef {_C_TYPES[work.loaded]} In;
typedef {_wide(work.dtype)} Wide;
typedef {"i64" if self.wide_index else "int"} Index;
typedef {rule.format(value=_C_TYPES[work.dtype])} State;
constexpr int C = {self.width}, ITEMS = {self.items}, BLOCKS_PER_SM = {self.blocks_per_sm};
constexpr bool STRIDED = {int(work.strided)}, RESETS = {int(work.resets)}, CARRIES = {int(work.carries)};
"""
        kernels = "tiles.cu" if self.width else "columns.cu"
        return _text("elements.cu", "rules.cu", "layouts.cu") + settings + _text("job.cu", kernels)


@functools.cache
def gathering_source(carried: DType) -> str:
    return _text("elements.cu", "layouts.cu") + f"typedef {_C_TYPES[carried]} Wide;\n" + _text("carry.cu")


def _wide(dtype: DType) -> str:
    """The carry's type, but integers are unsigned: those wrap, where signed overflow is undefined."""
    return _C_TYPES[carry_dtype(dtype)] if dtypes.is_inexact(dtype) else "u64"


def _text(*names: str) -> str:
    return "".join(f'#line 1 "{name}"\n' + resources.files(__package__).joinpath(name).read_text() for name in names)


class Plan(NamedTuple):
    variant: Variant
    blocks: int
    length: int  # the rows that one block walks
    pieces: int  # of each line; more than 1 needs a first pass, which totals them


def plan_scan(work: Work, shape: tuple[int, int, int], multiprocessors: int) -> Plan:
    outer, n, inner = shape
    variant = Variant(work, n >= WIDE_INDEX_FROM or work.carries, 0, 8)
    if inner >= 32 and outer * inner >= COLUMNS_PER_SM * multiprocessors:
        return Plan(variant, parts(outer * inner, THREADS), n, 1)

    width = min(32, 1 << (inner - 1).bit_length())
    strips = parts(inner, width)
    has_lines_enough = 2 * outer * strips >= 3 * multiprocessors
    # A prototype's float32 cummin, on an H200, was faster with 16 items along the last dim and in two passes, but
    # slower elsewhere. Wider elements or indices would not fit that many into shared memory.
    is_small = max(work.dtype.itemsize, work.loaded.itemsize) <= 4 and not variant.wide_index
    takes_more = Tag.SELECTS_INDEX in OPS[work.op].tags and is_small and (inner == 1 or not has_lines_enough)
    variant = variant._replace(width=width, items=16 if takes_more else 8)
    tile = THREADS // width * variant.items
    if has_lines_enough or n <= 2 * tile:  # a block takes whole lines
        length = n * parts(4 * tile, n)
        return Plan(variant, parts(outer * n, length) * strips, length, 1)
    wave = multiprocessors * variant.blocks_per_sm // (outer * strips)  # pieces whose blocks all run at once
    if wave < 2:  # blocks of this size fill the card with one line each
        return Plan(variant, outer * strips, n, 1)
    length = 2 * tile * parts(n, 2 * tile * wave)  # the first pass reads two tiles at once
    pieces = parts(n, length)
    return Plan(variant, outer * pieces * strips, length, pieces)


def parts(whole: int, part: int) -> int:
    return -(-whole // part)
