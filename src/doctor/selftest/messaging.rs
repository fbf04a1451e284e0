//! Tagged messages, between two threads or processes on this host.

use std::{
    env,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    thread,
    time::Duration,
};

use hccl::{
    Backend, Device, Error, ErrorKind, Feature, PhysicalId, Result, Runtime, Secret, SharedBuffer,
    link::{Link, Region},
    messaging::{Config, Endpoint, Listener},
    ranktable::{Entry, Format, RankTable},
};

use super::{
    Case,
    case::{PART, data, need_peer},
    expect,
    peer::{PeerRole, random_secret, with_peer},
};
use crate::errors;

pub const CASES: &[Case] = &[
    Case::once("messaging/tcp", tcp),
    Case::once("messaging/device", device),
    Case::once("messaging/hccd", hccd),
];

/// The deadline that the supervisor has set.
fn timeout() -> Result<Duration> {
    Ok(Runtime::get()?.timeout())
}

fn both(
    first: impl FnOnce() -> Result<Endpoint>,
    second: impl FnOnce() -> Result<Endpoint> + Send,
) -> Result<[Endpoint; 2]> {
    thread::scope(|scope| {
        let second = thread::Builder::new().spawn_scoped(scope, second);
        let second = second.map_err(|error| errors::starting("a thread", error))?;
        Ok([first()?, second.join().expect("connecting does not panic")?])
    })
}

fn over_tcp() -> Result<[Endpoint; 2]> {
    let secret = Secret::new(random_secret()?)?;
    let mut listener = Listener::bind((Ipv4Addr::LOCALHOST, 0), &secret)?;
    let address = listener.local_addr();
    both(
        || listener.accept(&Config::new(), timeout()?),
        || Endpoint::connect(address, &secret, &Config::new()),
    )
}

/// An empty, a small and a large message, received in another order than they were sent.
fn exchange([from, to]: [Endpoint; 2]) -> Result<()> {
    let messages = [(0, 0), (1, PART), (2, 1000 * PART)];
    for (tag, len) in messages {
        drop(from.isend(data(tag as usize, len), 1, tag)?);
    }
    for (tag, len) in messages.into_iter().rev() {
        expect(
            "the message",
            &to.recv::<f32>(0, tag, timeout()?)?,
            data(tag as usize, len),
        )?;
    }
    from.close().and(to.close())
}

fn tcp(_: usize) -> Result<()> {
    exchange(over_tcp()?)
}

/// A pool that holds the device's input, and the config of an endpoint that uses it.
fn pool(index: usize) -> Result<(SharedBuffer<f32>, Config)> {
    let device = Device::new(index)?;
    let stream = device.new_stream()?;
    let pool = device.alloc_aligned::<f32>(PART)?;
    stream.copy(&stream.upload(&data(index, PART))?, &mut pool.view_mut())?;
    stream.synchronize()?;
    let link = Link::builder(device).with_region(&Region::register("pool", &pool)?);
    Ok((pool, Config::new().with_device_pools(link)))
}

/// Sends device 0's pool to device 1, which is in another process.
fn device(devices: usize) -> Result<()> {
    need_peer(devices)?;
    let (source, config) = pool(0)?;
    let secret = random_secret()?;
    let mut listener = Listener::bind((Ipv4Addr::LOCALHOST, 0), &Secret::new(&secret)?)?;
    with_peer(PeerRole::Messaging, listener.local_addr(), &secret, || {
        let endpoint = listener.accept(&config, timeout()?)?;
        endpoint.isend(source, 1, 0)?.wait(timeout()?)?;
        Ok(())
    })
}

/// The other half of [`device`].
pub fn device_peer(address: SocketAddr, secret: &Secret) -> Result<()> {
    let (target, config) = pool(1)?;
    let endpoint = Endpoint::connect(address, secret, &config)?;
    let target = endpoint
        .probe(0, 0, timeout()?)?
        .recv(target)?
        .wait(timeout()?)?;
    let got = target.device().new_stream()?.download(&target)?;
    expect("the message", &got, data(0, PART))
}

fn hccd(devices: usize) -> Result<()> {
    need_peer(devices)?;
    if !Runtime::get()?.supports(Feature::Hccd) {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "this host has no libhccd.so",
        ));
    }
    let server = server_table()?;
    let entry = |rank| -> Result<_> {
        let card = card_of(rank, server.as_ref())?;
        let entry = Entry::new(rank, card).with_server_id("this one");
        Ok(entry.with_device_ip(address_of(card, server.as_ref())?))
    };
    let table = RankTable::build(Format::V1_0, [entry(0)?, entry(1)?])?;
    let connect = |rank| Endpoint::over_hccd(&table, rank, &Config::new());
    exchange(both(|| connect(0), || connect(1))?)
}

/// The table in `RANK_TABLE_FILE`, if it describes one server. The mock needs none.
fn server_table() -> Result<Option<RankTable>> {
    if Runtime::get()?.backend() == Backend::Mock {
        return Ok(None);
    }
    let table = env::var_os("RANK_TABLE_FILE")
        .map(RankTable::read)
        .transpose()?;
    Ok(table.filter(|table| table.server_count() == Some(1)))
}

/// The card of device `index`.
fn card_of(index: usize, server: Option<&RankTable>) -> Result<PhysicalId> {
    match Device::new(index)?.physical_id() {
        Err(error) if error.kind() == ErrorKind::Unsupported => {}
        found => return found,
    }
    // CANN 8.1, the release that has libhccd, cannot convert ids. Visible cards are numbered in
    // ascending order, so a table of just those cards gives the id. Otherwise the variable does.
    let entries = server.iter().flat_map(|table| table.ranks());
    let mut cards = Vec::from_iter(entries.map(Entry::physical_id));
    if cards.len() == Device::all()?.len() {
        cards.sort();
        return Ok(cards[index]);
    }
    let visible = env::var("ASCEND_RT_VISIBLE_DEVICES").unwrap_or_default();
    let listed = visible.split([',', ' ']).nth(index);
    let card = listed.and_then(|id| id.parse().ok());
    Ok(PhysicalId(card.unwrap_or(index as u32)))
}

/// libhccd moves everything by RDMA, so on hardware a loopback address will not do.
fn address_of(card: PhysicalId, server: Option<&RankTable>) -> Result<IpAddr> {
    if Runtime::get()?.backend() == Backend::Mock {
        // Each process has addresses of its own, so that two selftests can run at once.
        let [_, a, b, c] = std::process::id().to_be_bytes();
        return Ok([0xfd00, 0, 0, 0, a.into(), b.into(), c.into(), card.0 as u16].into());
    }
    let mut entries = server.iter().flat_map(|table| table.ranks());
    let entry = entries.find(|entry| entry.physical_id() == card);
    entry.and_then(Entry::device_ip).ok_or_else(|| {
        let message = "it needs the cards' addresses; set RANK_TABLE_FILE to this server's table";
        Error::new(ErrorKind::Unsupported, message)
    })
}
