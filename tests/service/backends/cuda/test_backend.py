"""What is particular to CUDA: launch plans, copies, memory, cards, and NVRTC."""

import itertools
import struct
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensord as td
from tensord.spec import dtypes
from tensord.spec.buffers import BufferPool
from tensord.spec.ops import OPS
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.cuda import compiler, scan_plan
from tensord_service.backends.cuda import device as cuda_device
from tensord_service.backends.cuda.backend import CudaBackend
from tensord_service.backends.cuda.driver import CupyDriver
from tensord_service.backends.cuda.scan_plan import Work, gathering_source, plan_scan
from tensord_service.engine.runner import Runner
from tests.service.backends.cuda.emulator import EmulatedDriver
from tests.support.arrays import RECORDS, assert_right
from tests.support.devices import why_no_gpu
from tests.support.sampling import is_full_pass
from tests.support.scans import LAYOUTS, around, check, run, sample, scanning

# With three multiprocessors: each width of tile, both sides of a tile's height and of the cut into pieces, and of the
# counts of lines and columns that change the plan.
_PLANS = [
    *[((n,), 0) for n in (*around(2048, 4096, 8192), 70_001)],
    *[((3001, inner), 0) for inner in (2, 3, 5, 9, 17, 32, 33, 129)],
    *[((outer, 9000), 1) for outer in (4, 5)],
    *[((5000, n), 1) for n in (1, 2, 7, 16, 17)],
    *[((2, n, 33), 1) for n in around(64, 128, 256)],
    *[((n, inner), 0) for n in (1, 8, 9) for inner in around(6144)],
    ((200, 11, 32), 1),
]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("device", ["cuda", "emulated"])
@pytest.mark.parametrize("op", ["cummin", "cumsum"])
def test_both_sides_of_every_choice_in_the_plan(device, op):
    for seed, ((shape, dim), reverse) in enumerate(itertools.product(_PLANS, [False, True])):
        check(device, op, sample(op, shape, dim, seed=seed), dim=dim, reverse=reverse)


@pytest.mark.gpu
@pytest.mark.parametrize("op", RECORDS)
def test_sizes_that_fill_a_real_card(op):
    layouts = [((3_000_001,), 0), ((70_001, 2), 0), ((300, 4099), 1), ((2, 1280, 1280), 1), ((9, 600_001), 0)]
    for seed, ((shape, dim), layout) in enumerate(itertools.product(layouts, LAYOUTS)):
        check("cuda", op, sample(op, shape, dim, layout=layout, seed=seed), dim=dim, reverse=bool(seed % 2))


@pytest.mark.parametrize(
    ("shape", "launched"), [((30_000,), ["total", "scan"]), ((9, 3000), ["scan"]), ((9, 7000), ["scan"])]
)
@pytest.mark.parametrize("layout", ["contiguous", "flipped"])
@pytest.mark.parametrize("device", ["cuda", "emulated"])
def test_positions_of_64_bits_and_the_passes_of_each_kind_of_plan(device, shape, launched, layout, monkeypatch):
    monkeypatch.setattr(scan_plan, "WIDE_INDEX_FROM", 1)
    x, driver = sample("cummax", shape, 0, "float64", layout), EmulatedDriver()
    with scanning(device, driver=driver) as scan:
        assert_right("cummax", scan("cummax", x, dim=0, reverse=True).outputs.values(), x, dim=0, reverse=True)
    assert driver.launched == (launched if device == "emulated" else [])


@given(st.tuples(*[st.integers(0, 36).map(lambda power: 2**power) | st.integers(1, 10**6)] * 3), st.integers(1, 200))
def test_a_plan_of_any_size_covers_its_lines_and_fits_the_grid(shape, multiprocessors):
    outer, n, inner = shape
    if outer * n * inner <= 2**38:
        plan = plan_scan(Work("cummin", dtypes.float32, dtypes.float32), shape, multiprocessors)
        assert 0 < plan.blocks < 2**31
        assert plan.length % n == 0 if plan.pieces == 1 else 0 < n - (plan.pieces - 1) * plan.length <= plan.length
        assert plan.variant.wide_index or n + plan.length < 2**31


def test_a_line_is_whole_or_cut_for_every_count_of_lines_on_a_real_card():
    for op, outer, inner in itertools.product(["cummin", "cumsum"], range(1, 300), [1, 4, 64]):
        plan = plan_scan(Work(op, dtypes.float32, dtypes.float32), (outer, 99_999, inner), 132)
        assert (plan.length % 99_999 == 0) == (plan.pieces == 1)


@pytest.mark.parametrize("layout", ["contiguous", "flipped"])
def test_a_cast_happens_inside_the_kernel_with_no_temporary(layout):
    x, driver = sample("cumsum", (50, 400), 1, "int8", layout), EmulatedDriver()
    with scanning("emulated", driver=driver) as scan:
        outcome = scan("cumsum", x, ["trace"], dim=1)
    [entry] = outcome.reports["trace"]
    assert (entry["dispatch"], entry["kernel"]) == ("DispatchKeySet(CUDA)", "direct: cuda.scan")
    assert entry["casts"] == [{"operand": "x", "from": "int8", "to": "int64"}]
    assert driver.peak < x.nbytes + outcome.outputs["out"].nbytes + 100


@pytest.mark.parametrize("device", ["cuda", "emulated"])
def test_copies_of_any_length_pass_through_two_pinned_buffers(device, monkeypatch):
    driver, stage = EmulatedDriver(), cuda_device.STAGE_BYTES if device == "cuda" else 64
    monkeypatch.setattr(cuda_device, "STAGE_BYTES", stage)
    with scanning(device, driver=driver) as scan:
        for size in around(stage, 2 * stage, 5 * stage):
            x = np.random.default_rng(size).integers(0, 256, size, np.uint8)
            np.testing.assert_array_equal(
                scan("cumsum", x, dim=0, dtype=x.dtype).outputs["out"], x.cumsum(dtype=x.dtype)
            )
    assert driver.pinned == (2 if device == "emulated" else 0)


@pytest.mark.parametrize("device", ["cuda", "emulated"])
def test_running_out_of_memory_fails_that_request_alone(device):
    driver = EmulatedDriver(capacity=100_000)
    with scanning(device, driver=driver) as scan:
        # Its values fit the emulated card, and its indices do not.
        x = np.broadcast_to(np.float32(1), 1 << 40 if device == "cuda" else 20_000)
        with pytest.raises(td.OutOfMemoryError, match=r"cuda has no room for \d+ more bytes: \d+ of its \d+ are free"):
            scan("cummin", x, dim=0)
        assert scan("cummin", np.ones(6000, np.float32), dim=0).outputs["indices"][-1] == 5999
    assert driver.used == 0


def test_each_card_has_its_name_and_runs_its_own_requests():
    drivers = [EmulatedDriver(), EmulatedDriver()]
    with closing(Runner([CpuBackend(BufferPool(0)), CudaBackend(BufferPool(0), lambda: drivers)])) as runner:
        assert [device.describe()["name"] for device in runner.devices()] == ["cpu", "cuda", "cuda:1"]
        for name in ("cuda", "cuda:0", "cuda:1"):
            assert run(runner, "cumsum", np.ones(2), device=name, dim=0).outputs["out"].tolist() == [1, 2]
        assert [len(driver.launched) for driver in drivers] == [2, 1]
        with pytest.raises(td.DeviceError, match="'cuda:2' is not available: the cards are cuda, cuda:1"):
            runner.device("cuda:2")
        with pytest.raises(td.DeviceError, match="no device 'cuda:x'"):
            runner.device("cuda:x")
        operands = {"x1": runner.device("cuda").upload(np.ones(1)), "x2": runner.device("cuda:1").upload(np.ones(1))}
        with pytest.raises(td.DeviceError, match="on cuda and cuda:1"):
            runner.dispatcher.call(OPS["add"], operands)


def test_without_cupy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(td.DeviceError, match=r"CuPy is not installed; .*pip install '\.\[cuda12\]'"):
        CudaBackend(BufferPool(0)).find("cuda")


def test_without_a_driver_or_a_card_the_error_says_so():
    pytest.importorskip("cupy")
    if not why_no_gpu():
        pytest.skip("there is a card")
    with pytest.raises(td.DeviceError, match=r"'cuda' is not available: there is no NVIDIA (driver|card)"):
        CudaBackend(BufferPool(0)).find("cuda")


def test_the_driver_running_out_of_memory_is_tried_again_and_then_named():
    cupy = pytest.importorskip("cupy")
    driver, freed = object.__new__(CupyDriver), []  # its constructor needs a card
    pool = SimpleNamespace(free_all_blocks=lambda: freed.append(True))
    driver._cupy, driver._index = SimpleNamespace(cuda=cupy.cuda, get_default_memory_pool=lambda: pool), 0

    def attempt(status, failures):
        if len(freed) < failures:
            raise cupy.cuda.runtime.CUDARuntimeError(status)
        return "loaded"

    assert driver._with_room(lambda: attempt(2, 1)) == "loaded"
    with pytest.raises(td.OutOfMemoryError):
        driver._with_room(lambda: attempt(2, 9))
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="InvalidValue"):
        driver._with_room(lambda: attempt(1, 9))


def _variants():
    """All that a plan can ask for without casts, with the narrow tile that takes the most shared memory."""
    shapes = [(1, 99_999, 16), (1, 99_999, 32), (999, 9999, 1), (1, 2**30, 16), (1, 9, 10**6)]
    options = [(False, False, False), (True, True, False), (True, True, True)]
    for op, record in RECORDS.items():
        for dtype, shape, chosen in itertools.product(map(np.dtype, record.dtypes), shapes, options):
            result = OPS[op].infer(OPS[op].complete({"x": np.empty(1, dtype), "dim": 0}))[0].dtype
            yield plan_scan(Work(op, dtype, result, *chosen), shape, 132).variant


@pytest.mark.sampled(1)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_the_kernels(architecture):
    pytest.importorskip("cupy")
    variants, number = list(_variants()), int(architecture[3:]) // 10
    if not is_full_pass():  # the most shared memory for each size of element, and a seeded sample
        sizes = {(v.work.dtype.itemsize, v.items): v for v in variants if v.width == 16 and v.work.op == "cummin"}
        variants = [*list(sizes.values())[number % 2 :: 2], *variants[number::331]]
    else:
        variants = variants[number % 2 :: 4]
    for variant in variants:
        cubin = compiler.compile_cubin(variant.source(), architecture)
        magic, table, entry_size, entries = struct.unpack_from("<4s28xQ14xHH", cubin)
        assert (magic, table + entry_size * entries <= len(cubin)) == (b"\x7fELF", True)
        assert (b".text.scan" in cubin, b".text.total" in cubin) == (True, bool(variant.width))
    for carried in (dtypes.int64, dtypes.uint64, dtypes.float64, dtypes.complex128):
        assert b".text.gather" in compiler.compile_cubin(gathering_source(carried), architecture)


def test_no_float_is_flushed_to_zero():
    nvrtc = pytest.importorskip("cupy").cuda.nvrtc
    source = plan_scan(Work("cummin", dtypes.float32, dtypes.float32), (1, 9, 1), 132).variant.source()

    def flushes(options):
        program = nvrtc.createProgram(source, "scan.cu", [], [])
        nvrtc.compileProgram(program, options)
        return b".ftz" in nvrtc.getPTX(program)

    assert (flushes(compiler.OPTIONS), flushes(("--std=c++17", "--ftz=true"))) == (False, True)


def test_a_compiled_kernel_is_cached_and_a_damaged_one_compiled_again(tmp_path, monkeypatch):
    pytest.importorskip("cupy")
    source = gathering_source(dtypes.int64)
    compiled, real = [], compiler.compile_cubin
    monkeypatch.setattr(compiler, "cache_directory", lambda name: tmp_path)
    monkeypatch.setattr(compiler, "compile_cubin", lambda *given: compiled.append(given[1]) or real(*given))
    first = compiler.cached_cubin(source, "sm_80")
    assert compiler.cached_cubin(source, "sm_80") == first
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert compiler.cached_cubin(source, "sm_80") == first != compiler.cached_cubin(source, "sm_90")
    assert compiled == ["sm_80", "sm_80", "sm_90"]
    with pytest.raises(td.ServiceError, match="cannot compile for sm_1"):
        compiler.cached_cubin(source, "sm_1")
