//! The streams that a thread has named lately. Nearly every call names one, and finding it here
//! takes no lock and changes no shared count.

use std::{
    cell::RefCell,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use cann_sys::aclrtStream;

use super::Stream;

const REMEMBERED: usize = 8;

/// A stream, for the length of a call.
pub(crate) type StreamRef = Rc<Arc<Stream>>;

type Entry = RefCell<Option<(aclrtStream, StreamRef)>>;

thread_local! {
    static RECENT: [Entry; REMEMBERED] = const { [const { RefCell::new(None) }; _] };
}

#[inline(always)]
pub(super) fn find(handle: aclrtStream) -> Option<StreamRef> {
    let find = |recent: &[Entry; REMEMBERED]| match &*recent[handle.addr() % REMEMBERED].borrow() {
        Some((known, stream)) if *known == handle && !stream.is_destroyed.load(Relaxed) => {
            Some(stream.clone())
        }
        _ => None,
    };
    RECENT.try_with(find).ok()?
}

pub(super) fn remember(handle: aclrtStream, stream: Arc<Stream>) -> StreamRef {
    let stream = Rc::new(stream);
    let entry = Some((handle, stream.clone()));
    let _ = RECENT.try_with(|recent| recent[handle.addr() % REMEMBERED].replace(entry));
    stream
}
