//! The deadline of the waits for which the program has set none.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    Error, Result,
    internal::{env::variable, prelude::*},
};

const USUAL: Duration = Duration::from_secs(600);
/// HCCL reports a timeout up to a minute late, after it has looked for the cause. Its report says
/// more than ours, so we wait for it.
const HCCL_MARGIN: Duration = Duration::from_secs(90);

/// A duration, and the setting that it comes from.
pub(crate) struct DefaultTimeout {
    nanos: AtomicU64,
    /// Held while `nanos` changes.
    setting: Mutex<&'static str>,
    /// Whether the user has chosen it. HCCL's timeouts then do not change it.
    is_chosen: bool,
}

impl DefaultTimeout {
    /// `configured` is that of the `RuntimeConfig`.
    pub(crate) fn new(configured: Option<Duration>) -> Result<Self> {
        let make = |timeout, setting, is_chosen| Self {
            nanos: AtomicU64::new(to_nanos(timeout)),
            setting: Mutex::new(setting),
            is_chosen,
        };
        if let Some(timeout) = configured {
            return Ok(make(timeout, "`RuntimeConfig::with_timeout`", true));
        }
        if let Some(text) = variable("HCCL_RS_TIMEOUT_MS") {
            let Ok(milliseconds @ 1..) = text.parse() else {
                return Err(Error::invalid(format!(
                    "HCCL_RS_TIMEOUT_MS is {text:?}; set it to a whole number of milliseconds \
                     above 0, such as 30000"
                )));
            };
            let timeout = Duration::from_millis(milliseconds);
            return Ok(make(timeout, "HCCL_RS_TIMEOUT_MS", true));
        }
        let this = make(
            USUAL,
            "the default, which HCCL_RS_TIMEOUT_MS replaces",
            false,
        );
        for name in ["HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"] {
            // HCCL itself refuses a value that is not valid.
            let seconds = variable(name).and_then(|text| text.parse().ok());
            match seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
                Some(Duration::ZERO) if name == "HCCL_EXEC_TIMEOUT" => {
                    this.follow(Duration::MAX, name);
                }
                Some(timeout) => this.follow(timeout, name),
                None => {}
            }
        }
        Ok(this)
    }

    /// Makes it outlast a timeout of HCCL's that `setting` has set, unless the user has chosen it.
    pub(crate) fn follow(&self, hccl_timeout: Duration, setting: &'static str) {
        let mut current = self.setting.lock();
        let nanos = to_nanos(hccl_timeout.saturating_add(HCCL_MARGIN));
        if !self.is_chosen && self.nanos.fetch_max(nanos, Relaxed) < nanos {
            *current = setting;
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> Duration {
        Duration::from_nanos(self.nanos.load(Relaxed))
    }

    pub(crate) fn setting(&self) -> &'static str {
        *self.setting.lock()
    }
}

/// The longest result, `u64::MAX - 1`, is 584 years.
pub(crate) fn to_nanos(timeout: Duration) -> u64 {
    u64::try_from(timeout.as_nanos()).map_or(u64::MAX - 1, |nanos| nanos.min(u64::MAX - 1))
}
