#!/usr/bin/env python3
"""Compares the mock with Open MPI and MPICH on this host. See docs/bench.md.

Writes comparison.md, comparison.svg and samples.jsonl. Exits with 1 if a run failed, or with
--strict if a target is missed. Nothing else should run on the machine meanwhile.
"""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import plot
import table
from contenders import CPUS, ROOT, Failed, Mpi, Ours, build_mpi, installed_mpiruns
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
    Samples,
)

EXTRAS = ["memcpy", "16-bit", "many-ranks"]
INPUTS = ["refilled", "unchanged"]


@dataclass(frozen=True)
class Run:
    who: Ours | Mpi
    case: Case
    sizes: list[int]

    def times(self) -> list[float]:
        if isinstance(self.who, Ours) and self.case == WHOLE_JOB:
            start = time.monotonic()
            once = ["--pipelined", "-n", "1", "-w", "0", "-c", "0"]
            self.who.run(Case("all-reduce", MANY_RANKS), self.sizes, *once)
            return [(time.monotonic() - start) * 1e6]
        # The kernel takes some 0.1 s to spread new ranks evenly over too few CPUs.
        untimed = [KIB] * 3 if CPUS < self.case.ranks < MANY_RANKS else []
        return self.who.run(self.case, untimed + self.sizes)[len(untimed) :]


def some_of(choices: Iterable[str]) -> Callable[[str], list[str]]:
    known = {choice.lower(): choice for choice in choices}

    def parse(text: str) -> list[str]:
        words = text.lower().replace("_", "-").replace(",", " ").split()
        if not words or any(word not in known for word in words):
            raise argparse.ArgumentTypeError(f"choose among {','.join(known.values())}")
        return [choice for word, choice in known.items() if word in words]

    return parse


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    subsets: dict[str, list[str]] = {
        "--ops": [*OPERATIONS, *EXTRAS],
        "--ranks": ["2", "8"],
        "--sizes": list(SIZES),
        "--input": INPUTS,
    }
    for flag, choices in subsets.items():
        about = f"any of {', '.join(choices)} (default: all)"
        parser.add_argument(
            flag, type=some_of(choices), default=choices, metavar="A,B", help=about
        )
    parser.add_argument(
        "--rounds", type=int, default=5, help="runs per cell (default: 5)"
    )
    parser.add_argument(
        "--mpi",
        type=Path,
        action="append",
        metavar="MPIRUN",
        help="an MPI to compare with; repeat it for more (default: those on PATH)",
    )
    parser.add_argument(
        "--program", type=Path, help="hccl-rs (default: a fresh release build)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "target/compare",
        help="default: target/compare",
    )
    parser.add_argument(
        "--add", action="store_true", help="keep the samples that --out holds"
    )
    parser.add_argument(
        "--strict", action="store_true", help="fail if a target is missed"
    )
    args = parser.parse_args()
    if args.rounds < (0 if args.add else 1):
        parser.error(
            "--rounds must be at least 1, or 0 with --add to redo only the report"
        )
    return args


def plan(args: argparse.Namespace, ours: Ours, peers: list[Mpi]) -> list[list[Run]]:
    """One round, as groups of runs that are compared with each other and so go back to back."""
    everyone: list[Ours | Mpi] = [ours, *peers]
    groups: dict[Case, list[Run]] = {}
    for op in (op for op in args.ops if op in OPERATIONS):
        sizes = [PUT_BYTES] if op == "put" else [SIZES[name] for name in args.sizes]
        for ranks in map(int, args.ranks):
            for case in (Case(op, ranks, kind == "refilled") for kind in args.input):
                if ranks in OPERATIONS[op].targets:
                    groups[case] = [
                        Run(who, case, sizes) for who in everyone if who.suits(case)
                    ]

    pair = Case("all-reduce", 2)

    def beside_pair(size: int, runs: list[Run]) -> None:
        group = groups.setdefault(pair, [])
        if not any(run.case == pair and size in run.sizes for run in group):
            group.append(Run(ours, pair, [size]))
        group += runs

    if "memcpy" in args.ops:
        beside_pair(64 * MIB, [Run(peers[0], MEMCPY, [64 * MIB])])
        if puts := groups.get(Case("put", 2)):
            puts.append(Run(peers[0], LONE_MEMCPY, [PUT_BYTES]))
    if "16-bit" in args.ops:
        cases = [Case("all-reduce", 2, dtype=dtype) for dtype in ("fp16", "bfp16")]
        beside_pair(4 * MIB, [Run(ours, case, [4 * MIB]) for case in cases])
    if "many-ranks" in args.ops:
        many = Case("all-reduce", MANY_RANKS)
        groups[many] = [Run(ours, many, [KIB]), Run(ours, WHOLE_JOB, [KIB])]
    return list(groups.values())


def measure(groups: list[list[Run]], rounds: int, samples: Samples) -> list[str]:
    """Returns the failures. A run that has failed is not tried again."""
    failures: dict[tuple[str, Case], str] = {}
    for turn in range(rounds):
        for index, group in enumerate(groups):
            progress = f"round {turn + 1} of {rounds}, {index + 1} of {len(groups)}"
            print(f"{progress}: {table.label(group[0].case)}", file=sys.stderr)
            # Each contender goes first in turn.
            first = turn % len(group)
            for run in group[first:] + group[:first]:
                if (run.who.name, run.case) in failures:
                    continue
                try:
                    for size, time_us in zip(run.sizes, run.times(), strict=True):
                        samples.add(run.case, size, run.who.name, time_us)
                except Failed as failure:
                    failures[run.who.name, run.case] = str(failure)
    return list(failures.values())


def machine() -> str:
    model = re.search(
        r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
    )
    return f"{CPUS} CPUs" + (f", {model[1]}" if model else "")


def main() -> int:
    args = arguments()
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    groups = []
    if args.rounds:
        peers = [
            mpi
            for path in args.mpi or installed_mpiruns()
            for mpi in build_mpi(path, out)
        ]
        groups = plan(
            args, Ours(args.program.resolve()) if args.program else Ours.build(), peers
        )
        if not groups:
            raise Failed("nothing to run: ping-pong and put need --ranks 2")
    samples = Samples(out / "samples.jsonl", keep=args.add)
    failures = measure(groups, args.rounds, samples)

    report = table.markdown(samples, machine())
    (out / "comparison.md").write_text(report, encoding="utf-8")
    refilled = [row for row in samples.rows() if row.case.refill]
    picture = plot.svg(refilled or samples.rows())
    (out / "comparison.svg").write_text(picture, encoding="utf-8")
    print(report)
    misses = table.misses(samples)
    for line in [f"missed: {x}" for x in misses] + [f"failed: {x}" for x in failures]:
        print(line, file=sys.stderr)
    print(f"The table, the plot and the samples are in {out}", file=sys.stderr)
    return int(bool(failures or (args.strict and misses)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failed, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare: {error}")
    except KeyboardInterrupt:
        sys.exit("compare: interrupted; --add --rounds 0 reports the samples so far")
