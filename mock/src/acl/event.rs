//! Events.

use cann_sys::*;

use crate::{
    context::Context,
    entry::{Bind, Out},
    error::Result,
    stream::{
        Stream,
        event::{EVENTS, Event},
    },
};

pub(super) fn install(api: &mut Api) {
    api.aclrtCreateEvent(|event| create(event, ACL_EVENT_TIME_LINE, false));
    api.aclrtCreateEventWithFlag(|event, flags| create(event, flags, false));
    api.aclrtCreateEventExWithFlag(|event, flags| create(event, flags, true));
    api.aclrtDestroyEvent(|event| Event::get(event).map(|_| drop(EVENTS.remove(event))));
    api.aclrtRecordEvent(|event, stream| Event::get(event)?.record(&Stream::current(stream)?));
    // A wait binds to the recording before it, so a reset has nothing to undo.
    api.aclrtResetEvent(|event, stream| Event::get(event).and(Stream::current(stream)).map(drop));
    api.aclrtStreamWaitEvent(|stream, event| Event::get(event)?.hold(&Stream::current(stream)?));
    api.aclrtSynchronizeEvent(|event| Event::get(event)?.synchronize(None));
    api.aclrtSynchronizeEventWithTimeout(|event, timeout| {
        Event::get(event)?.synchronize(super::timeout(timeout)?)
    });
    api.aclrtQueryEventStatus(query);
    api.aclrtEventElapsedTime(elapsed);
}

fn create(event: Out<aclrtEvent>, flags: u32, capturable: bool) -> Result {
    Context::current()?;
    event.put(Event::create(flags & ACL_EVENT_TIME_LINE != 0, capturable)?)
}

fn query(event: aclrtEvent, status: Out<aclrtEventRecordedStatus>) -> Result {
    status.put(match Event::get(event)?.is_complete()? {
        true => aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_COMPLETE,
        false => aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_NOT_READY,
    })
}

fn elapsed(milliseconds: Out<f32>, start: aclrtEvent, end: aclrtEvent) -> Result {
    let (start, end) = (Event::get(start)?.time()?, Event::get(end)?.time()?);
    let seconds = (end - start).as_secs_f64() - (start - end).as_secs_f64();
    milliseconds.put((seconds * 1e3) as f32)
}
