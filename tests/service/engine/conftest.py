import contextlib

import pytest

from tensord.spec.buffers import BufferPool
from tensord_service.backends import installed
from tensord_service.engine.runner import Runner


@pytest.fixture
def runner():
    with contextlib.closing(Runner(installed.backends(BufferPool(1 << 24), 2))) as made:
        yield made
