//! Words of device memory that streams write and wait for. Unlike events, they cross contexts.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use cann_sys::*;
use parking_lot::Mutex;

use super::{Stream, StreamPoint, Task};
use crate::{
    error::{Fail, Result},
    memory::Span,
};

/// By address, the value and the stream position of the last write, until that has run.
static QUEUED_WRITES: Mutex<BTreeMap<usize, (u64, StreamPoint)>> = Mutex::new(BTreeMap::new());

/// A word, and the value that a task writes there or compares it with.
#[derive(Clone, Copy)]
pub(crate) struct Value {
    word: Span,
    value: u64,
}

impl Value {
    pub(crate) fn new(address: *const c_void, value: u64, stream: &Stream) -> Result<Self> {
        if !address.addr().is_multiple_of(size_of::<u64>()) {
            return Err(Fail::invalid(format!("{address:p} is no 64-bit word")));
        }
        let word = Span::on_device(address, size_of::<u64>(), stream.device())?;
        Ok(Self { word, value })
    }

    fn word(&self) -> Result<&AtomicU64> {
        self.word.check_live()?;
        // SAFETY: the heap stays mapped, and a device address is aligned as its mapping is.
        Ok(unsafe { AtomicU64::from_ptr(self.word.host.cast()) })
    }

    pub(crate) fn queue_write(self, stream: &Arc<Stream>) -> Result {
        if stream.is_capturing() {
            return stream.submit(Task::WriteValue(self));
        }
        let position = stream.enqueue(Task::WriteValue(self))?;
        let point = StreamPoint {
            stream: stream.clone(),
            position,
        };
        let mut writes = QUEUED_WRITES.lock();
        writes.retain(|_, (_, point)| !point.is_reached());
        writes.insert(self.word.address, (self.value, point));
        Ok(())
    }

    pub(super) fn write(&self) -> Result {
        self.word().map(|word| word.store(self.value, SeqCst))
    }

    pub(crate) fn queue_wait(self, condition: u32, stream: &Arc<Stream>) -> Result {
        if condition > ACL_STREAM_WAIT_VALUE_NOR {
            return Err(Fail::invalid(format!("{condition} is no kind of wait")));
        }
        let mut wait = ValueWait {
            value: self,
            condition,
            writer: None,
        };
        if let Some((value, point)) = QUEUED_WRITES.lock().get(&self.word.address)
            && wait.accepts(*value)
        {
            wait.writer = Some(point.clone());
        }
        stream.submit(Task::WaitValue(Box::new(wait)))
    }
}

#[derive(Clone)]
pub(crate) struct ValueWait {
    value: Value,
    condition: u32,
    /// A write that would end the wait, if one was queued before it.
    writer: Option<StreamPoint>,
}

impl ValueWait {
    fn accepts(&self, found: u64) -> bool {
        let value = self.value.value;
        match self.condition {
            ACL_STREAM_WAIT_VALUE_GEQ => found.wrapping_sub(value).cast_signed() >= 0,
            ACL_STREAM_WAIT_VALUE_EQ => found == value,
            ACL_STREAM_WAIT_VALUE_AND => found & value != 0,
            _ => !(found | value) != 0,
        }
    }

    pub(super) fn is_over(&self) -> Result<bool> {
        Ok(self.accepts(self.value.word()?.load(SeqCst)))
    }

    /// The write that it waits for, if that is known and has yet to run.
    pub(super) fn writer(&self) -> Option<&StreamPoint> {
        self.writer.as_ref().filter(|point| !point.is_reached())
    }
}
