//! The forms that the values of HCCL's variables have.

use std::net::IpAddr;

/// HCCL refuses a longer number, whatever its value.
pub(super) const MAX_DIGITS: usize = 10;

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn digits(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| is_digits(text))
}

/// Digits, with no sign, space or unit.
pub(super) fn number(text: &str) -> Option<u64> {
    digits(text).filter(|_| text.len() <= MAX_DIGITS)
}

/// Digits, and perhaps a point and up to `decimals` more.
pub(super) fn decimal(text: &str, decimals: usize) -> Option<f64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let is_valid = is_digits(whole) && is_digits(fraction) && fraction.len() <= decimals;
    text.parse().ok().filter(|_| is_valid)
}

/// The number that C's `strtol` finds at the start, and the rest of the text.
pub(super) fn leading_integer(text: &str) -> Option<(i64, &str)> {
    let text = text.trim_ascii_start();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let rest = unsigned.trim_start_matches(|c: char| c.is_ascii_digit());
    let number = text[..text.len() - rest.len()].parse().ok()?;
    Some((number, rest))
}

/// For the lists from which HCCL removes every space, and which may then be empty.
pub(super) fn is_blank_or(text: &str, is_valid: impl FnOnce(&str) -> bool) -> bool {
    let text = text.replace(' ', "");
    text.is_empty() || is_valid(&text)
}

/// `IP` or `IP%INTERFACE`.
pub(super) fn address(text: &str) -> Option<(IpAddr, Option<&str>)> {
    match text.split_once('%') {
        Some((_, "")) => None,
        Some((ip, interface)) => Some((ip.parse().ok()?, Some(interface))),
        None => Some((text.parse().ok()?, None)),
    }
}

/// The value of `HCCL_SOCKET_IFNAME`.
pub(super) struct InterfaceFilter<'a> {
    excludes: bool,
    is_exact: bool,
    pub(super) names: Vec<&'a str>,
}

impl<'a> InterfaceFilter<'a> {
    pub(super) fn of(text: &'a str) -> Self {
        let after_caret = text.strip_prefix('^').unwrap_or(text);
        let names = after_caret.strip_prefix('=').unwrap_or(after_caret);
        Self {
            excludes: text.starts_with('^'),
            is_exact: after_caret.starts_with('='),
            names: names.split(',').collect(),
        }
    }

    pub(super) fn takes(&self, interface: &str) -> bool {
        let mut names = self.names.iter().filter(|name| !name.is_empty());
        let is_named = names.any(|name| {
            if self.is_exact {
                // HCCL compares only as many bytes as the interface's name has.
                name.starts_with(interface)
            } else {
                interface.starts_with(name)
            }
        });
        is_named != self.excludes
    }
}

pub(super) fn is_ports(text: &str) -> bool {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let first = digits(first)?;
        let last = digits(last)?;
        (1 <= first && first <= last && last <= 65535).then_some((first, last))
    };
    text == "auto"
        || is_blank_or(text, |text| {
            let Some(mut ranges) = text.split(',').map(range).collect::<Option<Vec<_>>>() else {
                return false;
            };
            ranges.sort_unstable();
            ranges.is_sorted_by(|(_, last), (next, _)| last < next)
        })
}

/// Whether each item is `KEY:VALUE`, and no key comes twice.
fn is_map(text: &str, separator: char, keys: &[&str], is_value: impl Fn(&str) -> bool) -> bool {
    let mut unused = keys.to_vec();
    text.split(separator).all(|item| {
        let (key, value) = item.split_once(':').unwrap_or_default();
        let index = unused.iter().position(|unused| *unused == key);
        index.map(|index| unused.swap_remove(index)).is_some() && is_value(value)
    })
}

pub(super) fn is_retry_levels(text: &str) -> bool {
    is_blank_or(text, |text| {
        is_map(text, ',', &["L0", "L1", "L2"], |on| matches!(on, "0" | "1"))
    })
}

/// HCCL reads it with `sscanf`, so spaces may follow a comma or a colon, and anything the end.
pub(super) fn is_retry_parameters(text: &str) -> bool {
    let parse = || {
        let (count, rest) = leading_integer(text.strip_prefix("MaxCnt:")?)?;
        let rest = rest.strip_prefix(',')?.trim_ascii_start();
        let (hold, rest) = leading_integer(rest.strip_prefix("HoldTime:")?)?;
        let rest = rest.strip_prefix(',')?.trim_ascii_start();
        let (interval, _) = leading_integer(rest.strip_prefix("IntervalTime:")?)?;
        Some((count, hold, interval))
    };
    matches!(parse(), Some((1..=10, 0..=60_000, 0..=60_000)))
}

pub(super) fn is_debug_topics(text: &str) -> bool {
    let topics = text.strip_prefix('^').unwrap_or(text).to_ascii_uppercase();
    topics
        .split(',')
        .all(|topic| matches!(topic, "" | "ALG" | "TASK" | "RESOURCE" | "AIV_OPS_EXC"))
}

const LEVELS: [&str; 4] = ["level0", "level1", "level2", "level3"];
const ALGORITHMS: [&str; 11] = [
    "AHC", "H-D_R", "NA", "NB", "NHR", "NHR_V1", "fullmesh", "null", "pairwise", "pipeline", "ring",
];
const OPERATIONS: [&str; 11] = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "gather",
    "receive",
    "reduce",
    "reducescatter",
    "scatter",
    "send",
    "sendrecv",
];

/// One list of levels, or one for each of some operations.
pub(super) fn is_algorithms(text: &str, has_ahc_broke: bool) -> bool {
    let is_levels = |levels: &str| {
        is_map(levels, ';', &LEVELS, |name| {
            ALGORITHMS.contains(&name) || (has_ahc_broke && name == "AHC_BROKE")
        })
    };
    let is_for_operation = |item: &str| {
        let (operation, levels) = item.split_once('=').unwrap_or_default();
        OPERATIONS.contains(&operation) && is_levels(levels) && !levels.contains("level0:null")
    };
    is_blank_or(text, |text| {
        is_levels(text) || text.split('/').all(is_for_operation)
    })
}
