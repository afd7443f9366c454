"""What the deployment's files say: the compose files as Compose resolves them, the Dockerfile, and the manual."""

import functools
import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field

from tests.deploy.tools import find, output, tool, works
from tests.support.services import ROOT

CLUSTER = {"TENSORD_SCHEDULER": "scheduler:8786"}


@functools.cache
def _compose():
    has_plug_in = not find("docker-compose") and works("docker", "compose", "version")
    return ("docker", "compose") if has_plug_in else (tool("docker-compose"),)


def resolved(folder, *profiles, settings=None, **variables):
    """From a copy in `folder`, so that a developer's own `.env` and `settings.env` have no say."""
    theirs = shutil.ignore_patterns("*.env", "tls", "*.override.*")
    copy = shutil.copytree(ROOT / "deploy", folder / "deploy", ignore=theirs, dirs_exist_ok=True)
    for file, lines in {
        ".env": {"COMPOSE_PROFILES": ",".join(profiles), **variables},
        "settings.env": settings,
    }.items():
        if lines:
            (copy / file).write_text("".join(f"{name}={value}\n" for name, value in lines.items()))
    env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    # It writes a dollar sign as two, so that its output is a compose file again.
    return json.loads(output(*_compose(), "config", "--format=json", cwd=copy, env=env).replace("$$", "$"))


@dataclass
class Image:
    environment: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # of the checkout, by their path in the image
    entrypoint: tuple = ()
    command: tuple = ()
    health_check: tuple = ()
    user: str = "0:0"


def image(target):
    stages = {}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        match line.split():
            case ["FROM", base, "AS", name]:
                parent = stages.get(base, Image())
                stage = stages[name] = Image(**vars(parent))
            case ["ENV", *pairs]:
                stage.environment = stage.environment | dict(pair.split("=", 1) for pair in pairs)
            case ["COPY", source, destination] if (ROOT / source).is_file():
                stage.files = stage.files | {destination + (ROOT / source).name: ROOT / source}
            case ["USER", user]:
                stage.user = user
            case ["CMD", *_]:
                stage.command = json.loads(line.partition("CMD")[2])
            case ["HEALTHCHECK", *_]:
                stage.health_check = json.loads(line.partition("CMD")[2])
    return stages[target]


def first_key_command():
    """The README's, as the service that it names and the command to run there."""
    [words] = re.findall(r"^docker compose .* exec (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    service, *command = shlex.split(words, comments=True)
    return service, command


def other_machine():
    """The manual's recipe: the first machine's `.env`, and the command for the second."""
    page = (ROOT / "docs/operating/deployment.md").read_text()
    [variables] = re.findall(r"^COMPOSE_FILE=[^`]*", page, re.MULTILINE)
    [command] = re.findall(r"^tensord worker .*", page, re.MULTILINE)
    return dict(line.split("=") for line in variables.split()), shlex.split(command)
