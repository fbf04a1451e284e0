"""A program that starts outside `hccl-mock exec`. The tests share it, as torch loads slowly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("trace")


@pytest.fixture(scope="module")
def job(trace):
    rank = {"HCCL_RS_RANK": "0", "HCCL_RS_SIZE": "1", "HCCL_RS_JOB": str(trace)}
    rank |= {"HCCL_RS_LOCAL_RANK": "0", "HCCL_RS_LOCAL_SIZE": "1"}
    mock = {"HCCL_MOCK_TRACE": str(trace), "HCCL_RS_BACKEND": "mock"}
    return subprocess.run(
        [sys.executable, Path(__file__).parent / "jobs/one_process.py"],
        env={"PATH": os.environ["PATH"]} | rank | mock,
        capture_output=True,
        text=True,
        check=False,
        timeout=300,
    )


def test_torch_starts_after_rust_has_initialised_acl_and_both_exit_cleanly(job):
    assert job.returncode == 0, job.stderr
    assert "tensor([1., 2., 4.], device='npu:0')" in job.stdout


def test_without_the_fallback_the_operator_is_named(job):
    assert "Cos" in job.stdout.partition("without the fallback:")[2]


def test_the_checker_finds_the_mistakes_of_operators_on_the_host(job, trace):
    report = subprocess.run(
        ["hccl-rs", "check", trace], capture_output=True, text=True, check=False
    )
    assert report.returncode == 1, report
    for clue in ("memory-conflict", "aten::sqrt", "aten::neg"):
        assert clue in report.stdout
    for clue in ("unwritten-read", "aten::sub_", "\n2 findings"):
        assert clue in report.stdout
