//! Everything is dropped or forgotten in a random order, on any thread, with work in flight.

use std::{
    mem,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use hccl::{
    Comm, Config, Device, DeviceBuffer, Operand, PinnedBuffer, ReduceOp::Sum, Result, SharedBuffer,
    Stream, testing,
};
use proptest::{
    prelude::RngExt,
    test_runner::{RngAlgorithm, TestRng},
};

const SEEDS: u8 = 6;
const STEPS: i32 = 8;
const LEN: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Drop,
    DropOrForget,
    AbortAndDrop,
}

fn generator(seed: u8, variant: usize) -> TestRng {
    let mut bytes = [seed; 32];
    bytes[0] = variant as u8;
    TestRng::from_seed(RngAlgorithm::ChaCha, &bytes)
}

/// What one rank has made.
#[derive(Default)]
struct Heap {
    objects: Vec<Box<dyn Send>>,
    /// One for each buffer. It is alive until that buffer's memory is freed.
    witnesses: Vec<Weak<()>>,
    /// Kernels that ran after their memory was freed.
    too_late: Arc<AtomicUsize>,
}

impl Heap {
    fn add(&mut self, object: impl Send + 'static) {
        self.objects.push(Box::new(object));
    }

    fn buffer(&mut self, device: Device) -> Result<(SharedBuffer<i32>, Weak<()>)> {
        let memory = device.alloc::<i32>(2 * LEN)?;
        let life = Arc::new(());
        let address = memory.as_raw();
        let witness = Arc::downgrade(&life);
        // SAFETY: the owner holds the allocation.
        let whole = unsafe { DeviceBuffer::from_raw(device, address, 2 * LEN, (life, memory)) }?;
        let whole = whole.into_shared();
        let half = whole.share(LEN..)?;
        self.add(whole);
        self.witnesses.push(witness.clone());
        Ok((half, witness))
    }

    /// Queues adding every rank's `value` to `total`.
    fn step(
        &mut self,
        (comm, stream): (&Comm, &Stream),
        total: &SharedBuffer<i32>,
        value: i32,
        in_graph: bool,
    ) -> Result<()> {
        let (x, _) = self.buffer(comm.device())?;
        let (y, witness) = self.buffer(comm.device())?;
        let mut host = comm.device().alloc_pinned(LEN)?;
        host.as_mut_slice()?.fill(value);
        let too_late = self.too_late.clone();
        let work = |stream: &Stream| {
            stream.copy(&host, &mut x.view_mut())?;
            comm.all_reduce(stream, &x.slice(..1)?, &mut y.slice_mut(..1)?, Sum)?;
            let sum = y.slice(..1)?;
            let mut total = total.view_mut();
            let operands = [Operand::input(&sum), Operand::in_place(&mut total)];
            testing::kernel(stream, "add", &operands, move |memory| {
                too_late.fetch_add(usize::from(witness.strong_count() == 0), SeqCst);
                let sum = memory.read::<i32>(0)?[0];
                let total = memory.read::<i32>(1)?[0];
                memory.write(1, &[total.wrapping_add(sum)])
            })
        };
        if in_graph {
            let graph = stream.capture(work)?;
            graph.replay(stream)?;
            self.add(graph);
        } else {
            work(stream)?;
        }
        self.add(host);
        self.add(x);
        self.add(y);
        Ok(())
    }
}

fn scatter(mut objects: Vec<Box<dyn Send>>, random: &mut TestRng, ending: Ending) {
    thread::scope(|scope| {
        while !objects.is_empty() {
            let index = random.random_range(0..objects.len());
            let object = objects.swap_remove(index);
            match random.random_range(0..8) {
                0 if ending == Ending::DropOrForget => mem::forget(object),
                1 | 2 => drop(scope.spawn(|| drop(object))),
                _ => drop(object),
            }
        }
    });
}

/// Queues a rank's work, which leaves the sum of all steps in the pinned buffer.
fn rank(world: Comm, seed: u8) -> Result<(Heap, [Stream; 3], PinnedBuffer<i32>)> {
    let device = world.device();
    let mut heap = Heap::default();
    let mut shared = generator(seed, 0);
    let mut own = generator(seed, 1 + world.rank());
    let swapped = world.sub_group(&[1, 0], &Config::new().with_buffer_mb(1))?;
    let comms = [world, swapped.expect("a member")];
    let streams = [device.new_stream()?, device.new_stream()?];
    let observer = device.new_stream()?;
    let mut result = device.alloc_pinned(1)?;
    let total = observer.upload(&[0])?.into_shared();
    let mut event = observer.record()?;
    for value in 1..=STEPS {
        let comm = shared.random_range(0..2);
        let stream = own.random_range(0..2);
        let (comm, stream): (&Comm, &Stream) = (&comms[comm], &streams[stream]);
        stream.wait_event(&event)?;
        heap.step((comm, stream), &total, value, shared.random())?;
        heap.add(mem::replace(&mut event, stream.record()?));
        heap.add(stream.completion()?);
    }
    observer.wait_event(&event)?;
    observer.copy(&total, &mut result)?;
    comms.into_iter().for_each(|comm| heap.add(comm));
    heap.add(total);
    heap.add(event);
    let [first, second] = streams;
    Ok((heap, [first, second, observer], result))
}

fn shuffle(ending: Ending) -> Result<()> {
    let devices = Device::all()?;
    let config = Config::new().with_buffer_mb(1);
    for seed in 0..SEEDS {
        let _faults = testing::inject_faults(&format!("link-delay ms=2; jitter seed={seed} ms=1"))?;
        let ranks = hccl::spawn_with(&devices[..2], &config, |comm| rank(comm, seed))?;
        let mut objects = Vec::new();
        let mut ends = Vec::new();
        for (mut heap, streams, result) in ranks {
            if ending == Ending::AbortAndDrop {
                streams.iter().try_for_each(Stream::abort)?;
            }
            streams.into_iter().for_each(|stream| heap.add(stream));
            objects.append(&mut heap.objects);
            ends.push((heap, result));
        }
        scatter(objects, &mut generator(seed, 3), ending);
        for (heap, result) in ends {
            match ending {
                // On a slow host, all the work may have finished before the abort.
                Ending::AbortAndDrop if result.as_slice().is_err() => {}
                _ => assert_eq!(result.as_slice()?, [STEPS * (STEPS + 1)], "seed {seed}"),
            }
            assert_eq!(heap.too_late.load(SeqCst), 0, "seed {seed}");
            let leaked = heap
                .witnesses
                .iter()
                .any(|witness| witness.strong_count() > 0);
            assert!(!leaked || ending == Ending::DropOrForget, "seed {seed}");
        }
    }
    Ok(())
}

#[test]
fn any_order_of_drops_gives_the_result_and_frees_everything() -> Result<()> {
    shuffle(Ending::Drop)
}

#[test]
fn forgetting_anything_only_leaks() -> Result<()> {
    shuffle(Ending::DropOrForget)
}

#[test]
fn after_an_abort_any_order_of_drops_frees_everything() -> Result<()> {
    shuffle(Ending::AbortAndDrop)
}
