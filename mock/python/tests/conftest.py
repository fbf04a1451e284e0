"""These tests run under `hccl-mock exec`, with torch_npu. `.ci/steps/torch` has the commands."""

import os
import subprocess
import sys

import pytest

DEADLINE_SECONDS = 300


@pytest.fixture(scope="session")
def torchrun():
    """Runs a script as a job of its own, and returns the finished process with its output."""

    def run(script, *arguments, ranks=2, env=None):
        # `timeout` ends torchrun with SIGTERM, which it passes on to the ranks.
        command = ["timeout", "-k", "40", str(DEADLINE_SECONDS), sys.executable]
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        command += ["--local-addr=127.0.0.1", script, *arguments]
        return subprocess.run(
            command,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            check=False,
        )

    return run
