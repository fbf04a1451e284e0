"""What the comparison measures, and the file that holds its measurements."""

import json
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass
from operator import attrgetter
from pathlib import Path

OURS = "hccl-rs"
VERSION = 1
KIB, MIB = 1 << 10, 1 << 20
SIZES = {"1K": KIB, "16K": 16 * KIB, "256K": 256 * KIB, "4M": 4 * MIB, "64M": 64 * MIB}
PUT_BYTES = 32 * MIB
MANY_RANKS = 256


@dataclass(frozen=True)
class Operation:
    targets: dict[int, float]
    """For each number of ranks that it runs on, the speed-up to reach with refilled input, as a
    geometric mean over the sizes."""
    lowest_cell: float = 0
    """The speed-up to reach at every size."""


OPERATIONS = {
    "all-reduce": Operation({2: 1.6, 8: 3}, 0.9),
    "reduce-scatter": Operation({2: 1.6, 8: 3}, 0.9),
    "all-gather": Operation({2: 1.15, 8: 1.5}, 0.9),
    "all-to-all": Operation({2: 1.15, 8: 1.5}, 0.9),
    "broadcast": Operation({2: 1, 8: 1}),
    "ping-pong": Operation({2: 1}),
    "put": Operation({2: 1}),
}


@dataclass(frozen=True)
class Case:
    """One row of the comparison: all but the size."""

    op: str
    ranks: int
    refill: bool = False
    dtype: str = "fp32"


MEMCPY = Case("memcpy", 2)
LONE_MEMCPY = Case("memcpy", 1)
WHOLE_JOB = Case("whole job", MANY_RANKS)


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


class Samples:
    """Times in microseconds, one per run. Each is appended to a JSON Lines file as it comes."""

    def __init__(self, path: Path, keep: bool) -> None:
        self.path = path
        self.times: dict[Case, dict[int, dict[str, list[float]]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(list))
        )
        lines = path.read_text().splitlines() if keep and path.exists() else []
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
                if row["version"] != VERSION:
                    raise ValueError(f"version {row['version']}")
                self.times[Case(**row["case"])][row["bytes"]][row["who"]].append(
                    row["time_us"]
                )
            except (ValueError, KeyError, TypeError) as error:
                message = f"{path}:{number} is not a sample ({error}); delete it, or drop --add"
                raise SystemExit(message) from error
        if not keep:
            path.write_text("")

    def add(self, case: Case, size: int, who: str, time_us: float) -> None:
        self.times[case][size][who].append(time_us)
        row = {
            "version": VERSION,
            "case": asdict(case),
            "bytes": size,
            "who": who,
            "time_us": time_us,
        }
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def medians(self, case: Case, size: int) -> dict[str, float]:
        runs = self.times.get(case, {}).get(size, {})
        return {who: statistics.median(times) for who, times in runs.items()}

    def ours(self, case: Case, size: int) -> float | None:
        return self.medians(case, size).get(OURS)

    def fastest_peer(self, case: Case, size: int) -> tuple[float, str] | None:
        peers = (
            (time, who) for who, time in self.medians(case, size).items() if who != OURS
        )
        return min(peers, default=None)

    def cell(self, case: Case, size: int) -> "Cell | None":
        """The round with the median speed-up, over the peer for which that is lowest.

        Times are compared within a round, since a virtual machine's CPUs move between rounds."""
        runs = self.times[case][size]
        speed_up = attrgetter("speed_up")
        medians = []
        for who in sorted(runs.keys() - {OURS}):
            pairs = zip(runs.get(OURS, []), runs[who], strict=False)
            rounds = sorted((Cell(size, *pair, who) for pair in pairs), key=speed_up)
            if rounds:
                medians.append(rounds[(len(rounds) - 1) // 2])
        return min(medians, key=speed_up, default=None)

    def rows(self) -> list["Row"]:
        """Every case that both sides ran, in the order of the report."""
        rows = []
        for case in self.times:
            found = (self.cell(case, size) for size in sorted(self.times[case]))
            cells = [cell for cell in found if cell]
            if cells:
                rows.append(Row(case, cells))
        order = list(OPERATIONS)
        return sorted(
            rows,
            key=lambda r: (not r.case.refill, r.case.ranks, order.index(r.case.op)),
        )


@dataclass(frozen=True)
class Cell:
    size: int
    ours_us: float
    peer_us: float
    peer: str

    @property
    def speed_up(self) -> float:
        return self.peer_us / self.ours_us


@dataclass(frozen=True)
class Row:
    case: Case
    cells: list[Cell]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(cell.speed_up for cell in self.cells)

    @property
    def target(self) -> float | None:
        """Targets hold for refilled input, over all the sizes."""
        is_whole = self.case.op == "put" or len(self.cells) == len(SIZES)
        targets = OPERATIONS[self.case.op].targets
        return targets.get(self.case.ranks) if is_whole and self.case.refill else None
