//! How long the self-test waits.
//!
//! HCCL's own timeouts come first, then the library's deadline, and last the kill of the worker,
//! because each explains less than the one before.

use std::{env, time::Duration};

use hccl::Backend;

const MOCK_TOTAL: Duration = Duration::from_secs(55);
const DEFAULT_CONNECT_SECONDS: u32 = 120;
/// A first call that cannot connect returns up to a minute after HCCL's connect timeout.
const DIAGNOSIS: Duration = Duration::from_secs(60);
/// What CANN's error EJ0001 says to wait after a process was killed.
const DEVICE_RELEASE: Duration = Duration::from_secs(10);

pub struct Timeouts {
    /// For all cases, without the pauses after a kill.
    pub total: Duration,
    /// A value for `HCCL_EXEC_TIMEOUT`, whose default is longer than the whole self-test.
    pub execution: Option<Duration>,
    /// How long the devices need after a worker has ended without releasing them.
    pub after_kill: Duration,
}

impl Timeouts {
    pub fn new(backend: Backend, time_limit: Option<u32>) -> Self {
        let seconds = |seconds: u32| Duration::from_secs(seconds.into());
        let time_limit = time_limit.map(seconds);
        if backend == Backend::Mock {
            return Self {
                total: time_limit.unwrap_or(MOCK_TOTAL),
                execution: None,
                after_kill: Duration::ZERO,
            };
        }
        // HCCL itself reports a value that it cannot read.
        let connect = env::var("HCCL_CONNECT_TIMEOUT").ok();
        let connect = connect.and_then(|text| text.trim().parse().ok());
        let connect = seconds(connect.unwrap_or(DEFAULT_CONNECT_SECONDS));
        Self {
            total: time_limit.unwrap_or((connect + DIAGNOSIS) * 4),
            execution: env::var_os("HCCL_EXEC_TIMEOUT")
                .is_none()
                .then_some(connect + DIAGNOSIS / 2),
            after_kill: DEVICE_RELEASE,
        }
    }

    pub fn per_case(&self) -> Duration {
        self.total / 3
    }

    /// The deadline of each of the library's waits.
    pub fn library(&self) -> Duration {
        self.total / 4
    }
}
