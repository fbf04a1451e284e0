"""The `hccl-mock` command."""

import argparse
import os
import signal
import sys
import sysconfig
from importlib.metadata import version
from typing import NoReturn

from ._install import environment, install_dir


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="hccl-mock",
        description="Run programs for Ascend NPUs on a CPU mock of CANN.",
        epilog="The command hccl-rs, which checks traces, is installed beside this one.",
    )
    root.add_argument(
        "--version", action="version", version=f"hccl-mock {version('hccl-mock')}"
    )
    commands = root.add_subparsers(dest="action", required=True)
    run = commands.add_parser(
        "exec",
        usage="hccl-mock exec -- COMMAND [ARGUMENT...]",
        help="run a command on the mock, even where a real CANN is installed",
        description="Run a command, such as torchrun or pytest, on the mock. "
        "The variables HCCL_MOCK_* configure the mock.",
    )
    run.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER)
    commands.add_parser("path", help="print the root of the mock's CANN install")
    return root


def fail(status: int, message: str) -> NoReturn:
    print(f"hccl-mock: {message}", file=sys.stderr)
    sys.exit(status)


def execute(command: list[str]) -> NoReturn:
    """Becomes the command, so that signals and the exit status are its own."""
    try:
        variables = environment()
    except RuntimeError as error:
        fail(2, str(error))
    # This finds torchrun and hccl-rs in a virtual environment that was not activated.
    path = [*os.get_exec_path(variables), sysconfig.get_path("scripts")]
    variables["PATH"] = os.pathsep.join(dict.fromkeys(path))
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        status = 127 if isinstance(error, FileNotFoundError) else 126
        fail(status, f"cannot run {command[0]}: {error.strerror}")


def main() -> None:
    arguments = parser().parse_args()
    if arguments.action == "path":
        print(install_dir())
        return
    command = arguments.command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        fail(2, "exec needs a command, as in `hccl-mock exec -- pytest`")
    execute(command)
