"""Devices that installed packages add."""

from tensord_service.backends.plug_ins.loading import load

__all__ = ["load"]
