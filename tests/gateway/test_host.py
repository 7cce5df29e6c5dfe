import pytest

from laneway.gateway import host


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/", {"memory.max": "700"}),
        ("0::/pod/app", {"pod/memory.max": "700", "pod/app/memory.max": "max"}),
        ("4:memory:/hidden/app", {"memory/memory.limit_in_bytes": "700"}),
        ("0::/", {"cpu.max": "70000 100"}),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "7000", "cpu/cpu.cfs_period_us": "10"}),
    ],
)
def test_a_containers_limit_is_found(tmp_path, monkeypatch, line, files):
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    for name, limit in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    (own := tmp_path / "own").write_text(f"1:pids:/\n{line}\n")
    assert [
        n for each in (host._MEMORY_FILES, host._CPU_FILES) for n in host._cgroup_limits(each, own)
    ] == [700]
