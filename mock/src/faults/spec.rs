//! The syntax of `HCCL_MOCK_FAULT`: rules between `;`, each a kind followed by `key=value` words.

use std::time::Duration;

use crate::entry::CALLS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FaultKind {
    Fail,
    Delay,
    Lose,
    BreakLink,
    LinkDelay,
    OutOfMemory,
    PortTaken,
    MemoryFault,
    Jitter,
    Pcie,
}

/// Each kind's name, the keys that it needs, and those that it also takes.
const KINDS: [(FaultKind, &str, &[&str], &[&str]); 10] = [
    (
        FaultKind::Fail,
        "fail",
        &["call"],
        &["nth", "rank", "device", "code"],
    ),
    (
        FaultKind::Delay,
        "delay",
        &["call", "ms"],
        &["nth", "rank", "device"],
    ),
    (FaultKind::Lose, "lose", &["rank"], &["nth"]),
    (
        FaultKind::BreakLink,
        "break-link",
        &["rank", "peer"],
        &["nth"],
    ),
    (FaultKind::LinkDelay, "link-delay", &["ms"], &["rank"]),
    (
        FaultKind::OutOfMemory,
        "oom",
        &[],
        &["nth", "device", "bytes"],
    ),
    (FaultKind::PortTaken, "port-taken", &[], &["rank", "port"]),
    (
        FaultKind::MemoryFault,
        "memory-fault",
        &[],
        &["nth", "rank"],
    ),
    (FaultKind::Jitter, "jitter", &[], &["seed", "ms"]),
    (FaultKind::Pcie, "pcie", &[], &[]),
];

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rule {
    pub(super) kind: FaultKind,
    pub(super) call: Option<&'static str>,
    pub(super) time: Option<Duration>,
    numbers: Vec<(&'static str, i64)>,
}

impl Rule {
    /// The value of a key that takes a whole number.
    pub(super) fn get(&self, key: &str) -> Option<i64> {
        self.numbers
            .iter()
            .find(|(name, _)| *name == key)
            .map(|&(_, value)| value)
    }

    /// Whether `key` is absent or is `value`.
    pub(super) fn matches(&self, key: &str, value: Option<u32>) -> bool {
        self.get(key)
            .is_none_or(|wanted| Some(wanted) == value.map(i64::from))
    }

    fn set(&mut self, key: &'static str, value: &str) -> Result<(), String> {
        let bad = |expected: &str| format!("{key} must be {expected}, not {value:?}");
        let range = match key {
            "call" => {
                let call = CALLS.iter().find(|call| call.eq_ignore_ascii_case(value));
                self.call = Some(call.ok_or_else(|| bad("a C function, such as HcclAllReduce"))?);
                return Ok(());
            }
            "ms" => {
                let time = value
                    .parse()
                    .ok()
                    .filter(|ms| (0.0..=86_400_000.0).contains(ms));
                let time: f64 = time.ok_or_else(|| bad("milliseconds, up to a day"))?;
                self.time = Some(Duration::from_secs_f64(time / 1e3));
                return Ok(());
            }
            "code" => i32::MIN.into()..=i32::MAX.into(),
            "nth" => 1..=i64::MAX,
            _ => 0..=i64::MAX,
        };
        let number = value
            .parse()
            .ok()
            .filter(|number| range.contains(number) && (key, *number) != ("code", 0));
        let expected = if key == "code" {
            "a result other than 0".into()
        } else {
            format!("a whole number from {}", range.start())
        };
        self.numbers
            .push((key, number.ok_or_else(|| bad(&expected))?));
        Ok(())
    }
}

pub(super) fn parse(spec: &str) -> Result<Vec<Rule>, String> {
    let rules = spec
        .split([';', '\n'])
        .map(str::trim)
        .filter(|text| !text.is_empty());
    rules
        .map(|text| rule(text).map_err(|problem| format!("in the fault {text:?}, {problem}")))
        .collect()
}

fn rule(text: &str) -> Result<Rule, String> {
    let text = text.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut words = text
        .split([' ', '\t', ',', ':'])
        .filter(|word| !word.is_empty());
    let name = words.next().unwrap_or_default();
    let Some(&(kind, name, needed, optional)) =
        KINDS.iter().find(|kind| kind.1.eq_ignore_ascii_case(name))
    else {
        return Err(format!(
            "the kind must be one of {}",
            KINDS.map(|kind| kind.1).join(", ")
        ));
    };
    let mut rule = Rule {
        kind,
        call: None,
        time: None,
        numbers: Vec::new(),
    };
    let mut given = Vec::new();
    let keys = [needed, optional].concat();
    for word in words {
        let known = word.split_once('=').and_then(|(key, value)| {
            Some((
                *keys.iter().find(|known| known.eq_ignore_ascii_case(key))?,
                value,
            ))
        });
        let (key, value) = known.ok_or_else(|| {
            format!(
                "{word:?} is not understood: {name} takes {}=, and `;` starts another fault",
                keys.join("=, ")
            )
        })?;
        if given.contains(&key) {
            return Err(format!("{key} is given twice"));
        }
        given.push(key);
        rule.set(key, value)?;
    }
    match needed.iter().find(|key| !given.contains(key)) {
        Some(key) => Err(format!("{name} needs {key}=")),
        None => Ok(rule),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spacing_and_case_do_not_matter() {
        let clean = parse("fail call=HcclSend nth=2; jitter").unwrap();
        assert_eq!(
            (clean.len(), clean[0].call, clean[0].get("nth")),
            (2, Some("HcclSend"), Some(2))
        );
        assert_eq!(
            parse(" Fail: call = hcclsend, NTH=2\r\n\tjitter;").unwrap(),
            clean
        );
    }

    #[test]
    fn a_mistake_is_named() {
        for (spec, clue) in [
            ("explode", "one of fail, delay"),
            ("fail", "needs call="),
            ("fail call=HcclAllreduc", "a C function"),
            ("lose rank=1 nth=0", "from 1"),
            ("lose rank=1 rank=2", "twice"),
            ("link-delay ms=NaN", "milliseconds"),
            ("lose rank=1, jitter", "`;` starts another"),
        ] {
            let message = parse(spec).unwrap_err();
            assert!(message.contains(clue), "{message}");
        }
    }
}
