//! Compares what the ranks hold at the end with what the collective promises.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use super::bytes;
use super::contents::{Contents, Corruption, Value};
use super::graph::Graph;
use super::run::Run;
use crate::error::Result;
use crate::report::{FindingKind, Findings, counted};
use crate::schedule::{Block, Buffer, Collective};

/// `rank 3`, or `ranks 0-2, 5`.
fn rank_list(ranks: impl IntoIterator<Item = Range<u32>>) -> String {
    let runs: RangeSet<u32> = ranks.into_iter().collect();
    let mut texts: Vec<_> = runs
        .iter()
        .take(8)
        .map(|run| match run.len() {
            1 => run.start.to_string(),
            _ => format!("{}-{}", run.start, run.end - 1),
        })
        .collect();
    if runs.len() > texts.len() {
        texts.push("and more".to_owned());
    }
    let one = runs.len() == 1 && runs.iter().all(|run| run.len() == 1);
    format!(
        "{} {}",
        if one { "rank" } else { "ranks" },
        texts.join(", ")
    )
}

fn cause(corruption: Corruption, collective: &Collective) -> String {
    match (corruption, collective.reduction()) {
        (Corruption::ReadsUnwritten, _) => "reads bytes that were never written".to_owned(),
        (Corruption::ReducesIntoUnwritten, _) => {
            "reduces into bytes that were never written".to_owned()
        }
        (Corruption::Twice(rank), _) => format!("adds the input of rank {rank} a second time"),
        (Corruption::Misplaced, _) => "combines different positions of the inputs".to_owned(),
        (Corruption::SplitsElement, _) => {
            format!("cuts through an element of {}", collective.dtype)
        }
        (Corruption::WrongReduction, Some(expected)) => {
            format!("does not reduce by {} {}", expected.dtype, expected.op)
        }
        (Corruption::WrongReduction, None) => format!("reduces, which {} must not", collective.op),
    }
}

/// A range of a rank's buffer.
type Extent = (u32, Buffer, Range<u64>);

struct ResultChecker<'a> {
    graph: &'a Graph<'a>,
    findings: &'a mut Findings,
    /// For each step and kind of corruption: the first range of the result that it reaches, and the
    /// number of such ranges.
    corrupt: BTreeMap<(u32, Corruption), (Extent, usize)>,
    /// The step that last changed each byte of a rank's input and output.
    writers: BTreeMap<(u32, Buffer), RangeMap<u64, u32>>,
}

impl ResultChecker<'_> {
    /// Reports a range, with the task that last changed it.
    fn report_wrong(
        &mut self,
        rank: u32,
        buffer: Buffer,
        range: Range<u64>,
        fault: impl FnOnce() -> String,
    ) {
        self.findings.add(FindingKind::Semantics, || {
            let writer = self
                .writers
                .get(&(rank, buffer))
                .and_then(|map| map.get(&range.start));
            let witness = writer.iter().map(|&&step| self.graph.site(step)).collect();
            let (name, bytes) = bytes(rank, buffer, range);
            (format!("{name} {}", fault()), witness, bytes)
        });
    }

    fn check_piece(&mut self, rank: u32, block: &Block, range: Range<u64>, value: Option<Value>) {
        let sources = block
            .source
            .map_or(0..self.graph.schedule.ranks(), |rank| rank..rank + 1);
        let expected_shift = block.source_offset as i64 - block.offset as i64;
        let start = range.start as i64;
        let end = range.end as i64;
        let input = |shift: i64, ranks: String| {
            format!("INPUT[{}..{}] of {ranks}", start + shift, end + shift)
        };
        let expected = || input(expected_shift, rank_list([sources.clone()]));
        match value {
            None => self.report_wrong(rank, block.buffer, range, || {
                format!("is never written; it lacks {}", expected())
            }),
            Some(Value::Corrupt(step, corruption)) => {
                self.corrupt
                    .entry((step, corruption))
                    .or_insert(((rank, block.buffer, range), 0))
                    .1 += 1;
            }
            Some(Value::Inputs { shift, ranks }) => {
                let among = |at: Option<&u32>| at.is_some_and(|rank| sources.contains(rank));
                let in_place =
                    shift == expected_shift && among(ranks.first()) && among(ranks.last());
                if in_place && ranks.len() == sources.len() {
                    return;
                }
                self.report_wrong(rank, block.buffer, range, || {
                    let held: RangeSet<u32> = ranks.iter().map(|&rank| rank..rank + 1).collect();
                    if in_place {
                        format!("lacks {}", input(shift, rank_list(held.gaps(&sources))))
                    } else {
                        format!(
                            "holds {} in place of {}",
                            input(shift, rank_list(held)),
                            expected()
                        )
                    }
                });
            }
        }
    }
}

/// Replays the run, which must have finished.
pub(super) fn check_result(
    graph: &Graph,
    run: &Run,
    collective: &Collective,
    findings: &mut Findings,
) -> Result<()> {
    let schedule = graph.schedule;
    let layout = collective.layout(schedule.ranks())?;
    let mut contents = Contents::new(collective, schedule.ranks(), schedule.task_count());
    let mut checker = ResultChecker {
        graph,
        findings,
        corrupt: BTreeMap::new(),
        writers: BTreeMap::new(),
    };
    for &step in &run.order {
        let rank = graph.step(step).id.rank;
        let Some(movement) = graph.task(step).and_then(|task| task.movement(rank)) else {
            continue;
        };
        contents.apply(step, &movement)?;
        let visible = movement
            .pairs()
            .filter(|(_, dst)| matches!(dst.buffer, Buffer::Input | Buffer::Output));
        for (_, dst) in visible {
            let writers = checker
                .writers
                .entry((movement.dst_rank, dst.buffer))
                .or_default();
            writers.insert(dst.range(), step);
        }
    }
    for rank in 0..schedule.ranks() {
        let blocks = layout.blocks(rank);
        contents.spend(blocks.len() / 4)?;
        let filled = || blocks.iter().filter(|block| block.size > 0);
        for block in filled() {
            for (range, value) in
                contents.pieces(rank, block.buffer, block.offset..block.offset + block.size)?
            {
                checker.check_piece(rank, block, range, value);
            }
        }
        // What lies between displaced blocks is the caller's.
        if !collective.recv_displs.is_empty() {
            let expected: RangeSet<u64> = filled()
                .map(|block| block.offset..block.offset + block.size)
                .collect();
            for gap in expected.gaps(&(0..u64::MAX)) {
                for (range, value) in contents.pieces(rank, Buffer::Output, gap)? {
                    if value.is_some() {
                        checker.report_wrong(rank, Buffer::Output, range, || {
                            "is written, but lies outside every block".to_owned()
                        });
                    }
                }
            }
        }
    }
    for ((step, corruption), ((rank, buffer, range), count)) in checker.corrupt {
        checker.findings.add(FindingKind::Semantics, || {
            let (name, bytes) = bytes(rank, buffer, range);
            let mut message = format!(
                "a task {}, which spoils {name}",
                cause(corruption, collective)
            );
            if count > 1 {
                message += &format!(" and {}", counted(count - 1, "more range"));
            }
            (message, vec![graph.site(step)], bytes)
        });
    }
    Ok(())
}
