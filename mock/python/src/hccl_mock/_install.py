"""The CANN install in this package, and how a process comes to use it."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path

from ._library import is_mock_in_use

ROOT_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ATB_HOME_PATH")
LIBRARY_FOLDERS = ("lib64", "lib")
# A folder with one of these belongs to some CANN or ATB.
CANN_LIBRARIES = ("libascendcl.so", "libhccl.so", "libopapi.so", "liblcal.so")


def install_dir() -> Path:
    """The root of the mock's CANN install, with `lib64`, `include` and `set_env.sh`."""
    return Path(__file__).absolute().with_name("cann")


def environment(base: Mapping[str, str] | None = None) -> dict[str, str]:
    """A copy of `base`, or of this process's environment, in which a program runs on the mock.

    Another CANN's folders are taken off `LD_LIBRARY_PATH`. A library that the mock lacks would
    otherwise be loaded from there, and be given the mock's handles.
    """
    variables = dict(os.environ if base is None else base)
    root = install_dir()
    if any(separator in str(root) for separator in ":;"):
        raise RuntimeError(
            f"LD_LIBRARY_PATH cannot name {root}; install hccl-mock under a path with no : or ;"
        )
    inherited = variables.get("LD_LIBRARY_PATH", "")
    folders = [str(root / folder) for folder in LIBRARY_FOLDERS]
    if inherited:
        folders += [it for it in inherited.split(":") if not holds_cann(it)]
    variables["LD_LIBRARY_PATH"] = ":".join(folders)
    variables.update(dict.fromkeys(ROOT_VARIABLES, str(root)))
    variables["ASCEND_OPP_PATH"] = str(root / "opp")
    variables["PATH"] = ":".join([str(root / "bin"), *os.get_exec_path(variables)])
    return variables


def holds_cann(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, name)) for name in CANN_LIBRARIES)


def activate() -> None:
    """Puts this process and its later children on the mock, as `hccl-mock exec` would have.

    Call it before `import torch`, which loads torch_npu. On the mock already, it does nothing.

    Raises:
        RuntimeError: a real CANN is loaded, or was on `LD_LIBRARY_PATH` when the process started.
            The two would be mixed.
    """
    is_mock = is_mock_in_use()
    if is_mock:
        return
    if is_mock is not None:
        raise RuntimeError(
            "this process has loaded a real CANN, or has one on its LD_LIBRARY_PATH; "
            "start it with `hccl-mock exec -- COMMAND`"
        )
    os.environ.update(environment())
    # The dynamic linker has read LD_LIBRARY_PATH already, but it finds a loaded library by name.
    for folder in LIBRARY_FOLDERS:
        for path in sorted((install_dir() / folder).glob("*.so")):
            ctypes.CDLL(str(path))
