"""Send the scan of `tensord run` to the service."""

from collections.abc import Mapping
from typing import Any

from tensord._client.service import Service
from tensord._display.progress import transfer_progress
from tensord.spec.dtypes import Array
from tensord.spec.tables import overflow
from tensord.spec.tables.overflow import TableResults
from tensord.spec.tables.table import Table


def scan_array(service: Service, op: str, x: Array, arguments: Mapping[str, Any]) -> dict[str, Array]:
    with transfer_progress() as progress:
        return service.request(op, {"x": x, **arguments}, progress=progress).outputs


def scan_table(service: Service, op: str, table: Table, arguments: Mapping[str, Any]) -> TableResults:
    """Scan a table, by group if it has groups. If its integers could overflow, scan it in both int64 and float64."""

    def scan(data: Array) -> dict[str, Array]:
        if table.groups is None:
            return scan_array(service, op, data, arguments)
        gathered, reset = table.groups.gather(data, arguments["reverse"])
        return table.groups.restore_order(scan_array(service, op, gathered, {**arguments, "reset": reset}))

    outputs = scan(table.data)
    if (second := overflow.second_run_input(table, op, arguments)) is None:
        return TableResults(outputs)
    return overflow.reconcile(table, op, arguments, outputs, scan(second))
