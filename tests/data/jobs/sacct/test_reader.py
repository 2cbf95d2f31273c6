import gzip

import numpy as np
import pandas as pd
import pytest

import confssl
from bench.peers.sacct_export import write_export
from confssl import InputError, read_sacct
from tests.data.jobs.sacct.exports import scan_in_order, scan_sacct
from tests.helpers import FILES_DIRECTORY, compute_frame

CASES = FILES_DIRECTORY / "sacct_cases.txt"
HEADER, *LINES = CASES.read_text().splitlines()
PHILLIPS = (
    "JobID,JobIDRaw,Cluster,Partition,QOS,Account,Group,GID,User,UID,Submit,Eligible,Start,End,Elapsed,ExitCode,State,"
    "NNodes,NCPUS,ReqCPUS,ReqMem,ReqTRES,AllocTRES,Timelimit,NodeList,JobName"
)


def assert_expected(jobs):
    expected = pd.read_csv(CASES.with_suffix(".expected.csv"), dtype={"job_id": str})
    assert jobs["job_id"].tolist() == expected["job_id"].tolist()
    for column in expected.columns[1:]:
        np.testing.assert_allclose(jobs[column].astype(float), expected[column].astype(float), err_msg=column)


def scan_lines(tmp_path, lines, **options):
    (tmp_path / "export").write_text("\n".join(lines), newline="")
    return scan_in_order(tmp_path / "export", **options)


def test_cases_match_expected_values():
    jobs = read_sacct(CASES).compute()
    assert jobs.index.tolist() == list(range(len(jobs)))
    assert_expected(jobs)
    by_id = jobs.set_index("job_id")
    assert by_id.loc["7007", "executable"] == '"cut|sort|uniq'
    assert by_id.loc["7001", "used_cpus"] == pytest.approx(27002 / 3600)
    assert np.isnan(by_id.loc["7001", "used_memory"]), "its step has 8 CPUs, and the export does not say how many tasks"
    assert by_id.loc["7002", "used_memory"] == 1572864


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        ([f"{line}|" for line in (HEADER, *LINES)], {}),
        ([f"{line}|" for line in LINES], {"columns": HEADER.split("|")}),
        (LINES, {"columns": HEADER.replace("|", ",").replace("JobName", "jobname%30")}),
        (["\ufeff" + HEADER + "\r", "\r", *(line + "\r" for line in LINES)], {}),
        ([HEADER, *LINES, HEADER, *LINES], {}),
        ([HEADER, *(line.replace("sweep", "sw\nee|p").replace("UNLIMITED", "Unlimited") for line in LINES)], {}),
    ],
    ids=["parsable", "parsable, no header", "no header", "Windows", "overlapping exports", "line breaks"],
)
def test_export_variants_match_and_every_line_is_counted(tmp_path, lines, options):
    rows = scan_lines(tmp_path, lines, **options)
    assert_expected(rows[rows["skipped"].isna()])
    assert len(rows) == sum(bool(line.strip()) for line in "\n".join(lines).splitlines())


@pytest.mark.parametrize("name", ["a|b", "a\nb", "a\n|b\nc", "é"])
def test_special_characters_in_name_are_kept(tmp_path, name):
    rows = scan_lines(tmp_path, [HEADER, *(line.replace("sweep", name) for line in LINES)])
    assert (rows["executable"] == name).sum() == 3


def test_recycled_id_is_new_job(tmp_path):
    assert scan_lines(tmp_path, [HEADER, LINES[0], LINES[0].replace("2024", "2025")])["job_id"].count() == 2


def test_used_memory_is_job_total(tmp_path):
    job, step = "|2024-01-01T00:00:00|00:10|COMPLETED|", "|2024-01-01T00:00:00|00:10|COMPLETED|100K"
    lines = [
        "JobID|Submit|Elapsed|State|MaxRSS|NTasks|TRESUsageInTot",
        f"1{job}||",
        f"1.0{step}|4|",
        f"2{job}||",
        f"2.0{step}|4|cpu=1,mem=250K,vmem=9G",
    ]
    assert scan_lines(tmp_path, lines)["used_memory"].dropna().tolist() == [400, 250]


def test_truncated_line_is_counted_with_line_number(tmp_path):
    assert "line 29: 3 fields" in scan_lines(tmp_path, [HEADER, *LINES, "7012|u01|pro"])["skipped"].dropna().str.cat()


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (LINES, {}, "no header"),
        (LINES, {"columns": "JobID,Submit"}, "18 fields, but 2 columns"),
        (LINES, {"columns": HEADER.split("|")[::-1]}, "line 1: state is '7001'"),
        ([HEADER.replace("Submit", "Eligible"), *LINES], {}, "no Submit column"),
        (["JobID  JobName", "-----  -------"], {}, "parsable2"),
        ([], {}, "parsable2"),
    ],
)
def test_invalid_export_is_rejected(tmp_path, lines, options, message):
    with pytest.raises(InputError, match=message):
        scan_lines(tmp_path, lines, **options)


def test_real_exports(shared):
    directory = shared / "data" / "sacct"
    with pytest.raises(InputError, match="no header"):
        read_sacct(directory / "sacct-output-v2.txt.gz")
    rows = compute_frame(scan_sacct(directory / "sacct_dump2101.log.gz"))
    assert len(rows) == sum(
        bool(line.strip()) for line in gzip.decompress((directory / "sacct_dump2101.log.gz").read_bytes()).splitlines()
    )
    assert rows.loc[rows["job_id"].str.startswith("483097", na=False), "run_time"].tolist() == [259222] * 5


def test_study_runs_on_real_export(shared, client):
    dataset_config = {"path": "sacct/phillips.log.gz", "format": "sacct", "columns": PHILLIPS.split(",")}
    matrix = {"datasets": {"phillips": dataset_config}, "demand": {"datasets": ["phillips"], "target": "run_time"}}
    table = confssl.run(matrix, shared / "data", client=client)
    assert (table["status"] == "ok").all()
    assert set(table["model"]) == {"tree", "history", "median", "request", "user-last"}


def test_scores_do_not_depend_on_blocksize(tmp_path, client):
    write_export(tmp_path / "export", 3000, 1)
    demand = {"datasets": ["jobs"], "target": "run_time", "models": ["user-last"]}
    matrix = {"datasets": {"jobs": {"path": "export", "format": "sacct"}}, "demand": demand}
    single_block, several_blocks = (
        confssl.run(matrix | {"blocksize": size}, tmp_path, client=client) for size in (10**7, 300_000)
    )
    assert (several_blocks["status"] == "ok").all()
    assert several_blocks["mae"].tolist() == single_block["mae"].tolist()


def test_header_is_found_below_pasted_command(tmp_path):
    text = "$ sacct -P | tee export\nJobID|Submit|State|Elapsed\n"
    (tmp_path / "export").write_text(text + "".join(f"{job}|2026-03-01T00:00:00|FAILED|00:07\n" for job in range(9)))
    assert compute_frame(read_sacct(tmp_path / "export"))["run_time"].tolist() == [7] * 9


@pytest.mark.parametrize("blocksize", [700, 10**6])
@pytest.mark.parametrize(
    ("users", "encoding", "options"),
    [
        (["José", "Josè"], "cp1252", {}),
        (["José", "Josè"], "utf-16", {}),
        (["Łucja", "Łukasz"], "cp1250", {"encoding": "cp1250"}),
    ],
)
def test_non_ascii_names_are_decoded(tmp_path, users, encoding, options, blocksize):
    users = ["ann"] * 20 + users
    lines = [f"{job}|{user}|2026-03-01T00:00:00|FAILED|00:07" for job, user in enumerate(users)]
    (tmp_path / "export").write_text("\n".join(["JobID|User|Submit|State|Elapsed", *lines]), encoding)
    assert compute_frame(read_sacct(tmp_path / "export", blocksize=blocksize, **options))["user"].tolist() == users
