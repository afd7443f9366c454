import io
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tensord._cli.commands import main
from tests.support.services import TENSORD


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """A function that runs the `tensord` command in this process, checks its exit status, and returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer sets its own

    def call(*words, status=0, input=b""):
        monkeypatch.setattr(sys, "argv", ["tensord", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input)))
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output

    return call


@pytest.fixture
def run(url, tmp_path, command):
    """A function that runs `tensord run` against the shared service.

    It starts a process only when it is given options for one, such as `input`, since that takes most of a second.
    """

    def call(*words, status=0, **options):
        words = "run", *map(str, words), "--url", url
        if not options:
            output = command(*words, status=status)
            return SimpleNamespace(stdout=output.out, stderr=output.err)

        process = subprocess.run([*TENSORD, *words], cwd=tmp_path, capture_output=True, text=True, **options)
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        return process

    return call
