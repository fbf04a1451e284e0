"""The comparison as Markdown."""

import itertools
from dataclasses import dataclass

from samples import (
    KIB,
    LONE_MEMCPY,
    MANY_RANKS,
    MEMCPY,
    MIB,
    OPERATIONS,
    PUT_BYTES,
    SIZES,
    WHOLE_JOB,
    Case,
    Row,
    Samples,
    size_name,
)


@dataclass(frozen=True)
class Limit:
    """A figure that is not a speed-up over MPI, and its target."""

    what: str
    value: float
    bound: float
    is_ceiling: bool

    @property
    def is_met(self) -> bool:
        return self.value <= self.bound if self.is_ceiling else self.value >= self.bound


def limits(samples: Samples) -> list[Limit]:
    found = []
    pair = Case("all-reduce", 2)
    ours, memcpy = samples.ours(pair, 64 * MIB), samples.fastest_peer(MEMCPY, 64 * MIB)
    if ours and memcpy:
        what = "64 MiB all-reduce on 2 ranks: time over that of a memcpy on both"
        found.append(Limit(what, ours / memcpy[0], 1.2, True))
    put = samples.ours(Case("put", 2), PUT_BYTES)
    if put and (memcpy := samples.fastest_peer(LONE_MEMCPY, PUT_BYTES)):
        what = "1,024 puts of 32 KiB: bytes per second over one memcpy's"
        found.append(Limit(what, memcpy[0] / put, 0.8, False))
    for dtype in ("fp16", "bfp16"):
        full = samples.ours(pair, 4 * MIB)
        half = samples.ours(Case("all-reduce", 2, dtype=dtype), 4 * MIB)
        if full and half:
            what = (
                f"4 MiB all-reduce on 2 ranks: bytes per second of {dtype} over fp32's"
            )
            found.append(Limit(what, full / half, 0.5, False))
    if time := samples.ours(Case("all-reduce", MANY_RANKS), KIB):
        found.append(
            Limit(
                f"{MANY_RANKS} processes: ms per 1 KiB all-reduce", time / 1e3, 20, True
            )
        )
    if time := samples.ours(WHOLE_JOB, KIB):
        what = f"{MANY_RANKS} processes: seconds to start, form a group, all-reduce and exit"
        found.append(Limit(what, time / 1e6, 1, True))
    return found


def label(case: Case) -> str:
    return f"{case.op}, {case.ranks} ranks" + ", refilled input" * case.refill


def misses(samples: Samples) -> list[str]:
    found = []
    for row in samples.rows():
        if row.target and row.mean < row.target:
            found.append(
                f"{label(row.case)}: {row.mean:.2f}x, for a target of {row.target:g}x"
            )
        lowest = OPERATIONS[row.case.op].lowest_cell
        found += [
            f"{label(row.case)}, {size_name(cell.size)}: {cell.speed_up:.2f}x, below {lowest}x"
            for cell in row.cells
            if cell.speed_up < lowest and row.case.refill
        ]
    return found + [f"{x.what}: {x.value:.2f}" for x in limits(samples) if not x.is_met]


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"


def grid(head: list[str], body: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *body]
    )


def speed_ups(rows: list[Row], letters: dict[str, str]) -> str:
    used = {cell.size for row in rows for cell in row.cells}
    sizes = [size for size in SIZES.values() if size in used]
    body = []
    for row in rows:
        texts = {
            cell.size: f"**{cell.speed_up:.2f}x** "
            f"{figure(cell.ours_us)} / {figure(cell.peer_us)} {letters[cell.peer]}"
            for cell in row.cells
        }
        target = ""
        if row.target:
            target = f"{row.target:g}x, {'met' if row.mean >= row.target else 'MISSED'}"
        if row.case.op == "put":
            (text,) = texts.values()
            body.append(["put, 1,024 x 32 KiB", *[""] * len(sizes), text, target])
        else:
            cells = [texts.get(size, "") for size in sizes]
            body.append([row.case.op, *cells, f"**{row.mean:.2f}x**", target])
    return grid(["", *map(size_name, sizes), "Geometric mean", "Target"], body)


def markdown(samples: Samples, machine: str) -> str:
    rows = samples.rows()
    runs = [
        (who, len(times))
        for row in rows
        for cell in row.cells
        for who, times in samples.times[row.case][cell.size].items()
    ]
    parts = []
    if rows:
        peers = sorted({who for who, _ in runs} - {"hccl-rs"})
        letters = {peer: chr(ord("a") + index) for index, peer in enumerate(peers)}
        counts = sorted({count for _, count in runs})
        rounds = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        parts.append(
            f"{machine}. The median of {rounds} round(s). A cell is the mock's speed-up over "
            "the fastest peer, then the mock's µs / that peer's µs. Peers: "
            + "; ".join(f"{letter}, {peer}" for peer, letter in letters.items())
            + "."
        )
        for (refill, ranks), group in itertools.groupby(
            rows, lambda r: (r.case.refill, r.case.ranks)
        ):
            parts.append(
                f"### {ranks} ranks, {'refilled' if refill else 'unchanged'} input"
            )
            parts.append(speed_ups(list(group), letters))
    if others := limits(samples):
        body = [
            [
                x.what,
                figure(x.value),
                f"at {'most' if x.is_ceiling else 'least'} {x.bound:g}, "
                + ("met" if x.is_met else "MISSED"),
            ]
            for x in others
        ]
        parts += ["### Other targets", grid(["", "Measured", "Target"], body)]
    lost = [
        f"- {label(row.case)}, {size_name(cell.size)}: {cell.speed_up:.2f}x of {cell.peer}"
        for row in rows
        for cell in row.cells
        if cell.speed_up < 1
    ]
    if rows:
        parts += ["### Cells that the mock loses", "\n".join(lost) or "None."]
    return "\n\n".join(parts) + "\n"
