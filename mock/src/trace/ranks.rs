//! Records communicators, collectives, messages, puts and gets.
//!
//! HCCL and LCCL share one engine, which reports its communicators and operations here.

use std::{cell::RefCell, collections::BTreeMap, sync::Arc};

use cann_sys::*;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    acl::sync_stream,
    is_on,
    observe::{Address, Call, Observers, StreamArg},
};
use crate::{
    engine::{Action, Collective, Comm, Kind, Op},
    entry::{Arg, In},
    onesided::Service,
    reduce::{size_of_type, type_name},
    stream::Stream,
};

thread_local! {
    /// The streams that `HcclGroupEnd` has enqueued on, and so waits for.
    static GROUP_STREAMS: RefCell<Vec<StreamArg>> = const { RefCell::new(Vec::new()) };
}

/// The rank of each communicator of libhccd.
static HCCD_RANKS: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());

struct LinkArg(Arc<Service>);

impl Arg<HcclComm> for LinkArg {
    fn from_c(raw: HcclComm) -> Option<Self> {
        Service::get(raw).ok().map(Self)
    }
}

pub(super) fn install(observers: &mut Observers) {
    observers.HcclGroupEnd(|call| {
        let waited = GROUP_STREAMS
            .take()
            .into_iter()
            .filter(|stream| !stream.is_capturing());
        waited.for_each(|stream| sync_stream(&Call::begin(call.name), stream));
    });
    observers.HcclBatchPut(|call, member, peer, items, count, stream| {
        batch(call, member, peer, items, count, stream)
    });
    observers.HcclBatchGet(|call, member, peer, items, count, stream| {
        batch(call, member, peer, items, count, stream)
    });
    observers.HcclCommPrepare(|call, LinkArg(comm), _: Address, _: i32| {
        record_barrier(call, comm.id, comm.device, "prepare")
    });
    observers.HcclExchangeMemDesc(
        |call, LinkArg(comm), peer: u32, _: Address, _: i32, _: Address, _: Address| {
            record_barrier(
                call,
                comm.id,
                comm.device,
                &format!("exchange {} {}", comm.rank.min(peer), comm.rank.max(peer)),
            );
        },
    );
    observers.HcclInitComm(|_, _: Address, rank: u32, _: Address, comm: In<HcclComm>| {
        HCCD_RANKS.lock().insert(comm.get().addr() as u64, rank);
    });
    observers.HcclIsend(
        |call, _: Address, _: i32, _: HcclDataType, to: i32, tag: i32, comm, _: Address| {
            call.at_entry(
                "signal",
                json!({"token": format!("hccd {} {to} {tag}", hccd_rank(comm))}),
            );
        },
    );
    observers.HcclImprobe(
        |call, from: i32, tag: i32, comm, found: In<i32>, _: Address, _: Address| {
            if *found.get() != 0 {
                call.at_return(
                    "await",
                    json!({"token": format!("hccd {from} {} {tag}", hccd_rank(comm))}),
                );
            }
        },
    );
}

fn hccd_rank(comm: Address) -> u32 {
    HCCD_RANKS.lock().get(&comm.0).copied().unwrap_or(0)
}

fn member(comm: &Comm) -> Value {
    json!([comm.id, comm.rank, comm.size])
}

/// Records a call that returns only after the other ranks have entered it.
fn record_barrier(call: &Call, comm: u64, device: u32, purpose: &str) {
    let fields = json!({"device": device, "token": format!("{comm:x} {purpose}")});
    call.at_entry("signal", fields.clone());
    call.at_return("await", fields);
}

/// `comm` has just been made.
pub(crate) fn joined(comm: &Comm) {
    if is_on() {
        let call = Call::current();
        call.at_entry(
            "join",
            json!({"device": comm.options.device, "member": member(comm)}),
        );
        if !comm.is_sub_group() {
            record_barrier(&call, comm.id, comm.options.device, "init");
        }
    }
}

/// `link` has just been made, without waiting for its peers.
pub(crate) fn linked(link: &Service) {
    if is_on() {
        let member = json!([link.id, link.rank, link.size]);
        Call::current().at_entry("join", json!({"device": link.device, "member": member}));
    }
}

/// `comm` takes part in no further operation.
pub(crate) fn left(comm: &Comm) {
    if is_on() {
        Call::current().at_entry("leave", json!({"member": member(comm)}));
    }
}

fn batch(
    call: &Call,
    LinkArg(comm): LinkArg,
    peer: u32,
    items: In<HcclOneSideOpDesc>,
    count: u32,
    stream: StreamArg,
) {
    // SAFETY: the array holds `count` items.
    let items = unsafe { items.array(count as usize) };
    let bytes =
        |item: &HcclOneSideOpDesc| item.count * size_of_type(item.dataType).unwrap_or(1) as u64;
    let local: Value = items
        .iter()
        .map(|item| json!([item.localAddr.addr(), bytes(item)]))
        .collect();
    let remote: Value = items
        .iter()
        .map(|item| json!([item.remoteAddr.addr(), bytes(item)]))
        .collect();
    let (local_key, remote_key, direction) = match call.name {
        "HcclBatchPut" => ("reads", "writes", "to"),
        _ => ("writes", "reads", "from"),
    };
    let total: u64 = items.iter().map(bytes).sum();
    let fields = json!({
        "detail": format!("{total} bytes {direction} rank {peer}"),
        local_key: local,
        "member": [comm.id, comm.rank, comm.size],
        "peers": {"remote": {"peer": peer, remote_key: remote}},
    });
    call.at_entry("work", stream.add_to(fields));
}

/// The ranks whose data reaches `rank`, unless those are all.
fn sources(collective: &Collective, rank: u32) -> Option<Vec<u32>> {
    let root = collective.call.root;
    match (collective.call.kind, &collective.routes) {
        (Kind::Broadcast | Kind::Scatter, _) => Some(vec![root]),
        (Kind::Reduce, _) if rank != root => Some(Vec::new()),
        (_, Some(routes)) => {
            let filled = (0..)
                .zip(routes.iter())
                .filter(|(_, route)| route.recv.bytes > 0);
            Some(filled.map(|(source, _)| source).collect())
        }
        _ => None,
    }
}

/// An operation that is about to be enqueued.
pub(crate) struct Operation {
    call: Call,
    stream: StreamArg,
    fields: Value,
}

impl Operation {
    /// `None` unless a trace is being recorded.
    #[inline]
    pub(crate) fn begin(op: &Op, stream: &Arc<Stream>) -> Option<Box<Self>> {
        is_on().then(|| Self::describe(op, stream))
    }

    #[cold]
    fn describe(op: &Op, stream: &Arc<Stream>) -> Box<Self> {
        let mut reads = Vec::new();
        let mut writes = Vec::new();
        op.accesses(|access| {
            let list = if access.writes {
                &mut writes
            } else {
                &mut reads
            };
            list.push([access.span.address, access.span.bytes]);
        });
        let (detail, peers) = match &op.action {
            Action::Collective(collective) => {
                // Where every route has the same range, it is still used once.
                reads.dedup();
                if collective.call.kind.reduces() {
                    writes.dedup();
                }
                let terms = collective.call.to_string();
                let from = sources(collective, op.comm.rank);
                let arguments = terms
                    .trim_end_matches(')')
                    .split_once('(')
                    .unwrap_or_default()
                    .1;
                (
                    arguments.to_owned(),
                    json!({"collective": {"terms": terms, "from": from}}),
                )
            }
            _ => messages(op),
        };
        let fields = json!({
            "detail": detail,
            "reads": reads,
            "writes": writes,
            "member": member(&op.comm),
            "peers": peers,
        });
        Box::new(Self {
            call: Call::begin(Call::current().name),
            stream: StreamArg::new(stream.clone()),
            fields,
        })
    }

    /// It has been enqueued.
    #[cold]
    pub(crate) fn end(self) {
        let Self {
            call,
            stream,
            fields,
        } = self;
        call.at_entry("work", stream.add_to(fields));
        if call.name == "HcclGroupEnd" {
            GROUP_STREAMS.with_borrow_mut(|streams| streams.push(stream));
        }
    }
}

fn messages(op: &Op) -> (String, Value) {
    let mut sends = Vec::new();
    let mut recvs = Vec::new();
    let mut details = Vec::new();
    for call in op.transfers().iter().map(|item| item.call) {
        let data = format!("{} x {}", call.count, type_name(call.data_type));
        let (list, direction) = match call.kind {
            Kind::Send => (&mut sends, "to"),
            _ => (&mut recvs, "from"),
        };
        details.push(format!("{data} {direction} rank {}", call.root));
        list.push((call.root, data));
    }
    if details.len() > 4 {
        details.splice(3.., [format!("{} more", details.len() - 3)]);
    }
    (
        details.join(", "),
        json!({"messages": {"sends": sends, "recvs": recvs}}),
    )
}
