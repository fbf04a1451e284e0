//! The JSON form of a schedule.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields::Fields;
use super::{BufferSizes, Collective, Schedule, Task};
use crate::error::{Error, Result, bail};

const VERSION: u64 = 1;

#[derive(Deserialize)]
struct Header {
    version: Option<Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: Value,
    name: Option<String>,
    collective: Option<Collective>,
    buffers: Option<BufferSizes>,
    ranks: Vec<Rank>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a rank, as an object with `queues`")]
struct Rank {
    buffers: Option<BufferSizes>,
    queues: Vec<Vec<Stored>>,
}

#[derive(Deserialize)]
#[serde(try_from = "Fields")]
struct Stored(Task);

impl TryFrom<Fields> for Stored {
    type Error = Error;

    fn try_from(fields: Fields) -> Result<Self> {
        fields.try_into().map(Self)
    }
}

pub(super) fn read(text: &str) -> Result<Schedule> {
    match serde_json::from_str::<Header>(text)?.version {
        Some(version) if version == VERSION => {}
        Some(version) => {
            bail!("the schedule has version {version}, and this release reads the number {VERSION}")
        }
        None => bail!("this JSON is not a schedule: it lacks `\"version\": {VERSION}`"),
    }
    // A task takes more room in memory than as text.
    crate::memory::require(text.len())?;
    let document: Document = serde_json::from_str(text)?;
    let mut schedule = Schedule::new(document.ranks.len().try_into().unwrap_or(u32::MAX))?;
    schedule.name = document.name;
    schedule.collective = document.collective;
    schedule.buffers = document.buffers.unwrap_or_default();
    for (r, rank) in (0..).zip(document.ranks) {
        schedule.ranks[r as usize].buffers = rank.buffers.unwrap_or_default();
        for (q, tasks) in (0..).zip(rank.queues) {
            schedule.queue_mut(r, q)?;
            for Stored(task) in tasks {
                schedule.append(r, q, task, None)?;
            }
        }
    }
    schedule.validate_peers()?;
    Ok(schedule)
}

fn compact(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("a schedule's parts have only string keys")
}

/// A JSON list with an item on each line.
fn list(items: impl Iterator<Item = String>, indent: &str) -> String {
    let lines: Vec<_> = items.map(|item| format!("\n{indent}  {item}")).collect();
    format!("[{}\n{indent}]", lines.join(","))
}

impl Schedule {
    /// The schedule as versioned JSON, with a task on each line.
    pub fn to_json(&self) -> String {
        let mut members = vec![format!("\"version\": {VERSION}")];
        members.extend(
            self.name
                .iter()
                .map(|name| format!("\"name\": {}", compact(name))),
        );
        members.extend(
            self.collective
                .iter()
                .map(|it| format!("\"collective\": {}", compact(it))),
        );
        let sizes = |sizes: &BufferSizes| {
            (!sizes.is_empty()).then(|| format!("\"buffers\": {}", compact(sizes)))
        };
        members.extend(sizes(&self.buffers));
        let ranks = self.ranks.iter().map(|rank| {
            let queues = rank.queues.iter().map(|queue| {
                list(
                    queue.tasks.iter().map(|task| compact(&Fields::from(task))),
                    "      ",
                )
            });
            let own = sizes(&rank.buffers)
                .map(|text| text + ", ")
                .unwrap_or_default();
            format!("{{{own}\"queues\": {}}}", list(queues, "    "))
        });
        members.push(format!("\"ranks\": {}", list(ranks, "  ")));
        format!("{{\n  {}\n}}\n", members.join(",\n  "))
    }
}
