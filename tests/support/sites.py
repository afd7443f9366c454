"""Folders of installed packages."""

import os


def on_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def install(folder, package, source, **entries):
    """What pip would leave of a package of one module."""
    (info := folder / f"{package}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
    points = "".join(f"{name} = {package}:{attribute}\n" for name, attribute in entries.items())
    (info / "entry_points.txt").write_text(f"[tensord.devices]\n{points}")
    (folder / f"{package}.py").write_text(f"from tensord_service.plug_in import Device\n{source}\n")
