"""Send the scan of `tensord run` to the service."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tensord._client.service import Service
from tensord._display.progress import transfer_progress
from tensord.spec.dtypes import Array
from tensord.spec.tables import overflow
from tensord.spec.tables.overflow import TableResults

if TYPE_CHECKING:
    from tensord.spec.tables.table import Table


def scan_array(service: Service, op: str, x: Array, arguments: Mapping[str, Any]) -> dict[str, Array]:
    with transfer_progress() as progress:
        return service.request(op, {"x": x, **arguments}, progress=progress).outputs


def scan_table(service: Service, op: str, table: "Table", arguments: Mapping[str, Any]) -> TableResults:
    """Scan a table, by group if it has groups. If its integers could overflow, scan it in both int64 and float64."""
    if table.groups is not None:
        arguments = {**arguments, "by": table.groups.keys()}
    outputs = scan_array(service, op, table.data, arguments)
    if (second := overflow.second_run_input(table, op, arguments)) is None:
        return TableResults(outputs)
    return overflow.reconcile(table, op, arguments, outputs, scan_array(service, op, second, arguments))
