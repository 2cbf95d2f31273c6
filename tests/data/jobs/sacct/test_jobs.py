"""Assembly of a Slurm job from its records and steps."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from confssl import InputError, read_sacct
from confssl.data.jobs.sacct.values import STATES
from confssl.data.jobs.trace import create_trace
from tests.data.jobs.sacct.exports import format_export, scan_in_order, scan_sacct
from tests.helpers import FILES_DIRECTORY, compute_frame

CASES = FILES_DIRECTORY / "cases" / "slurm"
MANUAL = (Path(__file__).parents[4] / "docs" / "jobs.md").read_text()
MB, GB, NULL = 2**10, 2**20, np.nan
SONAR = (
    "JobID,JobIDRaw,User,Account,State,Start,End,AveCPU,AveDiskRead,AveDiskWrite,AveRSS,AveVMSize,ElapsedRaw,ExitCode,"
    "Layout,MaxRSS,MaxVMSize,MinCPU,ReqCPUS,ReqMem,ReqNodes,Reservation,Submit,Suspended,SystemCPU,TimelimitRaw,UserCPU,"
    "NodeList,Partition,AllocTRES,Priority,JobName"
)
DOCUMENTED_STATES = [
    (state, short, ended, status)
    for names, ended, status in re.findall(r"^\| (`.*) \| (yes|no|skipped) \| ?(\w*) \|", MANUAL, re.M)
    for state, short in re.findall(r"`(\w+)`(?: \((\w+)\))?", names)
]


def format_time(seconds):
    return (pd.Timestamp("2026-03-01") + pd.Timedelta(seconds=seconds)).isoformat()


def make_record(job_id="1", start=0, elapsed=100, **fields):
    times = {"Submit": format_time(start), "Start": format_time(start), "ElapsedRaw": elapsed}
    return {"JobID": job_id, **times, "State": "COMPLETED", **fields}


@pytest.fixture
def scan(tmp_path):
    def scan_records(*records, columns=None, **options):
        text = format_export(records, columns).removesuffix("\n")
        (tmp_path / "export").write_text(text)
        rows = scan_in_order(tmp_path / "export", **options)
        assert len(rows) == len(text.splitlines()), "every line is accounted for"
        return rows

    return scan_records


@pytest.fixture
def read(scan):
    return lambda *records, **options: scan(*records, **options).query("skipped.isna()")


def assert_values(jobs, **expected):
    for name, values in expected.items():
        assert jobs[name].tolist() == pytest.approx(values, nan_ok=True), name


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("concurrent_steps", {"used_memory": [7205 * MB], "max_rss_kb": [1800 * MB]}),
        ("exclusive", {"requested_memory": [4 * GB], "allocated_memory": [128 * GB], "used_memory": [60 * GB]}),
        ("resized", {"run_time": [11_100], "wait_time": [600], "allocated_cpus": [64], "state": ["COMPLETED"]}),
        ("zero_totalcpu", {"used_cpus": [3.5]}),
        ("line_break_in_last_field", {"executable": ["first\nsecond", "sim"], "used_memory": [GB, NULL]}),
        ("cut_array_id", {"state": ["PENDING"] * 2, "requested_cpus": [4, 4]}),
    ],
)
def test_cases(case, expected):
    assert_values(compute_frame(read_sacct(CASES / f"{case}.txt")), **expected)


def test_end_time_includes_suspension(scan):
    scans = [
        compute_frame(scan_sacct(CASES / "suspended.txt")),
        scan(make_record(elapsed=3600, Suspended="08:00:00")),
        scan(make_record(elapsed=3600, End=format_time(9 * 3600))),
    ]
    for rows in scans:
        trace = create_trace("", [rows])
        assert (trace.get_end_times() - trace.get_start_times(), trace["run_time"]) == (9 * 3600, 3600)


def test_end_time_is_not_before_run_time_and_is_null_while_running(read):
    jobs = read(
        make_record(End=format_time(40)),
        make_record("2", End=format_time(500), State="RUNNING"),
        make_record("3", End="Unknown"),
    )
    assert_values(jobs.assign(lasted=jobs["end_time"] - jobs["submit_time"]), lasted=[100, NULL, 100])


@pytest.mark.parametrize("clock", ["Start", "End", "Submit"])
@pytest.mark.parametrize(
    ("steps", "peak"),
    [
        ([(0, 50, 10), (50, 50, 20)], 21),
        ([(0, 51, 10), (50, 50, 20)], 31),
        ([(0, 100, 10), (10, 10, 20), (30, 30, 40), (50, 30, 80), (90, 5, 100)], 131),
        ([(0, 0, 10), (0, 0, 40), (0, 50, 20)], 41),
        ([(0, 50, 20), (7, 0, 10), (7, 0, 40)], 61),
    ],
    ids=["in turn", "overlapping", "staggered", "instant, in turn", "instant, within another"],
)
def test_step_memory_is_summed_only_while_steps_overlap(read, steps, peak, clock):
    steps = [("batch", (0, 100, 1)), *enumerate(steps)]
    records = [make_record(job) for job in "12"] + [
        make_record(
            f"{job}.{name}", start, elapsed, End=format_time(start + elapsed), NTasks=1, MaxRSS=f"{int(job) * size}M"
        )
        for name, (start, elapsed, size) in steps
        for job in "12"
    ]
    times = {"Start": ["Start"], "End": ["Start", "End"], "Submit": []}[clock]
    jobs = read(*records, columns=["JobID", "Submit", *times, "ElapsedRaw", "State", "NTasks", "MaxRSS"])
    assert_values(jobs, used_memory=[peak * MB, 2 * peak * MB])


def test_tres_replaces_missing_columns(read):
    jobs = read(
        make_record(ReqTRES="billing=9,cpu=2,mem=3G,node=1", AllocTRES="cpu=64,gres/gpumem=80G,mem=0.50T"),
        make_record("2", ReqTRES="cpu=4,node=2", ReqMem="1Gn", AllocTRES="cpu=4,mem=4000"),
        make_record("3", elapsed=0, State="PENDING", AllocTRES=""),
    )
    assert_values(jobs, requested_cpus=[2, 4, NULL], requested_memory=[3 * GB, 2 * GB, NULL])
    assert_values(jobs, allocated_cpus=[64, 4, NULL], allocated_memory=[512 * GB, 4000 * MB, NULL])


@pytest.mark.parametrize(
    ("job", "steps", "seconds"),
    [
        ({"UserCPU": "02:30.500", "SystemCPU": "00:49.500"}, [], 200),
        (
            {"TotalCPU": "00:00:00"},
            [{"TRESUsageInTot": f"cpu={used},mem=1G"} for used in ("1-00:00:00", "01:00")],
            86460,
        ),
        ({"TotalCPU": "00:00.004"}, [{"TRESUsageInTot": "cpu=00:05:00"}, {"TotalCPU": "00:10"}], 310),
        ({"TotalCPU": "30:00"}, [{"TRESUsageInTot": "cpu=00:30:01"}], 1800),
        ({"TotalCPU": "00:00:00"}, [{"TRESUsageInTot": "cpu=00:00:00"}], 0),
        ({"TotalCPU": "00:00:00"}, [{"TotalCPU": "00:00:00"}], NULL),
    ],
    ids=["user and system", "zero", "killed step", "rounding", "idle", "unmeasured"],
)
def test_cpu_time(read, job, steps, seconds):
    jobs = read(make_record(**job), *(make_record(f"1.{name}", **step) for name, step in enumerate(steps)))
    assert_values(jobs, total_cpu_s=[seconds], used_cpus=[seconds / 100])


def test_real_export_has_cpus_in_other_columns(shared):
    jobs = compute_frame(read_sacct(shared / "data/sacct/sonar.txt.gz", SONAR))
    assert len(jobs) == 122
    assert jobs.loc[jobs["run_time"] > 0, ["allocated_cpus", "used_cpus"]].notna().all(axis=None)
    job = jobs[jobs["job_id"] == "1956900"]
    assert_values(job, allocated_cpus=[6], total_cpu_s=[16.683 + 389.181], allocated_memory=[48 * GB])


RESIZED = [
    make_record(
        start=60, Submit=format_time(0), State="RESIZING", ReqCPUS=8, AllocCPUS=8, Timelimit="60", TotalCPU="10:00"
    ),
    make_record("1.batch", 60, 600, MaxRSS="3G"),
    make_record(start=160, elapsed=200, State="RESIZING", ReqCPUS=4, AllocCPUS=4, Timelimit="90", TotalCPU="05:00"),
    make_record(start=360, elapsed=300, State="TIMEOUT", ReqCPUS=2, AllocCPUS=2, Timelimit="10", TotalCPU="05:00"),
    make_record("1.batch", 60, 600, MaxRSS="3G"),
    make_record("1.0", 400, 10, MaxRSS="1G", NTasks=1),
]


@pytest.mark.parametrize(
    "records",
    [
        RESIZED,
        RESIZED * 2,
        RESIZED[3:] + RESIZED[:3],
        [*RESIZED, RESIZED[0] | {"State": "RUNNING", "ElapsedRaw": 5}],
        [fields | {"Submit": format_time(0)} for fields in RESIZED],
        [make_record(start=-900, State="RESIZING"), make_record(start=-800, State="REQUEUED"), *RESIZED],
    ],
    ids=["twice", "exported twice", "newest first", "and an older export", "one submission time", "after a requeue"],
)
def test_resized_job_has_first_request_and_last_end(read, records):
    jobs = read(*records)
    assert_values(jobs, requested_cpus=[8], requested_time=[3600], allocated_cpus=[8], wait_time=[60])
    assert_values(jobs, run_time=[600], used_cpus=[2], used_memory=[4 * GB], state=["TIMEOUT"])
    assert (jobs["end_time"] - jobs["submit_time"]).tolist() == [660]


def test_running_resized_job_has_not_ended(read):
    jobs = read(RESIZED[0], RESIZED[3] | {"State": "RUNNING"})
    assert_values(jobs, requested_cpus=[8], run_time=[NULL], end_time=[NULL], state=["RUNNING"])


def test_time_limits_follow_sbatch_and_other_durations_follow_sacct(read):
    limits = {"2-12:00": 216_000, "60": 3600, "2-0": 172_800, "30:00": 1800, "1:30:00": 5400, "1-2:3:4": 93_784}
    limits |= {"90:30": 5430, "0-6": 21_600, "0": NULL, "Partition_Limit": NULL}
    records = [
        make_record(job, Timelimit=limit, Elapsed="12:30", TotalCPU="1-02:30") for job, limit in enumerate(limits)
    ]
    jobs = read(*records)
    assert_values(jobs, requested_time=list(limits.values()), run_time=[750] * 10, total_cpu_s=[86_550] * 10)


@pytest.mark.parametrize("blocksize", [90, 10**6])
@pytest.mark.parametrize("position", [0, 2, 5], ids=["first", "between", "last"])
def test_line_breaks_in_name_in_any_column(read, position, blocksize):
    names = ["a\nb\nc", "plain", "run\n2", "x\ny|z", "cat f\nsort|uniq\ndone"]
    columns = list(make_record())
    columns.insert(position, "JobName")
    records = [make_record(job, JobName=name) for job, name in enumerate(names if position else names[:4])]
    jobs = read(*records, columns=columns, blocksize=blocksize)
    assert jobs["executable"].tolist() == [fields["JobName"] for fields in records]


@pytest.mark.parametrize("line", ["9|2026-03", "sacct: error: slurmdbd: Connection refused"])
def test_malformed_line_is_not_added_to_name(scan, line):
    rows = scan(*(make_record(job, JobName="a\n  b") for job in range(5)), make_record(5, JobName=f"a\n{line}"))
    assert rows["executable"].dropna().tolist() == ["a\n  b"] * 5 + ["a"]
    assert "not a whole record (first on line 13" in rows["skipped"].dropna().str.cat()


def test_truncated_array_id_is_not_a_step(read):
    ids = ["4_[1,4,9...", "5_[1,3,...%2]", "4_2"]
    jobs = read(*map(make_record, ids), make_record("4_2.batch", MaxRSS="1G"))
    assert_values(jobs, job_id=ids, used_memory=[NULL, NULL, GB])


def test_manual_lists_every_state():
    assert sorted(state for state, *_ in DOCUMENTED_STATES) == sorted(STATES)


@pytest.mark.parametrize(("state", "short", "ended", "status"), DOCUMENTED_STATES)
def test_states_match_manual(read, state, short, ended, status):
    labels = [state, f" {state.title()} ", short or state, f"{state}+", f"{state[:-1]}+"][
        : 4 if state == "REQUEUED" else 5
    ]
    jobs = read(*(make_record(job, State=label) for job, label in enumerate(labels)))
    count = 0 if ended == "skipped" else len(labels)
    assert_values(jobs, state=[state] * count, finished=[ended == "yes"] * count)
    assert_values(jobs, run_time=[100 if ended == "yes" else NULL] * count)
    assert_values(jobs, status=[int(status) if status.isdigit() else NULL] * count)


def test_unstarted_and_superseded_states(read):
    states = [state for state in STATES if state not in ("RESIZING", "REVOKED")]
    jobs = read(*(make_record(job, elapsed=0, State=state) for job, state in enumerate(states)))
    unstarted_states = {
        "CANCELLED",
        "DEADLINE",
        "BOOT_FAIL",
        *re.findall(r"`(\w+)`", re.search(r"\| `PENDING.*", MANUAL)[0]),
    }
    assert set(jobs.loc[jobs["wait_time"].isna(), "state"]) == unstarted_states
    pairs = [
        (make_record(job, State=state), make_record(job, 500, State="PENDING")) for job, state in enumerate(states)
    ]
    jobs = read(*(fields for pair in pairs for fields in pair))
    assert set(jobs["state"]) == {"PENDING", "COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE"}


def test_revoked_sibling_does_not_supersede_job(read):
    jobs = read(make_record(State="CANCELLED by 50+"), make_record(elapsed=0, State="REVOKED"))
    assert_values(jobs, run_time=[100], state=["CANCELLED"])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        *((state, "is unknown") for state in ("PARKED", "?", "", "COMPLETED.")),
        ("COMPLET+", "may be COMPLETED or COMPLETING"),
    ],
)
def test_unknown_or_ambiguous_state_is_rejected(read, state, message):
    with pytest.raises(InputError, match=f"line 3: the state .*{message}"):
        read(make_record(), make_record("2", State=state))


def test_documented_export_has_every_value(read):
    job = make_record(
        End=format_time(900), Elapsed="01:40", AllocTRES="cpu=2,mem=1G", UserCPU="01:00", SystemCPU="00:40"
    )
    jobs = read(job, columns=re.search(r"--format (JobID\S+)", MANUAL)[1].split(","))
    assert_values(jobs, allocated_cpus=[2], allocated_memory=[GB], used_cpus=[1])
    assert (jobs["end_time"] - jobs["submit_time"]).tolist() == [900]


def test_step_under_both_records_of_resized_job_counts_once(read):
    step = make_record("1.batch", TRESUsageInTot="cpu=00:03:00,mem=1G")
    assert_values(
        read(make_record(State="RESIZING"), step, make_record(start=100), step), total_cpu_s=[180], used_memory=[GB]
    )


@pytest.mark.parametrize(("size", "expected"), [("0", NULL), ("1,50G", NULL), ("1.2E+09", NULL), ("1.50G", 1.5 * GB)])
def test_unsampled_or_invalid_memory_is_null(read, size, expected):
    assert_values(read(make_record(), make_record("1.batch", MaxRSS=size)), used_memory=[expected])


def test_pending_job_without_elapsed_time_has_no_allocation(read):
    assert_values(read(make_record(elapsed="", State="PENDING", NCPUS=4)), allocated_cpus=[NULL])


def test_each_gpu_counts_once(tmp_path):
    lists = ["cpu=1,gres/gpu:a100=2,gres/gpu=2,gres/gpumem=80G", "gres/gpu:a40=1,gres/gpu:t4=2", "cpu=4,mem=1G", ""]
    lines = [
        f"{n}|2024-03-01T00:00:00|COMPLETED|00:01:00|{resources}|{resources}" for n, resources in enumerate(lists, 1)
    ]
    (tmp_path / "sacct.txt").write_text("\n".join(["JobID|Submit|State|Elapsed|ReqTRES|AllocTRES", *lines]))
    jobs = read_sacct(tmp_path / "sacct.txt").compute().sort_values("job_id")
    for field in ("requested_gpus", "allocated_gpus"):
        np.testing.assert_array_equal(jobs[field], [2, 3, 0, np.nan])
