//! The one error type of `acl`, `hccl` and `lccl`.

use std::{
    any::Any,
    error::Error as StdError,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use crate::{LogicalId, Runtime};

/// The setting that a timeout names if it was the argument of a wait.
pub(crate) const GIVEN_TIMEOUT: &str = "the value that this wait was given";

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong, for programs that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, file or environment variable is wrong. Nothing was enqueued.
    InvalidInput,
    /// This chip, CANN release or topology cannot do what was asked.
    Unsupported,
    /// A library, device, port or other resource is missing or taken.
    Unavailable,
    /// Not yet: the same call may succeed later.
    NotReady,
    /// A deadline passed. The work that was waited for may still be running.
    Timeout,
    /// An earlier failure made this object unusable. Drop it and build a new one.
    Poisoned,
    /// A peer died, closed its end or fell silent.
    Disconnected,
    /// A peer did not prove the shared secret, or does not speak our protocol.
    Refused,
    /// Device or pinned memory ran out.
    OutOfMemory,
    /// CANN reported a failure: see [`Error::code`] and [`Error::vendor_message`].
    Vendor,
    /// The operating system reported a failure.
    Io,
    /// The application's code panicked, in a spawned rank.
    Panic,
    /// An error of the application's own, from [`Error::other`].
    Other,
    /// The ranks have made different calls. The message gives the first.
    Mismatch,
    /// The program cancelled a request.
    Cancelled,
}

/// A failure, with as much of the call, rank, device, code and CANN's own message as is known.
///
/// Its `Display` form holds all of them, and so does `Debug`, since that is what `main` prints.
#[derive(Clone)]
pub struct Error(Box<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    message: String,
    call: Option<&'static str>,
    rank: Option<usize>,
    device: Option<LogicalId>,
    code: Option<i32>,
    vendor_message: Option<String>,
    /// The setting whose timeout has ended a wait.
    timeout_setting: Option<&'static str>,
    other: Option<Arc<dyn StdError + Send + Sync>>,
    /// Whether the program has been given this error, or one that quotes it.
    seen: Arc<AtomicBool>,
}

impl Error {
    /// An error of the given kind. The message should name the cause and the remedy.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Inner {
            kind,
            message: message.into(),
            call: None,
            rank: None,
            device: None,
            code: None,
            vendor_message: None,
            timeout_setting: None,
            other: None,
            seen: Arc::default(),
        }))
    }

    /// Wraps an error of the application's own, or a string, so that a rank can return it.
    pub fn other(error: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let error = error.into();
        let mut this = Self::new(ErrorKind::Other, error.to_string());
        this.0.other = Some(error.into());
        this
    }

    /// The sort of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The C function that failed, or the method that refused its arguments.
    pub fn call(&self) -> Option<&str> {
        self.0.call
    }

    /// The rank on which it happened.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The device on which it happened.
    pub fn device(&self) -> Option<LogicalId> {
        self.0.device
    }

    /// The `aclError`, `HcclResult` or LCCL code. An error that quotes an earlier failure has that
    /// one's code and message.
    pub fn code(&self) -> Option<i32> {
        self.0.code
    }

    /// CANN's own account of the failure.
    #[doc(alias = "aclGetRecentErrMsg")]
    pub fn vendor_message(&self) -> Option<&str> {
        self.0.vendor_message.as_deref()
    }

    /// The error that was given to [`Error::other`], if it has type `E`.
    pub fn downcast_ref<E: StdError + 'static>(&self) -> Option<&E> {
        self.0.other.as_deref()?.downcast_ref()
    }
}

/// Builders for our own crates. A detail that is already set stays, since the first is the most
/// exact.
pub trait ErrorExt: Sized {
    /// A wrong argument, file or variable.
    fn invalid(message: impl Into<String>) -> Self;

    /// An operating-system failure while doing `what`, such as "reading ranks.json".
    fn io(what: impl fmt::Display, error: std::io::Error) -> Self;

    /// A caught panic.
    fn panicked(payload: &(dyn Any + Send)) -> Self;

    /// A failure that the program has asked for, and so knows of.
    fn intended(message: impl Into<String>) -> Self;

    /// Names the C function or the method.
    fn in_call(self, call: &'static str) -> Self;

    /// Names the rank.
    fn on_rank(self, rank: usize) -> Self;

    /// Names the device.
    fn on_device(self, device: LogicalId) -> Self;

    /// Replaces the vendor's code and message.
    fn with_code(self, code: i32, vendor_message: Option<String>) -> Self;

    /// Replaces the kind.
    fn with_kind(self, kind: ErrorKind) -> Self;

    /// Appends a remedy to the message.
    fn with_hint(self, hint: impl fmt::Display) -> Self;

    /// If this is a timeout, names the setting that has ended the wait. `None` stands for the
    /// default deadline.
    fn with_timeout_setting(self, setting: Option<&'static str>) -> Self;

    /// The error of a later call on `what`, which this failure has made unusable.
    fn poisons(&self, what: &str) -> Self;

    /// Notes that the program is about to be given it, unless the caller runs quietly.
    fn seen(self) -> Self;

    /// Whether the program has been given it, or an error that quotes it.
    fn is_seen(&self) -> bool;
}

impl ErrorExt for Error {
    #[cold]
    fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    #[cold]
    fn io(what: impl fmt::Display, error: std::io::Error) -> Self {
        let mut this = Self::new(ErrorKind::Io, format!("{what}: {error}"));
        this.0.other = Some(Arc::new(error));
        this
    }

    #[cold]
    fn panicked(payload: &(dyn Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied());
        let message = format!("panicked: {}", text.unwrap_or("with no message"));
        Self::new(ErrorKind::Panic, message)
    }

    fn intended(message: impl Into<String>) -> Self {
        let error = Self::new(ErrorKind::Poisoned, message);
        error.0.seen.store(true, SeqCst);
        error
    }

    fn in_call(mut self, call: &'static str) -> Self {
        self.0.call.get_or_insert(call);
        self
    }

    fn on_rank(mut self, rank: usize) -> Self {
        self.0.rank.get_or_insert(rank);
        self
    }

    fn on_device(mut self, device: LogicalId) -> Self {
        self.0.device.get_or_insert(device);
        self
    }

    fn with_code(mut self, code: i32, vendor_message: Option<String>) -> Self {
        self.0.code = Some(code);
        self.0.vendor_message = vendor_message;
        self
    }

    fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    fn with_hint(mut self, hint: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {hint}", self.0.message);
        self
    }

    fn with_timeout_setting(mut self, setting: Option<&'static str>) -> Self {
        if self.0.kind == ErrorKind::Timeout && self.0.timeout_setting.is_none() {
            self.0.timeout_setting = Some(setting.unwrap_or_else(Runtime::timeout_setting));
        }
        self
    }

    #[cold]
    fn poisons(&self, what: &str) -> Self {
        self.poisons_with(&format!("{what} has failed, so drop it and make a new one"))
    }

    fn seen(self) -> Self {
        if !crate::unseen::is_quiet() {
            self.0.seen.store(true, SeqCst);
        }
        self
    }

    fn is_seen(&self) -> bool {
        self.0.seen.load(SeqCst)
    }
}

impl Error {
    /// An error that says `message`, and quotes this one as its cause.
    pub(crate) fn poisons_with(&self, message: &str) -> Self {
        let mut quoted = self.clone();
        let vendor_message = quoted.0.vendor_message.take();
        let message = format!("{message}. The cause: {quoted}");
        let mut error = Self::new(ErrorKind::Poisoned, message);
        error.0.code = self.0.code;
        error.0.vendor_message = vendor_message;
        error.0.seen = quoted.0.seen;
        error
    }

    /// The error of a call on `what`, which this failure has ended: the failure itself if the
    /// program has not been given it yet, and else one that quotes it.
    #[cold]
    pub(crate) fn report(&self, what: &str) -> Self {
        if self.is_seen() {
            self.poisons(what)
        } else {
            self.clone()
        }
    }

    /// For a wait of ours that has passed its timeout on to a wait for an event.
    pub(crate) fn replace_timeout_setting(mut self, setting: Option<&'static str>) -> Self {
        self.0.timeout_setting.take_if(|old| *old == GIVEN_TIMEOUT);
        self.with_timeout_setting(setting)
    }

    pub(crate) fn has_same_cause(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.seen, &other.0.seen)
    }

    /// Whether a call was refused before it queued anything.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(
            self.0.kind,
            ErrorKind::InvalidInput | ErrorKind::Unsupported
        )
    }
}

/// Logs a failure that nobody can be given, as in a destructor.
pub fn log_failure(what: &str, outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(target: "hccl::acl", "{what}: {error}");
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inner = &*self.0;
        let location = match (inner.rank, inner.device) {
            (Some(rank), Some(device)) => Some(format!("rank {rank} (device {device})")),
            (Some(rank), None) => Some(format!("rank {rank}")),
            (None, Some(device)) => Some(format!("device {device}")),
            (None, None) => None,
        };
        match (inner.call, location) {
            (Some(call), Some(location)) => write!(f, "{call} on {location}: ")?,
            (Some(call), None) => write!(f, "{call}: ")?,
            (None, Some(location)) => write!(f, "{location}: ")?,
            (None, None) => {}
        }
        f.write_str(&inner.message)?;
        if let Some(setting) = inner.timeout_setting {
            write!(f, " (the timeout comes from {setting})")?;
        }
        match &inner.vendor_message {
            Some(message) => write!(f, ". CANN says: {message}"),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        // The wrapped error's own text is already part of ours.
        self.0.other.as_deref()?.source()
    }
}
