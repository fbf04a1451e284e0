"""Builds the mock and the `hccl-rs` command with Cargo, and puts them in the wheel."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CARGO_ARGUMENTS = "--release --package hccl-rs --package hccl-mock-cdylib"


def build_programs(checkout: Path) -> dict[str, str]:
    """Returns the path of each program that Cargo has built, by its name."""
    if shutil.which("cargo") is None:
        raise SystemExit(
            "hccl-mock: cargo is not on PATH; install Rust 1.94 or later, "
            "or install a wheel that was built elsewhere"
        )
    arguments = shlex.split(os.environ.get("HCCL_WHEEL_CARGO_ARGS") or CARGO_ARGUMENTS)
    command = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics"]
    built = subprocess.run(
        command + arguments, cwd=checkout, stdout=subprocess.PIPE, check=False
    )
    if built.returncode != 0:
        raise SystemExit("hccl-mock: Cargo's build has failed; its errors are above")
    messages = map(json.loads, built.stdout.splitlines())
    return {
        message["target"]["name"]: message["executable"]
        for message in messages
        if message.get("executable")
    }


def wheel_tag() -> str:
    """The libraries need the glibc that they were built with, and no certain Python."""
    library, version = platform.libc_ver()
    if library != "glibc":
        raise SystemExit("hccl-mock: it needs Linux with glibc, as CANN does")
    major, minor = version.split(".")[:2]
    return f"py3-none-manylinux_{major}_{minor}_{platform.machine()}"


class CargoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel":
            raise SystemExit(
                "hccl-mock: it is built from the whole repository, so it has no source "
                "distribution; run `pip wheel ./mock/python`"
            )
        build_data["tag"] = wheel_tag()
        build_data["pure_python"] = False

        programs = build_programs(Path(self.root).resolve().parents[1])
        build_data["shared_scripts"][programs["hccl-rs"]] = "hccl-rs"

        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            cann = Path(self.root, "src/hccl_mock/cann")
        else:
            cann = Path(self.scratch.name)
            build_data["force_include"][str(cann)] = "hccl_mock/cann"
        subprocess.run([programs["hccl-mock-install"], cann], check=True)

    def finalize(self, version: str, build_data: dict[str, Any], path: str) -> None:
        self.scratch.cleanup()
