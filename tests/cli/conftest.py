import subprocess

import pytest

from tests.serving import TENSORD


@pytest.fixture
def run(url, tmp_path):
    def call(*words, status=0, **options):
        done = subprocess.run(
            [*TENSORD, "run", *map(str, words), "--url", url], cwd=tmp_path, capture_output=True, text=True, **options
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return call
