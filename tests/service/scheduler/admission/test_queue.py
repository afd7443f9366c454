"""The queue by itself, under any order of events."""

from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from tensord.spec.errors import BusyError
from tensord_service.scheduler.admission.queue import AdmissionQueue
from tensord_service.scheduler.resources import Memory, Resource

GiB = 1 << 30
NOTHING_HELD = SimpleNamespace(evictable=lambda *_: 0, evict=lambda *_: None, trim=lambda *_: None)
GROWTHS = st.lists(st.integers(1, 6), min_size=1, max_size=3).map(sorted)


@given(st.lists(st.tuples(st.sampled_from("abc"), GROWTHS), max_size=12), st.integers(0, 12), st.randoms())
def test_no_limit_is_ever_passed_and_every_claim_ends(requests, max_queue, chance):
    """Each request holds its memory while it asks for more, which is how deadlocks come about."""
    queue, memory, slots = (
        AdmissionQueue(max_queue),
        Memory("cpu", 8 * GiB, 6 * GiB, NOTHING_HELD),
        Resource("", 3, 2),
    )
    open_ = {queue.new_claim(tenant): [list(sizes), None] for tenant, sizes in requests}
    finished = 0
    while open_:
        able = [claim for claim, (_, grant) in open_.items() if grant is None or grant.done()]
        assert able, "all wait for each other"
        sizes, grant = open_[claim := chance.choice(able)]
        if sizes and not (grant and grant.exception()):
            open_[claim][1] = queue.request(claim, {memory: sizes.pop(0) * GiB, slots: 1}, is_small=False)
        else:
            assert not grant or isinstance(grant.exception(), BusyError | None)
            finished += not (grant and grant.exception())
            queue.release(claim)
            del open_[claim]
        for resource in (memory, slots):
            held = {
                tenant: sum(other.granted.get(resource, 0) for other in open_ if other.tenant == tenant)
                for tenant in "abc"
            }
            assert sum(held.values()) == resource.claimed <= resource.limit
            assert max(held.values()) <= resource.quota
        assert queue.counts[1] <= max_queue
    assert queue.counts == (0, 0)
    assert finished or not requests or max_queue < len(requests)


def test_claims_that_wait_for_each_other_are_parted_while_an_unrelated_one_runs():
    queue, memory = AdmissionQueue(9), Memory("cpu", 10 * GiB, 10 * GiB, NOTHING_HELD)
    slow, older, younger = claims = [queue.new_claim(tenant) for tenant in "abc"]
    for claim, size in zip(claims, (1, 3 * GiB, 3 * GiB), strict=True):
        queue.request(claim, {memory: size}, is_small=False)
    first, second = (queue.request(claim, {memory: 8 * GiB}, is_small=False) for claim in (older, younger))
    assert isinstance(second.exception(0), BusyError)
    queue.release(younger)
    assert (first.result(0), slow.granted) == (None, {memory: 1})


def test_a_claim_may_overtake_one_that_waits_for_what_it_holds():
    queue, memory = AdmissionQueue(9), Memory("cpu", 10 * GiB, 10 * GiB, NOTHING_HELD)
    slow, head, holder, new = (queue.new_claim(tenant) for tenant in "abcd")
    for claim, size in ((slow, 2), (holder, 3), (head, 8), (new, 1), (holder, 9)):
        grant = queue.request(claim, {memory: size * GiB}, is_small=False)
    queue.release(slow)
    assert (grant.result(0), head.granted, new.granted) == (None, {}, {})


def test_tenants_are_served_round_robin_and_a_large_claim_is_not_overtaken():
    queue, memory = AdmissionQueue(99), Resource("", 10, 10)
    asked = [("a", 6), *[("a", 6)] * 3, ("b", 10), ("b", 6), ("c", 3)]
    claims = [queue.new_claim(tenant) for tenant, _ in asked]
    for claim, (_, size) in zip(claims, asked, strict=True):
        queue.request(claim, {memory: size}, is_small=False)
    order = []
    while running := [claim for claim in claims if claim.granted]:
        order.append("".join(claim.tenant for claim in running))
        for claim in running:
            queue.release(claim)
    assert order == ["a", "b", "ac", "b", "a", "a"]
