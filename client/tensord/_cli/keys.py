"""`tensord keys`, which adds, lists and revokes API keys in the service's keys file."""

from pathlib import Path
from typing import Annotated

import typer

from tensord import _launcher
from tensord._cli import display

app = typer.Typer(help="Create and revoke API keys. Changes apply at once.", no_args_is_help=True)
KeysFile = Annotated[Path, typer.Option(envvar="TENSORD_KEYS_FILE", help="The file that the service reads.")]


@app.command()
def add(
    tenant: Annotated[str, typer.Argument(help="The tenant that the key belongs to.")], keys_file: KeysFile
) -> None:
    """Create a key, and print it. Only its hash is stored, so it cannot be shown again."""
    print(_launcher.keys().add(keys_file.expanduser(), tenant))


@app.command("list")
def show(keys_file: KeysFile) -> None:
    """Print each key's id, its tenant, and when it was made."""
    for key in (keys := _launcher.keys().list_keys(keys_file.expanduser())):
        print(key.id, key.tenant, key.created, sep="\t")
    if not keys:
        display.say(f"{keys_file} has no keys")


@app.command()
def revoke(which: Annotated[str, typer.Argument(help="A key, its id, or a tenant.")], keys_file: KeysFile) -> None:
    """Revoke one key, or all of a tenant's keys. The tenant's stored data is not deleted."""
    for key in _launcher.keys().revoke(keys_file.expanduser(), which):
        display.say(f"revoked {key.id}, of {key.tenant}")
