//! Memory that is exposed, and the views that ranks have of it.

use std::{collections::BTreeMap, fmt, ptr};

use cann_sys::*;

use super::{
    grant::{Grant, OwnGrant},
    internal,
};
use crate::{
    error::{Fail, Result},
    memory::{MemoryLocation, Span, heap},
    os::{self, HUGE_PAGE},
    platform::Chip,
    settings::settings,
};

/// A range of addresses, as its owner registered it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct MemoryRange {
    pub(super) address: usize,
    pub(super) bytes: usize,
    pub(super) is_host: bool,
}

impl MemoryRange {
    pub(super) fn of(mem: &HcclMem) -> Self {
        Self {
            address: mem.addr.addr(),
            bytes: mem.size as usize,
            is_host: mem.type_ == HcclMemType::HCCL_MEM_TYPE_HOST,
        }
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        let reaches = |a: Self, b: Self| a.address.saturating_add(a.bytes) > b.address;
        self.is_host == other.is_host && reaches(self, other) && reaches(other, self)
    }

    pub(super) fn holds(self, address: usize, bytes: usize) -> bool {
        let into = address.wrapping_sub(self.address);
        into < self.bytes && bytes <= self.bytes - into
    }
}

impl fmt::Display for MemoryRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_host { "host" } else { "device" };
        write!(
            f,
            "{} bytes of {kind} memory at {:#x}",
            self.bytes, self.address
        )
    }
}

/// Exposed memory of any rank, as this process reaches it.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub(super) range: MemoryRange,
    pub(super) start: *mut u8,
    pub(super) grant: Grant,
}

// SAFETY: no reference to device or pinned memory is ever made.
unsafe impl Send for Window {}
// SAFETY: as above.
unsafe impl Sync for Window {}

/// Windows that do not overlap, by address, each with the number of times that it was added.
#[derive(Default)]
pub(super) struct Windows(BTreeMap<usize, (Window, usize)>);

impl Windows {
    /// Fails with the range that overlaps. A revoked window is removed instead.
    pub(super) fn add(&mut self, window: Window) -> Result<(), MemoryRange> {
        let MemoryRange { address, bytes, .. } = window.range;
        while let Some((&at, (other, count))) = self.0.range_mut(..address + bytes).next_back()
            && other.range.overlaps(window.range)
        {
            if other.range == window.range && other.grant == window.grant {
                *count += 1;
                return Ok(());
            }
            if other.grant.is_live() && other.range != window.range {
                return Err(other.range);
            }
            self.0.remove(&at);
        }
        self.0.insert(address, (window, 1));
        Ok(())
    }

    /// Takes back one `add`. Returns whether there was one.
    pub(super) fn remove(&mut self, address: usize, key: u64) -> bool {
        match self.0.get_mut(&address) {
            Some((window, _)) if window.grant.key != key => return false,
            Some((_, count @ 2..)) => *count -= 1,
            Some(_) => drop(self.0.remove(&address)),
            None => return false,
        }
        true
    }

    pub(super) fn holding(&self, address: usize, bytes: usize) -> Option<Window> {
        let (_, &(window, _)) = self.0.range(..=address).next_back()?;
        window.range.holds(address, bytes).then_some(window)
    }
}

/// What a rank tells its peer of an exposure, after the two ranks that start an `HcclMemDesc`.
#[derive(Clone, Copy)]
pub(super) struct Descriptor {
    pub(super) owner: u32,
    pub(super) target: u32,
    pub(super) range: MemoryRange,
    /// Where the memory and the word are in the owner's heap.
    pub(super) offsets: [u64; 2],
    pub(super) key: u64,
}

impl Descriptor {
    /// The target rank of a descriptor that any peer may use.
    pub(super) const ANYONE: u32 = u32::MAX;
    const TAG: u64 = u64::from_le_bytes(*b"mock\0\0\0\0") | (os::FORMAT as u64) << 32;

    pub(super) fn ranks(desc: &HcclMemDesc) -> [u32; 2] {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&desc.desc[..8]))
    }

    pub(super) fn encode(self) -> HcclMemDesc {
        let MemoryRange {
            address,
            bytes,
            is_host,
        } = self.range;
        let ranks = bytemuck::cast([self.owner, self.target]);
        let [memory, word] = self.offsets;
        let address = address as u64;
        let bytes = bytes as u64;
        let words = [
            ranks,
            Self::TAG,
            address,
            bytes,
            is_host.into(),
            memory,
            word,
            self.key,
        ];
        let mut desc = HcclMemDesc::default();
        desc.desc[..size_of_val(&words)].copy_from_slice(bytemuck::cast_slice(&words));
        desc
    }

    pub(super) fn decode(desc: &HcclMemDesc) -> Result<Self> {
        let words: [u64; 8] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&desc.desc[..64]));
        let [owner, target] = Self::ranks(desc);
        let [_, tag, address, bytes, host, memory, word, key] = words;
        if tag != Self::TAG || !word.is_multiple_of(8) || address.checked_add(bytes).is_none() {
            return Err(internal("the descriptor did not come from HcclRegisterMem"));
        }
        Ok(Self {
            owner,
            target,
            range: MemoryRange {
                address: address as usize,
                bytes: bytes as usize,
                is_host: host != 0,
            },
            offsets: [memory, word],
            key,
        })
    }
}

/// This process's memory, open to peers until this is dropped or the memory is freed.
pub(super) struct Exposure {
    pub(super) window: Window,
    memory: Span,
    pub(super) grant: OwnGrant,
}

impl Exposure {
    pub(super) fn new(range: MemoryRange, device: u32) -> Result<Self> {
        let address = ptr::without_provenance(range.address);
        let memory = if range.is_host {
            Span::find(address, range.bytes).and_then(|span| {
                let pinned = span.filter(|span| span.location == MemoryLocation::Host);
                pinned.ok_or_else(|| Fail::invalid("it did not come from aclrtMallocHost"))
            })
        } else {
            Span::on_device(address, range.bytes, device)
        };
        let memory = memory.map_err(|fail| cannot_register(range, &fail))?;
        require_host_page(range)?;
        let expose = || {
            heap()?.share()?;
            let grant = OwnGrant::new(memory)?;
            let window = Window {
                range,
                start: memory.host,
                grant: grant.grant,
            };
            Ok(Self {
                window,
                memory,
                grant,
            })
        };
        expose().map_err(|fail| cannot_register(range, &fail))
    }

    /// HCCS maps device memory by huge pages, which a whole allocation is taken to start on.
    pub(super) fn require_aligned(&self) -> Result {
        let range = self.window.range;
        let is_whole = heap()?
            .locate(range.address)
            .is_some_and(|(at, all)| at == all.offset);
        if range.is_host || is_whole || range.address.is_multiple_of(HUGE_PAGE) {
            Ok(())
        } else {
            Err(internal(format!(
                "HCCS cannot map {range}: it must start on a 2 MiB boundary; register a whole \
                 allocation of ACL_MEM_MALLOC_HUGE_ONLY"
            )))
        }
    }

    pub(super) fn describe(&self, owner: u32, target: u32) -> HcclMemDesc {
        let descriptor = Descriptor {
            owner,
            target,
            range: self.window.range,
            offsets: [self.memory.offset, self.grant.words.offset],
            key: self.window.grant.key,
        };
        descriptor.encode()
    }
}

fn cannot_register(range: MemoryRange, cause: &Fail) -> Fail {
    internal(format!("cannot register {range}: {}", cause.message()))
}

/// On A2 and A3, HCCL passes host memory to `aclrtHostRegister`, which needs a page boundary.
fn require_host_page(range: MemoryRange) -> Result {
    let page = rustix::param::page_size();
    let is_mapped = range.is_host && matches!(settings().chip, Chip::A2 | Chip::A3);
    if is_mapped && !range.address.is_multiple_of(page) {
        let message = format!(
            "cannot register {range}: it must start on a page boundary ({page} bytes on this \
             host), and aclrtMallocHost gives only 4 KiB; allocate more, and round up"
        );
        return Err(Fail::hccl(HcclResult::HCCL_E_RUNTIME, message));
    }
    Ok(())
}
