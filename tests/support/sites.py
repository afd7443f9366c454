"""Folders of installed packages."""

import os
import shutil
import tomllib


def on_path(folder):
    """Return the environment variables that put a folder first on Python's path."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def install(folder, package, source, **entries):
    """Write the files that pip would install for a plug-in package of one module."""
    (info := folder / f"{package}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    points = "".join(f"{name} = {package}:{attribute}\n" for name, attribute in entries.items())
    (info / "entry_points.txt").write_text(f"[tensord.devices]\n{points}")
    (folder / f"{package}.py").write_text(f"from tensord_service.plug_in import Device\n{source}\n")


def install_project(folder, project):
    """Write what `pip install --target folder project` would, without the seconds that building a wheel takes."""
    metadata = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    shutil.copytree(project, folder, ignore=shutil.ignore_patterns("pyproject.toml"), dirs_exist_ok=True)

    name, version = metadata["name"], metadata["version"]
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    points = "".join(f"{key} = {value}\n" for key, value in metadata["entry-points"]["tensord.devices"].items())
    (info / "entry_points.txt").write_text(f"[tensord.devices]\n{points}")
