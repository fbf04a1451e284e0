//! Payloads in device memory.

use std::thread;

use hccl::{
    Device, Error, ErrorKind, Operand, Result, SharedBuffer, Stream,
    link::{Link, Region},
    messaging::{Channel, Config, Endpoint, EventKind, RequestSet},
};

use crate::fixture::*;

const LEN: usize = 1 << 18;

/// A device with two pools. Element `i` of them holds `seed + i`.
struct Card {
    stream: Stream,
    pools: [SharedBuffer<u32>; 2],
    config: Config,
}

fn seed(device: usize, pool: usize) -> u32 {
    (device as u32) << 24 | (pool as u32) << 20
}

fn card(index: usize) -> Result<Card> {
    let device = Device::new(index)?;
    let stream = device.new_stream()?;
    let mut builder = Link::builder(device);
    let pools = [device.alloc_aligned(LEN)?, device.alloc_aligned(LEN)?];
    // Not in the order of their names.
    for (pool, name) in ["values", "keys"].into_iter().enumerate() {
        let elements = Vec::from_iter((seed(index, pool)..).take(LEN));
        stream.copy(&stream.upload(&elements)?, &mut pools[pool].view_mut())?;
        builder = builder.with_region(&Region::register(name, &pools[pool])?);
    }
    stream.synchronize()?;
    let config = Config::new().with_device_pools(builder);
    Ok(Card {
        stream,
        pools,
        config,
    })
}

#[test]
fn device_messages_pass_between_all_ranks_in_order_with_host_ones() -> Result<()> {
    let cards = [card(0)?, card(1)?, card(2)?];
    let group = Transport::Tcp.group_of(cards.each_ref().map(|card| card.config.clone()));
    for (from, to, pool, start, len) in [(0, 1, 0, 3, 5), (2, 0, 1, 1, LEN / 2), (1, 2, 1, LEN, 0)]
    {
        let source = cards[from].pools[pool].share(start..start + len)?;
        let mut send = group[from].isend(source, to, 4)?;
        drop(group[from].isend(vec![7u8], to, 4)?);
        let message = group[to].probe(from, 4, LONG)?;
        assert_eq!((message.len(), message.is_on_device()), (len, true));
        let target = cards[to].pools[0].share(100..100 + len + 1)?;
        let target = message.recv(target)?.wait(LONG)?;
        let sent = (seed(from, pool) + start as u32..).take(len);
        let expected = sent.chain([seed(to, 0) + (100 + len) as u32]);
        assert!(cards[to].stream.download(&target)?.into_iter().eq(expected));
        assert_eq!(send.wait(LONG)?.len(), len);
        assert_eq!(group[to].recv::<u8>(from, 4, LONG)?, [7]);
    }
    group.into_iter().try_for_each(|endpoint| endpoint.close())
}

#[test]
fn many_device_messages_pass_on_a_channel_with_nobody_waiting() -> Result<()> {
    const COUNT: usize = 300;
    let a = card(3)?;
    let b = card(4)?;
    let [from, to] = Transport::Tcp.group_of([a.config, b.config]);
    let mut sending: Channel<_> = from.channel(1, "blocks", COUNT)?;
    for index in 0..COUNT {
        let mut receiving: Channel<_> = to.channel(0, "blocks", 1)?;
        sending.send(a.pools[0].share(index..=index)?, ())?;
        assert_eq!(to.next_event(LONG)?.kind, EventKind::MessageWaiting);
        receiving.recv(b.pools[1].share(COUNT - 1 - index..)?, ())?;
    }
    drop(sending);
    from.close()?;
    let landed = b.stream.download(&b.pools[1].slice(..COUNT)?)?;
    assert!(landed.into_iter().rev().eq((seed(3, 0)..).take(COUNT)));
    Ok(())
}

#[test]
fn memory_out_of_reach_is_refused_with_the_reason() -> Result<()> {
    let a = card(5)?;
    let b = card(6)?;
    let [pooled, other, bare] = Transport::Tcp.group_of([a.config, b.config, Config::new()]);
    let refused = |from: &Endpoint, buffer: SharedBuffer<u32>, to, words| {
        assert_error(
            from.isend(buffer, to, 0).unwrap_err(),
            ErrorKind::InvalidInput,
            words,
        );
    };
    let outside = a.stream.zeros::<u32>(4)?.into_shared();
    refused(
        &pooled,
        outside.clone(),
        1,
        "in none of this endpoint's device pools",
    );
    refused(&pooled, b.pools[0].clone(), 1, "on device 6 lie in none");
    refused(&pooled, a.pools[0].clone(), 2, "rank 2 has no device pools");
    refused(&bare, outside.clone(), 0, "with_device_pools");

    let mut sends = RequestSet::new(&other);
    for _ in 0..2 {
        sends.push(other.isend(b.pools[0].share(..4)?, 0, 0)?, ())?;
    }
    assert_error(
        pooled.recv::<u32>(1, 0, LONG).unwrap_err(),
        ErrorKind::InvalidInput,
        "in device memory",
    );
    let (message, _) = pooled.probe(1, 0, LONG)?.recv(outside).unwrap_err().value;
    let (message, _) = message.recv(vec![0u32; 4]).unwrap_err().value;
    let landed = message
        .recv(a.pools[0].share(..4)?.into_dyn())?
        .wait(LONG)?;
    assert!(
        a.stream
            .download(&landed.into_typed::<u32>()?)?
            .into_iter()
            .eq((seed(6, 0)..).take(4))
    );
    drop(pooled.probe(1, 0, LONG)?);
    while !sends.is_empty() {
        assert!(
            sends
                .wait_some(LONG)?
                .iter()
                .all(|done| done.result.is_ok())
        );
    }
    Ok(())
}

#[test]
fn libhccd_refuses_device_memory() -> Result<()> {
    let transport = Transport::hccd();
    let card = card(7)?;
    let [a, _b] = transport.group(&card.config);
    let refused = a.isend(card.pools[0].clone(), 1, 0).unwrap_err();
    assert_error(refused, ErrorKind::Unsupported, "host memory only");
    Ok(())
}

#[test]
fn a_failed_transfer_loses_the_peer_and_keeps_the_buffers() -> Result<()> {
    let a = card(0)?;
    let b = card(7)?;
    let mut listener = listen();
    let address = listener.local_addr();
    let client = thread::spawn(move || Endpoint::connect(address, &secret(), &b.config));
    let _faults = hccl::testing::inject_faults("break-link rank=0 peer=1")?;
    let to = listener.accept(&a.config, LONG)?;
    let from = client.join().unwrap()?;
    let send = from.isend(b.pools[0].clone(), 0, 0)?;
    let recv = to.probe(1, 0, LONG)?.recv(a.pools[0].clone())?;
    for (mut request, words) in [(recv, "that is rank 1"), (send, "that is rank 0")] {
        let failed = request.wait(LONG).unwrap_err();
        assert!(
            failed.buffer.is_none() && failed.to_string().contains(words),
            "{failed}"
        );
    }
    assert!(to.check(1).is_err());
    Ok(())
}

#[test]
fn clients_with_and_without_pools_call_one_listener_at_once() -> Result<()> {
    let server = card(1)?;
    let mut listener = listen();
    let address = listener.local_addr();
    let client = |index: usize| -> Result<()> {
        let card = card(index)?;
        if index == 4 {
            Endpoint::connect(address, &secret(), &Config::new())?.send(vec![4u32], 0, 0, LONG)?;
        } else {
            let endpoint = Endpoint::connect(address, &secret(), &card.config)?;
            endpoint.send(card.pools[0].share(..1)?, 0, 0, LONG)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let clients = [2, 3, 4].map(|index| scope.spawn(move || client(index)));
        let mut seen = Vec::new();
        for _ in &clients {
            let message = listener.accept(&server.config, LONG)?.probe(1, 0, LONG)?;
            seen.extend(if message.is_on_device() {
                server
                    .stream
                    .download(&message.recv(server.pools[0].share(..1)?)?.wait(LONG)?)?
            } else {
                message.recv(vec![0])?.wait(LONG)?
            });
        }
        seen.sort_unstable();
        assert_eq!(seen, [4, seed(2, 0), seed(3, 0)]);
        clients.into_iter().try_for_each(|it| it.join().unwrap())
    })
}

#[test]
fn cancelled_device_messages_arrive_once_and_in_order() -> Result<()> {
    let a = card(2)?;
    let b = card(5)?;
    let [from, to] = Transport::Tcp.group_of([a.config.with_max_pending(2), b.config]);
    for index in 0..4 {
        let send = from.send_async(a.pools[0].share(index..=index)?, 1, 0, LONG);
        assert!(cancel_after(1, send).is_none());
    }
    for index in 0..4 {
        let message = eventually(|| cancel_after(1, to.probe_async(0, 0, LONG)))?;
        let mut request = message.recv(b.pools[0].share(..1)?)?;
        let landed = eventually(|| cancel_after(1, request.wait_async(LONG)))?;
        assert_eq!(b.stream.download(&landed)?, [seed(2, 0) + index]);
    }
    from.close()
}

#[test]
fn the_output_of_a_failed_kernel_never_reaches_the_peer() -> Result<()> {
    let a = card(6)?;
    let b = card(3)?;
    let [from, to] = Transport::Tcp.group_of([a.config, b.config]);
    let compute_and_send = |value: Option<u32>| -> Result<()> {
        let output = a.pools[0].share(..1)?;
        let stream = output.device().new_stream()?;
        let mut view = output.view_mut();
        hccl::testing::kernel(
            &stream,
            "produce",
            &[Operand::output(&mut view)],
            move |memory| memory.write(0, &[value.ok_or_else(|| Error::other("it overflowed"))?]),
        )?;
        stream.synchronize()?;
        drop(from.isend(output.clone(), 1, 0)?);
        Ok(())
    };
    let error = compute_and_send(None).unwrap_err();
    assert!(error.to_string().contains("overflowed"), "{error}");
    compute_and_send(Some(8))?;
    let landed = to
        .probe(0, 0, LONG)?
        .recv(b.pools[0].share(..1)?)?
        .wait(LONG)?;
    assert_eq!(b.stream.download(&landed)?, [8]);
    from.close()
}
