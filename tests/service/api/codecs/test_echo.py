"""`echo=true`: a table's own numbers and dates, beside the result."""

import pytest

CSV = {"content-type": "text/csv"}


@pytest.mark.parametrize("op", ["cummin", "negative"])
def test_the_input_comes_back_as_it_was_read(http, op):
    table = "Tag;Preis\n03.03.2024;1.250,5\n02.03.2024;980\n01.03.2024;1.100\n"
    reply = http.post(f"/v1/ops/{op}?echo=true", content=table, headers=CSV).json()
    assert reply["outputs"]["input"] == {"dtype": "float64", "shape": [3, 1], "data": [[1250.5], [980], [1100]]}
    cells = ["03.03.2024", "02.03.2024", "01.03.2024"]
    assert reply["table"]["dates"] == {"column": "Tag", "newest_first": True, "cells": cells}


def test_the_input_keeps_its_missing_values_and_a_table_may_have_no_dates(http):
    reply = http.post("/v1/ops/cumsum?echo=true", content="a,b\n1,NA\n3,4\n", headers=CSV).json()
    assert reply["outputs"]["input"]["mask"] == [[False, True], [False, False]]
    assert reply["table"]["dates"] is None


@pytest.mark.parametrize(
    ("echo", "accept", "status"), [("yes", "*/*", 422), ("true", "text/csv", 406), ("false", "text/csv", 200)]
)
def test_an_echo_is_true_or_false_and_needs_a_format_that_holds_it(http, echo, accept, status):
    reply = http.post(f"/v1/ops/cumsum?echo={echo}", content="a\n1\n", headers={**CSV, "accept": accept})
    assert reply.status_code == status
