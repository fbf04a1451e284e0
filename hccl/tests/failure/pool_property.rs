//! Random programs never get memory from the pool that is still in use.
//!
//! Two things check that. A model compares each new buffer with all work that has yet to run. And
//! each buffer is filled with a byte of its own, which later kernels must find unchanged.

use std::{
    env,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use hccl::{Device, DeviceBuffer, Event, Graph, GraphPool, Operand, Result, Stream, testing};
use proptest::{
    prelude::RngExt,
    test_runner::{RngAlgorithm, TestRng},
};

use crate::fixture::*;

const STREAMS: usize = 3;
const LENS: [usize; 7] = [1, 480, 481, 2000, 9000, 400_000, 1_200_000];

/// How many kernels have found another buffer's byte.
static CORRUPTED: AtomicUsize = AtomicUsize::new(0);

/// Who may have memory again while work on it is pending.
#[derive(Clone, Copy, Debug, PartialEq)]
enum User {
    Stream(usize),
    /// The graphs of a pool. The shared one is 0.
    Pool(usize),
    Nobody,
}

/// A count that is above 0 while some work may yet run.
type Pending = Arc<AtomicUsize>;

struct Buffer {
    memory: DeviceBuffer<u8>,
    byte: u8,
    written: Event,
}

fn addresses(memory: &DeviceBuffer<u8>) -> Range<usize> {
    memory.as_raw().addr()..memory.as_raw().addr() + memory.len()
}

struct Captured {
    graph: Graph,
    /// One for the graph itself, and one for each replay that has yet to end.
    pending: Pending,
    /// Behind the writes of the buffers that it reads.
    inputs: Vec<Event>,
}

struct Program {
    random: TestRng,
    device: Device,
    streams: Arc<Vec<Stream>>,
    gates: Vec<Gate>,
    buffers: Vec<Buffer>,
    graphs: Vec<Captured>,
    shared: GraphPool,
    uses: Vec<(Range<usize>, User, Pending)>,
    count: usize,
    has_aborted: bool,
    /// How many new buffers had memory on which their own stream or pool had pending work.
    early_reuses: usize,
}

fn new_streams(device: Device) -> Result<Arc<Vec<Stream>>> {
    let streams = (0..STREAMS).map(|_| device.new_stream());
    streams.collect::<Result<_>>().map(Arc::new)
}

fn count_down(pending: Option<&Pending>) {
    pending.map(|pending| pending.fetch_sub(1, SeqCst));
}

fn write(stream: &Stream, x: &mut DeviceBuffer<u8>, byte: u8, own: Option<Pending>) -> Result<()> {
    let len = x.len();
    testing::kernel(stream, "write", &[Operand::output(x)], move |memory| {
        memory.write(0, &vec![byte; len])?;
        count_down(own.as_ref());
        Ok(())
    })
}

fn verify(stream: &Stream, buffer: &Buffer, own: Option<Pending>) -> Result<()> {
    let expected = vec![buffer.byte; buffer.memory.len()];
    let operands = [Operand::input(&buffer.memory)];
    testing::kernel(stream, "verify", &operands, move |memory| {
        CORRUPTED.fetch_add(usize::from(memory.read::<u8>(0)? != expected), SeqCst);
        count_down(own.as_ref());
        Ok(())
    })
}

impl Program {
    fn below(&mut self, limit: usize) -> usize {
        self.random.random_range(0..limit)
    }

    /// A new buffer for `user`, which must overlap neither a buffer nor another user's work.
    fn allocate(
        &mut self,
        stream: &Stream,
        user: User,
        locals: &[Buffer],
    ) -> Result<(DeviceBuffer<u8>, u8)> {
        let memory = stream.alloc(LENS[self.below(LENS.len())])?;
        let new = addresses(&memory);
        let overlaps = |old: &Range<usize>| old.start < new.end && new.start < old.end;
        let mut live = self.buffers.iter().chain(locals);
        assert!(!live.any(|buffer| overlaps(&addresses(&buffer.memory))));
        self.uses.retain(|(.., pending)| pending.load(SeqCst) > 0);
        let mut earlier = self
            .uses
            .iter()
            .filter(|(old, ..)| overlaps(old))
            .peekable();
        self.early_reuses += usize::from(earlier.peek().is_some());
        earlier.for_each(|(_, other, _)| assert_eq!(*other, user));
        self.count += 1;
        Ok((memory, self.count as u8))
    }

    /// Lets `launch` queue a kernel on `bytes`, which counts down when it has run.
    fn track(
        &mut self,
        bytes: Range<usize>,
        stream: usize,
        launch: impl FnOnce(Option<Pending>) -> Result<()>,
    ) -> Result<()> {
        let pending = Pending::new(1.into());
        launch(Some(pending.clone()))?;
        self.uses.push((bytes, User::Stream(stream), pending));
        Ok(())
    }

    fn capture(&mut self, first: usize) -> Result<()> {
        let streams = self.streams.clone();
        let pair = [&streams[first], &streams[(first + 1) % STREAMS]];
        self.count += 1;
        let (pool, user) = match self.below(2) {
            0 => (self.shared.clone(), User::Pool(0)),
            _ => (GraphPool::new(self.device), User::Pool(self.count)),
        };
        let pending = Pending::new(1.into());
        let mut inputs = Vec::new();
        let graph = pair[0].capture_in(&pool, |main| {
            pair[1].wait_event(&main.record()?)?;
            let mut locals = Vec::new();
            for _ in 0..12 {
                let stream = pair[self.below(2)];
                match self.below(6) {
                    0 | 1 => {
                        let home = pair[self.below(2)];
                        let (mut memory, byte) = self.allocate(home, user, &locals)?;
                        write(stream, &mut memory, byte, None)?;
                        self.uses.push((addresses(&memory), user, pending.clone()));
                        let written = stream.record()?;
                        locals.push(Buffer {
                            memory,
                            byte,
                            written,
                        });
                    }
                    2..5 if !locals.is_empty() => {
                        let buffer = locals.swap_remove(self.below(locals.len()));
                        stream.wait_event(&buffer.written)?;
                        verify(stream, &buffer, None)?;
                    }
                    5 if !self.buffers.is_empty() => {
                        let index = self.below(self.buffers.len());
                        let buffer = &self.buffers[index];
                        verify(stream, buffer, None)?;
                        inputs.push(buffer.written.clone());
                        let bytes = addresses(&buffer.memory);
                        self.uses.push((bytes, User::Nobody, pending.clone()));
                    }
                    _ => {}
                }
            }
            main.wait_event(&pair[1].record()?)?;
            let pending = pending.clone();
            testing::kernel(main, "end", &[], move |_| {
                count_down(Some(&pending));
                Ok(())
            })
        })?;
        self.graphs.push(Captured {
            graph,
            pending,
            inputs,
        });
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let streams = self.streams.clone();
        let index = self.below(STREAMS);
        let stream = &streams[index];
        match self.below(40) {
            0..11 => {
                // Mostly the stream of its first use, as in a real program.
                let home = [index, index, self.below(STREAMS)][self.below(3)];
                let (mut memory, byte) = self.allocate(&streams[home], User::Stream(home), &[])?;
                self.track(addresses(&memory), index, |own| {
                    write(stream, &mut memory, byte, own)
                })?;
                let written = stream.record()?;
                self.buffers.push(Buffer {
                    memory,
                    byte,
                    written,
                });
            }
            choice @ 11..26 if !self.buffers.is_empty() => {
                let chosen = self.below(self.buffers.len());
                let buffer = self.buffers.swap_remove(chosen);
                if choice < 20 {
                    stream.wait_event(&buffer.written)?;
                    self.track(addresses(&buffer.memory), index, |own| {
                        verify(stream, &buffer, own)
                    })?;
                }
                if choice < 15 {
                    self.buffers.push(buffer);
                }
            }
            26..29 => self.gates.push(Gate::new(stream)?),
            29 if !self.gates.is_empty() => {
                let chosen = self.below(self.gates.len());
                self.gates.swap_remove(chosen);
            }
            30 => stream.wait_event(&streams[self.below(STREAMS)].record()?)?,
            31 => drop(stream.query()?),
            32 => {
                self.gates.clear();
                stream.synchronize()?;
            }
            33 => drop(self.device.trim_pool()),
            34 if !self.has_aborted => self.capture(index)?,
            choice @ 35.. if !self.graphs.is_empty() => {
                let chosen = self.below(self.graphs.len());
                if choice == 35 {
                    count_down(Some(&self.graphs.swap_remove(chosen).pending));
                    return Ok(());
                }
                let Captured {
                    graph,
                    pending,
                    inputs,
                } = &self.graphs[chosen];
                inputs.iter().try_for_each(|it| stream.wait_event(it))?;
                pending.fetch_add(1, SeqCst);
                graph
                    .replay(stream)
                    .inspect_err(|_| count_down(Some(pending)))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Runs on streams of its own, and drops all that it has made.
    fn run(&mut self, aborts: bool) -> Result<()> {
        for step in 0..150 {
            if aborts && step == 110 {
                self.has_aborted = true;
                self.streams[0].abort()?;
            }
            match self.step() {
                Err(error) if !self.has_aborted => return Err(error),
                _ => {}
            }
        }
        self.gates.clear();
        if !aborts {
            self.streams.iter().try_for_each(Stream::synchronize)?;
        }
        self.streams = new_streams(self.device)?;
        self.has_aborted = false;
        self.buffers.clear();
        self.graphs.clear();
        self.uses.clear();
        Ok(())
    }
}

#[test]
fn no_memory_that_is_in_use_is_given_out() {
    in_both_modes(|| {
        let device = Device::new(0)?;
        let mut program = Program {
            random: TestRng::from_seed(RngAlgorithm::ChaCha, &[u8::from(is_hardware()); 32]),
            device,
            streams: new_streams(device)?,
            gates: Vec::new(),
            buffers: Vec::new(),
            graphs: Vec::new(),
            shared: GraphPool::new(device),
            uses: Vec::new(),
            count: 0,
            has_aborted: false,
            early_reuses: 0,
        };
        let rounds = env::var_os("HCCL_TEST_LONG").map_or(12, |_| 400);
        for round in 0..rounds {
            program.run(round % 4 == 3)?;
            assert_eq!(CORRUPTED.load(SeqCst), 0, "in round {round}");
        }
        assert!(program.early_reuses > rounds, "{}", program.early_reuses);
        drop(program);
        device.trim_pool();
        let stats = device.pool_stats();
        assert_eq!([stats.reserved, stats.in_graphs], [0, 0], "{stats:?}");
        Ok(())
    });
}
