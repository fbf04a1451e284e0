//! Sub-groups. Their regions lie in the parent's file, so creating one does not wait for peers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::*},
    },
    thread,
    time::Duration,
};

use cann_sys::HcclResult;

use super::{
    Comm, CommOptions,
    join::{FILE_BYTES, digest},
    region::{REGION_ALIGN, Region},
};
use crate::{
    error::{Fail, Result},
    os::{Mapping, ProcessId},
};

const PENDING: usize = 2048;

/// The start of a group's file: the sub-groups that some of their members have yet to make.
#[repr(C)]
struct Directory {
    /// The process that holds the lock, or 0.
    lock: AtomicU64,
    /// The bytes that sub-groups have taken. They are never reused, but their pages are freed.
    taken: AtomicU64,
    pending: [DirectoryEntry; PENDING],
}
const _: () = assert!(size_of::<Directory>() <= REGION_ALIGN);

#[repr(C)]
struct DirectoryEntry {
    key: AtomicU64,
    offset: AtomicU64,
    /// How many members have not yet created the sub-group. At 0 the entry is free.
    awaited: AtomicU64,
}

impl Directory {
    fn lock(&self, process: ProcessId) {
        let mut expected = 0;
        while let Err(holder) = self
            .lock
            .compare_exchange(expected, process.0, Acquire, Relaxed)
        {
            thread::sleep(Duration::from_micros(50));
            expected = if holder == 0 || ProcessId(holder).is_alive() {
                0
            } else {
                holder
            };
        }
    }

    /// The offset of the region for `key`. The lock must be held.
    fn find(&self, key: u64, size: u32, first_free: u64) -> Option<u64> {
        let is_free = |entry: &&DirectoryEntry| entry.awaited.load(Relaxed) == 0;
        let known = self
            .pending
            .iter()
            .find(|entry| !is_free(entry) && entry.key.load(Relaxed) == key);
        let entry = known.or_else(|| {
            let entry = self.pending.iter().find(is_free)?;
            let bytes = Region::bytes(size) as u64;
            let offset = first_free + self.taken.fetch_add(bytes, Relaxed);
            (offset + bytes <= FILE_BYTES).then(|| {
                entry.key.store(key, Relaxed);
                entry.offset.store(offset, Relaxed);
                entry.awaited.store(size.into(), Relaxed);
                entry
            })
        })?;
        entry.awaited.fetch_sub(1, Relaxed);
        Some(entry.offset.load(Relaxed))
    }
}

impl Comm {
    /// The sub-group of `members`, in which this rank is at index `rank`. `self` must be no
    /// sub-group.
    pub(crate) fn split(
        &self,
        id: u64,
        members: &[u32],
        rank: u32,
        options: CommOptions,
    ) -> Result<Arc<Self>> {
        let system = |fail: Fail| fail.into_hccl(HcclResult::HCCL_E_SYSCALL);
        let name = digest(
            id.to_le_bytes()
                .into_iter()
                .chain(members.iter().flat_map(|member| member.to_le_bytes())),
        );
        let round = *self
            .splits
            .lock()
            .entry(name)
            .and_modify(|round| *round += 1)
            .or_default();
        let key = digest([name, round].into_iter().flat_map(u64::to_le_bytes));
        let parent = &self.region;
        let size = members.len() as u32;
        let process = self.processes[self.rank as usize];
        let mapping = Mapping::new(&parent.file, 0, REGION_ALIGN).map_err(system)?;
        // SAFETY: the mapping outlives this, and a directory is atomics for which zeroes are valid.
        let directory = unsafe { &*mapping.start().cast::<Directory>() };
        directory.lock(process);
        let offset = directory.find(key, size, parent.offset + Region::bytes(parent.size) as u64);
        directory.lock.store(0, Release);
        let offset = offset.ok_or_else(|| {
            let message =
                format!("{PENDING} sub-groups have been made by only some of their members");
            Fail::hccl(HcclResult::HCCL_E_UNAVAIL, message)
        })?;
        let region = Region::map(parent.file.clone(), offset, size).map_err(system)?;
        region
            .rank_state(rank)
            .pid
            .store(std::process::id(), Relaxed);
        region.rank_state(rank).process.store(process.0, SeqCst);
        let processes = members
            .iter()
            .map(|&member| self.processes[member as usize])
            .collect();
        Ok(Self::new(
            region,
            rank,
            processes,
            self.ranks_per_cpu,
            options,
        ))
    }
}
