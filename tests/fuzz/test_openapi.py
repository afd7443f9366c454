"""schemathesis against a real service's OpenAPI document. It has a process of its own, since it patches Hypothesis."""

import json
import os
import random
import subprocess
import sys
from collections import Counter

import httpx
import pytest

from tensord.spec import wire
from tensord.spec.ops import OPS
from tests.support.callers import Caller
from tests.support.services import ROOT, TENSORD, running_service, wait_until_ready

SEED = os.environ.get("FUZZ_SEED", "7")
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
OP_ROUTES = [f"POST /v1/ops/{name}" for name in OPS]

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    keys = ["--keys-file", str(folder / "keys")]
    key = subprocess.check_output([*TENSORD, "keys", "add", "fuzzer", *keys], text=True).strip()
    with running_service(folder, *keys, "--memory-limit", "512MiB", "--max-step-work", "2") as served:
        wait_until_ready(served.url)
        served.key = key
        with Caller(served.url, key) as caller:
            saving = caller.get("/openapi.json").json()["paths"]["/v1/programs/{name}"]["put"]["requestBody"]
            caller.put("/v1/programs/saved beforehand", json=saving["content"][wire.JSON]["example"]).raise_for_status()
            caller.put("/v1/tensors/saved beforehand", json=[0.0]).raise_for_status()
        yield served
    failures = [line for line in served.log.read_text().splitlines() if "Traceback" in line]
    assert not failures, "\n".join(failures[:5])


@pytest.fixture(scope="module")
def other_routes(served):
    paths = httpx.get(f"{served.url}/openapi.json", trust_env=False).json()["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    return [route for route in routes if route not in OP_ROUTES]


def fuzz(served, folder, routes, phases, examples):
    """With valid and invalid requests. All its files go to `folder`."""
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{served.url}/openapi.json", "--mode", "all"]
    command += ["--header", f"Authorization: Bearer {served.key}", "--checks", CHECKS, "--max-redirects", "0"]
    command += ["--seed", SEED, "--phases", phases, "--max-examples", str(examples), "--request-timeout", "120"]
    command += ["--no-shrink", "--continue-on-failure", "--generation-database", "none"]
    command += ["--suppress-health-check", "all", *[f"--include-name={route}" for route in routes]]
    variables = {"PYTHONPATH": str(ROOT), "SCHEMATHESIS_HOOKS": "tests.fuzz.hooks", "PYTHONHASHSEED": "0"}
    variables |= {"FUZZ_URL": served.url, "FUZZ_SEED": SEED, "no_proxy": "*"}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False)
    log = folder / "replies.jsonl"
    replies = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    print(len(replies), "requests:", sorted(Counter(reply["status"] for reply in replies).items()))

    assert [reply for reply in replies if reply["status"] >= 500] == []
    assert [reply for reply in replies if reply["status"] >= 400 and not is_a_problem(reply)] == []
    assert done.returncode == 0, done.stdout + done.stderr
    # Refusals alone would show little.
    successes = [reply["operation"] for reply in replies if reply["status"] < 300]
    assert set(successes) == set(routes)
    assert len(successes) > len(replies) / 5


def is_a_problem(reply):
    if reply["request"].split()[1].split("/")[3].partition("?")[0] == "v2":
        return reply["media"] == wire.JSON and type(json.loads(reply["reply"])["error"]) is str
    return reply["media"] == wire.PROBLEM and json.loads(reply["reply"])["status"] == reply["status"]


def test_no_request_to_a_sample_of_the_ops_or_to_any_other_route_gets_a_5xx(served, other_routes, tmp_path):
    fuzz(served, tmp_path, [*other_routes, *random.Random(SEED).sample(OP_ROUTES, 12)], "examples,fuzzing", 25)


def test_no_request_to_any_op_gets_a_5xx(served, tmp_path):
    fuzz(served, tmp_path, OP_ROUTES, "examples,fuzzing", 15)


def test_no_boundary_value_or_sequence_of_requests_gets_a_5xx(served, other_routes, tmp_path):
    """All ops share their route's code, and the boundary values of each would take seconds."""
    fuzz(served, tmp_path, [*other_routes, "POST /v1/ops/cummin"], "examples,coverage,fuzzing,stateful", 50)
