//! What a thread hands down to the threads that work for it.

use std::{
    cell::RefCell,
    ffi::CString,
    sync::{Arc, OnceLock},
    time::Duration,
};

use crate::{Error, Result, testing, unseen::FailureLog};

/// How often a wait that can be interrupted looks up.
pub(crate) const LOOK_UP: Duration = Duration::from_millis(10);

thread_local! {
    static AMBIENT: RefCell<Ambient> = RefCell::default();
}

/// Threads that fail together: the first failure ends the others' waits.
#[derive(Clone, Debug, Default)]
pub struct Group(Arc<OnceLock<Error>>);

impl Group {
    /// The group that the calling thread works for.
    #[inline]
    pub fn current() -> Option<Self> {
        // A thread-local that holds a stream may be dropped after ours.
        AMBIENT
            .try_with(|ambient| ambient.borrow().group.clone())
            .unwrap_or_default()
    }

    /// Whether the calling thread works for a group.
    #[inline]
    pub(crate) fn has_current() -> bool {
        AMBIENT.try_with(|ambient| ambient.borrow().group.is_some()) == Ok(true)
    }

    /// Whether the calling thread's group has failed.
    #[inline]
    pub(crate) fn has_failed() -> bool {
        let ask = |ambient: &RefCell<Ambient>| {
            ambient
                .borrow()
                .group
                .as_ref()
                .is_some_and(Self::is_poisoned)
        };
        AMBIENT.try_with(ask) == Ok(true)
    }

    #[inline]
    pub(crate) fn is_poisoned(&self) -> bool {
        self.0.get().is_some()
    }

    /// Fails if the calling thread's group has. It takes no share, for which all ranks would contend.
    #[inline]
    pub fn check_current() -> Result<()> {
        AMBIENT
            .try_with(|ambient| ambient.borrow().group.as_ref().map_or(Ok(()), Self::check))
            .unwrap_or(Ok(()))
    }

    /// Runs `f`, which must not panic, as if the calling thread worked for no group.
    pub(crate) fn outside<R>(f: impl FnOnce() -> R) -> R {
        let swap =
            |group| AMBIENT.try_with(|a| std::mem::replace(&mut a.borrow_mut().group, group));
        let group = swap(None).unwrap_or_default();
        let result = f();
        let _ = swap(group);
        result
    }

    /// Records `cause`, unless another came first.
    pub fn poison(&self, cause: &Error) {
        self.0.get_or_init(|| cause.clone());
    }

    /// Fails if the group has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match self.0.get() {
            None => Ok(()),
            Some(cause) => Err(cause.poisons("the group")),
        }
    }
}

/// A thread's group, its rank's failures, and its injected faults.
#[derive(Clone, Debug, Default)]
pub struct Ambient {
    group: Option<Group>,
    failure_log: Option<FailureLog>,
    faults: Option<CString>,
}

impl Ambient {
    /// That of the calling thread.
    pub fn current() -> Self {
        AMBIENT
            .try_with(|ambient| ambient.borrow().clone())
            .unwrap_or_default()
    }

    /// The same, in another group.
    #[must_use]
    pub fn with_group(mut self, group: Group) -> Self {
        self.group = Some(group);
        self
    }

    pub(crate) fn with_failure_log(mut self, log: FailureLog) -> Self {
        self.failure_log = Some(log);
        self
    }

    /// That of the rank that the calling thread works for.
    pub(crate) fn failure_log() -> Option<FailureLog> {
        AMBIENT
            .try_with(|ambient| ambient.borrow().failure_log.clone())
            .unwrap_or_default()
    }

    /// Makes it that of the calling thread, which is new.
    pub fn adopt(self) -> Result<()> {
        if self.faults.is_some() {
            testing::set_faults(self.faults.as_deref())?;
        }
        AMBIENT.set(self);
        Ok(())
    }

    pub(crate) fn replace_faults(faults: Option<CString>) -> Option<CString> {
        AMBIENT
            .try_with(|ambient| std::mem::replace(&mut ambient.borrow_mut().faults, faults))
            .unwrap_or_default()
    }
}
