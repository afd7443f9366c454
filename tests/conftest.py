import json
import os
import zlib
from collections import defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tests.support.sampling import mark_unsampled_cases
from tests.support.services import running_service

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it as it is imported

_SEEDED = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("sample", max_examples=100, **_SEEDED)
settings.register_profile("full", max_examples=2000, **_SEEDED)


def pytest_configure(config):
    settings.load_profile(config.getoption("--hypothesis-profile") or "sample")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    mark_unsampled_cases(items)
    cases = defaultdict(list)
    for item in items:
        if item.originalname in getattr(item.module, "SAMPLED", {}) and not item.get_closest_marker("full"):
            cases[item.module, item.originalname].append(item)
    for (module, name), found in cases.items():
        for item in sorted(found, key=lambda item: zlib.crc32(item.name.encode()))[module.SAMPLED[name] :]:
            item.add_marker(pytest.mark.full)


@pytest.fixture(scope="session", autouse=True)
def clean_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in (
            "TENSORD_URL",
            "TENSORD_DEVICE",
            "TENSORD_API_KEY",
            "TENSORD_EAGER",
            "http_proxy",
            "https_proxy",
            "all_proxy",
            "no_proxy",
        ):
            patch.delenv(name, raising=False)
            patch.delenv(name.upper(), raising=False)
        yield


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    """A real `tensord serve`, shared by the tests. None of them may make it log a failure."""
    with running_service(tmp_path_factory.mktemp("service")) as served:
        yield served.url
    assert "Traceback" not in served.log.read_text(), served.log.read_text()


@pytest.fixture(scope="session")
def http(url):
    import httpx

    with httpx.Client(base_url=url, timeout=120) as client:
        yield client


@pytest.fixture(scope="session")
def service(url):
    import tensord as td

    with td.connect(url) as connection:
        yield connection


@pytest.fixture
def programs(monkeypatch):
    """Each program that the SDK sends, as the fields of its JSON and its sizes. They are really sent.

    `steps` is filled in even where they went as a template, and `sent_as` is the field that carried them.
    """
    from tensord._http.connections import Connection
    from tensord.spec.program import template_id
    from tensord.spec.wire import SAFETENSORS, safetensors

    sent, send, templates = [], Connection.send, {}

    def noting(text):  # the service may know a template from an earlier test
        templates[template_id(text)] = text
        return template_id(text)

    def recording(self, request, progress=None):
        if (request.target.partition("?")[0], request.media) == ("/v1/run", SAFETENSORS):
            body = b"".join(request.body.chunks)
            uploads, program = safetensors.decode(memoryview(body))
            program["sent_as"] = next(name for name in ("steps", "template", "template_id") if name in program)
            if program["sent_as"] != "steps":
                program["steps"] = json.loads(program.get("template") or templates[program["template_id"]])
            sent.append(SimpleNamespace(**program, size=len(body), uploaded=sum(a.nbytes for a in uploads.values())))
            request = request._replace(body=request.body._replace(chunks=[body]))
        return send(self, request, progress)

    monkeypatch.setattr("tensord._lazy.steps.template_id", noting)
    monkeypatch.setattr(Connection, "send", recording)
    return sent
