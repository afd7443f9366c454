"""Dispatch keys and key sets."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord_service.dispatch.keys import DispatchKey as Key
from tensord_service.dispatch.keys import (
    DispatchKeySet,
    autograd_key,
    is_included_in_alias,
    runtime_key_set,
    runtime_keys,
)

BACKENDS = ["CPU", "CUDA", "XLA", "Cluster", "Meta", "PrivateUse1", "PrivateUse2", "PrivateUse3"]
SEVEN = [f"Autograd{name}" for name in ("CPU", "CUDA", "XLA", "PrivateUse1", "PrivateUse2", "PrivateUse3", "Other")]
RUNTIME = st.sampled_from([Key[name] for name in BACKENDS + SEVEN])


def test_the_keys_in_order_of_priority():
    assert [key.name for key in sorted(Key)] == ["Undefined", *BACKENDS, *SEVEN, "Autograd"]


@given(st.frozensets(RUNTIME), st.frozensets(RUNTIME), RUNTIME)
def test_a_key_set_behaves_as_pythons_set(a, b, key):
    ours, other = DispatchKeySet(*a), DispatchKeySet(*b)
    assert [set(ours | other), set(ours & other), set(ours - other)] == [a | b, a & b, a - b]
    assert [set(ours.add(key)), set(ours.remove(key))] == [a | {key}, a - {key}]
    assert set(ours.below(key)) == {k for k in a if k < key}
    assert [key in ours, len(ours), ours == other, bool(ours)] == [key in a, len(a), a == b, bool(a)]
    assert ours.highest() is max(a, default=Key.Undefined)
    assert list(ours) == sorted(a, reverse=True)
    assert {copy.deepcopy(ours): 1}[ours]


def test_a_key_set_prints_highest_first():
    assert repr(DispatchKeySet(Key.CPU, Key.AutogradCPU, Key.CPU)) == "DispatchKeySet(AutogradCPU, CPU)"
    assert str(DispatchKeySet()) == "DispatchKeySet()"


def test_a_key_set_is_immutable():
    with pytest.raises(AttributeError):
        DispatchKeySet()._bits = 1


def test_the_alias_resolves_to_its_seven_keys_and_no_set_holds_it():
    assert [key.name for key in runtime_keys(Key.Autograd)] == SEVEN
    assert {key.name for key in runtime_key_set(Key.Autograd)} == set(SEVEN)
    assert [key.name for key in Key if is_included_in_alias(key, Key.Autograd)] == SEVEN
    assert DispatchKeySet(Key.AutogradOther, Key.AutogradCPU, Key.Meta).below(Key.Autograd) == DispatchKeySet(Key.Meta)
    with pytest.raises(ValueError, match="alias"):
        DispatchKeySet(Key.Autograd)


@given(RUNTIME)
def test_any_other_key_resolves_to_itself(key):
    assert (runtime_keys(key), list(runtime_key_set(key))) == ((key,), [key])


def test_undefined_has_an_empty_set_and_is_in_no_alias():
    assert runtime_key_set(Key.Undefined) == DispatchKeySet()
    assert not any(is_included_in_alias(Key.Undefined, alias) for alias in Key)


def test_cluster_and_meta_share_autograd_other():
    found = [autograd_key(Key[name]).name for name in BACKENDS]
    assert found == [*SEVEN[:3], "AutogradOther", "AutogradOther", *SEVEN[3:6]]
