"""Find the op that does not fit in the service's memory, when a request is refused as a whole.

Later ops depend on it, such as an optimizer's update. They could never run, so it has to fail as it would on a GPU.
"""

from collections.abc import Sequence

from tensord._lazy.batches import Batch
from tensord._lazy.graph import Value, with_dependencies
from tensord._lazy.session import Session
from tensord.spec.dtypes import Array
from tensord.spec.errors import OutOfMemoryError, QuotaError, TensordError, TooLargeError


def run_what_fits(session: Session, needed: Sequence[Value], read: Value | None) -> tuple[Array | None, list[Value]]:
    """Run like `Session.run`, and also run what an earlier request has left. An op that does not fit fails."""
    failure: TensordError | None = None
    resumed = session.deferred_results()
    while True:
        try:
            return session.run([*needed, *resumed], read)
        except TensordError as error:
            resumed += session.deferred_results()
            values = [value for value in (*needed, *resumed, read) if value is not None and value.node is not None]
            if not (_is_shortage(error) and values):
                raise

        if failure is None:
            failure = _run_until_failure(session, values)
        else:  # Eager PyTorch would not have reached these ops, and a search for each would take many requests.
            for node in with_dependencies([value.node for value in values]):
                node.error = node.error or failure


def _run_until_failure(session: Session, values: Sequence[Value]) -> TensordError | None:
    """Run the ops of these values in order, half of the rest at a time. Fail one that does not fit by itself."""
    while (batch := Batch(values, None)).pending_steps:
        first, *others = batch.pending_steps
        part = batch.first_half()[0] if others else values
        try:
            session.run(part)
        except TensordError as error:
            if not _is_shortage(error):
                raise
            if not others:
                first.fail(error)
                return first.error
            values = part
    return None


def _is_shortage(error: TensordError) -> bool:
    is_over_limit = isinstance(error, QuotaError | TooLargeError) and error.needed is not None
    return is_over_limit or isinstance(error, OutOfMemoryError)
