//! Allocations, and which of them a call uses.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use super::{Builder, DeviceKey, TraceLine};
use crate::clock::Epoch;
use crate::error::{Result, bail};
use crate::history::overlap;
use crate::trace::dag::{Edge, Node};
use crate::trace::hazards::AllocationState;
use crate::trace::record::{Memory, Ranges, Span};

/// In one call. Each of its ranges may span many allocations.
const MAX_REGIONS: usize = 1 << 22;

pub(in crate::trace) struct Allocation {
    pub number: usize,
    pub device_key: DeviceKey,
    pub memory: Memory,
    /// Whether PyTorch cuts its tensors from it.
    pub is_torch: bool,
    pub addresses: Range<u64>,
    pub state: RefCell<AllocationState>,
    /// Whether its free has been read. The walk may not have reached that yet.
    freed: Cell<bool>,
}

impl PartialEq for Allocation {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for Allocation {}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::trace) enum Effect {
    Read,
    Write,
    Free,
}

/// Bytes of an allocation that a call names.
#[derive(Clone)]
pub(in crate::trace) struct Region {
    pub allocation: Rc<Allocation>,
    /// Offsets in the allocation.
    pub range: Range<u64>,
    pub effect: Effect,
    /// Whether a peer's put or get does it.
    pub remote: bool,
}

impl Region {
    fn is_host(&self) -> bool {
        self.allocation.memory == Memory::Host
    }
}

impl Builder<'_> {
    pub(super) fn allocate(&mut self, line: TraceLine, span: Span, memory: Memory, is_torch: bool) {
        if !span.range().is_empty() {
            let allocation = Rc::new(Allocation {
                number: self.allocation_count,
                device_key: line.device_key(),
                memory,
                is_torch,
                addresses: span.range(),
                state: RefCell::default(),
                freed: Cell::new(false),
            });
            self.allocation_count += 1;
            let addresses = &mut self.process(line.process).addresses;
            addresses.insert(span.range(), allocation);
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
            for (piece, allocation) in self.processes[process as usize]
                .addresses
                .overlapping(&range)
            {
                let Allocation {
                    addresses, freed, ..
                } = &**allocation;
                // The mock rejects a call on the caller's own freed memory. So if one was recorded,
                // the address has been reused for pageable memory.
                if remote || !freed.get() {
                    let Range { start, end } = overlap(piece, &range);
                    let range = start - addresses.start..end - addresses.start;
                    regions.push(Region {
                        allocation: allocation.clone(),
                        range,
                        effect,
                        remote,
                    });
                }
            }
            if regions.len() > MAX_REGIONS {
                bail!("a call is past the limit of {MAX_REGIONS} ranges of memory");
            }
        }
        Ok(regions)
    }

    /// Records that the call which starts at `node` uses `regions` until `epoch`.
    pub(super) fn add_uses(
        &mut self,
        process: u32,
        node: &Node,
        epoch: Epoch,
        regions: Rc<[Region]>,
    ) {
        // Threads pass host memory to each other under locks that the trace does not show, so it is
        // ordered across devices.
        if regions.iter().any(Region::is_host)
            && let Some(known) = &self.processes[process as usize].after_host_calls
        {
            self.out.dag.add_edge(known, node, Edge::HostOnly);
        }
        node.step().uses = Some((epoch, regions));
    }

    fn host_use(&mut self, line: TraceLine, regions: Vec<Region>) -> Node {
        let on_device = regions.iter().filter(|region| !region.is_host());
        let mut device_keys: Vec<_> = on_device.map(|it| it.allocation.device_key).collect();
        if device_keys.is_empty() {
            device_keys.push(line.device_key());
        }
        let queried = self.queried(line);
        let node = self.host_node(line, &device_keys, queried.as_slice());
        let chain = self
            .device(device_keys[0])
            .chain
            .unwrap_or_else(|| self.new_chain());
        self.device(device_keys[0]).chain = Some(chain);
        let epoch = self.next_epoch(chain);
        node.step().epoch = Some(epoch);
        // The uses must come first: `host_call` moves `after_host_calls` behind this node, and an
        // edge from there would form a cycle.
        self.add_uses(line.process, &node, epoch, regions.into());
        self.host_call(line, device_keys[0], &node);
        node
    }

    pub(super) fn copy(&mut self, line: TraceLine, ranges: &Ranges) -> Result<()> {
        let regions = self.regions(line.process, ranges, false)?;
        self.host_use(line, regions);
        Ok(())
    }

    pub(super) fn free(&mut self, line: TraceLine, address: u64) {
        let Some(allocation) = self.process(line.process).addresses.get(&address) else {
            return;
        };
        if allocation.addresses.start == address && !allocation.freed.replace(true) {
            let region = Region {
                allocation: allocation.clone(),
                range: 0..allocation.addresses.end - address,
                effect: Effect::Free,
                remote: false,
            };
            let node = self.host_use(line, vec![region]);
            self.add_internal_edge(line.process, &node);
        }
    }
}
