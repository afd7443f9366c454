"""The Dask scheduler and workers, and the API server's link to them. In this package, a worker is a Dask worker."""
