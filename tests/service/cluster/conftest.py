"""The tests here use the same scheduler and Dask workers as the tests of the cluster backend."""

from tests.service.backends.cluster.conftest import cluster, device, http, service, url  # noqa: F401
