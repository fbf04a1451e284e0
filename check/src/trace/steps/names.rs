//! Calls and lanes, as reports name them.

use std::rc::Rc;

use super::{Builder, DeviceKey, Steps, TraceLine};
use crate::report::Site;
use crate::trace::record::Record;

/// A row of the timeline: a stream, or a thread's calls for one device.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::trace) struct Lane {
    pub device_key: DeviceKey,
    /// The stream's id, and 0 or the number of a branch of a graph that it replays.
    pub stream: Option<(u32, u32)>,
    pub thread: Option<u32>,
}

pub(in crate::trace) struct Call {
    /// Its position among all calls.
    pub number: usize,
    pub record: Record,
    pub lane: u32,
    /// The line of the replay that it is a part of.
    pub replay: Option<usize>,
    /// Its position in the lane.
    pub index: u32,
}

impl Builder<'_> {
    pub(super) fn call(&mut self, lane: Lane, line: TraceLine, replay: Option<usize>) -> Rc<Call> {
        let out = &mut self.out;
        let (lane, count) = self.lane_numbers.entry(lane).or_insert_with(|| {
            out.lanes.push(lane);
            (out.lanes.len() as u32 - 1, 0)
        });
        let call = Rc::new(Call {
            number: out.call_count,
            record: line.record.clone(),
            lane: *lane,
            replay,
            index: *count,
        });
        *count += 1;
        out.call_count += 1;
        if out.dag.drawing.is_some() {
            out.calls.push(call.clone());
        }
        call
    }
}

impl Steps<'_> {
    pub fn lane_of(&self, call: &Call) -> Lane {
        self.lanes[call.lane as usize]
    }

    /// `rank 1`, or the device where there is no communicator.
    pub fn owner(&self, device_key: DeviceKey) -> String {
        match (self.ranks.get(&device_key), device_key.1) {
            (Some(rank), _) => format!("rank {rank}"),
            (None, Some(device)) => format!("device {device}"),
            (None, None) => "the host".to_owned(),
        }
    }

    /// No two lanes have one name.
    pub fn lane_name(&self, lane: Lane) -> String {
        let what = match lane.stream {
            Some((id, 0)) => format!("stream {id}"),
            Some((id, branch)) => format!("stream {id} branch {branch}"),
            None => format!("thread {}", lane.thread.unwrap_or(0)),
        };
        let mut details = Vec::new();
        if self.processes.len() > 1 {
            details.push(self.processes[lane.device_key.0 as usize].name.clone());
        }
        if let (Some(&rank), Some(device)) = (self.ranks.get(&lane.device_key), lane.device_key.1) {
            details.extend((rank != device).then(|| format!("device {device}")));
        }
        match details.join(", ").as_str() {
            "" => format!("{} {what}", self.owner(lane.device_key)),
            details => format!("{} {what} ({details})", self.owner(lane.device_key)),
        }
    }

    pub fn site(&self, call: &Call) -> Site {
        let lane = self.lane_of(call);
        Site {
            lane: self.lane_name(lane),
            rank: self.ranks.get(&lane.device_key).copied(),
            queue: lane.stream.map(|(id, _)| id),
            index: call.index,
            line: Some(call.record.line),
            task: call.text(),
        }
    }
}

impl Call {
    pub fn text(&self) -> String {
        match self.replay {
            Some(line) => format!("{}, replayed in line {line}", self.record.text()),
            None => self.record.text(),
        }
    }
}
