"""Run atheris on the targets. `scripts/fuzz` says how."""

import hashlib
import os
import random
import resource
import shutil
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import psutil

from tests.fuzz import targets
from tests.support.services import ROOT

FOLDER = ROOT / "build" / "fuzz"
LIMITS = ["-timeout=10", "-rss_limit_mb=1024", "-max_len=6000"]
HEADROOM_BYTES = 1 << 30


def main(name="all", seconds="600"):
    if name not in ("all", *targets.NAMES):
        sys.exit(f"there is no target {name!r}; use all, or one of {', '.join(targets.NAMES)}")
    if not seconds.isdecimal():
        warnings.simplefilter("error")
        return targets.run(targets.load(name), Path(seconds).read_bytes())
    found = [path for each in (targets.NAMES if name == "all" else [name]) for path in _findings(each, seconds)]
    sys.exit("\n".join(["found:", *map(str, found)]) if found else 0)


def _findings(name, seconds):
    """libFuzzer ends the process that it runs in, so each target gets its own."""
    folder = FOLDER / name / "findings"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    code = f"from tests.fuzz.runner import fuzz; fuzz({name!r}, {seconds})"
    status = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode
    return sorted(folder.iterdir()) or [f"{name} ended with status {status}"] * bool(status)


def fuzz(name, seconds):
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import atheris

    with atheris.instrument_imports(include=["tensord", "tensord_service"]):
        target = targets.load(name)
    folder = FOLDER / name
    (folder / "corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)
        targets.run(target, seed)  # lazy imports would otherwise count as a slow input
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in target.WORDS if word)
    (folder / "dictionary").write_text("".join(f'"{word}"\n' for word in escaped))
    shortest = {}

    def one(data):
        """Go on past a failure, and keep the shortest input for each line that fails."""
        try:
            targets.run(target, data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            location = hashlib.sha256(f"{frame.filename}:{frame.lineno}".encode()).hexdigest()[:8]
            path = folder / "findings" / f"{type(error).__name__}-{location}"
            if path not in shortest:
                traceback.print_exc()
            if len(data) < shortest.get(path, sys.maxsize):
                shortest[path] = path.write_bytes(data)

    def mutate(data, max_size, seed):
        chance = random.Random(seed)
        mutant = target.mutate(data, chance) if chance.random() < 0.6 else None
        return atheris.Mutate(data, max_size) if mutant is None else mutant[:max_size]

    flags = [f"-max_total_time={seconds}", f"-dict={folder}/dictionary", f"-artifact_prefix={folder}/findings/"]
    flags += [*LIMITS, "-len_control=20", "-print_final_stats=1", str(folder / "corpus")]
    # -malloc_limit_mb needs a sanitizer. This turns a large allocation into a MemoryError, even if it is never touched.
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + HEADROOM_BYTES,) * 2)
    warnings.simplefilter("error")
    atheris.Setup([name, *flags], one, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
