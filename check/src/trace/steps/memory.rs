//! Allocations, and which of them a call uses.

use std::ops::Range;

use super::{Builder, DeviceKey, TraceLine};
use crate::clock::Epoch;
use crate::error::Result;
use crate::history::overlap;
use crate::trace::dag::{Edge, Node};
use crate::trace::record::{Memory, Ranges, Span};

pub(in crate::trace) struct Allocation {
    pub device_key: DeviceKey,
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
pub(in crate::trace) struct Region {
    pub allocation: u32,
    /// Offsets in the allocation.
    pub range: Range<u64>,
    pub effect: Effect,
    /// Whether a peer's put or get does it.
    pub remote: bool,
}

pub(in crate::trace) struct MemoryUse {
    pub region: Region,
    pub call: u32,
    /// When the access has finished.
    pub epoch: Epoch,
}

impl<'a> Builder<'a> {
    pub(super) fn allocate(&mut self, line: TraceLine, span: Span, memory: Memory) {
        let addresses = span.range();
        let number = self.out.allocations.len() as u32;
        if !addresses.is_empty() {
            self.process(line.process)
                .addresses
                .insert(addresses.clone(), number);
            let device_key = line.device_key();
            self.out.allocations.push(Allocation {
                device_key,
                memory,
                addresses,
                freed: false,
            });
        }
    }

    /// The allocations in `ranges`. Other addresses are pageable memory, which is not followed.
    pub(super) fn regions(
        &self,
        process: u32,
        ranges: &Ranges,
        remote: bool,
    ) -> Result<Vec<Region>> {
        let reads = ranges.reads.iter().map(|span| (span.range(), Effect::Read));
        let writes = ranges
            .writes
            .iter()
            .map(|span| (span.range(), Effect::Write));
        let mut regions = Vec::new();
        for (range, effect) in reads.chain(writes).filter(|(range, _)| !range.is_empty()) {
            for (piece, &allocation) in self.processes[process as usize]
                .addresses
                .overlapping(&range)
            {
                let Allocation {
                    addresses, freed, ..
                } = &self.out.allocations[allocation as usize];
                // The mock rejects a call on the caller's own freed memory. So if one was recorded,
                // the address has been reused for pageable memory.
                if remote || !freed {
                    let Range { start, end } = overlap(piece, &range);
                    let range = start - addresses.start..end - addresses.start;
                    regions.push(Region {
                        allocation,
                        range,
                        effect,
                        remote,
                    });
                }
            }
            self.check_limit(regions.len())?;
        }
        Ok(regions)
    }

    fn is_host(&self, region: &Region) -> bool {
        self.out.allocations[region.allocation as usize].memory == Memory::Host
    }

    /// Records that `call` uses `regions` from `node` until `epoch`.
    pub(super) fn add_uses(
        &mut self,
        process: u32,
        node: Node,
        call: u32,
        epoch: Epoch,
        regions: &[Region],
    ) {
        // Threads pass host memory to each other under locks that the trace does not show, so it is
        // ordered across devices.
        if regions.iter().any(|region| self.is_host(region))
            && let Some(known) = self.process(process).after_host_calls
        {
            self.out.dag.add_edge(known, node, Edge::HostOnly);
        }
        let start = self.out.uses.len() as u32;
        let uses = regions.iter().cloned().map(|region| MemoryUse {
            region,
            call,
            epoch,
        });
        self.out.uses.extend(uses);
        self.step(node).uses = start..self.out.uses.len() as u32;
    }

    fn host_use(&mut self, line: TraceLine<'a>, regions: &[Region]) {
        let on_device = regions.iter().filter(|region| !self.is_host(region));
        let mut device_keys: Vec<_> = on_device
            .map(|it| self.out.allocations[it.allocation as usize].device_key)
            .collect();
        if device_keys.is_empty() {
            device_keys.push(line.device_key());
        }
        let node = self.host_node(line, &device_keys, &[]);
        let chain = self
            .device(device_keys[0])
            .chain
            .unwrap_or_else(|| self.new_chain());
        self.device(device_keys[0]).chain = Some(chain);
        let epoch = Epoch {
            chain,
            tick: node + 1,
        };
        self.step(node).epoch = Some(epoch);
        // The uses must come first: `host_call` moves `after_host_calls` behind this node, and an
        // edge from there would form a cycle.
        self.add_uses(
            line.process,
            node,
            self.out.calls.len() as u32,
            epoch,
            regions,
        );
        self.host_call(line, device_keys[0], node);
    }

    pub(super) fn copy(&mut self, line: TraceLine<'a>, ranges: &Ranges) -> Result<()> {
        let regions = self.regions(line.process, ranges, false)?;
        self.host_use(line, &regions);
        Ok(())
    }

    pub(super) fn free(&mut self, line: TraceLine<'a>, address: u64) {
        let Some(&allocation) = self.process(line.process).addresses.get(&address) else {
            return;
        };
        let Allocation {
            addresses, freed, ..
        } = &mut self.out.allocations[allocation as usize];
        if addresses.start == address && !std::mem::replace(freed, true) {
            let range = 0..addresses.end - address;
            let effect = Effect::Free;
            self.host_use(
                line,
                &[Region {
                    allocation,
                    range,
                    effect,
                    remote: false,
                }],
            );
        }
    }
}
