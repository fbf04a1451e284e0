//! The Chrome trace format, which Perfetto reads.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::Trace;
use super::record::Action;
use super::steps::Steps;
use crate::error::Result;
use crate::memory;
use crate::report::Findings;

/// About what the events of one call take as text.
const BYTES_PER_CALL: usize = 500;

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

impl Trace {
    /// The trace in the Chrome trace format, for Perfetto: a track for each thread and stream, with
    /// an arrow from each enqueue to the time at which the mock ran it. Work that never ran has
    /// only its enqueue. The times are those of the mock, and say nothing of an NPU.
    ///
    /// # Errors
    /// As [`check`](Self::check).
    pub fn to_chrome(&self) -> Result<String> {
        let steps = Steps::new(self, true, &mut Findings::default())?;
        let mut events = Vec::new();
        let mut spans = BTreeMap::new();
        let starts = self.processes.iter().map(|process| process.first_call);
        let origin = starts.min().unwrap_or(0);
        memory::require(steps.calls.len() * BYTES_PER_CALL)?;
        let mut emit = |event: Value| events.push(event.to_string());
        for (pid, process) in (1..).zip(&self.processes) {
            let name = format!("{} ({})", process.header.program, process.name);
            emit(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));
        }
        for (process, record) in &steps.task_runs {
            if let (&Action::Ran { stream }, Some(task)) = (&record.action, record.task) {
                spans.insert((process + 1, stream, task), (record.began, record.t));
            }
        }
        let mut tracks = HashMap::new();
        for call in steps.calls.iter().filter(|call| call.replay.is_none()) {
            let lane = steps.lane_of(call);
            let record = &call.record;
            let pid = lane.device_key.0 + 1;
            let mut slice = |lane, (start, end): (u64, u64), flow: Option<&str>| {
                let next = tracks.len() + self.processes.len() + 1;
                let tid = *tracks.entry(lane).or_insert(next);
                if tid == next {
                    let args = json!({"name": steps.lane_name(lane)});
                    emit(json!({
                        "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args,
                    }));
                }
                let mut event = json!({
                    "ph": "X", "name": record.call, "pid": pid, "tid": tid,
                    "cat": if lane.stream.is_some() { "stream" } else { "host" },
                    "ts": microseconds(start - origin), "dur": microseconds(end - start),
                    "args": {"detail": record.detail, "line": record.line},
                });
                if let Some(flow) = flow {
                    event["bind_id"] = (call.number + 1).into();
                    event[flow] = true.into();
                }
                emit(event);
            };
            let mut thread = lane;
            thread.stream = None;
            thread.thread = Some(record.thread);
            // A call may queue several tasks. It gets those up to its `task` that no earlier call
            // got.
            let tasks = lane
                .stream
                .zip(record.task)
                .map(|((id, _), last)| (pid, id, 0)..=(pid, id, last));
            let ran = tasks.and_then(|tasks| {
                let ran = spans.extract_if(tasks, |_, _| true).map(|(_, span)| span);
                ran.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
            });
            slice(thread, (record.began, record.t), ran.map(|_| "flow_out"));
            if let Some(span) = ran {
                slice(lane, span, Some("flow_in"));
            }
        }
        let events = events.join(",\n");
        Ok(format!(
            "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{events}\n]}}\n"
        ))
    }
}
