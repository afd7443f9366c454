"""The associative scan that xla lowers the scans to, at each depth of its blocks."""

import pytest

from tensord_service.backends.xla.lowerings.associative import LONGEST_BLOCK
from tests.support.scans import around, check, sample


@pytest.mark.sampled(2)
@pytest.mark.parametrize("n", around(LONGEST_BLOCK, LONGEST_BLOCK**2))
def test_each_depth_of_blocks(n):
    check("xla", "cummin", sample("cummin", (n, 2), 0, seed=n), dim=0)
