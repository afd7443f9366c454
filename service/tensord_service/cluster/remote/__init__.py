"""Run a whole program on one Dask worker. `router` and `submission` run on the API server, and `host` on the worker."""
