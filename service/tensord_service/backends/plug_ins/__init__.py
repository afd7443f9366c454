"""Devices that installed packages add."""

from tensord_service.backends import Backend


def load() -> list[Backend]:
    return []
