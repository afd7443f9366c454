"""The public API for a package that adds a device. Unlike the rest of the service, it is stable across releases."""

from tensord_service.backends.plug_ins.declaration import Device

__all__ = ["Device"]
