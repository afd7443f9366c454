import io
import subprocess
import sys

import pytest

from tensord._cli.commands import main
from tests.support.services import TENSORD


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


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """The command in this process, which saves starting one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer sets its own

    def call(*words, status=0, input=b""):
        monkeypatch.setattr(sys, "argv", ["tensord", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input)))
        with pytest.raises(SystemExit) as ended:
            main()
        done = capsys.readouterr()
        assert ended.value.code == status, done.err
        return done

    return call
