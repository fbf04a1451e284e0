//! Queues a random program on two devices, and builds its model alongside.
//!
//! One thread queues for both ranks, once they have connected. Each rank has a few streams, a
//! communicator and a pipeline, and rank 0 has a link to rank 1.

use hccl::{
    Comm, Config, Device, Event, Operand, PinnedBuffer,
    ReduceOp::Sum,
    Result, SharedBuffer, Stream,
    link::{Extent, Link, Region, Transfer},
    pipeline::{Handle, Pipeline, Tiles, kind::AllReduce},
    testing,
};
use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};

use crate::{
    fixture::{LOSSES, Loss, PendingLoss, connect},
    link_fixture,
    model::{Cell, Dependencies, Model},
};

pub const CELLS: usize = 128;
/// What a cell holds until it is written. No result is negative.
pub const UNWRITTEN: i32 = -7;
const STREAMS: usize = 3;
const STEPS: usize = 28;
/// The model's numbers for the two communicators.
const COLLECTIVES: usize = 0;
const PIPELINES: usize = 1;

pub struct Random(TestRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        let seed = seed.to_le_bytes().repeat(4);
        Self(TestRng::from_seed(RngAlgorithm::ChaCha, &seed))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0.next_u32() as usize % bound
    }
}

/// Something that tells how work has ended. A `Cell` is read once it has said Ok.
pub enum Observable {
    /// The call that was to queue the work has failed.
    Refusal(hccl::Error),
    Event(Event, Option<Cell>),
    Pinned(PinnedBuffer<i32>, Cell),
    Transfer(Transfer, Cell),
    Notification(Cell),
    Turn(Handle<AllReduce<i32>>, Cell),
    /// A turn that a stream has waited for, so that the host can only query it.
    WaitedTurn(Handle<AllReduce<i32>>, Cell),
    /// A rank, and one of its streams.
    Stream(usize, usize),
}

pub struct Rank {
    pub memory: SharedBuffer<i32>,
    pub streams: Vec<(Stream, Dependencies)>,
    pub comm: Comm,
    pub pipeline: Pipeline<Comm>,
    /// The stream of the communicator's last work.
    last_stream: Option<usize>,
}

pub struct Program {
    pub random: Random,
    pub model: Model,
    pub ranks: Vec<Rank>,
    /// The ends at ranks 0 and 1.
    pub link: (Link, Link),
    pub link_past: Dependencies,
    pub pipeline_past: Dependencies,
    collective_past: Dependencies,
    /// Whether a rank has missed a collective, so that its next would meet the wrong one.
    ranks_disagree: bool,
    pub observables: Vec<(Observable, Dependencies)>,
    pub loss: Loss,
    /// The steps so far, for the message of a failed test.
    pub log: Vec<String>,
}

impl Program {
    pub fn new(seed: u64, devices: [Device; 2]) -> Result<Self> {
        let group = || hccl::spawn_with(&devices, &Config::new(), |comm| connect(comm, 1));
        let mut ranks = Vec::new();
        let mut builders = Vec::new();
        for (comm, piped) in group()?.into_iter().zip(group()?) {
            let device = comm.device();
            let streams = (0..STREAMS).map(|_| Ok((device.new_stream()?, Dependencies::default())));
            let streams = streams.collect::<Result<Vec<_>>>()?;
            let memory = device.alloc_aligned(CELLS)?;
            let mut cells = [UNWRITTEN; CELLS];
            cells[0] = Model::constant(comm.rank()).value;
            streams[0].0.upload_into(&cells, &mut memory.view_mut())?;
            builders.push(Link::builder(device).with_region(&Region::register("cells", &memory)?));
            let pipeline = Pipeline::builder().with_timeout(crate::fixture::SHORT_TIMEOUT * 5);
            ranks.push(Rank {
                memory,
                streams,
                comm,
                pipeline: pipeline.build(piped)?,
                last_stream: None,
            });
        }
        let mut random = Random::new(seed);
        Ok(Self {
            loss: LOSSES[random.below(2)],
            random,
            model: Model::default(),
            ranks,
            link: link_fixture::link(&builders[0], &builders[1])?,
            link_past: Dependencies::default(),
            pipeline_past: Dependencies::default(),
            collective_past: Dependencies::default(),
            ranks_disagree: false,
            observables: Vec::new(),
            log: Vec::new(),
        })
    }

    /// Queues all steps. The loss is planted at one, and happens at a later one or after the last.
    pub fn run(&mut self) -> Result<()> {
        let planted = 4 + self.random.below(STEPS / 2);
        let struck = STEPS.min(planted + self.random.below(2 * STEPS));
        let victim = self.random.below(2);
        (0..planted).for_each(|_| self.step());
        let (stream, past) = &mut self.ranks[victim].streams[0];
        // A stream that fails loses all its work after its last completed event.
        self.observables
            .push((Observable::Event(stream.record()?, None), *past));
        let pending_loss = PendingLoss::new(stream, self.loss)?;
        let operation;
        (operation, *past) = self.model.operation(*past);
        past.follows_local_loss = true;
        self.model.lose(operation);
        self.log
            .push(format!("{operation}: the loss, on {victim}.0"));
        (planted..struck).for_each(|_| self.step());
        self.log.push("the loss happens".into());
        pending_loss.trigger(&self.ranks[victim].streams[0].0)?;
        (struck..STEPS).for_each(|_| self.step());
        for (rank, Rank { streams, .. }) in self.ranks.iter().enumerate() {
            for (index, (_, past)) in streams.iter().enumerate() {
                self.observables
                    .push((Observable::Stream(rank, index), *past));
            }
        }
        Ok(())
    }

    fn step(&mut self) {
        let rank = self.random.below(2);
        let streams = [(); 2].map(|()| self.random.below(STREAMS));
        match self.random.below(14) {
            0..=1 => self.kernel(rank, streams[0], false),
            2 => self.kernel(rank, streams[0], true),
            3..=6 => self.wait(rank, streams),
            7 => self.copy_to_host(rank, streams[0]),
            8 => self.all_reduce(streams),
            9 => self.pipeline_turn(streams),
            10..=11 => self.put(streams[0]),
            _ => self.get(streams[0]),
        }
    }

    fn past(&self, rank: usize, stream: usize) -> Dependencies {
        self.ranks[rank].streams[stream].1
    }

    fn input(&mut self, rank: usize, past: Dependencies) -> Cell {
        let readable = self.model.readable(rank, past);
        readable[readable.len() - 1 - self.random.below(readable.len().min(3))]
    }

    fn share(&self, cell: Cell) -> SharedBuffer<i32> {
        let memory = &self.ranks[cell.rank].memory;
        memory.share(cell.index..cell.index + 1).unwrap()
    }

    /// The result of a call for work behind `past`, unless it failed.
    fn accepted<T>(&mut self, outcome: Result<T>, past: Dependencies) -> Option<T> {
        let refuse = |error| {
            self.log.push("  was refused".into());
            self.observables.push((Observable::Refusal(error), past));
        };
        outcome.map_err(refuse).ok()
    }

    /// Notes that a call has tried to move a stream on to `past`, by work that writes `cell`.
    fn advance(
        &mut self,
        at: (usize, usize),
        past: Dependencies,
        outcome: Result<()>,
        cell: Option<Cell>,
    ) {
        let (rank, index) = at;
        let is_queued = self.accepted(outcome, past).is_some();
        let (stream, own) = &mut self.ranks[rank].streams[index];
        *own = own.join(if is_queued { past } else { past.optional() });
        if !is_queued {
            return;
        }
        let recorded = stream.record();
        self.model.cells.extend(cell.map(|cell| (cell, past)));
        if let Some(event) = self.accepted(recorded, past) {
            self.observables
                .push((Observable::Event(event, cell), past));
        }
    }

    fn kernel(&mut self, rank: usize, stream: usize, as_graph: bool) {
        let input = self.input(rank, self.past(rank, stream));
        let (index, past) = self.model.operation(self.past(rank, stream));
        self.log.push(format!(
            "{index}: kernel on {rank}.{stream}, graph: {as_graph}"
        ));
        let function = move |x: i32| (3 * x + index as i32).rem_euclid(10_007);
        let value = function(input.value);
        let output = Cell { rank, index, value };
        let from = self.share(input);
        let to = self.share(output);
        let launch = |stream: &Stream| {
            let mut to = to.view_mut();
            let operands = [Operand::input(&from), Operand::output(&mut to)];
            testing::kernel(stream, "step", &operands, move |memory| {
                let x = memory.read::<i32>(0)?[0];
                memory.write(1, &[function(x)])
            })
        };
        let queue = &self.ranks[rank].streams[stream].0;
        let outcome = if as_graph {
            queue.capture(launch).and_then(|graph| graph.replay(queue))
        } else {
            launch(queue)
        };
        self.advance((rank, stream), past, outcome, Some(output));
    }

    fn wait(&mut self, rank: usize, [consumer, producer]: [usize; 2]) {
        self.log
            .push(format!("{rank}.{consumer} waits for {rank}.{producer}"));
        let past = self.past(rank, consumer).join(self.past(rank, producer));
        let streams = &self.ranks[rank].streams;
        let event = streams[producer].0.record();
        let outcome = event.and_then(|event| streams[consumer].0.wait_event(&event));
        self.advance((rank, consumer), past, outcome, None);
    }

    fn copy_to_host(&mut self, rank: usize, stream: usize) {
        self.log
            .push(format!("copy to the host on {rank}.{stream}"));
        let past = self.past(rank, stream);
        let cell = self.input(rank, past);
        let queue = &self.ranks[rank].streams[stream].0;
        let mut pinned = queue.device().alloc_pinned(1).unwrap();
        let outcome = queue.copy(&self.share(cell), &mut pinned);
        if self.accepted(outcome, past).is_some() {
            self.observables
                .push((Observable::Pinned(pinned, cell), past));
        }
    }

    /// Numbers a sum over both ranks. Gives its number and its past, and for each rank the input,
    /// the output and the past of that: one rank's end does not show that the other has its result
    /// yet.
    fn sum(
        &mut self,
        streams: [usize; 2],
        earlier: Dependencies,
    ) -> (usize, Dependencies, [(Cell, Cell, Dependencies); 2]) {
        let pasts = [0, 1].map(|rank| self.past(rank, streams[rank]));
        let inputs = [0, 1].map(|rank| self.input(rank, pasts[rank]));
        let (operation, mut past) = self.model.operation(earlier.join(pasts[0]).join(pasts[1]));
        past.follows_local_loss = false;
        let value = inputs[0].value + inputs[1].value;
        let ends = [0, 1].map(|rank| {
            let (index, past) = self.model.operation(past.join(pasts[rank]));
            (inputs[rank], Cell { rank, index, value }, past)
        });
        (operation, past, ends)
    }

    fn all_reduce(&mut self, streams: [usize; 2]) {
        if self.ranks_disagree {
            return;
        }
        let mut earlier = self.collective_past;
        for (rank, Rank { last_stream, .. }) in self.ranks.iter().enumerate() {
            // A communicator that moves waits for all that its last stream has by then.
            if let Some(last) = *last_stream {
                earlier = earlier.join(self.past(rank, last).optional());
            }
        }
        let (index, past, ends) = self.sum(streams, earlier);
        self.log.push(format!("{index}: all-reduce on {streams:?}"));
        self.model.use_communicator(COLLECTIVES, index, past);
        self.collective_past = past;
        for (rank, (input, output, past)) in ends.into_iter().enumerate() {
            let from = self.share(input);
            let to = self.share(output);
            let own = &mut self.ranks[rank];
            own.last_stream = Some(streams[rank]);
            let stream = &own.streams[streams[rank]].0;
            let outcome = own.comm.all_reduce(stream, &from, &mut to.view_mut(), Sum);
            let is_refused = outcome.is_err();
            self.advance((rank, streams[rank]), past, outcome, Some(output));
            if is_refused {
                self.ranks_disagree = true;
                self.model.lose(index);
            }
        }
    }

    fn pipeline_turn(&mut self, streams: [usize; 2]) {
        let (index, past, ends) = self.sum(streams, self.pipeline_past);
        self.model.use_communicator(PIPELINES, index, past);
        self.pipeline_past = past;
        self.log
            .push(format!("{index}: pipeline turn on {streams:?}"));
        for (rank, (input, output, past)) in ends.into_iter().enumerate() {
            let Rank {
                pipeline,
                streams: queues,
                ..
            } = &self.ranks[rank];
            let task =
                pipeline.all_reduce(&self.share(input), &self.share(output), Tiles::new(1), Sum);
            let committed = task.and_then(|task| {
                pipeline.commit(&queues[streams[rank]].0, &task)?;
                Ok(task)
            });
            let Some(task) = self.accepted(committed, past) else {
                self.model.lose(index);
                continue;
            };
            let consumer = self.random.below(2 * STREAMS);
            if consumer < STREAMS {
                self.log.push(format!("  {rank}.{consumer} waits for it"));
                let own = &self.ranks[rank];
                let outcome = own.pipeline.wait(&own.streams[consumer].0, &task);
                let joined = past.join(self.past(rank, consumer));
                self.advance((rank, consumer), joined, outcome, None);
                self.observables
                    .push((Observable::WaitedTurn(task, output), past));
            } else {
                self.observables
                    .push((Observable::Turn(task, output), past));
            }
            self.model.cells.push((output, past));
        }
    }

    fn put(&mut self, stream: usize) {
        let producer = self.past(0, stream);
        let input = self.input(0, producer);
        let (index, past) = self.model.operation(self.link_past.join(producer));
        self.log.push(format!("{index}: put behind 0.{stream}"));
        let output = Cell {
            rank: 1,
            index,
            ..input
        };
        let link = &self.link.0;
        let event = self.ranks[0].streams[stream].0.record();
        let Some(event) = event.as_ref().ok() else {
            self.accepted(event, producer);
            return;
        };
        self.link_past = past;
        let transfer = link.wait_event(event).and_then(|()| {
            let extent = Extent::new(4 * input.index, 4 * index, 4);
            link.put(
                &self.ranks[0].memory,
                &link.remote_region("cells")?,
                [extent],
            )
        });
        self.announce(transfer, output, past);
    }

    fn get(&mut self, consumer: usize) {
        let (index, past) = self.model.operation(self.link_past);
        self.log.push(format!("{index}: get for 0.{consumer}"));
        self.link_past = past;
        let output = Cell {
            rank: 0,
            index,
            ..Model::constant(1)
        };
        let link = &self.link.0;
        let remote = link.remote_region("cells").unwrap();
        let extent = Extent::new(4 * index, 0, 4);
        let transfer = link.get(&mut self.ranks[0].memory.view_mut(), &remote, [extent]);
        if let Ok(transfer) = &transfer {
            let stream = &self.ranks[0].streams[consumer].0;
            let outcome = transfer
                .record()
                .and_then(|event| stream.wait_event(&event));
            self.advance(
                (0, consumer),
                past.join(self.past(0, consumer)),
                outcome,
                None,
            );
        }
        self.announce(transfer, output, past);
    }

    fn announce(&mut self, transfer: Result<Transfer>, output: Cell, past: Dependencies) {
        let Some(transfer) = self.accepted(transfer, past) else {
            return;
        };
        self.model.cells.push((output, past));
        self.observables
            .push((Observable::Transfer(transfer, output), past));
        let outcome = self.link.0.notify(&[output.index as u8]);
        if self.accepted(outcome, past).is_some() {
            let at_peer = Dependencies {
                follows_local_loss: false,
                ..past
            };
            self.observables
                .push((Observable::Notification(output), at_peer));
        }
    }
}
