//! The side of the rendezvous of every rank but 0.

use acl::internal::{Deadline, prelude::*};
use serde::{Serialize, de::DeserializeOwned};

use super::{GRACE, JoinRequest, PROTOCOL, Reply, Round, Session, reported_by};
use crate::{
    Error, ErrorKind, Result,
    net::{self, Backoff},
};

/// Sends `value` to rank 0, and waits for its reply.
pub(super) fn join<R: DeserializeOwned>(
    round: &Round<'_>,
    value: impl Serialize,
) -> Result<(R, Session)> {
    let Round {
        launch,
        purpose,
        deadline,
    } = *round;
    let value = serde_json::to_value(value).map_err(Error::other)?;
    let addresses = launch.address.resolve(deadline)?;
    let timed_out = |why: &str| {
        let message = format!("rank 0 never came to the rendezvous: {why}");
        Error::new(ErrorKind::Timeout, message)
    };
    // A rank 0 that sent this rank away explains more than a later failure to connect.
    let mut last_rejection = None;
    let mut backoff = Backoff::default();
    loop {
        let request = || JoinRequest {
            job: launch.job.clone(),
            purpose: purpose.into(),
            rank: launch.rank,
            size: launch.size,
            timeout: deadline.remaining(),
            value: value.clone(),
        };
        let why = match net::try_connect(&addresses, PROTOCOL, &launch.secret, request, deadline)? {
            Err(why) => why,
            Ok(mut root) => {
                let reply = root.recv(Deadline::after(deadline.remaining() + GRACE));
                match reply.map_err(|error| error.with_hint("that is rank 0, at the rendezvous"))? {
                    Reply::Done(result) => return Ok((result, Session::Client(root))),
                    Reply::Failed(failure) => return Err(reported_by(0, &failure)),
                    Reply::Retry(why) => last_rejection.insert(why).clone(),
                }
            }
        };
        if !backoff.pause(deadline) {
            return Err(timed_out(&last_rejection.unwrap_or(why)));
        }
    }
}
