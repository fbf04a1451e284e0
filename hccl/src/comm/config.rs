//! The options of a communicator.

use std::{ffi::c_char, time::Duration};

use cann_sys::{COMM_NAME_MAX_LENGTH, HcclCommConfig, HcclCommConfigCapability as Capability};

use super::Rules;
use crate::{Chip, Error, ErrorKind, Result, Runtime};
use acl::internal::prelude::*;

/// Whether reductions give the same bits in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Determinism {
    /// They need not, which is fastest.
    Off,
    /// They do, for the same input on the same topology.
    On,
    /// They also keep the order of the sums, whatever the count. Atlas A2 only: on A3, set
    /// `HCCL_DETERMINISTIC=strict`.
    Strict,
}

/// Where HCCL expands a collective into its tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Expansion {
    /// On the host's CPU. Not on Ascend 950.
    Host,
    /// On the device's AI CPU.
    AiCpu,
    /// On the vector cores, where HCCL finds that better.
    Aiv,
    /// On the vector cores, always.
    AivOnly,
}

/// The options of a communicator. What is not set, HCCL takes from its environment variables.
///
/// A value is checked when a communicator is made with it.
///
/// ```
/// let config = hccl::Config::new().with_name("tp").with_buffer_mb(64);
/// let names = hccl::spawn_with(&hccl::Device::all()?[..2], &config, |comm| comm.name())?;
/// assert_eq!(names, ["tp", "tp"]);
/// # Ok::<(), hccl::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(alias = "HcclCommConfig")]
pub struct Config {
    pub(crate) name: Option<String>,
    buffer_mb: Option<u32>,
    determinism: Option<Determinism>,
    expansion: Option<Expansion>,
    traffic_class: Option<u8>,
    service_level: Option<u8>,
    pub(super) timeout: Option<Duration>,
    execution_timeout: Option<Duration>,
}

impl Config {
    /// No option set.
    pub fn new() -> Self {
        Self::default()
    }

    /// A name of 1 to 127 bytes, which no other communicator on the device has. All ranks must give
    /// the same. On the AI CPU, which is Atlas A3's default, first calls may fail above 95 bytes.
    ///
    /// A dropped communicator holds its name for as long as a graph, queued work or a sub-group
    /// uses it. Groups on other devices may have the same name.
    #[must_use]
    pub fn with_name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// HCCL's staging buffer in MB, in place of `HCCL_BUFFSIZE` (200). All ranks must have the
    /// same. The communicator's first call allocates twice this.
    #[must_use]
    pub fn with_buffer_mb(mut self, megabytes: u32) -> Self {
        self.buffer_mb = Some(megabytes);
        self
    }

    /// In place of `HCCL_DETERMINISTIC`. All ranks must have the same.
    #[must_use]
    pub fn with_determinism(mut self, determinism: Determinism) -> Self {
        self.determinism = Some(determinism);
        self
    }

    /// In place of `HCCL_OP_EXPANSION_MODE`.
    #[must_use]
    pub fn with_expansion(mut self, expansion: Expansion) -> Self {
        self.expansion = Some(expansion);
        self
    }

    /// A multiple of 4, in place of `HCCL_RDMA_TC` (132).
    #[must_use]
    pub fn with_rdma_traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = Some(class);
        self
    }

    /// From 0 to 7, in place of `HCCL_RDMA_SL` (4).
    #[must_use]
    pub fn with_rdma_service_level(mut self, level: u8) -> Self {
        self.service_level = Some(level);
        self
    }

    /// The deadline of each step of set-up and teardown, and of a call that connects, in place of
    /// [`Runtime::timeout`].
    ///
    /// HCCL also gives up by itself, after `HCCL_CONNECT_TIMEOUT` (120 s).
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How long the device waits for a peer within an operation, rounded up to seconds, in place of
    /// `HCCL_EXEC_TIMEOUT` (1836 s). It needs CANN 8.5 or later.
    ///
    /// [`Runtime::timeout`] follows it, unless you have set that.
    #[must_use]
    pub fn with_execution_timeout(mut self, timeout: Duration) -> Self {
        self.execution_timeout = Some(timeout);
        self
    }

    pub(crate) fn timeout(&self) -> Result<Duration> {
        Ok(self.timeout.unwrap_or(Runtime::get()?.timeout()))
    }

    /// If `error` is a timeout of set-up, names the setting that has ended it.
    pub(crate) fn name_timeout(&self, error: Error) -> Error {
        let setting = match error.code() {
            Some(_) => Some("HCCL_CONNECT_TIMEOUT"),
            None => self.timeout.map(|_| "`Config::with_timeout`"),
        };
        error.with_timeout_setting(setting)
    }

    /// A fresh copy for one call, since some calls write to it.
    pub(crate) fn to_c(&self) -> Result<HcclCommConfig> {
        let runtime = Runtime::get()?;
        // SAFETY: the call takes no arguments.
        let capability = runtime
            .api()
            .HcclGetCommConfigCapability
            .map_or(0, |f| unsafe { f() });
        let need = |option: Capability, what: &str| {
            if capability > option.0 {
                return Ok(());
            }
            let release = runtime.release().unwrap_or("of unknown release");
            let message = format!("{what} is unsupported on CANN {release}; leave it unset");
            Err(Error::new(ErrorKind::Unsupported, message))
        };
        let mut c = HcclCommConfig::portable(capability);
        if let Some(name) = &self.name {
            need(Capability::HCCL_COMM_CONFIG_COMM_NAME, "a name")?;
            let fits = (1..COMM_NAME_MAX_LENGTH as usize).contains(&name.len());
            require(fits && !name.contains('\0'), "name", name, NAME_RULE)?;
            for (to, byte) in c.hcclCommName.iter_mut().zip(name.bytes()) {
                *to = c_char::from_ne_bytes([byte]);
            }
        }
        if let Some(megabytes) = self.buffer_mb {
            need(Capability::HCCL_COMM_CONFIG_BUFFER_SIZE, "a buffer size")?;
            let valid = (1..u32::MAX).contains(&megabytes);
            require(valid, "buffer size", megabytes, "1 MB or more")?;
            c.hcclBufferSize = megabytes;
        }
        if let Some(determinism) = self.determinism {
            need(Capability::HCCL_COMM_CONFIG_DETERMINISTIC, "determinism")?;
            c.hcclDeterministic = match (determinism, Rules::of(runtime).chip()) {
                (Determinism::Off, _) => 0,
                (Determinism::On, _) => 1,
                (Determinism::Strict, None | Some(Chip::A2)) => 2,
                (Determinism::Strict, Some(chip)) => {
                    let message = format!(
                        "strict determinism is unsupported on {chip} as an option; use `On`, or \
                         on Atlas A3 set HCCL_DETERMINISTIC=strict"
                    );
                    return Err(Error::new(ErrorKind::Unsupported, message));
                }
            };
        }
        if let Some(expansion) = self.expansion {
            let option = Capability::HCCL_COMM_CONFIG_OP_EXPANSION_MODE;
            need(option, "an expansion mode")?;
            c.hcclOpExpansionMode = match expansion {
                Expansion::Host if Rules::of(runtime).chip() == Some(Chip::Ascend950) => {
                    let message = "expansion on the host is unsupported on Ascend 950; use `AiCpu`";
                    return Err(Error::new(ErrorKind::Unsupported, message));
                }
                Expansion::Host => 1,
                Expansion::AiCpu => 2,
                Expansion::Aiv => 3,
                Expansion::AivOnly => 4,
            };
        }
        if let Some(class) = self.traffic_class {
            let valid = class.is_multiple_of(4);
            require(valid, "RDMA traffic class", class, "a multiple of 4")?;
            c.hcclRdmaTrafficClass = class.into();
        }
        if let Some(level) = self.service_level {
            require(level <= 7, "RDMA service level", level, "from 0 to 7")?;
            c.hcclRdmaServiceLevel = level.into();
        }
        if let Some(timeout) = self.execution_timeout {
            let option = Capability::HCCL_COMM_CONFIG_EXEC_TIMEOUT;
            need(option, "an execution timeout")?;
            // To HCCL, 0 means never.
            require(!timeout.is_zero(), "execution timeout", timeout, "above 0")?;
            let seconds = timeout.as_nanos().div_ceil(1_000_000_000);
            runtime.follow_timeout(timeout, "`Config::with_execution_timeout`");
            c.hcclExecTimeOut = seconds.try_into().unwrap_or(i32::MAX);
        }
        Ok(c)
    }
}

/// The longest name with which every operation runs on the AI CPU. There a call's tag has up to 127
/// bytes: the operation and, for a send, two ranks, and then the name.
pub(super) const AI_CPU_NAME_BYTES: usize = 95;

const NAME_RULE: &str = "1 to 127 bytes long, with no NUL";

fn require(valid: bool, option: &str, value: impl std::fmt::Debug, rule: &str) -> Result<()> {
    if valid {
        Ok(())
    } else {
        Err(Error::invalid(format!(
            "the config's {option} is {value:?}, but must be {rule}"
        )))
    }
}
