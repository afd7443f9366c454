"""The resources that one request holds or waits for."""

from collections.abc import Mapping

from tensord_service.scheduler.resources import Resource

Needs = Mapping[Resource, int]


class Claim:
    """The resources that a request has been granted, and those that it has requested. It waits while they differ."""

    def __init__(self, tenant: str, arrival: int) -> None:
        self.tenant, self.arrival = tenant, arrival  # a newer claim has a higher number
        self.is_small = True
        self.has_pins = False  # whether its request keeps resident tensors from being freed
        self.granted: Needs = {}
        self.requested: Needs = {}

    def shortfall(self) -> list[tuple[Resource, int]]:
        """Return each resource that the claim needs more of, with the missing amount."""
        return [
            (resource, more)
            for resource, amount in self.requested.items()
            if (more := amount - self.granted.get(resource, 0)) > 0
        ]
