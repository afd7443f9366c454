"""Devices that installed packages add."""

from tensord_service.backends.plug_ins.loader import load

__all__ = ["load"]
