from itertools import product

import numpy as np
import pandas as pd
import pytest

from confssl.core.column_relations import (
    find_column_relations,
    find_conditional_options,
    find_unconfirmed_formula,
    to_column_arrays,
)


@pytest.fixture
def grid():
    return pd.DataFrame(product([1, 2, 3, 5, 8], [7, 11, 13, 17], ["lz4", "zstd", None]), columns=["a", "b", "codec"])


def test_independent_columns_have_no_relations(grid):
    relations = find_column_relations(grid)
    assert not relations.tied_switches and not relations.derived


@pytest.mark.parametrize(("formula", "kind"), [("3 * a + b + 1", "sum"), ("a * b ** 2", "product")])
def test_derived_column_is_found_unless_declared_independent(grid, formula, kind):
    table = grid.assign(result=grid.eval(formula))
    [column] = find_column_relations(table).derived
    assert (column.name, column.kind, column.sources) == ("result", kind, ["a", "b"])
    assert column(to_column_arrays(grid)).tolist() == table["result"].tolist()
    assert not find_column_relations(table, independent=["a", "b", "result"]).derived


def test_one_hot_group_is_tied(grid):
    table = pd.get_dummies(grid.fillna("none"), columns=["codec"], prefix="", prefix_sep="", dtype=float)
    assert find_column_relations(table).tied_switches == [["lz4", "none", "zstd"]]


def test_conditional_option_is_found_with_its_source(grid):
    table = grid.assign(b=grid["b"].where(grid["codec"] == "zstd"))
    [rule] = find_conditional_options(to_column_arrays(table), ["b"])
    assert (rule.sources, rule.lookup) == (["codec"], {"lz4": 1, "zstd": 0, "": 1})


@pytest.mark.parametrize("formula", ["4 * a", "a * b", "a + b"])
def test_formula_in_short_table_is_unconfirmed(formula):
    table = pd.DataFrame({"a": [1, 2, 3, 5, 8, 9], "b": [4, 1, 7, 2, 3, 6]})
    table["result"] = table.eval(formula)
    assert find_unconfirmed_formula(table, ["result"])[:2] == ("result", formula)
    assert find_unconfirmed_formula(table[:3], ["result"]) is None
    assert find_unconfirmed_formula(table.assign(result=np.sqrt(table["a"] + 1)), ["result"]) is None
