import io

import numpy as np
import pandas as pd
import pytest

from confssl import InputError, read_table
from confssl.config.dataset import DatasetConfig
from confssl.core.files import format_csv
from confssl.data.loading import load_dataset
from tests.helpers import compute_frame

TABLE = pd.DataFrame(
    {
        "cores": np.arange(1.0, 13),
        "codec": ["None", "café", "NA", "l z"] * 3,
        "ratio": [0.5, 1.25, np.nan, 1234.5] * 3,
        "run time": np.arange(12) * 1000.25 + 3,
    }
)
CLEAN = TABLE.to_csv(index=False)
GERMAN = TABLE.to_csv(index=False, sep=";", decimal=",")


def make_workbook():
    content = io.BytesIO()
    with pd.ExcelWriter(content) as book:
        pd.DataFrame([["Notes"]]).to_excel(book, sheet_name="About")
        TABLE.to_excel(book, index=False, startrow=2, startcol=1)
    return content.getvalue()


VARIANTS = {
    "tabs.tsv": TABLE.to_csv(index=False, sep="\t"),
    "pipes.txt": TABLE.to_csv(index=False, sep="|"),
    "semicolons.csv": TABLE.to_csv(index=False, sep=";"),
    "decimal commas.csv": GERMAN,
    "quoted decimal commas.csv": TABLE.to_csv(index=False, decimal=","),
    "thousands.csv": GERMAN.replace("1234,5", "1.234,5"),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf-16.csv": CLEAN.encode("utf-16"),
    "windows-1252.csv": GERMAN.encode("cp1252"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "quoted.csv": TABLE.to_csv(index=False, quoting=1),
    "padded.csv": CLEAN.replace(",", " ,  "),
    "blank rows.csv": CLEAN.replace("\n", "\n\n,,,\n"),
    "trailing separators.csv": CLEAN.replace("\n", ",,\n"),
    "title.csv": "Results, of March; by run time\nTarget:,run time\n\n" + CLEAN,
    "excel hint.csv": "sep=;\n" + GERMAN,
    "letter case.csv": TABLE.rename(columns=str.upper).to_csv(index=False),
    "row index.csv": TABLE.to_csv(),
    "joined.csv": TABLE[:5].to_csv(index=False) + TABLE[5:].to_csv(index=False),
    "missing words.csv": TABLE.to_csv(index=False, na_rep="#N/A"),
    "comments.csv": CLEAN.replace("\n3.0,", "\n# rerun\n# twice,,,\n3.0,"),
    "padding before quotes.csv": TABLE.to_csv(index=False, quoting=1).replace('","', '", "'),
    "rule.csv": CLEAN.replace("\n", "\n---,-,,---\n", 1),
    "book.xlsx": make_workbook(),
    "table.parquet": TABLE.to_parquet(),
}


def load_content(directory, name, content, **keys):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset("table", str(directory / name), DatasetConfig(path=name, target="run time", **keys))


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_matches_clean_table(tmp_path, name):
    rows = load_content(tmp_path, name, VARIANTS[name])
    assert rows.target.tolist() == TABLE["run time"].tolist()
    actual = rows.configurations.rename(columns=str.lower)
    pd.testing.assert_frame_equal(actual, TABLE.drop(columns="run time"), check_dtype=False)


@pytest.mark.parametrize("name", ["tabs.tsv", "decimal commas.csv", "title.csv", "excel hint.csv"])
def test_header_is_found_without_target(tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name].encode())
    pd.testing.assert_frame_equal(compute_frame(read_table(tmp_path / name)), TABLE, check_dtype=False)


def test_ambiguous_decimal_mark_is_rejected_unless_declared(tmp_path):
    text = "n;run time\n" + "".join(f"{n};{n},250\n" for n in range(1, 13))
    with pytest.raises(InputError, match=r"line 2: '1,250'.*thousands separator"):
        load_content(tmp_path, "t.csv", text)
    assert load_content(tmp_path, "t.csv", text, decimal=",").target[0] == 1.25
    assert load_content(tmp_path, "t.csv", text, decimal=".").target[0] == 1250


def test_word_among_numbers_is_rejected_unless_declared_category(tmp_path):
    text = CLEAN.replace("\n7.0,", "\nauto,")
    with pytest.raises(InputError, match=r"line 8: column 'cores' holds numbers, but here it has 'auto'"):
        load_content(tmp_path, "t.csv", text)
    assert "auto" in set(
        load_content(tmp_path, "t.csv", text, variables={"CORES": {"shape": "category"}}).configurations["CORES"]
    )


def test_escaped_formulas_round_trip(tmp_path):
    table = TABLE.assign(codec=["-O2", "=1+1", "@all", "'tis"] * 3).rename(columns={"ratio": "-j"})
    text = format_csv(table.assign(offset="-1.5"))
    assert text.splitlines()[:2] == ["cores,codec,'-j,run time,offset", "1,'-O2,0.5,3,-1.5"]
    actual = load_content(
        tmp_path, "t.csv", text, drop=["offset"], variables={"-j": {"shape": "rising"}}
    ).configurations
    pd.testing.assert_frame_equal(actual, table.drop(columns="run time"), check_dtype=False)


def test_rule_line_is_dropped(tmp_path):
    assert load_content(tmp_path, "t.csv", CLEAN + ",-,,\n").unlabelled.empty


def test_rows_without_target_join_pool(tmp_path):
    assert load_content(tmp_path, "t.csv", CLEAN + "64,café,1,\n").unlabelled["cores"].tolist() == [64]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (CLEAN.splitlines()[0], "no rows below the header"),
        (TABLE[:5].to_csv(index=False), "only 5 different configurations"),
        (CLEAN.replace("run time", "runtime"), "Did you mean 'runtime'"),
        (TABLE.assign(**{"run time": 7}).to_csv(index=False), "7 in every row"),
        (TABLE.assign(**{"run time": None}).to_csv(index=False), "no row has a value"),
        (TABLE.assign(**{"run time": "fast"}).to_csv(index=False), "must be a measured number"),
        (CLEAN.replace("1.25", "inf"), "line 3: 'ratio' is infinite"),
        (CLEAN + "13,café", "line 14: 2 cells"),
        (CLEAN + "13,café,1,5,2", "line 14: 5 cells"),
        (CLEAN.replace("\n7.0,", '\n"7.0,'), "line 8: a quote is opened and not closed"),
        (TABLE.iloc[:, ::-1].assign(note="x").to_csv(index=False).replace("11.0,x", '11.0,"x'), "line 12: a quote"),
        (TABLE.replace("l z", "l\nz").to_csv(index=False).replace("\n7.0,", "\ninf,"), "line 9: 'cores' is infinite"),
        (CLEAN.replace("\n", "\n\n").replace("1.25", "inf"), "line 5: 'ratio' is infinite"),
        (CLEAN + "Total,,,99", "line 14: 'Total' is a summary"),
        (CLEAN.replace("ratio", "Cores"), "two columns are named"),
        (GERMAN.replace("1,25", "1.25"), "line 3: '1.25'.*Write all numbers alike"),
        (bytes(range(256)), "not text"),
    ],
)
def test_invalid_table_is_rejected_with_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_content(tmp_path, "t.csv", content)


def test_declared_encoding_is_used(tmp_path):
    content = TABLE.replace("café", "Łódź").to_csv(index=False).encode("cp1250")
    assert load_content(tmp_path, "t.csv", content, encoding="cp1250").configurations["codec"][1] == "Łódź"
    for blocksize in (100, 10**6):
        assert read_table(tmp_path / "t.csv", blocksize=blocksize, encoding="cp1250").compute()["codec"][1] == "Łódź"


def test_column_name_matches_in_any_unicode_form(tmp_path):
    (tmp_path / "t.csv").write_text("Title\nn,dure\u0301e\n1,2\n", encoding="utf-8")
    assert read_table(tmp_path / "t.csv", "dur\u00e9e").compute().to_numpy().tolist() == [[1, 2]]


def test_null_bytes_are_rejected(tmp_path):
    with pytest.raises(InputError, match="line 3: this is not text"):
        load_content(tmp_path, "t.csv", CLEAN.replace("café", "\0\0"))
