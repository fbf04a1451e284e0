//! Allocations, and which of them a call uses.

use std::ops::Range;

use super::{Builder, Line, Seat};
use crate::clock::Epoch;
use crate::error::Result;
use crate::history::overlap;
use crate::trace::dag::{Node, Tie};
use crate::trace::record::{Memory, Ranges, Span};

pub(in crate::trace) struct Allocation {
    pub seat: Seat,
    pub memory: Memory,
    pub addresses: Range<u64>,
    freed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::trace) enum Effect {
    Read,
    Write,
    Free,
}

/// Bytes of an allocation that a call names.
#[derive(Clone)]
pub(in crate::trace) struct Touch {
    pub allocation: u32,
    /// Offsets in the allocation.
    pub range: Range<u64>,
    pub effect: Effect,
    /// Whether a peer's put or get does it.
    pub remote: bool,
}

pub(in crate::trace) struct Use {
    pub touch: Touch,
    pub call: u32,
    /// When it is over.
    pub epoch: Epoch,
}

impl<'a> Builder<'a> {
    pub(super) fn allocate(&mut self, line: Line, span: Span, memory: Memory) {
        let (addresses, number) = (span.range(), self.out.allocations.len() as u32);
        if !addresses.is_empty() {
            self.world(line.process)
                .addresses
                .insert(addresses.clone(), number);
            let seat = line.seat();
            self.out.allocations.push(Allocation {
                seat,
                memory,
                addresses,
                freed: false,
            });
        }
    }

    /// The allocations in `ranges`. Other addresses are pageable memory, which is not followed.
    pub(super) fn touches(
        &self,
        process: u32,
        ranges: &Ranges,
        remote: bool,
    ) -> Result<Vec<Touch>> {
        let reads = ranges.reads.iter().map(|span| (span.range(), Effect::Read));
        let writes = ranges
            .writes
            .iter()
            .map(|span| (span.range(), Effect::Write));
        let mut touches = Vec::new();
        for (range, effect) in reads.chain(writes).filter(|(range, _)| !range.is_empty()) {
            for (piece, &allocation) in self.worlds[process as usize].addresses.overlapping(&range)
            {
                let Allocation {
                    addresses, freed, ..
                } = &self.out.allocations[allocation as usize];
                // The mock refuses freed memory of a caller's own, so that is pageable by now.
                if remote || !freed {
                    let Range { start, end } = overlap(piece, &range);
                    let range = start - addresses.start..end - addresses.start;
                    touches.push(Touch {
                        allocation,
                        range,
                        effect,
                        remote,
                    });
                }
            }
            self.check_limit(touches.len())?;
        }
        Ok(touches)
    }

    fn is_host(&self, touch: &Touch) -> bool {
        self.out.allocations[touch.allocation as usize].memory == Memory::Host
    }

    /// Has `call` use memory from `node` until `epoch`.
    pub(super) fn add_uses(
        &mut self,
        process: u32,
        node: Node,
        call: u32,
        epoch: Epoch,
        touches: &[Touch],
    ) {
        // Threads hand host memory to each other whichever devices they serve.
        if touches.iter().any(|touch| self.is_host(touch))
            && let Some(known) = self.world(process).knowledge
        {
            self.out.dag.tie(known, node, Tie::Aside);
        }
        let start = self.out.uses.len() as u32;
        let uses = touches
            .iter()
            .cloned()
            .map(|touch| Use { touch, call, epoch });
        self.out.uses.extend(uses);
        self.step(node).uses = start..self.out.uses.len() as u32;
    }

    fn host_use(&mut self, line: Line<'a>, touches: &[Touch]) {
        let on_device = touches.iter().filter(|touch| !self.is_host(touch));
        let mut seats: Vec<_> = on_device
            .map(|it| self.out.allocations[it.allocation as usize].seat)
            .collect();
        if seats.is_empty() {
            seats.push(line.seat());
        }
        let node = self.host_node(line, &seats, &[]);
        let lane = self
            .device(seats[0])
            .clock_lane
            .unwrap_or_else(|| self.new_clock_lane());
        self.device(seats[0]).clock_lane = Some(lane);
        let epoch = Epoch {
            lane,
            tick: node + 1,
        };
        self.step(node).epoch = Some(epoch);
        // The uses come first, since the call itself becomes part of the process's knowledge.
        self.add_uses(
            line.process,
            node,
            self.out.calls.len() as u32,
            epoch,
            touches,
        );
        self.host_call(line, seats[0], node);
    }

    pub(super) fn copy(&mut self, line: Line<'a>, ranges: &Ranges) -> Result<()> {
        let touches = self.touches(line.process, ranges, false)?;
        self.host_use(line, &touches);
        Ok(())
    }

    pub(super) fn free(&mut self, line: Line<'a>, address: u64) {
        let Some(&allocation) = self.world(line.process).addresses.get(&address) else {
            return;
        };
        let Allocation {
            addresses, freed, ..
        } = &mut self.out.allocations[allocation as usize];
        if addresses.start == address && !std::mem::replace(freed, true) {
            let (range, effect) = (0..addresses.end - address, Effect::Free);
            self.host_use(
                line,
                &[Touch {
                    allocation,
                    range,
                    effect,
                    remote: false,
                }],
            );
        }
    }
}
