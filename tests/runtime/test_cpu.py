import os

import pytest

from trtship.errors import OptionError
from trtship.runtime import cpu
from trtship.runtime.backends.onnxruntime import create_session_options


def test_read_cgroup_quota_returns_minimum_over_ancestors(tmp_path):
    for name, content in {
        "proc/self/cgroup": "0::/a/b\n",
        "sys/fs/cgroup/cpu.max": "800000 100000\n",
        "sys/fs/cgroup/a/cpu.max": "250000 100000\n",
        "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (cpu.read_cgroup_quota(tmp_path), cpu.read_cgroup_quota(tmp_path / "missing")) == (3, None)


@pytest.mark.parametrize(("value", "expected"), [("1", 1), ("9999", len(os.sched_getaffinity(0)))])
def test_cores_variable_limits_thread_count(monkeypatch, value, expected):
    monkeypatch.setenv("TRTSHIP_CORES", value)
    assert cpu.get_usable_core_count() == create_session_options().intra_op_num_threads == expected


@pytest.mark.parametrize("value", ["half", "0", "-1"])
def test_cores_variable_rejects_invalid_value(monkeypatch, value):
    monkeypatch.setenv("TRTSHIP_CORES", value)
    with pytest.raises(OptionError, match=f"TRTSHIP_CORES must be a positive integer, got '{value}'"):
        cpu.get_usable_core_count()
