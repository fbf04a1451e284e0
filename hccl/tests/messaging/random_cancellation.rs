//! Calls that are cancelled or time out at random, against one queue for each tag.

use std::{collections::VecDeque, time::Duration};

use hccl::{
    ErrorKind, Result,
    messaging::{Channel, Config, Endpoint, EventKind, Failed, Message, RequestSet},
};
use proptest::{
    prelude::*,
    test_runner::{RngSeed, TestRunner},
};

use crate::fixture::*;

on_both_transports!(what_was_accepted_arrives_once_and_in_order);

const TAGS: usize = 2;

#[derive(Clone, Copy, Debug)]
enum Call {
    SendAsync,
    Send,
    RecvAsync,
    Recv,
    TryRecv,
    ProbeAndWait,
    ProbeAndWaitSome,
    ProbeAndDiscard,
    ChannelSend,
    NextEvent,
}

#[derive(Clone, Copy, Debug)]
struct Step {
    call: Call,
    tag: usize,
    len: usize,
    /// The polls that a future gets, or a blocking call's timeout in tenths of a millisecond.
    budget: usize,
}

fn step() -> impl Strategy<Value = Step> {
    let call = prop_oneof![
        6 => Just(Call::SendAsync),
        1 => Just(Call::Send),
        4 => Just(Call::RecvAsync),
        1 => Just(Call::Recv),
        1 => Just(Call::TryRecv),
        1 => Just(Call::ProbeAndWait),
        1 => Just(Call::ProbeAndWaitSome),
        1 => Just(Call::ProbeAndDiscard),
        1 => Just(Call::ChannelSend),
        3 => Just(Call::NextEvent),
    ];
    let len = prop_oneof![0..200usize, 66_000..300_000usize];
    (call, 0..TAGS, len, 0..4usize).prop_map(|(call, tag, len, budget)| Step {
        call,
        tag,
        len,
        budget,
    })
}

/// Rank 0 sends to rank 1. The queues hold what rank 1 has yet to get.
struct Model {
    from: Endpoint,
    to: Endpoint,
    queues: [VecDeque<Vec<u8>>; TAGS],
    sending: Channel<Vec<u8>>,
    receiving: Channel<Vec<u8>>,
    channel_queue: VecDeque<Vec<u8>>,
}

impl Model {
    fn run(&mut self, seed: usize, step: Step) -> Result<()> {
        let Step {
            call,
            tag,
            len,
            budget,
        } = step;
        let timeout = Duration::from_micros(100 * budget as u64);
        let bytes = pattern(seed, len);
        match call {
            // A future that is never polled does nothing.
            Call::SendAsync if budget == 0 => {
                drop(self.from.send_async(bytes, 1, tag as u32, LONG))
            }
            Call::SendAsync => {
                let send = self.from.send_async(bytes.clone(), 1, tag as u32, LONG);
                let failed = cancel_after(budget, send).and_then(Result::err);
                self.sent(tag, bytes, failed);
            }
            Call::Send => {
                let failed = self.from.send(bytes.clone(), 1, tag as u32, timeout).err();
                self.sent(tag, bytes, failed);
            }
            Call::RecvAsync => {
                let received = cancel_after(budget, self.to.recv_async(0, tag as u32, LONG));
                self.received(tag, received.transpose()?);
            }
            Call::Recv => match self.to.recv(0, tag as u32, timeout) {
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                received => self.received(tag, Some(received?)),
            },
            Call::TryRecv => self.received(tag, self.to.try_recv(0, tag as u32)?),
            Call::ProbeAndWait | Call::ProbeAndWaitSome | Call::ProbeAndDiscard => {
                let probe = self.to.probe_async(0, tag as u32, LONG);
                if let Some(message) = cancel_after(budget, probe) {
                    self.probed(step, message?)?;
                }
            }
            Call::ChannelSend => match self.sending.send(bytes.clone(), ()) {
                Ok(()) => self.channel_queue.push_back(bytes),
                Err(refused) => assert_eq!(refused.error.kind(), ErrorKind::NotReady),
            },
            Call::NextEvent => {
                if let Some(event) = cancel_after(budget, self.to.next_event_async(LONG)) {
                    self.handle(event?.kind)?;
                }
            }
        }
        Ok(())
    }

    /// A message arrives unless its buffer came back with an error.
    fn sent(&mut self, tag: usize, bytes: Vec<u8>, failed: Option<Failed<Vec<u8>>>) {
        if let Some(failed) = failed {
            let kind = failed.error.kind();
            assert!(
                matches!(kind, ErrorKind::Timeout | ErrorKind::NotReady),
                "{failed}"
            );
            if failed.buffer.is_some() {
                return;
            }
        }
        self.queues[tag].push_back(bytes);
    }

    fn received(&mut self, tag: usize, bytes: Option<Vec<u8>>) {
        assert!(bytes.is_none() || bytes == self.queues[tag].pop_front());
    }

    fn probed(&mut self, step: Step, message: Message) -> Result<()> {
        let expected = self.queues[step.tag].pop_front().unwrap();
        assert_eq!(message.len(), expected.len());
        if matches!(step.call, Call::ProbeAndDiscard) {
            return Ok(());
        }
        let mut request = message.recv(vec![0; expected.len()])?;
        let received = if matches!(step.call, Call::ProbeAndWait) {
            eventually(|| cancel_after(step.budget, request.wait_async(LONG)))
        } else {
            let mut set = RequestSet::new(&self.to);
            set.push(request, ())?;
            let mut done = eventually(|| cancel_after(step.budget, set.wait_some_async(LONG)))?;
            done.remove(0).result
        };
        assert!(received? == expected);
        Ok(())
    }

    fn handle(&mut self, kind: EventKind) -> Result<()> {
        if kind == EventKind::MessageWaiting {
            let len = self.receiving.incoming()?.unwrap().len();
            self.receiving.recv(vec![0; len], ())?;
        } else {
            let received = self.receiving.finished_recv().unwrap().result?;
            assert!(Some(received) == self.channel_queue.pop_front());
        }
        self.receiving.rearm(kind);
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        for tag in 0..TAGS {
            while !self.queues[tag].is_empty() {
                self.received(tag, Some(self.to.recv(0, tag as u32, LONG)?));
            }
            // It follows any repeated message.
            let last = || cancel_after(1, self.from.send_async(vec![-1i64], 1, tag as u32, LONG));
            eventually(|| last().is_none().then_some(()));
            assert_eq!(self.to.recv::<i64>(0, tag as u32, LONG)?, [-1]);
        }
        while !self.channel_queue.is_empty() {
            self.handle(self.to.next_event(LONG)?.kind)?;
        }
        self.from.close()?;
        self.to.close()
    }
}

fn what_was_accepted_arrives_once_and_in_order(transport: &Transport) -> Result<()> {
    let config = ProptestConfig {
        cases: 10,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(11),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let case = |steps: Vec<Step>| {
        let limits = Config::new().with_max_pending(2).with_peer_timeout(LONG);
        let [from, to] = transport.group(&limits);
        let mut model = Model {
            sending: from.channel(1, "stream", 3)?,
            receiving: to.channel(0, "stream", 1)?,
            from,
            to,
            queues: Default::default(),
            channel_queue: VecDeque::new(),
        };
        for (seed, step) in steps.into_iter().enumerate() {
            model.run(seed, step)?;
        }
        Ok(model.finish()?)
    };
    let steps = prop::collection::vec(step(), 50..150);
    TestRunner::new(config).run(&steps, case).unwrap();
    Ok(())
}
