//! What to do about a failed init, by the error ids in the vendor's message.

use std::env;

use acl::internal::prelude::*;
use cann_sys::HcclResult;

use crate::{Chip, Error, ErrorKind, Runtime};

const SHARED_DEVICE: &str = "another process uses HCCL on this device: check that two jobs were \
    not given the same devices (ASCEND_RT_VISIBLE_DEVICES, `npu-smi info`); to share one on \
    purpose, set HCCL_NPU_SOCKET_PORT_RANGE=auto and HCCL_HOST_SOCKET_PORT_RANGE=auto in both";
const HOST_PORT: &str = "if it is the host's port that is taken, set \
    HCCL_HOST_SOCKET_PORT_RANGE=auto, or another HCCL_IF_BASE_PORT";
const ONE_CARD: &str = "two ranks of the group are on one card; check the device that each rank \
    asks for, its LOCAL_RANK, and its ASCEND_RT_VISIBLE_DEVICES, which renumbers the cards from 0";
const ABSENT_RANK: &str = "check that every rank has started, and makes the same call";
const HOST_NETWORK: &str = "the hosts must reach each other on the interface that \
    HCCL_SOCKET_IFNAME or HCCL_IF_IP selects, within HCCL_CONNECT_TIMEOUT";

/// CANN 9.0 gave some causes new ids. The first row with an id in the message applies.
const REMEDIES: &[(&[&str], &[&str])] = &[
    (
        &["EJ0002", "EI0009"],
        &[
            "the device's network link is down: check its cable and switch with `hccn_tool -i ID \
             -link -g`",
        ],
    ),
    (&["EI0020"], &[SHARED_DEVICE]),
    (&["EI0019"], &[HOST_PORT]),
    (&["EJ0003"], &[SHARED_DEVICE, HOST_PORT]),
    (
        &["EJ0001"],
        &[
            "an earlier job still holds the device: end it (`npu-smi info` lists it), wait 10 s \
             and start again",
        ],
    ),
    (
        &["EJ0004", "EI0004", "EI0014", "EI0016", "EI0017"],
        &[
            "check the rank table against this server: each device_ip must be what \
             `hccn_tool -i ID -ip -g` shows, and each super_device_id the driver's",
        ],
    ),
    (
        &["EI0005"],
        &["give every rank the same Config and the same HCCL_ variables"],
    ),
    (
        &["EI0008"],
        &["install the same CANN release on every host"],
    ),
    (
        &["EI0010"],
        &[
            "the devices cannot reach each other within the server: check them with \
             `npu-smi info`, take card i + 8 with each card i of an Atlas A2 server with 16, or set \
             HCCL_INTRA_ROCE_ENABLE=1",
        ],
    ),
    (
        &["EI0007", "EI0011"],
        &[
            "free some of the device, or use fewer communicators or a smaller \
           `Config::with_buffer_mb`",
        ],
    ),
    (
        &["EI0015"],
        &[ABSENT_RANK, "each needs a device of its own", HOST_NETWORK],
    ),
    (
        &["EI0006"],
        &[
            ABSENT_RANK,
            "the devices must reach each other within HCCL_CONNECT_TIMEOUT, with the same TLS \
             setting (`hccn_tool -i ID -tls -g`)",
        ],
    ),
];

/// Adds what to do about the common failures of set-up.
pub(crate) fn with_remedy(error: Error) -> Error {
    let chip = Runtime::get().ok().and_then(Runtime::chip);
    let variable = |name: &str| Some(env::var_os(name)?.to_string_lossy().into_owned());
    remedies(&error, chip, &variable)
        .into_iter()
        .fold(error, Error::with_hint)
}

/// Gives the value of an environment variable, exactly as it is set.
type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

fn remedies(error: &Error, chip: Option<Chip>, variable: Variables) -> Vec<String> {
    let message = error.vendor_message().unwrap_or_default();
    let has_code = |code: HcclResult| error.code() == Some(code.0.cast_signed());
    if message.contains("EI0001") {
        if has_code(HcclResult::HCCL_E_NOT_FOUND) {
            return Vec::from_iter(missing_interface(variable));
        }
        return bad_variables(message, variable);
    }
    // The ids of this cause also stand for others, so only HCCL's words tell it apart.
    if message.contains("same device physic id") || message.contains("same physical device") {
        return vec![ONE_CARD.into()];
    }
    let row = REMEDIES
        .iter()
        .find(|(ids, _)| ids.iter().any(|id| message.contains(id)));
    let mut remedies: Vec<String> = match row {
        Some((_, remedies)) => remedies.iter().map(|&remedy| remedy.into()).collect(),
        None if error.kind() == ErrorKind::Timeout => vec![ABSENT_RANK.into()],
        // HCCL gives these two causes no id.
        None if has_code(HcclResult::HCCL_E_PARA) => Vec::from_iter(bad_queue_pairs(variable)),
        None if has_code(HcclResult::HCCL_E_INTERNAL) && chip == Some(Chip::Ascend950) => {
            Vec::from_iter(missing_interface(variable))
        }
        None => Vec::new(),
    };
    let lacks_memory = error.kind() == ErrorKind::OutOfMemory || message.contains("EI0011");
    if lacks_memory && chip == Some(Chip::Ascend310P) {
        remedies.push("on a 310P, make communicators before you allocate device memory".into());
    }
    remedies
}

/// HCCL's message blames `HCCL_SOCKET_IFNAME` even when `HCCL_IF_IP`, which comes first, is wrong.
fn missing_interface(variable: Variables) -> Option<String> {
    ["HCCL_IF_IP", "HCCL_SOCKET_IFNAME"]
        .iter()
        .find_map(|name| {
            let value = variable(name).filter(|value| !value.is_empty())?;
            Some(format!(
                "{name} is {value:?}: check that `ip address` shows it on this host, or unset it"
            ))
        })
}

/// Shows the variables that `message` names, with the mistakes that are hard to see in it.
fn bad_variables(message: &str, variable: Variables) -> Vec<String> {
    let mut names: Vec<_> = message
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("HCCL_"))
        .collect();
    names.sort_unstable();
    names.dedup();
    let describe = |name: &str| {
        let value = variable(name)?;
        let remedy = if value.is_empty() {
            "HCCL does not take that for unset, so unset it"
        } else if value.trim() != value || value.contains(['"', '\'']) {
            "remove the spaces, quotes or line ends around it"
        } else if name.starts_with("HCCL_INTRA_") {
            "set one of HCCL_INTRA_PCIE_ENABLE and HCCL_INTRA_ROCE_ENABLE to 1 and the other to \
             0, or unset both"
        } else {
            "correct it, or unset it"
        };
        Some(format!("{name} is {value:?}: {remedy}"))
    };
    names.into_iter().filter_map(describe).collect()
}

fn bad_queue_pairs(variable: Variables) -> Option<String> {
    const NAME: &str = "HCCL_RDMA_QPS_PER_CONNECTION";
    let value = variable(NAME)?;
    let is_valid = matches!(value.parse(), Ok(1..=32_u32)) && !value.starts_with('+');
    (!is_valid).then(|| format!("{NAME} is {value:?}: set it to 1 to 32, or unset it"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The remedies for a failure with this code and vendor message, as one text.
    fn advice(code: i32, message: &str, chip: Chip, set: &[(&str, &str)]) -> String {
        let error = Error::new(ErrorKind::Vendor, "").with_code(code, Some(message.into()));
        let variable = |name: &str| Some(set.iter().find(|(key, _)| *key == name)?.1.to_owned());
        remedies(&error, Some(chip), &variable).join("; ")
    }

    #[test]
    fn each_id_has_its_own_remedy() {
        for (message, wanted, unwanted) in [
            ("EJ0002: The network port is down", "cable", "PORT"),
            ("EI0009: The network port is down", "cable", "PORT"),
            ("EI0020: port 16666", "the same devices", "BASE_PORT"),
            ("EI0019: port 60000", "BASE_PORT", "the same devices"),
            ("EJ0003: IP port", "the same devices", "cable"),
            ("EJ0003: IP port", "BASE_PORT", "cable"),
            ("EJ0001: HCCP", "wait 10 s", "PORT"),
            ("EJ0004: ip", "device_ip", "PORT"),
            ("EI0014: device_port", "rank table", "PORT"),
            ("EI0005: parameter", "the same Config", "PORT"),
            ("EI0006: socket", "TLS", "PORT"),
            ("EI0008: versions", "same CANN release", "PORT"),
            ("EI0010: P2P", "HCCL_INTRA_ROCE_ENABLE=1", "PORT"),
            ("EI0011: memory", "with_buffer_mb", "310P"),
            ("EI0015: rootInfo", "a device of its own", "PORT"),
            ("EI0015: rootInfo. EI0019: port", "BASE_PORT", "of its own"),
        ] {
            let advice = advice(7, message, Chip::A2, &[]);
            assert!(advice.contains(wanted), "{message}: {advice}");
            assert!(!advice.contains(unwanted), "{message}: {advice}");
        }
        assert_eq!(advice(4, "EI9999: some port", Chip::A2, &[]), "");
    }

    #[test]
    fn a_310p_without_memory_is_told_to_init_first() {
        let advice = advice(15, "EI0011: memory", Chip::Ascend310P, &[]);
        assert!(advice.contains("before you allocate"), "{advice}");
    }

    #[test]
    fn a_wrong_address_is_not_blamed_on_the_interface() {
        let set = [("HCCL_IF_IP", "192.0.2.1"), ("HCCL_SOCKET_IFNAME", "lo")];
        let blamed = advice(6, "EI0001: [HCCL_SOCKET_IFNAME]", Chip::A2, &set);
        assert!(
            blamed.starts_with("HCCL_IF_IP is \"192.0.2.1\""),
            "{blamed}"
        );
        assert_eq!(advice(4, "", Chip::Ascend950, &set), blamed);
        assert_eq!(advice(4, "", Chip::A2, &set), "");
    }
}
