//! After each step of set-up, the ranks tell each other how it went, and come to the same verdict.
//! A rank that fell back to HCCL alone would pair its calls with other calls of its peers.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use acl::internal::{CancelToken, ThreadState, prelude::*};
use hccl::{
    Error, ErrorKind, Result,
    internal::{HostGroup, WireError},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// How often a rank whose init is running looks for a failure of the others.
const POLL: Duration = Duration::from_millis(10);

/// How long past the deadline of its init a rank may take to report.
const MARGIN: Duration = Duration::from_secs(5);

/// A rank's failure, as its peers hear of it.
#[derive(Serialize, Deserialize)]
struct Failure {
    rank: usize,
    error: WireError,
}

impl Failure {
    fn new(rank: usize, error: &Error) -> Self {
        Self {
            rank: error.rank().unwrap_or(rank),
            error: WireError::new(error),
        }
    }

    fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The least is the verdict. Kinds that may only follow from another rank's failure come last.
    fn precedence(&self) -> (u8, usize) {
        match self.kind() {
            ErrorKind::Poisoned => (2, self.rank),
            ErrorKind::Disconnected | ErrorKind::Timeout => (1, self.rank),
            _ => (0, self.rank),
        }
    }

    fn to_error(&self) -> Error {
        let context = format!("rank {} could not start", self.rank);
        self.error.to_error(context)
    }
}

/// By rank, the reports of one step that have come.
type Reports<T> = Vec<Option<Result<T, Failure>>>;

/// The ranks of a group that is starting, as one of them sees it.
pub(super) struct Ranks {
    pub(super) peers: HostGroup,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) timeout: Duration,
}

impl Ranks {
    /// Gives every rank the values of all, or else an error of the same kind.
    pub(super) fn agree<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        self.decide(own, self.no_reports(), self.timeout)
    }

    /// Runs `init`, and fails on all ranks if it fails on any. LCCL would go on waiting for a rank
    /// that has failed, so that ends the waits of `init`.
    pub(super) fn agree_on_init<R: Send>(
        &mut self,
        init: impl FnOnce() -> Result<R> + Send,
    ) -> Result<R> {
        let mut reports = self.no_reports();
        let group = CancelToken::default();
        let thread_state = ThreadState::current().with_cancel_token(group.clone());
        let span = tracing::Span::current();
        let (sender, receiver) = mpsc::sync_channel(1);
        let run = move || {
            let _ = sender.send(thread_state.adopt().and_then(|()| span.in_scope(init)));
        };
        let made = thread::scope(|scope| {
            thread::Builder::new()
                .name("lccl-init".into())
                .spawn_scoped(scope, run)
                .map_err(|error| Error::io("starting a thread", error))?;
            loop {
                match receiver.recv_timeout(POLL) {
                    Ok(made) => return made,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => {
                        return Err(Error::other("the thread of the init panicked"));
                    }
                }
                if let Err(cause) =
                    CancelToken::check_current().and_then(|()| self.poll(&mut reports))
                {
                    group.cancel(&cause);
                }
            }
        });
        let own = made.as_ref().map(drop).map_err(Error::clone);
        self.decide(own, reports, self.timeout.saturating_add(MARGIN))?;
        made
    }

    fn no_reports<T>(&self) -> Reports<T> {
        (0..self.size).map(|_| None).collect()
    }

    /// Fails if another rank has failed or died. It does not block.
    fn poll(&mut self, reports: &mut Reports<()>) -> Result<()> {
        match self.peers.recv_from_all(reports, Duration::ZERO) {
            Err(error) if error.kind() != ErrorKind::Timeout => Err(error),
            _ => verdict(reports).map_or(Ok(()), |failure| Err(failure.to_error())),
        }
    }

    fn decide<T: Serialize + DeserializeOwned>(
        &mut self,
        own: Result<T>,
        mut reports: Reports<T>,
        timeout: Duration,
    ) -> Result<Vec<T>> {
        let own_error = own.as_ref().err().cloned();
        let report = own.map_err(|error| Failure::new(self.rank, &error));
        self.peers.send_to_all(&report, timeout);
        reports[self.rank] = Some(report);
        let heard = self.peers.recv_from_all(&mut reports, timeout);
        let error = match verdict(&reports) {
            // An init that was interrupted says less than the loss of the peer does.
            Some(failure) if failure.kind() != ErrorKind::Poisoned => failure.to_error(),
            Some(failure) => heard.err().unwrap_or_else(|| failure.to_error()),
            None => return heard.map(|()| reports.into_iter().flatten().flatten().collect()),
        };
        // This rank's own error also names its call and device.
        Err(own_error
            .filter(|own| own.kind() == error.kind())
            .unwrap_or(error))
    }
}

fn verdict<T>(reports: &Reports<T>) -> Option<&Failure> {
    let failures = reports
        .iter()
        .flatten()
        .filter_map(|report| report.as_ref().err());
    failures.min_by_key(|failure| failure.precedence())
}
