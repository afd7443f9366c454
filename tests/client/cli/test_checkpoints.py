"""`tensord push` and `pull`, against the safetensors library."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import tensord as td
from tensord._cli import checkpoints
from tests.support.services import TENSORD, running_service

WEIGHTS = {
    "h.0/weight": torch.arange(600_000.0).reshape(3, 200_000),  # past the service's body limit
    "half": torch.linspace(-3, 3, 7).to(torch.bfloat16),
    "step": torch.tensor(2**62 + 1),
    "..": torch.tensor([True, False, True]),
    "empty": torch.zeros(0, 3, dtype=torch.float16),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("checkpoints"), "--max-body-size=2000000") as service:
        yield service
    assert "Traceback" not in service.log.read_text()


@pytest.fixture
def stored(served):
    with td.connect(served.url) as service:
        service.tensors.clear()
        yield service.tensors


@pytest.fixture
def cli(served, stored, tmp_path):
    def call(*words, status=0):
        done = subprocess.run([*TENSORD, *words, "--url", served.url], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (status, "", False), done.stderr
        return done.stderr

    return call


@pytest.fixture
def push_index(command, served, stored, tmp_path):
    """Pushes an index with this `weight_map`, beside two shards. One is a link out of the folder, as in a cache."""
    folder = tmp_path / "model"
    (folder / "parts").mkdir(parents=True)
    safetensors.numpy.save_file({"a": np.arange(3), "unlisted": np.ones(1)}, folder / "one", {"format": "pt"})
    safetensors.numpy.save_file({"b": np.eye(2)}, tmp_path / "outside")
    (folder / "parts/two").symlink_to(tmp_path / "outside")

    def push(weight_map, status):
        (folder / "index.json").write_text(json.dumps({"metadata": {"total_size": 56}, "weight_map": weight_map}))
        return command("push", "model/index.json", "--prefix=m/", "--url", served.url, status=status).err

    return push


def test_an_index_stores_the_tensors_that_it_lists(push_index, stored):
    assert "pushed 2 tensors" in push_index({"a": "one", "b": "parts/two"}, 0)
    assert list(stored) == ["m/__metadata__", "m/a", "m/b"]
    assert (stored.read("m/a").tolist(), stored.read("m/b").tolist()) == ([0, 1, 2], [[1, 0], [0, 1]])


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../outside", "inside the index's folder"),
        ("parts\\..\\..\\outside", "inside the index's folder"),
        ("{folder}/outside", "inside the index's folder"),
        ("C:outside", "inside the index's folder"),
        ("a\0b", "inside the index's folder"),
        ("three", "No such file"),
        ("one", "lacks the tensor 'b'"),
        ("pytorch_model-00001.bin", "pickle"),
        (3, "needs a weight_map"),
    ],
)
def test_an_index_with_a_bad_shard_stores_nothing(push_index, stored, tmp_path, shard, message):
    shard = shard.format(folder=tmp_path) if isinstance(shard, str) else shard
    assert message in " ".join(push_index({"a": "one", "b": shard}, 2 if shard == "three" else 1).split())
    assert not stored


def misaligned(data):
    """Older writers did not pad the header."""
    length = int.from_bytes(data[:8], "little")
    return (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :]


def file_of(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("change", "prefix"), [(bytes, ""), (misaligned, "models/gpt 2/")])
def test_a_checkpoint_survives_the_round_trip(cli, stored, tmp_path, change, prefix):
    metadata = {"format": "pt", "note": "é\n"}
    (tmp_path / "in").write_bytes(change(safetensors.torch.save(WEIGHTS, metadata)))
    assert cli("push", "in", *["--prefix", prefix] * bool(prefix)) == "tensord: pushed 5 tensors (2.4 MB)\n"
    assert set(stored) == {prefix + name for name in [*WEIGHTS, "__metadata__"]}
    stored.update({"models/other": [1]} if prefix else {})
    cli("pull", "out", "--prefix", prefix)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "out"), WEIGHTS, rtol=0, atol=0)
    with safetensors.safe_open(tmp_path / "out", "pt") as file:
        assert file.metadata() == metadata


def test_a_file_without_metadata_leaves_none_behind(served, stored, tmp_path):
    for metadata in ({"step": "1"}, None):
        safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "in", metadata)
        checkpoints.push(tmp_path / "in", url=served.url)
    checkpoints.pull(tmp_path / "out", url=served.url)
    with safetensors.safe_open(tmp_path / "out", "np") as file:
        assert (file.metadata(), list(stored)) == (None, ["w"])


def test_masks_and_complex128_survive_a_pull_and_a_push(served, stored, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_PIECE_BYTES", 64)
    random_masked = np.ma.masked_equal(np.arange(90, dtype=np.int16).reshape(2, 45) % 7, 3)
    arrays = {"gappy": random_masked, "gappy.mask": np.arange(3.0), "wave": np.arange(9) * (1 + 2j)}
    stored.update({f"a/{name}": array for name, array in arrays.items()})
    checkpoints.pull(tmp_path / "out", "a/", served.url)
    plain = safetensors.numpy.load_file(tmp_path / "out")
    assert (plain["gappy.mask_"].tolist(), plain["wave"][2].tolist()) == (random_masked.mask.tolist(), [2, 4])
    checkpoints.push(tmp_path / "out", "b/", served.url)
    found = {info.name[2:]: stored.read(info.name).tolist() for info in stored.list("b/")}
    assert found == {name: array.tolist() for name, array in arrays.items()}


GOOD = {"a": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}
NEXT = {"dtype": "U8", "shape": [1], "data_offsets": [1, 2]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not safetensors"),
        (file_of({**GOOD, "b": NEXT}, b"1"), "describes 2 bytes of data, but 1 follow"),
        (file_of({**GOOD, "b": {**NEXT, "dtype": "F8_E4M3"}}, b"12"), "tensor 'b': dtype 'F8_E4M3' is not supported"),
        (file_of({**GOOD, "~b": NEXT}, b"12"), "'~b' cannot name a stored tensor"),
        (file_of({**GOOD, "__metadata__": {"step": 1}}, b"1"), "must map names to strings"),
        (file_of({}), "it holds no tensor"),
        (None, "cannot read it: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_anything_is_sent(served, stored, tmp_path, data, message):
    if data is not None:
        (tmp_path / "in").write_bytes(data)
    with pytest.raises(td.TensordError, match=f"/in: .*{message}"):
        checkpoints.push(tmp_path / "in", url=served.url)
    assert list(stored) == []


def test_a_pull_that_fails_says_why_and_leaves_the_old_file(cli, stored, tmp_path):
    (tmp_path / "out").write_text("old")
    stored.update({"a/w": [1], "a/__metadata__": [1.5]})
    assert "no stored tensor whose name starts with 'b/'" in cli("pull", "out", "--prefix", "b/", status=1)
    assert "'a/__metadata__' should hold the file's metadata" in cli("pull", "out", "--prefix", "a/", status=1)
    assert "there is no folder" in cli("pull", "missing/out", status=2)
    assert "name a file" in cli("pull", ".", status=2)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


def test_a_pull_never_mixes_two_versions_of_a_tensor(served, stored, tmp_path, monkeypatch):
    def read_and_overwrite(self, name, *arguments, **options):
        piece = read(self, name, *arguments, **options)
        stored[name] = np.ones(100)
        return piece

    read, stored["w"] = td.StoredTensors.read, np.zeros(100)
    monkeypatch.setattr(checkpoints, "_PIECE_BYTES", 400)
    monkeypatch.setattr(td.StoredTensors, "read", read_and_overwrite)
    with pytest.raises(td.PreconditionError, match="'w' was changed"):
        checkpoints.pull(tmp_path / "out", url=served.url)
    assert list(tmp_path.iterdir()) == []


MEASURED = """
import re, sys
from tensord._cli.commands import main
try:
    main()
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("limit", ["1GiB", "64MiB"])
@pytest.mark.full
def test_one_huge_tensor_moves_in_bounded_memory_under_a_progress_bar(tmp_path, limit):
    def on_a_terminal(*words):
        ours, theirs = pty.openpty()
        command, shown = [sys.executable, "-c", MEASURED, *words, "--url", served.url], b""
        options = {"cwd": tmp_path, "env": {**os.environ, "TERM": "xterm"}, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, stderr=theirs, **options) as child:
            os.close(theirs)
            with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
                while chunk := terminal.read(1 << 16):
                    shown += chunk
            kilobytes = int(child.stdout.read())
        assert (child.returncode, b"256.0/256.0 MB" in shown) == (0, True), shown[-500:]
        return kilobytes * 1024

    x = np.arange(64_000_000, dtype=np.int32).reshape(1, -1)
    (tmp_path / "in").write_bytes(misaligned(safetensors.numpy.save({"x": x})))
    with running_service(tmp_path, f"--max-body-size={limit}") as served:
        assert max(on_a_terminal("push", "in"), on_a_terminal("pull", "out")) < x.nbytes * 0.6
    assert np.array_equal(safetensors.numpy.load_file(tmp_path / "out")["x"], x)


@pytest.mark.full
def test_the_key_comes_from_the_environment(tmp_path):
    def tensord(*words, key=""):
        env = {**os.environ, "TENSORD_API_KEY": key}
        return subprocess.run([*TENSORD, *words], cwd=tmp_path, env=env, capture_output=True, text=True)

    ours, theirs = [tensord("keys", "add", name, "--keys-file", "keys").stdout.strip() for name in ("ours", "theirs")]
    safetensors.numpy.save_file({"w": np.ones(1_000_000)}, tmp_path / "in")
    with running_service(tmp_path, f"--keys-file={tmp_path / 'keys'}") as served:
        refused = tensord("push", "in", "--url", served.url)
        assert (refused.returncode, "key" in refused.stderr) == (1, True)
        assert tensord("push", "in", "--url", served.url, key=ours).returncode == 0
        assert "no stored tensor at all" in tensord("pull", "out", "--url", served.url, key=theirs).stderr
        assert tensord("pull", "out", "--url", served.url, key=ours).returncode == 0
