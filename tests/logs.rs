//! What the libraries tell a `tracing` subscriber.

use std::{collections::BTreeMap, fmt, fs, path::Path, sync::Mutex, thread, time::Duration};

use hccl::{
    Config, Device,
    ReduceOp::Sum,
    Result, Secret,
    link::{Extent, Link, Region},
    messaging, testing,
};
use lccl::Lccl;
use tracing::{
    Event, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id, Record},
};

const TIMEOUT: Duration = Duration::from_secs(60);

/// The fields of each event and span, with its `target` and `level`.
static SEEN: Mutex<Vec<BTreeMap<&str, String>>> = Mutex::new(Vec::new());

struct Collector;

fn fields_of(metadata: &Metadata<'_>) -> BTreeMap<&'static str, String> {
    let level = metadata.level().to_string();
    BTreeMap::from([("target", metadata.target().into()), ("level", level)])
}

impl Subscriber for Collector {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        SEEN.lock().unwrap().push(fields_of(span.metadata()));
        Id::from_u64(1)
    }

    fn event(&self, event: &Event<'_>) {
        let mut fields = fields_of(event.metadata());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            fields.insert(field.name(), format!("{value:?}").replace('"', ""));
        });
        SEEN.lock().unwrap().push(fields);
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// How many events have all of `wanted`, which is `key=value` pairs with commas between them.
fn count(wanted: &str) -> usize {
    let wanted = Vec::from_iter(wanted.split(", ").map(|it| it.split_once('=').unwrap()));
    let seen = SEEN.lock().unwrap();
    let has_all = |fields: &&BTreeMap<_, String>| {
        wanted
            .iter()
            .all(|(key, value)| fields.get(key).is_some_and(|it| it == value))
    };
    seen.iter().filter(has_all).count()
}

fn collectives() -> Result<()> {
    let devices = [Device::new(0)?, Device::new(1)?];
    hccl::spawn_with(&devices, &Config::new().with_name("pp"), |pp| {
        let tp = pp
            .sub_group(&[0, 1], &Config::new().with_name("tp"))?
            .unwrap();
        let lccl = Lccl::from_comm(&tp, &lccl::Config::new())?;
        let stream = pp.device().new_stream()?;
        let mut small = stream.zeros::<f32>(3)?;
        let mut large = stream.zeros::<f32>(5)?;
        pp.all_reduce_in_place(&stream, &mut small, Sum)?;
        tp.all_reduce_in_place(&stream, &mut large, Sum)?;
        lccl.broadcast(&stream, &mut large, 1)?;
        let graph = stream.capture(|stream| tp.all_reduce_in_place(stream, &mut large, Sum))?;
        graph.replay(&stream)?;
        stream.synchronize()
    })?;
    Ok(())
}

/// One put, over a link that is then closed, or else that breaks.
fn transfer(breaks: bool) -> Result<()> {
    let secret = Secret::new("a secret of this test")?;
    let _faults = breaks
        .then(|| testing::inject_faults("break-link rank=0 peer=1 nth=1"))
        .transpose()?;
    let offer = |index| {
        let device = Device::new(index)?;
        let buffer = device.alloc_aligned::<u8>(64)?;
        let builder = Link::builder(device).with_region(&Region::register("data", &buffer)?);
        Ok::<_, hccl::Error>((buffer, builder))
    };
    let (source, caller) = offer(0)?;
    let (_target, host) = offer(1)?;
    let listener = host.listen("127.0.0.1:0", &secret)?;
    let (near, _far) = thread::scope(|scope| {
        let accepting = scope.spawn(|| listener.accept(TIMEOUT));
        let near = caller.connect(listener.local_addr(), &secret)?;
        Ok::<_, hccl::Error>((near, accepting.join().unwrap()?))
    })?;
    let put = near.put(
        &source,
        &near.remote_region("data")?,
        [Extent::new(0, 0, 48)],
    );
    assert_eq!(put.and_then(|it| it.wait()).is_err(), breaks);
    Ok(())
}

fn message() -> Result<()> {
    let secret = Secret::new("a secret of this test")?;
    let config = messaging::Config::new();
    let mut listener = messaging::Listener::bind("127.0.0.1:0", &secret)?;
    let address = listener.local_addr();
    thread::scope(|scope| {
        let client = scope.spawn(|| -> Result<_> {
            let endpoint = messaging::Endpoint::connect(address, &secret, &config)?;
            Ok(endpoint.send(vec![1u16; 7], 0, 9, TIMEOUT)?)
        });
        listener
            .accept(&config, TIMEOUT)?
            .recv::<u16>(1, 9, TIMEOUT)?;
        client.join().unwrap().map(drop)
    })
}

#[test]
fn events_share_a_prefix_and_name_their_group_bytes_and_peer() -> Result<()> {
    tracing::subscriber::set_global_default(Collector).unwrap();
    collectives()?;
    transfer(false)?;
    message()?;
    let expected = [
        ("call=all_reduce, group=pp, bytes=12, replay=false", 2),
        ("call=all_reduce, group=tp, bytes=20, replay=false", 2),
        ("call=all_reduce, group=tp, bytes=20, replay=true", 2),
        ("call=broadcast, group=tp/lccl, bytes=20, peer=1", 2),
        ("call=put, rank=0, bytes=48, peer=1", 1),
        ("call=send, group=messaging, bytes=14, peer=0", 1),
        ("call=recv, group=messaging, bytes=14, peer=1", 1),
    ];
    for (fields, times) in expected {
        assert_eq!(
            count(&format!("target=hccl::call, {fields}")),
            times,
            "{fields}"
        );
    }
    assert_eq!(count("level=WARN"), 0, "{:#?}", SEEN.lock().unwrap());
    transfer(true)?;
    assert_eq!(count("level=WARN, rank=0, peer=1"), 1);
    assert!(count("target=hccl::acl") > 0 && count("target=hccl::lccl") > 0);
    for fields in SEEN.lock().unwrap().iter() {
        assert!(fields["target"].starts_with("hccl::"), "{fields:?}");
    }
    Ok(())
}

/// Most events are of failures, which no one job meets.
#[test]
fn every_event_of_acl_and_lccl_names_its_target() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut paths = vec![root.join("acl/src"), root.join("lccl/src")];
    let mut events = 0;
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|it| it.unwrap().path()));
            continue;
        }
        let source = fs::read_to_string(&path).unwrap();
        assert!(!source.contains("use tracing"), "{}", path.display());
        for rest in source.split("tracing::").skip(1) {
            if let Some((name, arguments)) = rest.split_once('(')
                && name.ends_with('!')
            {
                let has_target = arguments.trim_start().starts_with("target: \"hccl::");
                assert!(has_target, "{name} in {}", path.display());
                events += 1;
            }
        }
    }
    assert!(events > 0);
}
