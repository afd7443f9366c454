"""The `cluster` device, whose tensors are split into chunks on Dask workers.

Ops add tasks to a Dask graph, which runs when a value is needed. The processes that run it, and the connection to them,
are in `tensord_service.cluster`. Dask is optional, so `backend` and `spool` must not import it.
"""

NAME = "cluster"
