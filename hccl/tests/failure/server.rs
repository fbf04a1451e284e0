//! A server that meets 100 faults, and recovers from each by the manual's recipe.

use std::{ptr, sync::Barrier, time::Duration};

use hccl::{
    Comm, Config, Device, Graph, Operand,
    ReduceOp::Sum,
    Result, SharedBuffer, Stream,
    link::{Extent, Link, Region},
    testing,
};

use crate::{fixture::*, link_fixture};

const FAULTS: usize = 100;
const WIDTH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kernel,
    /// One that the device does not log.
    SilentKernel,
    KernelInGraph,
    KernelOnOtherStream,
    KernelBeforeTransfer,
    StreamAbort,
    CommAbort,
    LostRank,
    BrokenLink,
    RefusedCall,
}

const KINDS: [Fault; 10] = [
    Fault::Kernel,
    Fault::SilentKernel,
    Fault::KernelInGraph,
    Fault::KernelOnOtherStream,
    Fault::KernelBeforeTransfer,
    Fault::StreamAbort,
    Fault::CommAbort,
    Fault::LostRank,
    Fault::BrokenLink,
    Fault::RefusedCall,
];

impl Fault {
    /// What the mock injects. It hits the second all-reduce of a group.
    fn spec(self, victim: usize) -> Option<String> {
        match self {
            Self::LostRank => Some(format!("lose rank={victim} nth=2")),
            Self::BrokenLink => Some("break-link rank=0 peer=1 nth=2".into()),
            Self::RefusedCall => Some(format!("fail call=HcclAllReduce rank={victim} nth=2")),
            _ => None,
        }
    }
}

/// What outlives every fault. The cache has an entry for each request.
struct Shard {
    weights: SharedBuffer<i32>,
    cache: SharedBuffer<i32>,
    region: Region,
}

fn weights(rank: usize) -> Vec<i32> {
    Vec::from_iter((0..WIDTH).map(|i| (1 + i + 10 * rank) as i32))
}

fn cache_entry(rank: usize, request: usize) -> i32 {
    (1 + request + rank) as i32
}

/// Each rank's weights times the sum of its cache so far, summed over the ranks.
fn expected_answer(request: usize) -> Vec<i32> {
    let part = |rank: usize, i: usize| {
        let history: i32 = (0..=request).map(|at| cache_entry(rank, at)).sum();
        weights(rank)[i] * history
    };
    Vec::from_iter((0..WIDTH).map(|i| part(0, i) + part(1, i)))
}

impl Shard {
    fn new(rank: usize) -> Result<Self> {
        let stream = Device::new(rank)?.new_stream()?;
        let cache = stream.device().alloc_aligned(FAULTS + 2)?;
        stream.fill(&mut cache.view_mut(), 0)?;
        Ok(Self {
            weights: stream.upload(&weights(rank))?.into_shared(),
            region: Region::register("cache", &cache)?,
            cache,
        })
    }

    fn forward(&self, stream: &Stream, request: usize, logits: &SharedBuffer<i32>) -> Result<()> {
        let history = self.cache.slice(..=request)?;
        let mut logits = logits.view_mut();
        let operands = [
            Operand::input(&self.weights),
            Operand::input(&history),
            Operand::output(&mut logits),
        ];
        testing::kernel(stream, "forward", &operands, |memory| {
            let history: i32 = memory.read::<i32>(1)?.iter().sum();
            let weights = memory.read::<i32>(0)?;
            memory.write(2, &Vec::from_iter(weights.iter().map(|w| w * history)))
        })
    }
}

/// What a rank makes anew after each fault.
struct Worker<'a> {
    shard: &'a Shard,
    stream: Stream,
    side_stream: Stream,
    comm: Comm,
    logits: SharedBuffer<i32>,
    graph: Option<Graph>,
}

impl<'a> Worker<'a> {
    fn new(shard: &'a Shard, comm: Comm) -> Result<Self> {
        let device = comm.device();
        Ok(Self {
            shard,
            stream: device.new_stream()?,
            side_stream: device.new_stream()?,
            comm,
            logits: device.alloc(WIDTH)?.into_shared(),
            graph: None,
        })
    }

    fn answer(&self, request: usize) -> Result<Vec<i32>> {
        let Self { stream, logits, .. } = self;
        self.shard.forward(stream, request, logits)?;
        self.comm
            .all_reduce_in_place(stream, &mut logits.view_mut(), Sum)?;
        stream.download(logits)
    }

    fn inject(&mut self, kind: Fault, link: Option<&Link>) -> Result<()> {
        let Self {
            stream,
            side_stream,
            ..
        } = &*self;
        match kind {
            Fault::Kernel => fault(stream, AI_CORE_FAULT),
            Fault::SilentKernel => fault(stream, 507035),
            Fault::KernelInGraph => {
                let graph = stream.capture(|stream| fault(stream, AI_CORE_FAULT))?;
                self.graph.insert(graph).replay(&self.stream)
            }
            Fault::KernelOnOtherStream => {
                fault(side_stream, AI_CORE_FAULT)?;
                stream.wait_event(&side_stream.record()?)
            }
            Fault::KernelBeforeTransfer => {
                let link = link.unwrap();
                let pending_loss = PendingLoss::new(side_stream, Loss::Fault)?;
                link.wait_event(&side_stream.record()?)?;
                let spare = Extent::new(0, 4 * (FAULTS + 1), 4);
                let transfer =
                    link.put(&self.shard.cache, &link.remote_region("cache")?, [spare])?;
                stream.wait_event(&transfer.record()?)?;
                pending_loss.trigger(side_stream)
            }
            Fault::StreamAbort => stream.abort(),
            Fault::CommAbort => self.comm.abort(),
            Fault::LostRank | Fault::BrokenLink | Fault::RefusedCall => Ok(()),
        }
    }
}

/// Forms a group, which answers `request` and then meets `kind` on the rank `victim`.
fn serve_until_fault(
    shards: &[Shard; 2],
    request: usize,
    kind: Fault,
    victim: usize,
) -> Result<()> {
    let devices = [Device::new(0)?, Device::new(1)?];
    let builder = |rank: usize| Link::builder(devices[rank]).with_region(&shards[rank].region);
    let links = (kind == Fault::KernelBeforeTransfer)
        .then(|| link_fixture::link(&builder(victim), &builder(1 - victim)))
        .transpose()?;
    let _faults = kind
        .spec(victim)
        .map(|spec| testing::inject_faults(&spec).unwrap());
    let have_answered = Barrier::new(2);
    // The name is the same each time, so it must have been released.
    let config = Config::new().with_name("tensor-parallel");
    let outcome = hccl::spawn_with(&devices, &config, |comm| {
        let rank = comm.rank();
        let shard = &shards[rank];
        let first = Worker::new(shard, comm).and_then(|worker| {
            let mut entry = shard.cache.slice_mut(request..=request)?;
            worker.stream.fill(&mut entry, cache_entry(rank, request))?;
            Ok((worker.answer(request)?, worker))
        });
        have_answered.wait();
        let (answer, mut worker) = first.unwrap();
        assert_eq!(answer, expected_answer(request));

        // Hardware does not notice a lost peer, so only this deadline ends the wait for one.
        worker.stream.set_timeout(Duration::from_millis(30));
        if rank == victim {
            worker.inject(kind, links.as_ref().map(|links| &links.0))?;
        }
        Err::<(), _>(worker.answer(request).expect_err("a rank has failed"))
    });
    let error = outcome.unwrap_err();
    assert_ne!(
        error.kind(),
        hccl::ErrorKind::Panic,
        "{request}, {kind:?}: {error}"
    );
    Ok(())
}

/// The streams that each device has left, which a context takes from too, and its free memory.
fn device_resources() -> Result<Vec<(u32, usize)>> {
    let measure = |index| {
        let device = Device::new(index)?;
        // This replaces a failed context now, rather than in the next request.
        device.new_stream()?.close()?;
        let mut streams = 0;
        let ask = api().aclrtGetStreamAvailableNum.unwrap();
        // SAFETY: `streams` is valid for a write.
        let status = device.with_context(|| Ok(unsafe { ask(ptr::from_mut(&mut streams)) }))?;
        assert_eq!(status, 0);
        Ok((streams, device.memory_info()?.free))
    };
    (0..2).map(measure).collect()
}

#[test]
fn a_server_survives_100_faults_with_right_answers_and_flat_resources() {
    in_both_modes(|| {
        let shards = [Shard::new(0)?, Shard::new(1)?];
        let serve = |request: usize| {
            let victim = request / KINDS.len() % 2;
            serve_until_fault(&shards, request, KINDS[request % KINDS.len()], victim)
        };
        let warm_up = 2 * KINDS.len();
        (0..warm_up).try_for_each(serve)?;
        let resources = device_resources()?;
        let threads = process_status("Threads:");
        let resident_kib = process_status("VmRSS:");
        (warm_up..=FAULTS).try_for_each(serve)?;

        assert_eq!(device_resources()?, resources);
        until(|| Ok(process_status("Threads:") <= threads))?;
        let growth = process_status("VmRSS:").saturating_sub(resident_kib);
        assert!(growth < 8 << 10, "it grew by {growth} KiB");
        for (rank, shard) in shards.iter().enumerate() {
            let stream = Device::new(rank)?.new_stream()?;
            assert_eq!(stream.download(&shard.weights)?, weights(rank));
            let entries = Vec::from_iter((0..=FAULTS).map(|at| cache_entry(rank, at)));
            assert_eq!(stream.download(&shard.cache.slice(..=FAULTS)?)?, entries);
        }
        Ok(())
    });
}
