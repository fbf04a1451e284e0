"""The programs that are compared, and how each is built, tuned and run."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from samples import OURS, Case

ROOT = Path(__file__).resolve().parents[2]
CPUS = len(os.sched_getaffinity(0))
TIMEOUT_S = 300
# MPI is much faster at large sizes if malloc keeps its scratch memory.
MPI_TUNING = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}


class Failed(Exception):
    """A program did not run to its end."""


def output(
    command: list[str], variables: dict[str, str], timeout: float = TIMEOUT_S
) -> str:
    try:
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            text=True,
        ) as process:
            try:
                out, errors = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                # Not kill(): a launcher must get the chance to end its ranks.
                process.terminate()
                raise Failed(f"{' '.join(command)}: no result in {timeout} s") from None
    except OSError as error:
        raise Failed(f"{command[0]}: {error.strerror}") from error
    if process.returncode:
        raise Failed(
            f"{' '.join(command)}: exit {process.returncode}\n{errors.strip()}"
        )
    return out


def times(text: str, sizes: list[int]) -> list[float]:
    rows = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    if len(rows) != len(sizes):
        raise Failed(f"expected {len(sizes)} results, got: {text}")
    return [float(row["time_us"]) for row in rows]


def size_list(sizes: list[int]) -> str:
    return ",".join(map(str, sizes))


@dataclass(frozen=True)
class Ours:
    program: Path
    name: str = OURS

    @staticmethod
    def build() -> "Ours":
        subprocess.run(
            ["cargo", "build", "--release", "--bin", "hccl-rs"], cwd=ROOT, check=True
        )
        return Ours(
            ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/hccl-rs"
        )

    def suits(self, case: Case) -> bool:
        return True

    def run(self, case: Case, sizes: list[int], *flags: str) -> list[float]:
        command = [str(self.program), "bench", case.op, "--json", "-p", str(case.ranks)]
        command += ["-d", case.dtype, "--sizes", size_list(sizes), *flags]
        command += ["--refill"] * case.refill
        return times(output(command, {"HCCL_RS_BACKEND": "mock"}), sizes)


@dataclass(frozen=True)
class Mpi:
    name: str
    mpirun: list[str]
    program: Path
    variables: dict[str, str]
    is_open_mpi: bool

    def suits(self, case: Case) -> bool:
        # MPICH only spins: with more ranks than CPUs, a 1 KiB all-reduce takes it 16 ms.
        return self.is_open_mpi or case.ranks <= CPUS

    def run(self, case: Case, sizes: list[int]) -> list[float]:
        if not self.is_open_mpi:
            binding = "-bind-to core"
        elif case.ranks <= CPUS:
            binding = "--use-hwthread-cpus --map-by core --bind-to hwthread"
        else:
            binding = "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
        kind = "refilled" if case.refill else "unchanged"
        command = [*self.mpirun, *binding.split(), "-n", str(case.ranks)]
        command += [str(self.program), case.op, kind, *map(str, sizes)]
        return times(output(command, MPI_TUNING | self.variables), sizes)


def installed_mpiruns() -> list[Path]:
    """Debian installs both MPIs side by side, and links `mpirun` to one."""
    for names in (["mpirun.openmpi", "mpirun.mpich"], ["mpirun"]):
        if found := [Path(path) for path in map(shutil.which, names) if path]:
            return found
    raise Failed(
        "no mpirun on PATH: install Open MPI and MPICH, or name one with --mpi"
    )


def build_mpi(mpirun: Path, folder: Path) -> list[Mpi]:
    """Compiles mpi_peer.c with the mpicc beside `mpirun`, and gives each tuning worth trying."""
    mpirun = Path(shutil.which(mpirun) or mpirun).absolute()
    about = output([str(mpirun), "--version"], {})
    number = re.search(r"(\d+)\.\d+(\.\d+)?", about)
    is_open_mpi = "Open MPI" in about or "OpenRTE" in about
    if not number or not (is_open_mpi or "HYDRA" in about):
        raise Failed(f"{mpirun} is the mpirun of neither Open MPI nor MPICH")
    name = f"{'Open MPI' if is_open_mpi else 'MPICH'} {number[0]}"
    program = folder / name.replace(" ", "-")
    mpicc = mpirun.with_name(re.sub("mpirun|mpiexec", "mpicc", mpirun.name))
    source = ROOT / "tools/bench/mpi_peer.c"
    command = [str(mpicc), "-O2", "-o", str(program), str(source)]
    # conda's mpicc names a compiler that it does not install, and sets no run path.
    command.append(f"-Wl,-rpath,{mpirun.parent.parent}/lib")
    output(command, {"OMPI_CC": "cc", "MPICH_CC": "cc"})
    if is_open_mpi:
        # Open MPI 5's launcher refuses to start if it is confined to loopback.
        transport = "vader --mca oob_tcp_if_include lo" if int(number[1]) < 5 else "sm"
        flags = f"--mca pml ob1 --mca osc sm --mca btl self,{transport}"
        flags += " --allow-run-as-root" * (os.geteuid() == 0)
        return [Mpi(name, [str(mpirun), *flags.split()], program, {}, True)]
    return [
        Mpi(
            name + suffix,
            [str(mpirun), "-hosts", "localhost"],
            program,
            {"UCX_TLS": "self,sm", "MPIR_CVAR_CH4_CMA_ENABLE": cma},
            False,
        )
        for suffix, cma in (("", "0"), (" with CMA", "1"))
    ]
