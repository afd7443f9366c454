"""Run one op on the numbers of a CSV body."""

import dataclasses

from tensord.spec.program import Program
from tensord.spec.tables import overflow
from tensord.spec.tables.overflow import TableResults
from tensord.spec.tables.table import Table
from tensord_service.engine.context import RequestContext
from tensord_service.engine.transaction import Run

_EXTRA_COPIES = 3  # the second operand, the first result while the second is computed, and the two combined


def run_on_table(context: RequestContext, program: Program, table: Table, *, is_text: bool) -> tuple[Run, TableResults]:
    """Run the program, and a second time in another dtype if the table's integers could overflow."""
    [step] = program.steps
    operand = overflow.second_operand(table, step.op.name, step.args)  # A kernel may write over the table's numbers.
    if operand is not None:
        context.add_inputs(context.engine.host, _EXTRA_COPIES * operand.nbytes)

    run = Run(context, program, is_text=is_text)
    if operand is None:
        return run, TableResults(run.outcome.outputs)

    inputs = {**program.inputs, step.args[step.op.tensors[0]]: operand}
    second = Run(context, dataclasses.replace(program, inputs=inputs, modes=()), is_text=is_text)
    return run, overflow.reconcile(table, step.op.name, step.args, run.outcome.outputs, second.outcome.outputs)
