import zipfile

import pandas as pd
import pytest

from confssl import InputError, read_bitbrains, read_supercloud
from confssl.config.built_in import load_built_in_datasets
from confssl.data.tables.measurements import merge_selections, select_rows
from tests.helpers import compute_frame

HEADER = (
    "Timestamp [ms];\tCPU cores;\tCPU capacity provisioned [MHZ];\tCPU usage [MHZ];\tCPU usage [%];\t"
    "Memory capacity provisioned [KB];\tMemory usage [KB];\tDisk read throughput [KB/s];\t"
    "Disk write throughput [KB/s];\tNetwork received throughput [KB/s];\tNetwork transmitted throughput [KB/s]"
)


@pytest.fixture
def vm_directory(tmp_path):
    """Twelve invented VMs in two months, each switched off in its last sample."""
    with zipfile.ZipFile(tmp_path / "rnd.zip", "w") as archive:
        for month in (7, 8):
            for vm in range(1, 13):
                rows = [(300 * t, 2 * (t < 3), 5000, 1, vm * month + t, 8e6, 1, t, vm, 0, 0) for t in range(4)]
                lines = [HEADER, *(";\t".join(map(str, row)) for row in rows)]
                archive.writestr(f"rnd/2013-{month}/{vm}.csv", "\r\n".join(lines))
        archive.writestr("__MACOSX/rnd/2013-7/._1.csv", b"\0\5")
        archive.extractall(tmp_path)
    return tmp_path


def load_samples(path, name, blocksize, **changes):
    config = load_built_in_datasets()[name].model_copy(update=changes)
    partitions = [compute_frame(part) for part in read_bitbrains(path, config.month, blocksize).partitions]
    return merge_selections("rnd", config, *(select_rows("rnd", config, part) for part in partitions))


def test_zip_and_directory_give_same_rows(vm_directory):
    samples = compute_frame(read_bitbrains(vm_directory / "rnd.zip"))
    assert len(samples) == 96
    assert samples["core_speed_mhz"][:4].fillna(-1).tolist() == [2500, 2500, 2500, -1]
    pd.testing.assert_frame_equal(compute_frame(read_bitbrains(vm_directory / "rnd", blocksize=1000)), samples)


def test_bitbrains_averages_each_vm_in_july_while_running(vm_directory):
    table = load_samples(vm_directory / "rnd.zip", "bitbrains", 1000)
    assert table.target.tolist() == [7 * vm + 1 for vm in range(1, 13)]
    assert "cpu_usage_mhz" not in table.configurations
    assert {"action": "dropped", "rows": 12, "reason": "not (cores > 0)"} in table.notes


def test_sample_is_independent_of_blocksize(vm_directory):
    small, large = (
        load_samples(vm_directory / "rnd.zip", "bitbrains-samples", size, sample=30) for size in (700, 10**6)
    )
    assert len(small.target) == 30
    assert small.target.tolist() == large.target.tolist()


def test_damaged_file_is_reported(vm_directory):
    with (vm_directory / "rnd" / "2013-7" / "3.csv").open("a") as file:
        file.write("\r\n1200;\t2")
    with pytest.raises(InputError, match=r"3\.csv: .*Row #6: Expected 11 columns, got 2"):
        compute_frame(read_bitbrains(vm_directory / "rnd"))
    (vm_directory / "cut.zip").write_bytes((vm_directory / "rnd.zip").read_bytes()[:999])
    with pytest.raises(InputError, match=r"cut\.zip.*cut off"):
        read_bitbrains(vm_directory / "cut.zip")


def test_supercloud_keeps_batch_step(tmp_path):
    header = (
        "Step,Node,Series,ElapsedTime,EpochTime,CPUFrequency,CPUTime,CPUUtilization,RSS,VMSize,Pages,ReadMB,WriteMB"
    )
    (tmp_path / "7-timeseries.csv").write_text(
        f"{header}\n-1,n,0,0,1,9,0,0,1,1,0,0,0\nbatch,n,0,0,1,9,5,50,1,1,0,2,0.5\n"
    )
    (tmp_path / "7-summary.csv").write_text("Step,Other\n")
    assert compute_frame(read_supercloud(tmp_path))[["job", "cpu_utilization", "read_write_mb"]].values.tolist() == [
        ["7", 50, 2.5]
    ]


def test_missing_value_is_null_and_word_is_rejected(vm_directory):
    path = vm_directory / "rnd" / "2013-7" / "3.csv"
    path.write_text(f"{HEADER}\n0;NA;;1;1;1;1;1;1;1;1")
    assert compute_frame(read_bitbrains(path))[["cores", "cpu_capacity_mhz"]].isna().all(axis=None)
    path.write_text(f"{HEADER}\n0;two;1;1;1;1;1;1;1;1;1")
    with pytest.raises(InputError, match=r"3\.csv: .*column #1: Row #2.*'two'"):
        compute_frame(read_bitbrains(path))


def test_samples_are_writable(vm_directory):
    samples = compute_frame(read_bitbrains(vm_directory / "rnd" / "2013-7" / "1.csv"))
    samples.loc[0, "cores"] = 64
    assert samples["cores"].max() == 64


def test_real_supercloud_job_is_read(shared):
    assert len(compute_frame(read_supercloud(shared / "data" / "supercloud"))) == 11_172
