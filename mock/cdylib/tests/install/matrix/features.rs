//! All but the operations: options, ways to join, failures, links, messaging and LCCL.

use std::{array, net::Ipv4Addr, process, thread, time::Duration};

use hccl::{
    Comm, Config, Determinism, Device, ErrorKind, Expansion, Feature, PhysicalId,
    ReduceOp::Sum,
    Result, Runtime, Secret, Splits,
    link::{Extent, Link, Region},
    messaging::{Config as MessagingConfig, Endpoint, Listener},
    ranktable::{Entry, Format, Level, RankTable},
    testing,
};

use super::{Cell, Chip::*, Release::*, verdict};

const WAIT: Duration = Duration::from_secs(60);

pub fn check(cell: Cell) -> Result<()> {
    for check in [
        announced,
        physical_ids,
        options,
        rank_tables,
        sub_groups,
        one_thread,
        graphs,
        abort,
        async_error,
        links,
        messaging,
        low_latency,
    ] {
        check(cell)?;
    }
    Ok(())
}

fn ranks<T: Send, const N: usize>(body: impl Fn(usize) -> Result<T> + Sync) -> Result<[T; N]> {
    thread::scope(|scope| {
        let body = &body;
        let threads: [_; N] = array::from_fn(|rank| scope.spawn(move || body(rank)));
        let results = threads.map(|thread| thread.join().unwrap());
        match results.iter().find_map(|result| result.as_ref().err()) {
            Some(error) => Err(error.clone()),
            None => Ok(results.map(Result::unwrap)),
        }
    })
}

/// The sum of `rank + 1` over the group.
fn sum(comm: &Comm) -> Result<i32> {
    let stream = comm.device().new_stream()?;
    let mut x = stream.upload(&[comm.rank() as i32 + 1])?;
    comm.all_reduce_in_place(&stream, &mut x, Sum)?;
    Ok(stream.download(&x)?[0])
}

fn announced(cell: Cell) -> Result<()> {
    for &feature in Feature::ALL {
        let expected = match feature {
            Feature::PhysicalIds => cell.release >= V8_5,
            Feature::OneSided => cell.release >= V8_5 && cell.chip != A950,
            Feature::StreamAbort => cell.chip != P310,
            Feature::Hccd => cell.release == V8_1,
            _ => true,
        };
        assert_eq!(Runtime::get()?.supports(feature), expected, "{feature}");
    }
    assert_eq!(Runtime::get()?.chip().is_none(), cell.chip == Unknown);
    Ok(())
}

fn physical_ids(cell: Cell) -> Result<()> {
    let works = cell.release >= V8_5;
    let device = Device::new(1)?;
    verdict("a physical id", works, device.physical_id(), PhysicalId(3));
    verdict(
        "a logical id",
        works,
        Device::from_physical_id(PhysicalId(3)),
        device,
    );
    Ok(())
}

fn options(cell: Cell) -> Result<()> {
    let devices = &Device::all()?[..2];
    let join = |config: &Config| hccl::spawn_with(devices, config, |comm| sum(&comm));
    let new = Config::new;
    let minute = Duration::from_secs(70);
    for (config, works) in [
        (
            new().with_buffer_mb(1).with_determinism(Determinism::On),
            true,
        ),
        (
            new().with_rdma_traffic_class(8).with_rdma_service_level(7),
            true,
        ),
        (
            new()
                .with_expansion(Expansion::AiCpu)
                .with_determinism(Determinism::Off),
            true,
        ),
        (new().with_expansion(Expansion::AivOnly), true),
        (new().with_expansion(Expansion::Host), cell.chip != A950),
        (new().with_execution_timeout(minute), cell.release >= V8_5),
    ] {
        verdict(&format!("{config:?}"), works, join(&config), vec![3, 3]);
    }

    let strict = join(&new().with_determinism(Determinism::Strict));
    match (cell.chip, cell.vendor_decides()) {
        // HCCL takes it for a bad value, except on the 950, which ignores it.
        (P310 | A3, true) => assert_eq!(strict.unwrap_err().code(), Some(1)),
        (chip, passed_on) => drop(verdict(
            "strict",
            chip == A2 || passed_on,
            strict,
            vec![3, 3],
        )),
    }

    let named = new().with_name("tp");
    let first = Comm::from_devices(devices, &named)?;
    assert_eq!(first[1].name()?, "tp");
    let refusal = join(&named).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput, "{refusal}");
    drop(first);
    assert_eq!(join(&named)?, [3, 3]);
    Ok(())
}

fn rank_tables(cell: Cell) -> Result<()> {
    let table = |per_server: usize| {
        let entry = |rank: usize| {
            let server = rank / per_server;
            let ip = Ipv4Addr::new(127, 0, 1, 1 + rank as u8).into();
            let server = format!("{}-{server}", process::id());
            let entry = Entry::new(rank, PhysicalId(2 + rank as u32));
            match cell.chip {
                A950 => entry.with_level(Level::new(0, server).with_ip(ip, &["0/1"])),
                _ => entry.with_server_id(server).with_device_ip(ip),
            }
        };
        let format = if cell.chip == A950 {
            Format::V2_0
        } else {
            Format::V1_0
        };
        RankTable::build(format, (0..4).map(entry))
    };
    let gather = |comm: &Comm| {
        let stream = comm.device().new_stream()?;
        let x = stream.upload(&[comm.rank() as i32])?;
        let mut y = stream.zeros(4)?;
        comm.all_gather_v(&stream, &x, &mut y, &Splits::new([1; 4])?)?;
        stream.download(&y)
    };
    // CANN 8.1 cannot convert ids, so there a process must see just its own server's cards.
    for per_server in if cell.release == V8_1 {
        &[4][..]
    } else {
        &[4, 2]
    } {
        let table = table(*per_server)?;
        let join = |rank, name| Comm::from_rank_table(&table, rank, &Config::new().with_name(name));
        ranks::<_, 4>(|rank| {
            let comm = join(rank, "first")?;
            assert_eq!((comm.device(), sum(&comm)?), (Device::new(rank)?, 10));
            let works = cell.chip != A3 || *per_server == 4;
            verdict("all_gather_v", works, gather(&comm), vec![0, 1, 2, 3]);
            let second = join(rank, "second").unwrap_err();
            assert!(
                second.to_string().contains("already has a communicator"),
                "{second}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

fn sub_groups(_: Cell) -> Result<()> {
    // All calls share one config, because the 950 overwrites the C struct that it is given.
    let config = Config::new();
    let sums = hccl::spawn(4, |world| {
        let rank = world.rank();
        let group = |ranks: &[usize]| world.sub_group(ranks, &config);
        let halves = group(&[rank & 2, rank | 1])?.unwrap();
        let most = group(&[3, 1, 0])?;
        let nested = halves.sub_group(&[0, 1], &config).unwrap_err();
        assert_eq!(nested.kind(), ErrorKind::Unsupported, "{nested}");
        Ok((sum(&halves)?, most.as_ref().map(sum).transpose()?))
    })?;
    assert_eq!(sums, [(3, Some(6)), (3, Some(6)), (3, None), (3, Some(6))]);
    Ok(())
}

/// HCCL caches a thread's device, so the mock refuses a call that would use the wrong one.
fn one_thread(_: Cell) -> Result<()> {
    let mut ends = Vec::new();
    // A first call blocks until its peer comes, so each rank makes it on its own thread.
    for comm in hccl::spawn(2, |comm| sum(&comm).map(|_| comm))? {
        let stream = comm.device().new_stream()?;
        let mut x = stream.upload(&[comm.rank() as i32 + 1])?;
        comm.all_reduce_in_place(&stream, &mut x, Sum)?;
        ends.push((comm, stream, x));
    }
    for (_, stream, x) in &ends {
        assert_eq!(stream.download(x)?, [3]);
    }
    Ok(())
}

fn graphs(_: Cell) -> Result<()> {
    let results = hccl::spawn(2, |comm| {
        let stream = comm.device().new_stream()?;
        let mut x = stream.upload(&[1i32])?;
        let graph = stream.capture(|stream| comm.all_reduce_in_place(stream, &mut x, Sum))?;
        (0..3).try_for_each(|_| graph.replay(&stream))?;
        stream.download(&x)
    })?;
    assert_eq!(results, [[8], [8]]);
    Ok(())
}

fn abort(cell: Cell) -> Result<()> {
    let comms = Comm::from_devices(&Device::all()?[..2], &Config::new())?;
    let stream = comms[0].device().new_stream()?;
    comms[0].barrier(&stream)?;
    verdict("abort", cell.chip != P310, comms[0].abort(), ());
    assert!(stream.synchronize().is_err());
    assert_eq!(sum(&comms[0]).unwrap_err().kind(), ErrorKind::Poisoned);
    Ok(())
}

fn async_error(cell: Cell) -> Result<()> {
    let _faults = testing::inject_faults("lose rank=1")?;
    let comms = Comm::from_devices(&Device::all()?[..2], &Config::new())?;
    comms[0].check()?;
    assert!(sum(&comms[1]).is_err());
    // Rank 0 has queued nothing, so only HCCL can tell it. On the 950 it never does.
    match comms[0].check() {
        Ok(()) => assert_eq!(cell.chip, A950),
        Err(error) => assert_ne!(cell.chip, A950, "{error}"),
    }
    Ok(())
}

fn secret() -> Secret {
    Secret::new("open sesame").unwrap()
}

fn links(cell: Cell) -> Result<()> {
    let put = || {
        let near = Device::new(0)?;
        let far = Device::new(1)?;
        let source = near.alloc_aligned::<u8>(4)?;
        let target = far.alloc_aligned::<u8>(4)?;
        let stream = near.new_stream()?;
        stream.upload_into(&[1u8, 2, 3, 4], &mut source.view_mut())?;
        stream.synchronize()?;
        let sending = Link::builder(near).with_region(&Region::register("kv", &source)?);
        let receiving = Link::builder(far).with_region(&Region::register("kv", &target)?);
        let listener = receiving.listen("127.0.0.1:0", &secret())?;
        let address = listener.local_addr();
        let accepting = thread::spawn(move || listener.accept(WAIT));
        let sender = sending.connect(address, &secret())?;
        let _receiver = accepting.join().unwrap()?;
        let halves = [Extent::new(0, 2, 2), Extent::new(2, 0, 2)];
        sender
            .put(&source, &sender.remote_region("kv")?, halves)?
            .wait()?;
        far.new_stream()?.download(&target)
    };
    verdict(
        "a link within one process",
        cell.release >= V9_0 && cell.chip != A950,
        put(),
        vec![3, 4, 1, 2],
    );
    Ok(())
}

fn messaging(cell: Cell) -> Result<()> {
    let exchange = |ends: [Endpoint; 2]| {
        let sent = ranks(|rank| match rank {
            0 => Ok(ends[0].send(vec![7u32, 8], 1, 5, WAIT)?),
            _ => Ok(ends[1].probe(0, 5, WAIT)?.recv(vec![0u32; 2])?.wait(WAIT)?),
        });
        sent.map(|[_, received]| received)
    };
    let options = MessagingConfig::new();
    let secret = secret();
    let mut listener = Listener::bind("127.0.0.1:0", &secret)?;
    let address = listener.local_addr();
    let ends = thread::scope(|scope| {
        let client = scope.spawn(|| Endpoint::connect(address, &secret, &options));
        Result::Ok([listener.accept(&options, WAIT)?, client.join().unwrap()?])
    });
    verdict(
        "messaging over TCP",
        true,
        ends.and_then(exchange),
        vec![7, 8],
    );

    // A loopback address that no other test has.
    let server = Ipv4Addr::from(127 << 24 | process::id()).to_string();
    let entry = |rank| Entry::new(rank, PhysicalId(2 + rank as u32)).with_server_id(&server);
    let table = RankTable::build(Format::V1_0, [0, 1].map(entry))?;
    let ends = ranks(|rank| Endpoint::over_hccd(&table, rank, &options));
    verdict(
        "messaging over hccd",
        cell.release == V8_1,
        ends.and_then(exchange),
        vec![7, 8],
    );
    Ok(())
}

fn low_latency(cell: Cell) -> Result<()> {
    let sums = lccl::spawn(2, |lccl| {
        let stream = lccl.device().new_stream()?;
        let x = stream.upload(&[lccl.rank() as f32 + 1.0; 64])?;
        let mut y = stream.zeros(64)?;
        lccl.all_reduce(&stream, &x, &mut y, Sum)?;
        Ok(stream.download(&y)?[63])
    });
    match cell.chip {
        // The library has kernels only for A2 and A3, and says so with a code.
        Unknown => assert!(sums.unwrap_err().code().is_some()),
        chip => drop(verdict(
            "LCCL",
            matches!(chip, A2 | A3),
            sums,
            vec![3.0, 3.0],
        )),
    }
    Ok(())
}
