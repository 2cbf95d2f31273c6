"""Advice for a single job that is described by sbatch options. All jobs are simulated."""

import os
import subprocess
import sys
from datetime import datetime
from functools import cache

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl import InputError
from confssl.inference.job_model import JobModel
from confssl.inference.sbatch import ResourceRequest, merge_options, parse_arguments, parse_script
from confssl.models.jobs.advice import KILLED_REASON
from tests.helpers import FILES_DIRECTORY, compute_frame, read_swf_fields, write_swf

CASE, GB, NAN = FILES_DIRECTORY / "cases/advice", 1024**2, np.nan
SCRIPT = "#!/bin/bash\n#SBATCH -J u5_job --time=10 # short\n\n  # A comment\n"
SCRIPT += "#SBATCH -c4 -o 'a b' --mem 8G\nsrun x\n#SBATCH -N9"


def parse_request(arguments):
    return ResourceRequest(merge_options(parse_arguments(arguments.split())[0]))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", (NAN, 1, NAN, 0)),
        ("--time 2-00:00:00 --mem 4G -n 8 -c 2 -N 1 --gpus 1", (172800, 16, 4 * GB, 1)),
        ("-t90 --mem=4096 -N2-4", (5400, 2, 8 * GB, 0)),
        ("-t 30:01 --mem-per-cpu 1gb -N 2 --tasks-per-node 3 --gres=tmp:9G,gpu:a100:2", (1860, 6, 6 * GB, 4)),
        ("-t 2-12 --mem 1G -n 9 --ntasks-per-node 4 --gres gpu", (216000, 9, 3 * GB, 3)),
        ("-t UNLIMITED --mem 0 -n 4 --gpus-per-task v100:2 --cpus-per-gpu 3", (NAN, 24, NAN, 8)),
        ("-n 2 --tres-per-task=cpu=4,gres/gpu:a100=2,license/x=9", (NAN, 8, NAN, 4)),
        ("-N 2 --sockets-per-node 2 --gpus-per-socket 3 --mincpus 8", (NAN, 16, NAN, 12)),
        ("-Hn4 -vQc 2 -W", (NAN, 8, NAN, 0)),
        ("-N 4 -n 2 --mem 1G", (NAN, 2, 2 * GB, 0)),
        ("-t 5 -t 0 --mem-per-gpu 2G -G 2 --ntasks-per-gpu 2", (NAN, 4, 4 * GB, 2)),
    ],
)
def test_options_are_parsed_like_sbatch(arguments, expected):
    request = parse_request(arguments)
    np.testing.assert_equal((request.seconds, request.cpus, request.kilobytes, request.gpus), expected)


@pytest.mark.parametrize(
    ("arguments", "field", "amount", "option"),
    [
        ("", "time", 4141, "--time=01:10:00"),
        ("", "time", 86341, "--time=1-00:00:00"),
        ("", "time", 0, "--time=00:01:00"),
        ("", "memory", 2079 * 1024 + 1, "--mem=2080M"),
        ("-N 3 --mem 9G", "memory", GB, "--mem=342M"),
        ("-n 4 -c 2 --mem-per-cpu 1G", "memory", GB, "--mem-per-cpu=128M"),
        ("-n 4 -c 8", "cpus", 9, "--cpus-per-task=3"),
        ("-G a100:4", "gpus", 2, "--gpus=a100:2"),
        ("-N 2 --gres tmp:9G,gpu:a100", "gpus", 4, "--gres=gpu:a100:2,tmp:9G"),
        ("", "gpus", 0, ""),
    ],
)
def test_advice_is_rounded_up_and_uses_the_option_of_the_job(arguments, field, amount, option):
    assert parse_request(arguments).format_option(f"requested_{field}", amount) == option


def test_script_is_parsed_up_to_first_command_and_options_override_it():
    options = parse_script(SCRIPT.replace("\n", "\r\n"))
    assert options == {"job_name": "u5_job", "time": "10", "cpus_per_task": "4", "mem": "8G"}
    assert ResourceRequest(merge_options(options, {"mem_per_cpu": "1G"})).kilobytes == 4 * GB


@pytest.fixture(scope="module")
def fit_slurm_model():
    dataset_config = {"path": str(CASE / "trace.txt.gz"), "format": "sacct"}

    @cache
    def fit_model(target="run_time", model="history"):
        study = {"datasets": ["c"], "target": target, "max_depth": [8], "min_info_gain": [0.0]}
        return confssl.fit({"datasets": {"c": dataset_config}, "demand": study}, model=model)

    return fit_model


@pytest.mark.parametrize("fit_arguments", [(), ("used_memory",), ("allocated_cpus",), ("run_time", "tree")], ids=str)
def test_advise_matches_predict_on_a_file(fit_slurm_model, fit_arguments):
    model = fit_slurm_model(*fit_arguments)
    expected = compute_frame(model.predict(CASE / "new.txt"))[["predicted", "advised", "reason"]].to_numpy().tolist()
    for job, expected_row in zip(pd.read_csv(CASE / "new.txt", sep="|").itertuples(), expected, strict=True):
        options = {"time": job.Timelimit, "mem": job.ReqMem, "ntasks": job.ReqCPUS, "job_name": job.JobName}
        advice = model.advise(user=job.User, submit_time=job.Submit, **options)
        assert [advice.predicted, advice.advised, advice.reason] == expected_row


@pytest.mark.parametrize("hide", [[], ["user"]])
def test_submit_time_defaults_to_end_of_relative_trace(files, tmp_path, hide):
    fields = read_swf_fields(files / "jobs.swf")[:600]
    model = confssl.fit(write_swf(tmp_path / "past.swf", fields), drop=hide)
    job = fields[-1:].assign(job_id=601, submit_time=fields.eval("submit_time + wait_time + run_time").max())
    job = job.assign(wait_time=-1, run_time=-1, status=-1, requested_memory_per_cpu=2048)
    expected, job = compute_frame(model.predict(write_swf(tmp_path / "new.swf", job))).iloc[0], job.iloc[0].astype(int)
    names = {"user": job["user"], "job_name": job["executable"], "account": job["group"], "qos": job["queue"]}
    advice = model.advise(**names, time=job["requested_time"] // 60, ntasks=job["requested_cpus"], mem_per_cpu=2)
    assert (advice.predicted, advice.advised, advice.notes) == (expected["predicted"], expected["advised"], ())
    if not hide:
        with pytest.raises(InputError, match="numeric user ids"):
            model.advise(user="ada")


def test_submit_time_defaults_to_now_for_unix_time_trace(fit_slurm_model, monkeypatch):
    model, calls, predict_rows = fit_slurm_model(), [], JobModel.predict_rows
    monkeypatch.setattr(
        JobModel, "predict_rows", lambda *arguments: calls.append(arguments[1]) or predict_rows(*arguments)
    )
    monkeypatch.setattr("time.time", datetime(2040, 6, 1).timestamp)
    assert "no job of the user nobody" in model.advise(user="nobody").notes[0]
    assert pd.Timestamp(calls[0]["submit_time"][-1], unit="s").year == 2040


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "2h"}, "--time: '2h' is not a time"),
        ({"mem": "1.5G"}, "--mem: '1.5G' is not an integer size"),
        ({"ntasks": 0}, "--ntasks: '0'"),
        ({"gpus": "a100"}, "--gpus: 'a100'"),
        ({"mem": "1G", "mem_per_cpu": "1G"}, "mutually exclusive"),
        ({"tiem": 5}, "--time"),
        ({"submit_time": "2020-01-01"}, "before the model's trace ends"),
        ({"submit_time": "soon"}, "is not seconds"),
        ({"script": "job.sh"}, "not a batch script"),
        ({"script": "#SBATCH -J 'a"}, "line 1"),
        ({"script": "#SBATCH --time"}, "expected one argument"),
        ({"script": "#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n2"}, "heterogeneous"),
    ],
)
def test_invalid_option_is_named_in_error(fit_slurm_model, options, message):
    with pytest.raises(InputError, match=message):
        fit_slurm_model().advise(user="u1", **options)


def test_command_prints_only_the_option(fit_slurm_model, tmp_path, cli):
    confssl.save_model(fit_slurm_model(), tmp_path / "m")
    (tmp_path / "u5_job").write_text(SCRIPT.replace("-J u5_job", ""))
    expected = fit_slurm_model().advise(SCRIPT, user="u5", time="1:00:00")
    assert (expected.option, expected.reason) == ("--time=01:31:00", KILLED_REASON)

    def predict(*arguments, **options):
        command = [sys.executable, "-X", "importtime", "-m", "confssl", "predict", "m", "--user", "u5", *arguments]
        process = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True, **options
        )
        assert (process.stdout, KILLED_REASON in process.stderr) == (f"{expected.option}\n", True)
        return process.stderr

    assert "dask.dataframe" not in predict("-t", "60", input=SCRIPT)
    assert "--job-name=u5_job" in predict("u5_job", env=os.environ | {"SBATCH_TIMELIMIT": "60"})
    idle_pipe = os.pipe()
    predict("-J", "u5_job", "--time=60", "-c4", "--mem", "8G", stdin=idle_pipe[0])
    for descriptor in idle_pipe:
        os.close(descriptor)
    assert "--time" in cli("predict", "m", "--tmie", "60", status=2).stderr
