//! The rank table, which each end merges by itself from the descriptions of the two devices.
//!
//! The text equals HIXL's byte for byte: every value is a string, and fields are in alphabetical
//! order (HIXL 9.0.0, `RankTableGeneratorV1` and `V2`).

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::message::USES_CS;
use crate::{link::location::Location, ranktable::RankTable};

const PLAIN: &str = "1.0";
const WITH_SUPER_PODS: &str = "1.2";
const OF_CS_ENGINE: &str = "1.3";
/// HIXL's own limit on a description's JSON.
const MAX_TEXT: usize = 64 << 10;

/// A rank table of one device, or the merged one of two.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Description {
    #[serde(skip_deserializing)]
    server_count: String,
    #[serde(default)]
    server_list: Vec<Server>,
    #[serde(skip_deserializing)]
    status: &'static str,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    super_pod_list: Vec<SuperPod>,
    version: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Server {
    device: Vec<Card>,
    server_id: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Card {
    device_id: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    device_ip: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    device_port: String,
    #[serde(skip_deserializing)]
    rank_id: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    super_device_id: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SuperPod {
    server_list: Vec<PodMember>,
    super_pod_id: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct PodMember {
    server_id: String,
}

/// The table of a link.
#[derive(Debug)]
pub(super) struct Merged {
    /// What HCCL gets.
    pub(super) text: String,
    pub(super) table: RankTable,
    /// This end's.
    pub(super) rank: usize,
}

fn text_of(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

impl Description {
    fn new(version: &str, server_list: Vec<Server>, super_pod_list: Vec<SuperPod>) -> Self {
        Self {
            server_count: server_list.len().to_string(),
            server_list,
            status: "completed",
            super_pod_list,
            version: version.into(),
        }
    }

    /// This end's.
    pub(super) fn of(location: &Location, server_id: String) -> Self {
        let card = Card {
            device_id: location.card.to_string(),
            device_ip: text_of(location.ip),
            device_port: text_of(location.port),
            rank_id: "-1".into(),
            super_device_id: text_of(location.pod.map(|(_, id)| id)),
        };
        let pod = location.pod.map(|(pod, _)| SuperPod {
            server_list: vec![PodMember {
                server_id: server_id.clone(),
            }],
            super_pod_id: pod.to_string(),
        });
        let version = if pod.is_some() {
            WITH_SUPER_PODS
        } else {
            PLAIN
        };
        let device = vec![card];
        Self::new(
            version,
            vec![Server { device, server_id }],
            Vec::from_iter(pod),
        )
    }

    /// The peer's. The error says what the peer did.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_TEXT {
            return Err(format!("described its device in over {MAX_TEXT} bytes"));
        }
        let this: Self = serde_json::from_str(text)
            .map_err(|error| format!("described its device wrongly: {:.200}", error.to_string()))?;
        match (this.version.as_str(), &this.server_list[..]) {
            (PLAIN | WITH_SUPER_PODS, [server]) if server.device.len() == 1 => Ok(this),
            (PLAIN | WITH_SUPER_PODS, _) => Err("did not describe exactly one device".into()),
            (OF_CS_ENGINE, _) => Err(USES_CS.into()),
            (version, _) => Err(format!(
                "described its device in version {:.20}, and hccl-rs knows {PLAIN} and \
                 {WITH_SUPER_PODS}",
                format!("{version:?}")
            )),
        }
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has only strings")
    }

    /// Merges this end's description with the peer's. The error says what the peer did.
    pub(super) fn merge(&self, peer: &Self) -> Result<Merged, String> {
        let version = self.version.as_str().min(&peer.version);
        let has_pods = version == WITH_SUPER_PODS;
        let mut ends = [self, peer].map(|end| end.server_list[0].clone());
        if !has_pods {
            ends.iter_mut()
                .for_each(|end| end.device[0].super_device_id.clear());
        }
        let [ours, theirs] = ends.each_ref().map(Server::sort_key);
        if ours == theirs {
            return Err(format!(
                "is on card {} of this server, as this end is; give one of them another device",
                ends[0].device[0].device_id
            ));
        }
        let rank = usize::from(ours > theirs);
        ends.swap(0, rank);
        let [mut first, mut second] = ends;
        first.device[0].rank_id = "0".into();
        second.device[0].rank_id = "1".into();
        let servers = if first.server_id == second.server_id {
            first.device.append(&mut second.device);
            vec![first]
        } else {
            vec![first, second]
        };
        let pods = self.super_pod_list.iter().chain(&peer.super_pod_list);
        let pods = merge_pods(pods.filter(|_| has_pods));
        let text = Self::new(version, servers, pods).to_json();
        let table = text.parse().map_err(|error: crate::Error| {
            format!(
                "has a device that makes no rank table with this one: {:.400}",
                error.to_string()
            )
        })?;
        Ok(Merged { text, table, rank })
    }
}

impl Server {
    /// HIXL compares all of these as text, so card "10" comes before card "9".
    fn sort_key(&self) -> [&str; 5] {
        let card = &self.device[0];
        [
            &self.server_id,
            &card.device_id,
            &card.super_device_id,
            &card.device_ip,
            &card.device_port,
        ]
    }
}

fn merge_pods<'a>(pods: impl Iterator<Item = &'a SuperPod>) -> Vec<SuperPod> {
    let mut members = BTreeMap::<_, BTreeSet<_>>::new();
    for pod in pods {
        for member in &pod.server_list {
            members
                .entry(&pod.super_pod_id)
                .or_default()
                .insert(member.clone());
        }
    }
    let pod = |(id, members): (&String, _)| SuperPod {
        server_list: Vec::from_iter(members),
        super_pod_id: id.clone(),
    };
    members.into_iter().map(pod).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn end(server: &str, card: Value, pod: Option<&str>) -> Description {
        let mut end = json!({
            "version": if pod.is_some() { "1.2" } else { "1.0" },
            "server_list": [{ "server_id": server, "device": [card] }],
        });
        if let Some(pod) = pod {
            end["super_pod_list"] =
                json!([{ "super_pod_id": pod, "server_list": [{ "server_id": server }] }]);
        }
        Description::parse(&end.to_string()).unwrap()
    }

    /// Both ends make `expected`, in which `first` is rank 0.
    #[track_caller]
    fn assert_merges(first: &Description, second: &Description, expected: &str) {
        let expected = String::from_iter(expected.split_whitespace());
        for (rank, merged) in [first.merge(second), second.merge(first)]
            .iter()
            .enumerate()
        {
            let merged = merged.as_ref().unwrap();
            assert_eq!((merged.rank, &merged.text), (rank, &expected));
        }
    }

    #[test]
    fn cards_are_ordered_as_text() {
        let card = |id| json!({ "device_id": id, "super_device_id": id, "rank_id": "-1" });
        assert_merges(
            &end("192.0.2.1", card("10"), Some("0")),
            &end("192.0.2.1", card("9"), Some("0")),
            r#"{"server_count":"1","server_list":[{"device":[
                {"device_id":"10","rank_id":"0","super_device_id":"10"},
                {"device_id":"9","rank_id":"1","super_device_id":"9"}],"server_id":"192.0.2.1"}],
                "status":"completed",
                "super_pod_list":[{"server_list":[{"server_id":"192.0.2.1"}],"super_pod_id":"0"}],
                "version":"1.2"}"#,
        );
    }

    #[test]
    fn the_lower_version_wins_and_drops_the_super_pod() {
        let in_pod = json!({ "device_id": "7", "super_device_id": "3", "device_ip": "192.0.2.77" });
        let plain = json!({ "device_id": "0", "device_ip": "192.0.2.70", "device_port": "17000" });
        assert_merges(
            &end("192.0.2.10", in_pod, Some("4")),
            &end("192.0.2.9", plain, None),
            r#"{"server_count":"2","server_list":[
                {"device":[{"device_id":"7","device_ip":"192.0.2.77","rank_id":"0"}],
                 "server_id":"192.0.2.10"},
                {"device":[{"device_id":"0","device_ip":"192.0.2.70","device_port":"17000",
                 "rank_id":"1"}],"server_id":"192.0.2.9"}],"status":"completed","version":"1.0"}"#,
        );
    }

    #[test]
    fn super_pods_are_ordered_by_their_own_ids() {
        let card = |ip| json!({ "device_id": "0", "super_device_id": "0", "device_ip": ip });
        assert_merges(
            &end("a", card("192.0.2.1"), Some("2")),
            &end("b", card("192.0.2.2"), Some("11")),
            r#"{"server_count":"2","server_list":[
                {"device":[{"device_id":"0","device_ip":"192.0.2.1","rank_id":"0",
                 "super_device_id":"0"}],"server_id":"a"},
                {"device":[{"device_id":"0","device_ip":"192.0.2.2","rank_id":"1",
                 "super_device_id":"0"}],"server_id":"b"}],"status":"completed",
                "super_pod_list":[{"server_list":[{"server_id":"b"}],"super_pod_id":"11"},
                {"server_list":[{"server_id":"a"}],"super_pod_id":"2"}],"version":"1.2"}"#,
        );
    }
}
