"""The installed package and its commands. These tests need no PyTorch."""

import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import hccl_mock
import pytest

SCRIPTS = Path(sysconfig.get_path("scripts"))
EXEC = [SCRIPTS / "hccl-mock", "exec", "--"]
CLIENT = Path(__file__).parents[2] / "cdylib/tests/clients/client.py"


def run(*command, **variables):
    """Runs a command with no Rust, no CANN and no checkout in sight."""
    return subprocess.run(
        command,
        env={"PATH": "/usr/bin:/bin"} | variables,
        cwd="/",
        capture_output=True,
        text=True,
        check=False,
        timeout=120,
    )


def output(*command, **variables):
    done = run(*command, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


def python(code):
    return [sys.executable, "-c", f"import ctypes, os, hccl_mock\n{code}"]


@pytest.fixture(scope="module")
def real_cann(tmp_path_factory):
    """A folder with the ACL of some other CANN."""
    folder = tmp_path_factory.mktemp("Ascend")
    command = ["cc", "-shared", "-xc", "-", "-o", folder / "libascendcl.so"]
    subprocess.run(command, input=b"int aclInit(void) { return 77; }", check=True)
    return str(folder)


def test_a_client_runs_under_exec_and_the_checker_finds_its_mismatch(tmp_path):
    said = output(*EXEC, sys.executable, CLIENT, HCCL_MOCK_TRACE=str(tmp_path))
    assert said == "3 ranks agree\n"
    report = run(*EXEC, "hccl-rs", "check", tmp_path)
    assert report.returncode == 1 and "call-mismatch" in report.stdout, report


def test_exec_sets_what_set_env_sh_does():
    def variables(*command):
        lines = output(*command, LD_LIBRARY_PATH="/opt/mine").splitlines()
        ours = (it for it in lines if str(hccl_mock.install_dir()) in it)
        return {it.removesuffix(f":{SCRIPTS}") for it in ours}

    root = output(SCRIPTS / "hccl-mock", "path").strip()
    sourced = variables("bash", "-c", 'source "$0/set_env.sh" && env', root)
    assert len(sourced) > 1
    assert variables(*EXEC, "env") == sourced
    assert os.access(f"{root}/bin/hccn_tool", os.X_OK)


def test_exec_passes_on_arguments_status_and_signals():
    arguments = ["--", "-h", "", "a b", "$HOME", "昇腾"]
    assert (
        output(*EXEC, "printf", "%s\\n", *arguments[1:]).splitlines() == arguments[1:]
    )
    assert output(*EXEC, "sh", "-c", 'echo "$0" "$1"', *arguments) == "-- -h\n"
    assert run(*EXEC[:2], "sh", "-c", "exit 7").returncode == 7
    assert run(*EXEC, "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    "command, status, clue",
    [([], 2, "needs a command"), (["absent"], 127, "absent"), (["/etc"], 126, "/etc")],
)
def test_exec_says_why_it_cannot_run_a_command(command, status, clue):
    done = run(*EXEC, *command)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, 1)
    assert clue in done.stderr


def test_a_real_cann_is_not_shadowed_unasked(real_cann):
    code = """
faults = hccl_mock.inject_faults("oom").__enter__
for call in (hccl_mock.activate, hccl_mock.enable_host_fallback, faults):
    try:
        call()
    except RuntimeError as error:
        print(error)
assert ctypes.CDLL("libascendcl.so").aclInit() == 77
assert not hccl_mock.is_active() and "ASCEND_HOME_PATH" not in os.environ
"""
    refusals = output(*python(code), LD_LIBRARY_PATH=real_cann)
    assert refusals.count("hccl-mock exec") == 3


@pytest.mark.parametrize("is_exec", [True, False])
def test_when_asked_the_process_and_its_children_get_the_mock(real_cann, is_exec):
    code = """
hccl_mock.activate()
assert hccl_mock.is_active() and ctypes.CDLL("libascendcl.so").aclInit(None) == 0
print(os.environ["LD_LIBRARY_PATH"])
"""
    if is_exec:
        path = output(*EXEC, *python(code), LD_LIBRARY_PATH=f"{real_cann}:/opt/mine")
    else:
        path = output(*python(code), LD_LIBRARY_PATH="/opt/mine")
    root = hccl_mock.install_dir()
    assert path.strip().split(os.pathsep) == [
        f"{root}/lib64",
        f"{root}/lib",
        "/opt/mine",
    ]


def test_a_fault_reaches_a_client_that_is_not_torch():
    code = """
acl = ctypes.CDLL("libascendcl.so")
with hccl_mock.inject_faults("fail call=aclrtSetDevice code=507033"):
    print(acl.aclInit(None), acl.aclrtSetDevice(0))
print(acl.aclrtSetDevice(0))
"""
    assert output(*EXEC, *python(code)).split() == ["0", "507033", "0"]
