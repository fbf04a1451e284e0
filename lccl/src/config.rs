//! The options of a group, and LCCL's own environment variables.

use acl::internal::prelude::*;
use std::{env, sync::LazyLock, time::Duration};

use hccl::{Error, ErrorKind, Result, Runtime};

/// LCCL refuses a smaller buffer. It is also the default.
const MIN_BUFFER_MB: u32 = 200;
/// LCCL adds 4 MiB and counts the bytes in an `int`, which overflows above this.
const MAX_BUFFER_MB: u32 = 2043;
pub(crate) const DEFAULT_PORT: u16 = 10067;

/// The options of a group. All its ranks need the same ones, except for the timeout.
///
/// A value is checked when a group is started with it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub(crate) domain: Option<u16>,
    buffer_mb: Option<u32>,
    pub(crate) graphs: bool,
    timeout: Option<Duration>,
}

impl Config {
    /// No option set.
    pub fn new() -> Self {
        Self::default()
    }

    /// A number that separates the group from others that start on this host at the same time.
    ///
    /// Processes use TCP port 10067 + `domain` of 127.0.0.1 while they start; `LCAL_COMM_ID` moves
    /// that base. If it is unset, [`from_rank`](crate::Lccl::from_rank) takes domain 0, and the
    /// other constructors take a free one.
    #[must_use]
    pub fn with_domain(mut self, domain: u16) -> Self {
        self.domain = Some(domain);
        self
    }

    /// Each rank's staging buffer, from 200 (the default) to 2043 MiB. Another size than the
    /// default needs a process for each rank, and ATB 8.2 or later.
    #[must_use]
    pub fn with_buffer_mb(mut self, megabytes: u32) -> Self {
        self.buffer_mb = Some(megabytes);
        self
    }

    /// Whether the group's calls may be [captured](hccl::Stream::capture). LCCL then counts its
    /// calls on the device, where a replay counts too.
    ///
    /// It needs a process for each rank, one rank or an even number, and ATB 8.2 or later. All
    /// groups of a process must choose alike, ATB's own too, and such a group cannot
    /// [quantize](crate::Lccl::all_reduce_quantized). All ranks must divide the group's calls among
    /// their graphs in the same way.
    #[doc(alias = "isEnableAutoMagicNum")]
    #[must_use]
    pub fn with_graphs(mut self, graphs: bool) -> Self {
        self.graphs = graphs;
        self
    }

    /// The deadline of each step of set-up and teardown, in place of [`Runtime::timeout`].
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// If `error` is a timeout of set-up, names the setting that has ended it.
    pub(crate) fn name_timeout(&self, error: Error) -> Error {
        if error.code().is_some() {
            return error;
        }
        error.with_timeout_setting(self.timeout.map(|_| "`Config::with_timeout`"))
    }

    pub(crate) fn timeout(&self) -> Result<Duration> {
        Ok(self.timeout.unwrap_or(Runtime::get()?.timeout()))
    }

    pub(crate) fn buffer_mb(&self) -> u32 {
        self.buffer_mb.unwrap_or(MIN_BUFFER_MB)
    }

    /// Whether it needs `LcalCommInitRankWithCustDomainSize`, which ATB 8.1 lacks.
    pub(crate) fn is_custom(&self) -> bool {
        self.graphs || self.buffer_mb() != MIN_BUFFER_MB
    }

    pub(crate) fn check(&self, size: usize) -> Result<()> {
        let megabytes = self.buffer_mb();
        if !(MIN_BUFFER_MB..=MAX_BUFFER_MB).contains(&megabytes) {
            return Err(Error::invalid(format!(
                "the config's buffer size is {megabytes} MiB, but must be from {MIN_BUFFER_MB} \
                 to {MAX_BUFFER_MB}"
            )));
        }
        if self.graphs && size > 1 && !size.is_multiple_of(2) {
            let message = format!(
                "with graphs, LCCL launches its cores in pairs, which {size} ranks do not fill; \
                 use an even number of ranks, or HCCL"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    pub(crate) fn check_for_threads(&self, size: usize) -> Result<()> {
        let option = if self.graphs {
            "graphs"
        } else if self.is_custom() {
            "a buffer size"
        } else if size > 1 && deterministic() {
            "LCCL_DETERMINISTIC"
        } else {
            return Ok(());
        };
        let message = format!(
            "LCCL does not support {option} for ranks that are threads; give each rank a process, \
             or use HCCL"
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// LCCL takes only these two spellings as "on". It does not trim the value, so this cannot use
/// `env::variable`.
fn is_on(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| value == "1" || value == "true")
}

/// Refuses a value such as `True` or `on`, which LCCL would take as "off" without a word.
pub(crate) fn check_switches() -> Result<()> {
    for variable in ["LCCL_DETERMINISTIC", "LCCL_PARALLEL"] {
        let value = env::var_os(variable).unwrap_or_default();
        let word = value.to_string_lossy().trim().to_ascii_lowercase();
        let means_off = ["", "0", "false", "off", "no"].contains(&word.as_str());
        if !means_off && !is_on(variable) {
            return Err(Error::invalid(format!(
                "{variable} is {value:?}, which LCCL takes as off; set it to exactly 1 or true to \
                 turn it on, or to 0"
            )));
        }
    }
    Ok(())
}

/// LCCL reads it at each init.
pub(crate) fn deterministic() -> bool {
    is_on("LCCL_DETERMINISTIC")
}

/// LCCL reads it once.
pub(crate) fn parallel() -> bool {
    static PARALLEL: LazyLock<bool> = LazyLock::new(|| is_on("LCCL_PARALLEL"));
    *PARALLEL
}

/// The port of domain 0.
pub(crate) fn base_port() -> Result<u16> {
    let value = env::var_os("LCAL_COMM_ID").unwrap_or_default();
    let text = value.to_string_lossy();
    if text.trim().is_empty() {
        return Ok(DEFAULT_PORT);
    }
    // LCCL compares the address as text, and skips spaces around the port. Where it finds no port,
    // it uses its default without a word, which is not what the user asked for.
    let port = text.strip_prefix("127.0.0.1:");
    port.and_then(|port| port.trim_ascii().parse().ok()).ok_or_else(|| {
        Error::invalid(format!(
            "LCAL_COMM_ID is {text:?}, but LCCL takes only 127.0.0.1:PORT; between hosts, use HCCL"
        ))
    })
}
