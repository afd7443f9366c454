"""Lowerings of the connectionist temporal classification loss, by the forward-backward algorithm.

An alignment's states are the labels of a target, with a blank before, between and after them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import tensord as td
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import in_range
from tensord.torch._aten.table import Output, lowers


class _States(NamedTuple):
    """Each tensor has the dims (batch, states). `emissions` has the time before them."""

    labels: Tensor
    emissions: Tensor
    skips_blank: Tensor
    is_final: Tensor


def _check_lengths(
    log_probs: Tensor, targets: Tensor, inputs: Sequence[int], lengths: Sequence[int], blank: int
) -> None:
    if log_probs.ndim != 3 or targets.ndim not in (1, 2):
        raise InvalidArgumentError(
            f"log_probs needs 3 dims and targets 1 or 2, not {log_probs.ndim} and {targets.ndim}"
        )
    steps, batch, classes = log_probs.shape
    if not 0 <= blank < classes:
        raise InvalidArgumentError(f"blank is {blank}; use 0 to {classes - 1}")
    if len(inputs) != batch or not all(0 <= length <= steps for length in inputs):
        raise InvalidArgumentError(f"input_lengths needs {batch} numbers from 0 to {steps}")

    if targets.ndim == 1:
        fits = sum(lengths) == targets.size
    else:
        fits = targets.shape[0] == batch and max(lengths, default=0) <= targets.shape[1]
    if len(lengths) != batch or min(lengths, default=0) < 0 or not fits:
        raise InvalidArgumentError(f"target_lengths needs {batch} lengths that fit targets of shape {targets.shape}")


def _column(out: Output, numbers: Sequence[int]) -> Tensor:
    return td.asarray(np.array(numbers, np.int64)[:, None], device=out.device)


def _states(out: Output, log_probs: Tensor, targets: Tensor, lengths: Sequence[int], blank: int) -> _States:
    numbers = td.arange(2 * max(lengths, default=0) + 1, device=out.device)
    last = 2 * _column(out, lengths)
    is_label = (numbers % 2 == 1) & (numbers < last)

    row_lengths = lengths if targets.ndim == 1 else [targets.shape[1]] * len(lengths)
    starts = _column(out, [*itertools.accumulate(row_lengths, initial=0)][:-1])
    listed = td.pad(targets.reshape(targets.size).astype(td.int64), [(0, 1)], constant_values=blank)
    labels = in_range(listed[td.where(is_label, starts + numbers // 2, -1)], log_probs.shape[2])

    emissions = td.where(numbers <= last, td.take_along_axis(log_probs, labels[None]), -math.inf)
    skips_blank = is_label & (numbers > 1) & (labels != td.roll(labels, 2, axis=1))
    return _States(labels, emissions, skips_blank, (numbers == last) | (numbers == last - 1))


def _shifted(x: Tensor, count: int) -> Tensor:
    """Move each number to a later state, or for a negative `count` to an earlier one."""
    padded = td.pad(x, [(0, 0), (max(count, 0), max(-count, 0))], constant_values=-math.inf)
    return padded[:, : x.shape[1]] if count > 0 else padded[:, -count:]


def _log_of(out: Output, is_true: Tensor) -> Tensor:
    return td.log(out.cast(is_true))


@lowers("_ctc_loss")
def _ctc_loss(
    out: Output,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    blank: int = 0,
    zero_infinity: bool = False,
) -> list[Tensor]:
    """Return each sample's negative log-likelihood, and the log-probability of each state at each time."""
    _check_lengths(log_probs, targets, input_lengths, target_lengths, blank)
    states = _states(out, log_probs, targets, target_lengths, blank)
    is_first = td.arange(states.labels.shape[1], device=out.device) == 0

    alphas = [td.broadcast_to(_log_of(out, is_first), states.labels.shape)]
    for emission in td.unstack(states.emissions):
        alpha = alphas[-1]
        skipped = td.where(states.skips_blank, _shifted(alpha, 2), -math.inf)
        alphas.append(td.logaddexp(td.logaddexp(alpha, _shifted(alpha, 1)), skipped) + emission)

    history = td.stack(alphas, axis=1)
    final = td.take_along_axis(history, _column(out, input_lengths)[:, None], axis=1)[:, 0]
    return [-td.logsumexp(td.where(states.is_final, final, -math.inf), 1), history[:, 1:]]


@lowers("_ctc_loss_backward")
def _ctc_loss_backward(
    out: Output,
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Sequence[int],
    target_lengths: Sequence[int],
    losses: Tensor,
    alphas: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    """As in PyTorch, this is the gradient of the scores that `log_probs` is the `log_softmax` of."""
    states, lengths = _states(out, log_probs, targets, target_lengths, blank), _column(out, input_lengths)
    final, steps = _log_of(out, states.is_final), log_probs.shape[0]

    betas = [final]
    for step in reversed(range(1, steps)):
        beta = betas[-1] + states.emissions[step]
        skipped = _shifted(td.where(states.skips_blank, beta, -math.inf), -2)
        betas.append(td.where(lengths <= step, final, td.logaddexp(td.logaddexp(beta, _shifted(beta, -1)), skipped)))

    losses = losses[:, None]
    visits = td.exp(td.moveaxis(alphas, 0, 1) + td.stack(betas[::-1]) + losses)
    slopes = td.scatter_add(td.exp(log_probs), 2, td.broadcast_to(states.labels, visits.shape), -visits)
    slopes = td.where(losses == math.inf, 0 if zero_infinity else math.nan, slopes * grad[:, None])
    return td.where(td.arange(steps, device=out.device)[:, None, None] < lengths, slopes, 0)
