//! Events.

use cann_sys::*;

use crate::{
    context::Context,
    entry::{Bind, Out},
    error::Result,
    stream::{
        Stream,
        event::{EVENTS, Event, EventKind},
    },
};

pub(super) fn install(api: &mut Api) {
    api.aclrtCreateEvent(|event| create(event, ACL_EVENT_TIME_LINE, EventKind::Plain));
    api.aclrtCreateEventWithFlag(|event, flags: u32| match flags & ACL_EVENT_SYNC {
        0 => create(event, flags, EventKind::Plain),
        _ => create(event, flags, EventKind::WithSyncFlag),
    });
    api.aclrtCreateEventExWithFlag(|event, flags| create(event, flags, EventKind::Ex));
    api.aclrtDestroyEvent(|event| Event::get(event).map(|_| drop(EVENTS.remove(event))));
    api.aclrtRecordEvent(|event, stream| Event::get(event)?.record(&*Stream::current(stream)?));
    api.aclrtResetEvent(|event, stream| Stream::current(stream).and(Event::get(event))?.reset());
    api.aclrtStreamWaitEvent(|stream, event| {
        Event::get(event)?.enqueue_wait(&*Stream::current(stream)?)
    });
    api.aclrtSynchronizeEvent(|event| Event::get(event)?.synchronize(None));
    api.aclrtSynchronizeEventWithTimeout(|event, timeout| {
        Event::get(event)?.synchronize(super::timeout(timeout)?)
    });
    api.aclrtQueryEventStatus(query);
    api.aclrtEventElapsedTime(elapsed);
}

fn create(event: Out<aclrtEvent>, flags: u32, kind: EventKind) -> Result {
    event.put(Event::create(Context::current()?, flags, kind)?)
}

fn query(event: aclrtEvent, status: Out<aclrtEventRecordedStatus>) -> Result {
    status.put(if Event::get(event)?.is_complete()? {
        aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_COMPLETE
    } else {
        aclrtEventRecordedStatus::ACL_EVENT_RECORDED_STATUS_NOT_READY
    })
}

fn elapsed(milliseconds: Out<f32>, start: aclrtEvent, end: aclrtEvent) -> Result {
    let start = Event::get(start)?.time()?;
    let end = Event::get(end)?.time()?;
    let seconds = (end - start).as_secs_f64() - (start - end).as_secs_f64();
    milliseconds.put((seconds * 1e3) as f32)
}
