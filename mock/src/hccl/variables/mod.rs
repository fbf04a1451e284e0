//! HCCL's environment variables, read as HCCL reads them.
//!
//! HCCL has three parsers, and they disagree. `init` is the one that starts a communicator, and
//! `init_950` takes its place on Ascend 950. `operations` is that of libhccl, which runs at a
//! collective. None trims a value or removes its quotes.

mod init;
mod init_950;
mod interfaces;
mod operations;
mod syntax;

use std::{fmt::Display, ops::RangeInclusive};

use cann_sys::HcclResult;
use once_cell::sync::OnceCell;

pub(super) use self::{
    interfaces::{check_member_address, check_root_address},
    operations::check_operation,
};
use super::{invalid, unsupported};
use crate::{
    error::{Fail, Result},
    platform::Chip,
    settings::{raw_variable, settings},
};

/// The values that change what the mock does.
pub(crate) struct Variables {
    pub(crate) connect_seconds: u64,
    /// Before the chip rounds it. Zero means no timeout.
    pub(crate) execution_seconds: u64,
    pub(crate) buffer_mb: u64,
    /// As in a config: 0 is off, 1 on and 2 strict.
    pub(crate) determinism: u64,
    pub(crate) on_ai_cpu: bool,
    pub(crate) forces_roce: bool,
    uses_whitelist: bool,
}

const DEFAULT_BUFFER_MB: u64 = 200;
const DEFAULT_CONNECT_SECONDS: u64 = 120;
const DEFAULT_EXECUTION_SECONDS: u64 = 1836;

/// The variables, which are kept once they have all been valid.
fn read() -> Result<&'static Variables> {
    static VARIABLES: OnceCell<Variables> = OnceCell::new();
    VARIABLES.get_or_try_init(|| match settings().chip {
        Chip::A950 => init_950::read(),
        _ => init::read(),
    })
}

/// The variables, or the error with which an init refuses them.
pub(crate) fn at_init() -> Result<&'static Variables> {
    read().map_err(|fail| match settings().chip {
        Chip::A950 => fail,
        _ => fail.into_hccl(HcclResult::HCCL_E_PARA),
    })
}

fn refusal(name: &str, value: &str, expected: impl Display) -> Fail {
    invalid(format!("EI0001: {name}={value:?}: set it to {expected}"))
}

/// For the refusals that HCCL reports with no error id.
fn without_id(fail: Fail) -> Fail {
    Fail::new(fail.code(), fail.message().trim_start_matches("EI0001: "))
}

/// What a parser takes an empty value for.
#[derive(Clone, Copy, PartialEq)]
enum Reader {
    EmptyIsValue,
    EmptyIsUnset,
}

impl Reader {
    fn get(self, name: &str) -> Option<String> {
        raw_variable(name).filter(|value| self == Self::EmptyIsValue || !value.is_empty())
    }

    fn parse<T>(
        self,
        name: &str,
        expected: impl Display,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(name)
            .map(|value| parse(&value).ok_or_else(|| refusal(name, &value, expected)))
            .transpose()
    }

    fn check(self, name: &str, expected: impl Display, takes: impl FnOnce(&str) -> bool) -> Result {
        self.parse(name, expected, |value| takes(value).then_some(()))?;
        Ok(())
    }

    fn number(self, name: &str, range: RangeInclusive<u64>) -> Result<Option<u64>> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.parse(name, expected, |value| {
            syntax::number(value).filter(|number| range.contains(number))
        })
    }

    fn word(self, name: &str, words: &[&'static str]) -> Result<Option<&'static str>> {
        self.parse(name, format!("one of {}", words.join(", ")), |value| {
            words.iter().copied().find(|word| *word == value)
        })
    }

    fn word_of_any_case(self, name: &str, words: &[&'static str]) -> Result<Option<&'static str>> {
        self.parse(name, format!("one of {}", words.join(", ")), |value| {
            let mut words = words.iter().copied();
            words.find(|word| word.eq_ignore_ascii_case(value))
        })
    }
}

/// The variables that several parsers read in the same way.
impl Reader {
    fn connect_seconds(self) -> Result<u64> {
        let seconds = self.number("HCCL_CONNECT_TIMEOUT", 120..=7200)?;
        Ok(seconds.unwrap_or(DEFAULT_CONNECT_SECONDS))
    }

    /// Whether RoCE is forced within a server.
    fn links_within_server(self) -> Result<bool> {
        const PCIE: &str = "HCCL_INTRA_PCIE_ENABLE";
        const ROCE: &str = "HCCL_INTRA_ROCE_ENABLE";
        match (self.number(PCIE, 0..=1)?, self.number(ROCE, 0..=1)?) {
            (Some(1), Some(1)) => Err(refusal(PCIE, "1", format!("0, since {ROCE} is 1"))),
            (Some(0), None) => Err(refusal(PCIE, "0", format!("1, or set {ROCE} too"))),
            (None, Some(0)) => Err(refusal(ROCE, "0", format!("1, or set {PCIE} too"))),
            (_, roce) => Ok(roce == Some(1)),
        }
    }

    fn determinism(self, has_strict: bool) -> Result<u64> {
        match self.word_of_any_case("HCCL_DETERMINISTIC", &["false", "true", "strict"])? {
            Some("strict") if !has_strict => Err(unsupported(format!(
                "EI0001: HCCL_DETERMINISTIC=\"strict\": set it to false or true on {}",
                settings().soc
            ))),
            Some("strict") => Ok(2),
            Some("true") => Ok(1),
            _ => Ok(0),
        }
    }

    fn rdma(self, longest_timeout: u64) -> Result {
        self.check("HCCL_RDMA_TC", "a multiple of 4 from 0 to 252", |value| {
            syntax::number(value).is_some_and(|class| class <= 255 && class.is_multiple_of(4))
        })?;
        self.number("HCCL_RDMA_SL", 0..=7)?;
        self.number("HCCL_RDMA_TIMEOUT", 5..=longest_timeout)?;
        self.number("HCCL_RDMA_RETRY_CNT", 1..=7)?;
        Ok(())
    }

    fn port_ranges(self) -> Result {
        let expected = "auto, or ports that do not overlap, such as 60000-60050,60100";
        self.check("HCCL_HOST_SOCKET_PORT_RANGE", expected, syntax::is_ports)?;
        self.check("HCCL_NPU_SOCKET_PORT_RANGE", expected, syntax::is_ports)
    }

    fn algorithms(self, has_ahc_broke: bool) -> Result {
        let expected = "levels such as level0:NA;level1:ring, or levels for each operation, such \
                        as allreduce=level0:NA;level1:NHR/allgather=level0:NA;level1:ring";
        self.check("HCCL_ALGO", expected, |value| {
            syntax::is_algorithms(value, has_ahc_broke)
        })
    }

    fn retry_levels(self) -> Result {
        let expected = "0 or 1 for each level, such as L1:1,L2:0";
        self.check("HCCL_OP_RETRY_ENABLE", expected, syntax::is_retry_levels)
    }

    fn debug_topics(self) -> Result {
        let expected = "some of ALG,TASK,RESOURCE,AIV_OPS_EXC, after ^ to leave them out";
        self.check("HCCL_DEBUG_CONFIG", expected, syntax::is_debug_topics)
    }
}
