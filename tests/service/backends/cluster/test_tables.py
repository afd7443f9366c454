"""CSV tables whose op runs on a cluster."""

import httpx
import pytest

from tests.client.tables.test_csv import assert_long_columns


@pytest.mark.full
@pytest.mark.parametrize("device", ["cluster", "cpu"])
def test_a_column_that_overflows_across_chunks_or_on_a_worker_becomes_float64(url, device):
    with httpx.Client(base_url=url, timeout=120) as http:
        assert_long_columns(http, device)
