"""Lowerings of the LSTM and GRU cells. PyTorch computes the matrix products, and loops over the sequence."""

from typing import Any

import tensord as td
from tensord.spec.tensor import Tensor
from tensord.torch._aten.table import Output, lowers


def _split(gates: Tensor, count: int) -> list[Tensor]:
    width = gates.shape[1] // count
    return [gates[:, part * width : (part + 1) * width] for part in range(count)]


def _with_bias(out: Output, gates: Tensor, bias: Tensor | None) -> Any:
    return out.widened.cast(gates) if bias is None else out.widened.cast(gates) + bias


@lowers("_thnn_fused_lstm_cell")
def _lstm_cell(
    out: Output,
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Any = None,
    hidden_bias: Any = None,
) -> list[Tensor]:
    """Return the hidden state, the cell state, and the activated gates for the backward pass."""
    gates = _split(_with_bias(out, input_gates, input_bias) + _with_bias(out, hidden_gates, hidden_bias), 4)
    activations = td.sigmoid, td.sigmoid, td.tanh, td.sigmoid
    gates = [activation(gate) for activation, gate in zip(activations, gates, strict=True)]

    input_gate, forget_gate, candidate, output_gate = gates
    cell = forget_gate * cell + input_gate * candidate
    return [out.cast(x) for x in (output_gate * td.tanh(cell), cell, td.concat(gates, axis=1))]


@lowers("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    out: Output, hidden_grad: Any, cell_grad: Any, old_cell: Tensor, cell: Tensor, workspace: Tensor, has_bias: bool
) -> list[Tensor | None]:
    """Return the gradients of the gates, of the old cell state and of the bias."""
    if hidden_grad is None and cell_grad is None:
        return [None] * 3
    input_gate, forget_gate, candidate, output_gate = _split(out.widened.cast(workspace), 4)
    squashed = td.tanh(out.widened.cast(cell))
    hidden_grad, cell_grad = (0.0 if grad is None else grad for grad in (hidden_grad, cell_grad))
    cell_grad = hidden_grad * output_gate * (1 - squashed * squashed) + cell_grad

    gate_grads = [
        cell_grad * candidate * input_gate * (1 - input_gate),
        cell_grad * old_cell * forget_gate * (1 - forget_gate),
        cell_grad * input_gate * (1 - candidate * candidate),
        hidden_grad * squashed * output_gate * (1 - output_gate),
    ]
    gates_grad = out.cast(td.concat(gate_grads, axis=1))
    return [gates_grad, out.cast(cell_grad * forget_gate), td.sum(gates_grad, axis=0) if has_bias else None]


@lowers("_thnn_fused_gru_cell")
def _gru_cell(
    out: Output,
    input_gates: Tensor,
    hidden_gates: Tensor,
    state: Tensor,
    input_bias: Any = None,
    hidden_bias: Any = None,
) -> list[Tensor]:
    """Return the hidden state, and what the backward pass needs."""
    input_reset, input_update, input_candidate = _split(_with_bias(out, input_gates, input_bias), 3)
    hidden_reset, hidden_update, hidden_candidate = _split(_with_bias(out, hidden_gates, hidden_bias), 3)
    reset, update = td.sigmoid(input_reset + hidden_reset), td.sigmoid(input_update + hidden_update)
    candidate = td.tanh(input_candidate + reset * hidden_candidate)
    workspace = td.concat([reset, update, candidate, state, hidden_candidate], axis=1)
    return [out.cast(candidate + update * (state - candidate)), out.cast(workspace)]


@lowers("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(out: Output, grad: Tensor, workspace: Tensor, has_bias: bool) -> list[Tensor | None]:
    """Return the gradients of the input's gates, of the hidden state's gates, of that state and of the two biases."""
    reset, update, candidate, state, hidden_candidate = _split(out.widened.cast(workspace), 5)
    update_grad = grad * (state - candidate) * update * (1 - update)
    candidate_grad = grad * (1 - update) * (1 - candidate * candidate)
    reset_grad = candidate_grad * hidden_candidate * reset * (1 - reset)

    gate_grads = [
        out.cast(td.concat([reset_grad, update_grad, last], axis=1))
        for last in (candidate_grad, candidate_grad * reset)
    ]
    return [*gate_grads, out.cast(grad * update), *[td.sum(x, axis=0) if has_bias else None for x in gate_grads]]
