"""What the mock and the checker know of a mistake reaches a PyTorch program."""

import os
import subprocess
import sys
from pathlib import Path

JOBS = Path(__file__).parent / "jobs"
DEADLINE_SECONDS = 300


def run(*command, env=None):
    return subprocess.run(
        ["timeout", str(DEADLINE_SECONDS), *command],
        env=os.environ | (env or {}),
        capture_output=True,
        check=False,
        text=True,
    )


def line_of(job, start):
    lines = [line for line in job.stdout.splitlines() if line.startswith(start)]
    assert len(lines) == 1, job.stdout + job.stderr
    return lines[0]


def check_side_stream(folder, choice):
    trace = folder / "trace"
    script = [sys.executable, JOBS / "side_stream.py", folder / "store", choice]
    job = run(*script, env={"HCCL_MOCK_TRACE": str(trace)})
    assert job.returncode == 0, job.stderr
    return run("hccl-rs", "check", trace)


def test_reading_the_result_of_a_mismatch_raises_with_both_calls(torchrun):
    # Otherwise torch_npu's watchdog ends the process within a second of the failure.
    job = torchrun(JOBS / "mismatch.py", env={"HCCL_ASYNC_ERROR_HANDLING": "0"})
    for rank in range(2):
        outcome = line_of(job, f"rank {rank} ")
        assert outcome.startswith(f"rank {rank} raised")
        assert "rank 0 called AllReduce(4 x fp32, sum)" in outcome
        assert "rank 1 called AllReduce(8 x fp32, sum)" in outcome


def test_what_the_mock_lacks_is_named_in_the_exception():
    job = run(sys.executable, JOBS / "unmodelled.py")
    assert "the mock has no operator Erf" in line_of(job, "missing_operator raised")
    explanation = "aclrtReserveMemAddress: the mock does not model this call"
    assert explanation in line_of(job, "missing_call raised")


def test_the_checker_finds_a_missing_wait_stream(tmp_path):
    report = check_side_stream(tmp_path, "forget")
    assert report.returncode == 1, report.stdout + report.stderr
    conflicts = [
        it for it in report.stdout.splitlines() if it.startswith("memory-conflict")
    ]
    assert any("aclnnInplaceAdds" in it and "HcclAllReduce" in it for it in conflicts)


def test_the_checker_is_silent_on_a_correct_program(tmp_path):
    report = check_side_stream(tmp_path, "wait")
    assert report.returncode == 0, report.stdout + report.stderr
    assert report.stdout.splitlines()[1:] == ["no findings"]
