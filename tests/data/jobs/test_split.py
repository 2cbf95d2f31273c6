import numpy as np
import pytest

from confssl import InputError
from confssl.data.jobs.fields import SWF_FIELD_SOURCES, get_hidden_fields, select_feature_fields
from confssl.models.jobs.events import predict_user_last
from confssl.models.jobs.features import JobEncoding
from confssl.studies.demand.config import DemandSpec
from tests.data.jobs.helpers import load_trace, split_jobs
from tests.helpers import format_swf_line, read_swf_fields, write_swf


def make_spec(**settings):
    return DemandSpec(datasets=["jobs"], **settings)


def apply_user_last(tmp_path, target, jobs, hide=()):
    (tmp_path / "few.swf").write_text("\n".join(format_swf_line(**{"user": 1, "wait_time": 0, **job}) for job in jobs))
    trace, hidden_fields = load_trace(tmp_path / "few.swf"), get_hidden_fields(SWF_FIELD_SOURCES, target, hide)
    return predict_user_last(trace, np.arange(len(trace)), target, hidden_fields)


def fit_encoding(trace, rows, fields):
    return JobEncoding.from_counts(JobEncoding.count_values(trace, rows, fields))


def test_user_last_sees_only_ended_jobs_and_is_capped(tmp_path):
    jobs = [
        {"submit_time": 0, "run_time": 1000},
        {"submit_time": 10, "run_time": 20},
        {"submit_time": 30, "run_time": 40},  # The job before it ends in this very second.
        {"submit_time": 100, "run_time": 5000, "user": 2},
        {"submit_time": 100, "run_time": 5000},
        {"submit_time": 2000, "run_time": 5, "requested_time": 300},
    ]
    np.testing.assert_array_equal(apply_user_last(tmp_path, "run_time", jobs), [np.nan, np.nan, 20, np.nan, 30, 300])
    assert apply_user_last(tmp_path, "run_time", jobs, hide=["requested_time"])[-1] == 520


def test_user_last_takes_a_size_from_the_request_unless_none_is_recorded(tmp_path):
    jobs = [{"submit_time": 0, "allocated_cpus": 12 * n, "requested_cpus": n} for n in (1, 2, 3)]
    np.testing.assert_array_equal(apply_user_last(tmp_path, "allocated_cpus", jobs, ["requested_cpus"]), [np.nan, 1, 2])
    unrecorded = [{**job, "requested_cpus": -1} for job in jobs]
    np.testing.assert_array_equal(apply_user_last(tmp_path, "allocated_cpus", unrecorded), [np.nan, 12, 24])


def test_sets_are_in_time_order_and_notes_count_every_job(files, tmp_path):
    fields = read_swf_fields(files / "jobs.swf")
    fields.loc[5, "run_time"], fields.loc[6, "run_time"], fields.loc[7, "submit_time"] = -1, -30, -1
    trace = load_trace(write_swf(tmp_path / "shuffled.swf", fields.sample(frac=1, random_state=0)))
    split = split_jobs(trace, make_spec(target="run_time", drop_outliers=True))
    submit = trace["submit_time"]
    assert submit[split.training].max() <= submit[split.validation].min() <= submit[split.test].min()
    assert trace.get_end_times()[np.append(split.training, split.validation)].max() <= submit[split.test].min()
    assert len(split.test) == 300
    reasons = {note["reason"]: note["rows"] for note in split.notes if note["action"] == "dropped"}
    assert reasons["no run_time"] == reasons["no submission time"] == 1
    assert sum(note["rows"] for note in split.notes if note["action"] != "read") == 3000


def test_folds_have_disjoint_test_periods(files):
    trace = load_trace(files / "jobs.swf")
    latest, earlier = (split_jobs(trace, make_spec(), repeat) for repeat in (0, 1))
    assert (latest.test[0], latest.test[-1], earlier.test[0], earlier.test[-1]) == (2700, 2999, 2430, 2699)


def test_missing_values_take_training_mode(files, tmp_path):
    fields = read_swf_fields(files / "jobs.swf").assign(queue=[7] * 60 + [3] * 40 + [-1] + [3] * 2899)
    trace = load_trace(write_swf(tmp_path / "gap.swf", fields))
    assert fit_encoding(trace, np.arange(100), ["queue"]).transform(trace.jobs, np.array([100]))["queue"].item() == 7


@pytest.mark.parametrize("features", ["submit", "all", ["requested_memory", "requested_cpus", "user"]])
def test_hidden_field_does_not_affect_features(files, tmp_path, features):
    def encode_file(path):
        trace = load_trace(path)
        split = split_jobs(trace, make_spec(features=features, hide=["requested_cpus"]))
        return fit_encoding(trace, split.training, split.fields.features).transform(trace.jobs, np.arange(3000))

    fields = read_swf_fields(files / "jobs.swf")
    changed = write_swf(tmp_path / "changed.swf", fields.assign(requested_cpus=fields["requested_cpus"] * 3 + 1))
    np.testing.assert_array_equal(encode_file(files / "jobs.swf"), encode_file(changed))


def test_fields_derived_from_target_are_hidden():
    assert len(select_feature_fields("all", get_hidden_fields(SWF_FIELD_SOURCES, "allocated_cpus", []))) == 17
    assert "used_memory_per_cpu" not in select_feature_fields(
        "all", get_hidden_fields(SWF_FIELD_SOURCES, "used_memory", [])
    )
    assert "cpu_time_per_cpu" not in select_feature_fields("all", get_hidden_fields(SWF_FIELD_SOURCES, "used_cpus", []))
    assert select_feature_fields(
        ["used_memory", "used_cpus", "user"], get_hidden_fields(SWF_FIELD_SOURCES, "allocated_cpus", [])
    ) == ["user"]


@pytest.mark.parametrize(("value", "message"), [(-1, "does not record used_memory"), (0, "nothing to predict")])
def test_absent_or_constant_target_raises(files, tmp_path, value, message):
    trace = load_trace(
        write_swf(tmp_path / "flat.swf", read_swf_fields(files / "jobs.swf").assign(used_memory_per_cpu=value))
    )
    with pytest.raises(InputError, match=message):
        split_jobs(trace, make_spec(target="used_memory"))


def test_the_partition_is_not_known_at_submission():
    assert "partition" not in select_feature_fields("submit", [])
    assert "partition" in select_feature_fields("all", [])
