"""Check a program before it runs: its names, and every step by its rule."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tensord.spec.errors import InvalidArgumentError, TensordError, name_subject, show
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.program import Step
from tensord.spec.sizes import Shape, extent, within_limits
from tensord.spec.tensor import DependsOnData, Tensor, TensorType
from tensord_service.dispatch import budget

_STEP_COST = 16  # what a step costs, counted as elements


class Checker:
    """A step that reads a shape which depends on data waits, and is checked when `learn` has told the last of them."""

    def __init__(self, steps: Sequence[Step], inputs: Mapping[str, Tensor]) -> None:
        self.outs: list[Sequence[str]] = []  # the names of each step's results
        self.is_waiting = False  # whether some shape depends on data
        self.last_use = dict.fromkeys(inputs, -1)  # the last step that reads a name, or else the one that gives it
        self.last_grad = -1  # the last step that is a grad
        self._steps, self._types = steps, dict(inputs)
        self._waiting: defaultdict[str, list[int]] = defaultdict(list)
        self._unknown: dict[int, int] = {}  # how many operands a waiting step lacks
        self._last_shape: Shape = ()
        self._last_extent = 1
        self.work = self.input_bytes = self.result_bytes = 0  # with each size of 0 as 1, and each view in full
        for name, tensor in inputs.items():
            try:
                self._count(elements := extent(within_limits(tensor.shape)))
            except TensordError as error:
                raise error.having(input=name) from None
            self.input_bytes += elements * tensor.dtype.itemsize
        for position, step in enumerate(steps):
            try:
                if not isinstance(step.op.rule, Elementwise) or not self._add_plain(position, step):
                    self._add(position, step)
            except TensordError as error:
                raise name_subject(error, step.op.name).having(step=position) from None

    def require_known(self, field: str, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.last_use:
                raise InvalidArgumentError(f"{field} names {show(name)}, which is neither an input nor a result")

    def learn(self, name: str, tensor: Tensor) -> None:
        """Take note of a result, and check the steps that were waiting for it."""
        if name in self._types:
            return
        self._types[name] = TensorType(tensor.shape, tensor.dtype)
        self._count(extent(tensor.shape))
        learnt = [name]
        while learnt:
            for position in self._waiting.pop(learnt.pop(), ()):
                self._unknown[position] -= 1
                if not self._unknown[position]:
                    step = self._steps[position]
                    try:
                        self._check(step)
                    except TensordError as error:
                        raise name_subject(error, step.op.name).having(step=position) from None
                    learnt += [out for out in self.outs[position] if out in self._types]

    def _add_plain(self, position: int, step: Step) -> bool:
        """The short way for an elementwise step that gives a new name the shape of the last result."""
        types, last_use, args, out = self._types, self.last_use, step.args, step.out
        if out is None or len(out) != 1 or out[0] in last_use or position % 32 == 31:
            return False
        operands = []
        for name in step.op.tensors:
            operand = args[name]
            if type(operand) is str:
                if (kind := types.get(operand)) is None or kind.shape is not self._last_shape:
                    return False
                last_use[operand], operand = position, kind
            operands.append(operand)
        dtype = step.op.rule.dtypes(*operands)[1]  # type: ignore[attr-defined]
        types[out[0]], last_use[out[0]] = TensorType(self._last_shape, dtype), position
        self.outs.append(out)
        self.result_bytes += self._last_extent * dtype.itemsize
        self._count(_STEP_COST + self._last_extent)
        return True

    def _add(self, position: int, step: Step) -> None:
        last_use, unknown = self.last_use, 0
        if step.op.name == "grad":  # it may take many steps
            self.last_grad = position
        for name in step.op.operands(step.args, str):
            if name not in last_use:
                raise InvalidArgumentError(f"{show(name)} is neither an input nor an earlier result")
            last_use[name] = position
            if name not in self._types:
                self._waiting[name].append(position)
                self._unknown[position] = unknown = unknown + 1
        for name in step.out or ():
            if name in last_use:
                raise InvalidArgumentError(f"the name {show(name)} is taken; each result needs its own")
            last_use[name] = position
        self.outs.append((step.out or ()) if unknown else self._check(step))
        if step.out is None:
            last_use.update(dict.fromkeys(self.outs[-1], position))

    def _check(self, step: Step) -> Sequence[str]:
        op, types = step.op, self._types
        if op.is_composite or len(self.outs) % 32 == 31:
            budget.caller.get().check()
        results = op.rule(**op.replace(step.args, types.__getitem__, str))
        out = op.output_names(len(results)) if step.out is None else step.out
        if len(out) != len(results):
            own = ", ".join(op.output_names(len(results))[:8])
            raise InvalidArgumentError(f"out has {len(out)} names, but the op gives {len(results)} results: {own}")
        for name, result in zip(out, results, strict=True):
            if type(result) is DependsOnData:
                self.is_waiting = True
                continue
            types[name] = result
            if result.shape is not self._last_shape:  # steps in a row tend to share one
                self._last_shape, self._last_extent = result.shape, extent(within_limits(result.shape))
            self.result_bytes += self._last_extent * result.dtype.itemsize
            self._count(_STEP_COST + self._last_extent)
        return out

    def _count(self, elements: int) -> None:
        self.work += elements
