//! Signals that do not pair up, and cycles of waits.

use super::graph::{Graph, Role, SignalKey};
use super::run::Run;
use crate::report::{FindingKind, Findings, counted};

/// The most waits of a cycle that its message lists. The witness has them all.
const MAX_SPELLED: usize = 4;

fn describe(key: SignalKey) -> String {
    match key {
        SignalKey::Local { rank, topic } => format!("local topic {topic} of rank {rank}"),
        SignalKey::Remote {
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
        SignalKey::Loop(..) => "a loop's signal".to_owned(),
    }
}

pub(super) fn check_signals(graph: &Graph, run: &Run, findings: &mut Findings) {
    for channel in &graph.channels {
        let posts = channel.posts.len();
        let waits = channel.waits.len();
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
            let posts = counted(posts, "post");
            let waits = counted(waits, "wait");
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

/// Finds the cycles of the wait-for graph. Each stuck chain waits for a post that lies ahead in
/// another stuck chain, or in none if the posts have run out. Following those edges from every
/// chain finds each cycle once.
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
    let blocked = |chain: u32| {
        let wait = run.stuck_at(graph, chain)?;
        let Role::Wait(channel) = graph.step(wait).role else {
            return None;
        };
        Some((wait, outstanding[channel as usize]?))
    };
    let mut visited = vec![false; graph.chains.len()];
    for start in 0..graph.chains.len() as u32 {
        let mut chain = start;
        let mut path = Vec::new();
        while !std::mem::replace(&mut visited[chain as usize], true) {
            let Some((wait, post)) = blocked(chain) else {
                break;
            };
            path.push((wait, post));
            chain = graph.step(post).chain;
        }
        let Some(entry) = path
            .iter()
            .position(|&(wait, _)| graph.step(wait).chain == chain)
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
