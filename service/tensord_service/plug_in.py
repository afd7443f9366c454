"""All that a package imports to add a device. Unlike the rest of the service, it stays as it is across releases."""

from tensord_service.backends.plug_ins.declaration import Device

__all__ = ["Device"]
