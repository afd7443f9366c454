"""The resources that one request holds or waits for."""

from collections.abc import Mapping

from tensord_service.scheduler.resources import Resource

Needs = Mapping[Resource, int]


class Claim:
    def __init__(self, tenant: str, age: int) -> None:
        self.tenant, self.age, self.is_small = tenant, age, True
        self.has_pins = False  # whether its request keeps resident tensors from being freed
        self.granted: Needs = {}
        self.requested: Needs = {}

    def shortfall(self) -> list[tuple[Resource, int]]:
        return [(own, more) for own, need in self.requested.items() if (more := need - self.granted.get(own, 0)) > 0]
