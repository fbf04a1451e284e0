//! Signals that do not pair up, and cycles of waits.

use super::graph::{Graph, Key, Role};
use super::run::Run;
use crate::report::{FindingKind, Findings, counted};

/// The most waits of a cycle that its message spells out. The witness has them all.
const MAX_SPELLED: usize = 4;

fn describe(key: Key) -> String {
    match key {
        Key::Local { rank, topic } => format!("local topic {topic} of rank {rank}"),
        Key::Remote {
            from,
            to,
            link,
            notify,
            topic,
            ..
        } => match topic {
            0 => format!("{link} {notify} from rank {from} to rank {to}"),
            _ => format!("{link} {notify} (topic {topic}) from rank {from} to rank {to}"),
        },
        Key::Loop(..) => "a loop's signal".to_owned(),
    }
}

pub(super) fn check_signals(graph: &Graph, run: &Run, findings: &mut Findings) {
    for channel in &graph.channels {
        let (posts, waits) = (channel.posts.len(), channel.waits.len());
        let (kind, surplus, outcome) = match posts.cmp(&waits) {
            std::cmp::Ordering::Equal => continue,
            std::cmp::Ordering::Less => {
                (FindingKind::Deadlock, &channel.waits, "a wait never ends")
            }
            std::cmp::Ordering::Greater => (
                FindingKind::UnmatchedPost,
                &channel.posts,
                "a post is never taken",
            ),
        };
        findings.add(kind, || {
            let (posts, waits) = (counted(posts, "post"), counted(waits, "wait"));
            let message = format!(
                "{} has {posts} and {waits}, so {outcome}",
                describe(channel.key)
            );
            let unpaired = surplus.iter().rfind(|&&step| run.partner(step).is_none());
            (
                message,
                unpaired.iter().map(|&&step| graph.site(step)).collect(),
                None,
            )
        });
    }
    if !run.finished() {
        check_cycles(graph, run, findings);
    }
}

/// Each stuck lane waits for a post that lies ahead in another stuck lane, or in none if the posts
/// have run out. Following those links from every lane finds each cycle once.
fn check_cycles(graph: &Graph, run: &Run, findings: &mut Findings) {
    let outstanding: Vec<Option<u32>> = graph
        .channels
        .iter()
        .map(|channel| {
            channel
                .posts
                .iter()
                .copied()
                .find(|&post| !run.ran(graph, post))
        })
        .collect();
    let blocked = |lane: u32| {
        let wait = run.stuck_at(graph, lane)?;
        let Role::Wait(channel) = graph.step(wait).role else {
            return None;
        };
        Some((wait, outstanding[channel as usize]?))
    };
    let mut visited = vec![false; graph.lanes.len()];
    for start in 0..graph.lanes.len() as u32 {
        let (mut lane, mut path) = (start, Vec::new());
        while !std::mem::replace(&mut visited[lane as usize], true) {
            let Some((wait, post)) = blocked(lane) else {
                break;
            };
            path.push((wait, post));
            lane = graph.step(post).lane;
        }
        let Some(entry) = path
            .iter()
            .position(|&(wait, _)| graph.step(wait).lane == lane)
        else {
            continue;
        };
        let cycle = &path[entry..];
        findings.add(FindingKind::Deadlock, || {
            let name = |step| {
                let site = graph.site(step);
                format!("{} #{}", site.lane, site.index)
            };
            let links = cycle.iter().take(MAX_SPELLED);
            let mut links: Vec<_> = links
                .map(|&(wait, post)| format!("{} awaits {}", name(wait), name(post)))
                .collect();
            if cycle.len() > MAX_SPELLED {
                links.push("and so on".to_owned());
            }
            let message = format!(
                "a cycle of {}, each for a post that comes after the next wait: {}",
                counted(cycle.len(), "wait"),
                links.join("; "),
            );
            (
                message,
                cycle.iter().map(|&(wait, _)| graph.site(wait)).collect(),
                None,
            )
        });
    }
}
