//! The end of a link's queue: the events behind its work, and how full its stream is.

use std::collections::VecDeque;

use acl::{Event, Stream, internal::prelude::*};
use cann_sys::HcclOneSideOpDesc;

use super::{monitor::TransferLabel, queue::MAX_BATCH};
use crate::Result;

/// The most events that are kept for later transfers.
const SPARE_EVENTS: usize = 64;
/// A vendor's call blocks, with no deadline, while its stream holds about 2,000 tasks. So a transfer
/// first waits for the work that lies this many calls back.
const MAX_CALLS_AHEAD: usize = 1024;
/// One position in so many calls is kept for that wait.
pub(super) const CALLS_PER_MARK: usize = 256;

/// A point in a link's queue. Its event completes when all work before that point has.
#[derive(Clone)]
pub(super) struct Position {
    pub(super) event: Event,
    /// Later positions have higher numbers.
    pub(super) number: u64,
    /// The last transfer before it.
    pub(super) transfer: Option<TransferLabel>,
    /// The calls that have added to the stream, up to its own.
    calls: usize,
    /// Whether it stays until it is reached, even if nobody holds it.
    is_mark: bool,
}

/// What adding work to the queue changes.
pub(super) struct Tail {
    /// The positions that are not known to have been reached. The last one always stays.
    pub(super) positions: VecDeque<Position>,
    /// Whether work has been queued behind the last position.
    pub(super) has_unrecorded_work: bool,
    /// The calls that have added to the stream.
    calls: usize,
    pub(super) last_transfer: Option<TransferLabel>,
    spare: Vec<Event>,
    pub(super) batch: Batch,
}

pub(super) struct Batch(pub(super) Vec<HcclOneSideOpDesc>);

// SAFETY: the pointers are addresses for the vendor's calls, and are never dereferenced here.
unsafe impl Send for Batch {}

impl Tail {
    pub(super) fn new() -> Self {
        Self {
            positions: VecDeque::with_capacity(SPARE_EVENTS),
            has_unrecorded_work: false,
            calls: 0,
            last_transfer: None,
            spare: Vec::with_capacity(SPARE_EVENTS),
            batch: Batch(Vec::with_capacity(MAX_BATCH)),
        }
    }

    /// Counts work that is queued behind the last position.
    pub(super) fn add_calls(&mut self, count: usize) {
        self.has_unrecorded_work = true;
        self.calls += count;
    }

    /// The position that must be reached before the stream has room for another transfer.
    pub(super) fn blocking_position(&self) -> Option<&Position> {
        let is_far_back = |it: &&Position| self.calls - it.calls >= MAX_CALLS_AHEAD;
        let last = self.positions.iter().take_while(is_far_back).last();
        last.filter(|it| !it.event.is_known_complete())
    }

    /// The position after all work so far. It reuses an event that nobody else holds.
    pub(super) fn position(&mut self, stream: &Stream) -> Result<Position> {
        let number = match self.positions.back() {
            Some(last) if !self.has_unrecorded_work => return Ok(last.clone()),
            last => last.map_or(0, |last| last.number + 1),
        };
        self.calls += 1;
        let calls_before = self.positions.back().map_or(0, |last| last.calls);
        let unused = self.positions.pop_back_if(|last| {
            !last.event.is_shared() && (!last.is_mark || last.event.is_known_complete())
        });
        let event = match unused.map(|last| last.event).or_else(|| self.spare.pop()) {
            Some(mut event) => stream.record_into(&mut event).map(|()| event)?,
            None => stream.record()?,
        };
        while let Some(old) = self
            .positions
            .pop_front_if(|old| old.event.is_known_complete())
        {
            if !old.event.is_shared() && self.spare.len() < SPARE_EVENTS {
                self.spare.push(old.event);
            }
        }
        let position = Position {
            event,
            number,
            transfer: self.last_transfer,
            calls: self.calls,
            is_mark: self.calls / CALLS_PER_MARK > calls_before / CALLS_PER_MARK,
        };
        self.positions.push_back(position.clone());
        self.has_unrecorded_work = false;
        Ok(position)
    }
}
