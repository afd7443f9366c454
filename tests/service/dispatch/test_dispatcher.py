"""How the dispatcher chooses a kernel, and passes a call through modes."""

import itertools

import pytest

from tensord.spec import tensor as definition
from tensord.spec.dtypes import float32
from tensord.spec.errors import DeviceError, MissingKernelError
from tensord.spec.evaluation import bind, evaluator
from tensord.spec.ops.definition import composite, op_of, primitive
from tensord_service.dispatch import dispatcher as dispatcher_module
from tensord_service.dispatch import state
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import AUTOGRAD_KEYS, DispatchKeySet
from tensord_service.dispatch.keys import DispatchKey as Key
from tensord_service.dispatch.table import FALLTHROUGH, Kernel
from tensord_service.dispatch.tensor import Tensor, TensorSubclass
from tensord_service.modes.trace import Trace
from tensord_service.shapes.meta import ShapeMeta


@primitive(lambda x1, x2: [x1])
def add(x1: definition.Tensor, x2: definition.Tensor) -> definition.Tensor: ...


@composite()
def triple(x: definition.Tensor) -> definition.Tensor:
    return add(add(x, x), x2=x)


ADD, TRIPLE = op_of(add), op_of(triple)


def tensor(value, *keys, kind=Tensor, device="cpu"):
    return kind(value, float32, ShapeMeta((), ()), device, DispatchKeySet(*keys))


@pytest.fixture
def seen():
    return []


@pytest.fixture
def dispatcher(seen):
    """`add` has a CPU kernel, and one at the Autograd alias that passes it down."""

    def on_cpu(op, keys, arguments):
        seen.append("cpu")
        return [tensor(arguments["x1"].data + arguments["x2"].data, Key.CPU)]

    def record(op, keys, arguments):
        seen.append(keys.highest().name)
        return made.redispatch(op, keys, arguments, below=Key.Autograd)

    made = Dispatcher([ADD, TRIPLE])
    made.register(ADD, Key.CPU, Kernel("on_cpu", on_cpu))
    made.register(ADD, Key.Autograd, Kernel("record", record))
    token = evaluator.set(made.call)
    with state.using(state.CLEAN):
        yield made
    evaluator.reset(token)


class Spy:
    def __init__(self, name, seen):
        self.name, self.seen = name, seen

    def handle(self, op, arguments):
        self.seen.append(f"{self.name} sees {op.name} over {state.mode_count()}")
        return bind(op, arguments)


@pytest.mark.parametrize(
    ("key", "precedence"),
    [
        (Key.XLA, ["direct", "default", "composite", "fallback"]),
        (Key.AutogradXLA, ["direct", "composite", "Autograd alias"]),
    ],
)
def test_the_table_takes_the_first_source_that_has_a_kernel(key, precedence):
    kernel = Kernel("k", None)
    sources = ["direct", "default", "composite", "fallback", "Autograd alias"]
    for present in itertools.chain.from_iterable(itertools.combinations(sources, n) for n in range(6)):
        op = TRIPLE if "composite" in present else ADD
        made = Dispatcher([op])
        if "fallback" in present:
            made.register_fallback(Key.XLA, kernel)
        if "direct" in present:
            made.register(op, key, kernel)
        if "Autograd alias" in present:
            made.register_fallback(Key.Autograd, kernel)
        if "default" in present:
            made.register_default(op, kernel)
        entry = made.table(op).entries.get(key)
        assert (entry and entry.source) == next((source for source in precedence if source in present), None)


def test_a_call_computes_no_table(dispatcher, monkeypatch):
    monkeypatch.setattr(dispatcher_module, "compute_table", None)
    assert triple(tensor(2, Key.CPU)).data == 6


@pytest.mark.parametrize("key", AUTOGRAD_KEYS)
def test_the_alias_serves_each_autograd_key_and_redispatches_below(dispatcher, seen, key):
    assert add(tensor(1, Key.CPU), tensor(2, Key.CPU, key)).data == 3
    assert seen == [key.name, "cpu"]


def test_a_fall_through_is_skipped(dispatcher, seen):
    dispatcher.register(ADD, Key.AutogradCPU, FALLTHROUGH)
    dispatcher.register_fallback(Key.Meta, FALLTHROUGH)
    add(*[tensor(1, Key.AutogradCPU, Key.Meta, Key.CPU)] * 2)
    assert seen == ["cpu"]


def test_included_and_excluded_keys_hold_for_their_block(dispatcher, seen):
    x = tensor(1, Key.CPU)
    with state.including(Key.AutogradCPU):
        add(x, x)
        with state.excluding(Key.Autograd):
            add(x, x)
    add(x, x)
    assert seen == ["AutogradCPU", "cpu", "cpu", "cpu"]


def test_a_missing_kernel_lists_the_keys_that_have_one(dispatcher):
    with pytest.raises(MissingKernelError, match=r"add: there is no kernel for CUDA; it has one for CPU, AutogradCPU,"):
        add(*[tensor(1, Key.CUDA, Key.AutogradCUDA)] * 2)
    with state.excluding(Key.CPU), pytest.raises(MissingKernelError, match="Undefined"):
        add(*[tensor(1, Key.CPU)] * 2)


def test_operands_on_different_devices_are_an_error(dispatcher):
    with pytest.raises(DeviceError, match="on cuda:0 and cuda:1"):
        add(tensor(1, Key.CUDA, device="cuda:0"), tensor(1, Key.CUDA, device="cuda:1"))


def test_a_kernel_cannot_be_registered_twice_or_at_undefined(dispatcher):
    for key in (Key.CPU, Key.Undefined):
        with pytest.raises(ValueError, match=key.name):
            dispatcher.register(ADD, key, FALLTHROUGH)


@pytest.mark.parametrize(
    ("disabled", "expected"),
    [
        (state.Disabled.ENABLED, ["top sees add over 1", "bottom sees add over 0", "subclass", "cpu"]),
        (state.Disabled.SUBCLASSES, ["top sees add over 1", "bottom sees add over 0", "cpu"]),
        (state.Disabled.ALL, ["cpu"]),
    ],
)
def test_modes_see_an_op_from_the_top_and_then_subclasses(dispatcher, seen, disabled, expected):
    class Wrapped(TensorSubclass):
        @classmethod
        def handle(cls, op, arguments):
            seen.append("subclass")
            return bind(op, {name: tensor(value.data, Key.CPU) for name, value in arguments.items()})

        def unwrapped(self):
            return tensor(self.data, Key.CPU)

    state.push_mode(Spy("bottom", seen))
    state.push_mode(Spy("top", seen))
    state.set_disabled(disabled)
    assert add(tensor(1, Key.CPU), tensor(2, Key.CPU, kind=Wrapped)).data == 3
    assert seen == expected
    assert state.mode_count() == 2


def test_a_mode_sees_a_composite_as_one_op(dispatcher, seen):
    state.push_mode(trace := Trace())
    assert triple(tensor(2, Key.CPU, Key.AutogradCPU)).data == 6
    assert seen == ["AutogradCPU", "cpu"] * 2
    [entry] = trace.report()
    assert (entry["op"], entry["dispatch"]) == ("triple", "DispatchKeySet(AutogradCPU, CPU)")
    assert entry["kernel"].startswith("composite")


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_the_stack_is_restored_after_a_failure(dispatcher, seen, failure):
    class Failing:
        def handle(self, op, arguments):
            state.push_mode("left behind")
            raise failure

    state.push_mode(Failing())
    state.push_mode(Spy("top", seen))
    before = state.snapshot()
    with pytest.raises(failure):
        triple(tensor(1, Key.CPU))
    assert state.snapshot() == before
