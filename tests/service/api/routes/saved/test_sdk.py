"""`service.programs`."""

import numpy as np
import pytest

import tensord as td

RANDOM = np.random.default_rng(0)
W, X = RANDOM.standard_normal((2, 3), np.float32), RANDOM.standard_normal((5, 3), np.float32)


def batch(**options):
    return td.placeholder("x", ("B", 3), td.float32, **options)


def test_a_traced_function_uses_named_weights_by_name_and_holds_the_rest(service):
    service.tensors["w"] = W
    w, resident = service.tensors["w"], td.asarray(W[:, 0]) * 3
    td.sync(resident)
    program = service.programs.save("m/1", lambda x: td.relu(x @ (2 * w).T + resident) / x.shape[0] + W[:, 1], batch())
    assert (program.tensors, program.outputs) == (["w"], {"out": {"dtype": "float32", "shape": ["B", 2]}})
    for weights, x in ((W, X), (-W, X[:2])):
        service.tensors["w"] = weights
        expected = np.maximum(x @ (2 * weights).T + 3 * W[:, 0], 0) / len(x) + W[:, 1]
        np.testing.assert_allclose(service.programs["m/1"](x), expected, 1e-6, strict=True)
    service.tensors["w"] = W[:1]
    with pytest.raises(td.InvalidArgumentError, match=r"'w' has changed .* had shape \(2, 3\), and now has \(1, 3\)"):
        program(X)


def test_a_call_names_the_tensor_that_has_changed_and_the_remedy_works(service):
    stored, changed = service.tensors, "^the tensor 's' has changed since the program was saved"
    stored["s"] = X
    fixed = service.programs.save("fixed", lambda: td.sum(stored["s"][-3:], axis=0))
    free = service.programs.save("free", lambda x: td.sum(x[-3:], axis=0), batch())
    np.testing.assert_allclose(fixed(), X[-3:].sum(axis=0), 1e-5)
    stored.append("s", W)
    with pytest.raises(td.InvalidArgumentError, match=f"{changed}.*save the program again, or pass .* symbolic"):
        fixed()
    np.testing.assert_allclose(free(stored["s"]), np.r_[X[-1:], W].sum(axis=0), 1e-5)

    stored["s"] = X.astype(np.float64)
    with pytest.raises(td.InvalidArgumentError, match=f"{changed}: it was float32, and is now float64"):
        fixed()
    del stored["s"]
    with pytest.raises(td.NotFoundError, match=r"^there is no stored tensor 's'"):
        fixed()


def test_what_was_computed_before_the_function_is_a_constant_though_it_was_never_read(service):
    service.tensors["w"] = [1.0]
    doubled = service.tensors["w"] * 2
    program = service.programs.save("m", lambda: doubled + 1)
    service.tensors["w"] = [5.0]
    assert (program.tensors, program().tolist()) == ([], [3])


def test_what_is_made_of_a_weight_follows_it_even_on_an_eager_connection(team, ann):
    with td.connect(team.url, api_key=team.keys["ann"], eager=True) as service:
        service.tensors["w"] = [1.0]
        program = service.programs.save("m", lambda: service.tensors["w"] * 2)
        service.tensors["w"] = [5.0]
        assert program().tolist() == [10]


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x, n: td.cummin(x, 0), ("values", "indices")),
        (lambda x, n: (x, x), ("out0", "out1")),
        (lambda x, n: {"same": x, "count": n + 1}, ("same", "count")),
    ],
)
def test_results_are_named_as_the_function_names_them(service, function, names):
    program = service.programs.save("m", function, batch(), td.placeholder("n", (), td.int32))
    found, expected = program(X, n=4), function(td.asarray(X), td.asarray(4, dtype=td.int32))
    assert (found._fields, list(program.inputs)) == (names, ["x", "n"])
    for result, wanted in zip(found, expected.values() if isinstance(expected, dict) else expected, strict=True):
        np.testing.assert_array_equal(result, wanted.numpy(), strict=True)


def test_a_call_may_choose_its_device_and_modes_and_take_a_resident_tensor(service):
    program = service.programs.save("m", lambda x: x + td.arange(3, dtype=td.float32) * [1, 2, 3], batch())
    expected = X + np.array([0, 2, 6], np.float32)
    for x in (X, X.tolist(), td.asarray(X * 2) / 2):
        reply = program.request({"x": x}, device="xla", modes=["trace"])
        np.testing.assert_array_equal(reply.outputs["out"], expected)
        assert {entry["dispatch"] for entry in reply.reports["trace"]} == {"DispatchKeySet(XLA)"}
    with td.mode("trace") as trace:
        program(X)
    assert "add" in [entry["op"] for entry in trace.report]


def test_a_gradient_and_missing_values_are_saved(service):
    slope = service.programs.save("slope", td.grad(lambda x: td.sum(x**2)), batch())
    np.testing.assert_allclose(slope(X), 2 * X)
    total = service.programs.save("total", lambda x: td.sum(x, axis=0), batch(masked=True))
    np.testing.assert_allclose(total(random_masked := np.ma.masked_less(X, -0.5)), random_masked.sum(0), 1e-6)


def test_it_is_a_mapping(service):
    first = service.programs.save("b", td.abs, batch())
    service.programs.save("a", td.abs, batch())
    assert (list(service.programs), "a" in service.programs, "" in service.programs) == (["a", "b"], True, False)
    with pytest.raises(td.PreconditionError):
        service.programs.save("b", td.sin, batch(), overwrite=False)
    assert service.programs.save("b", td.sin, batch(), if_match=first.etag).etag != first.etag
    np.testing.assert_allclose(first(X), np.sin(X), 1e-6)
    del service.programs["b"]
    assert (service.programs.get("b"), len(service.programs)) == (None, 1)
    with pytest.raises(KeyError, match="no saved program 'b'"):
        del service.programs["b"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: 3, "must give tensors, and its out is a int"),
        (lambda x: (), "returns no tensor"),
        (lambda x: {"x": x}, "x is the name of an input, and of an output"),
        (lambda x: {"7": x}, "cannot name an output"),
        (lambda x: x + td.placeholder("y", 3), "the placeholder y, which is not among its arguments"),
        (lambda x: x if x.sum() > 0 else -x, "has no values"),
        (lambda x: x.sum() + td.asarray(np.zeros(3 << 20)), "store them in service.tensors"),
    ],
)
def test_a_function_that_cannot_be_saved_says_why(service, function, words):
    with pytest.raises(td.TensordError, match=words):
        service.programs.save("m", function, batch())
    assert not service.programs


def test_a_wrong_call_says_why(service):
    program = service.programs.save("m", td.abs, td.placeholder("x", "N", td.int8))
    for call, words in [
        (lambda: program([1], [2]), "it takes x, each once"),
        (lambda: program([1], x=[2]), "it takes x, each once"),
        (lambda: program(y=[2]), "'x' is missing"),
        (lambda: program([1.5]), "x: it is float64, but the program's input is int8"),
        (lambda: program([300]), "does not fit int8"),
        (lambda: service.programs.save("m", td.abs, X), "must come from td.placeholder"),
    ]:
        with pytest.raises(td.InvalidArgumentError, match=words):
            call()
