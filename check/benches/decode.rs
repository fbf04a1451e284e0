//! Time and peak memory of checking the trace of a long decode, with 4 ranks and 32 layers.
//!
//! `cargo bench -p hccl-check --bench decode -- 5000 50000` takes the numbers of tokens. The trace
//! is generated in the mock's format, and needs 63 KB of disk for each token.

use std::collections::HashMap;
use std::env;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use hccl_check::{FindingKind, Options, Trace};

#[path = "support/usage.rs"]
mod usage;

const RANKS: u64 = 4;
const LAYERS: u64 = 32;
const ENTRY_BYTES: u64 = 256;
const HIDDEN: &str = "[4096,256]";

/// The file of one rank.
struct Writer {
    file: BufWriter<File>,
    rank: u64,
    count: u64,
    tasks: u64,
    ids: HashMap<String, usize>,
}

impl Writer {
    fn new(folder: &Path, rank: u64) -> Self {
        let mut file = BufWriter::new(File::create(folder.join(format!("{rank}.jsonl"))).unwrap());
        let start = r#"{"format":"hccl-mock-trace","version":2,"lost":0"#;
        writeln!(file, r#"{start},"pid":{rank},"program":"decode","t":0}}"#).unwrap();
        Self {
            file,
            rank,
            count: 0,
            tasks: 0,
            ids: HashMap::new(),
        }
    }

    fn record(&mut self, body: &str) {
        self.count += 1;
        let Self {
            rank,
            count: n,
            tasks: task,
            ..
        } = *self;
        let t = 1_000_000_000_000 + 5_000 * n + rank;
        if let Some(id) = self.ids.get(body) {
            return writeln!(self.file, "[{n},{id},{t},0,{task}]").unwrap();
        }
        if self.ids.len() == 1 << 16 {
            self.ids.clear();
        }
        let id = self.ids.len();
        self.ids.insert(body.to_owned(), id);
        let start = format!(r#""n":{n},"id":{id},"t":{t},"task":{task}"#);
        writeln!(
            self.file,
            r#"{{{start},"thread":1,"device":{rank},{body}}}"#
        )
        .unwrap();
    }

    fn work(&mut self, body: &str) {
        self.tasks += 1;
        self.record(&format!(r#""kind":"work","stream":1,{body}"#));
        self.record(r#""kind":"ran","call":"task","stream":1"#);
    }

    fn kernel(&mut self, name: &str, reads: &str, writes: &str) {
        let call = format!(r#""call":"hcclMockLaunchKernel","detail":"{name}""#);
        self.work(&format!(r#"{call},"reads":[{reads}],"writes":[{writes}]"#));
    }
}

/// Each layer appends to its cache and reads all of it, and has two kernels and two all-reduces.
/// The last rank ends with a race, which shows that the whole trace was checked.
fn write_rank(folder: &Path, rank: u64, tokens: u64) {
    let mut out = Writer::new(folder, rank);
    let cache = |layer: u64| (layer + 1) << 32;
    let member = format!(r#""member":[1,{rank},{RANKS}]"#);
    out.record(&format!(r#""kind":"join",{member}"#));
    let caches = (0..LAYERS).map(|layer| format!("[{},{}]", cache(layer), tokens * ENTRY_BYTES));
    for span in caches.chain([HIDDEN.to_owned()]) {
        out.record(&format!(
            r#""kind":"alloc","span":{span},"memory":"device""#
        ));
    }
    let peers = r#""peers":{"collective":{"terms":"AllReduce(64 x fp32, sum)"}}"#;
    let all_reduce = format!(
        r#""call":"HcclAllReduce","reads":[{HIDDEN}],"writes":[{HIDDEN}],{member},{peers}"#
    );
    for token in 0..tokens {
        out.record(&format!(
            r#""kind":"copy","call":"aclrtMemcpy","writes":[{HIDDEN}]"#
        ));
        for cache in (0..LAYERS).map(cache) {
            let filled = token * ENTRY_BYTES;
            let reads = format!("{HIDDEN},[{cache},{filled}]");
            let writes = format!("{HIDDEN},[{},{ENTRY_BYTES}]", cache + filled);
            out.kernel("attention", &reads, &writes);
            out.work(&all_reduce);
            out.kernel("mlp", HIDDEN, HIDDEN);
            out.work(&all_reduce);
        }
        out.record(r#""kind":"sync","call":"aclrtSynchronizeStream","stream":1"#);
    }
    if rank == RANKS - 1 {
        out.kernel("mlp", HIDDEN, HIDDEN);
        out.record(&format!(
            r#""kind":"copy","call":"aclrtMemcpy","reads":[{HIDDEN}]"#
        ));
    }
    out.record(r#""kind":"exit""#);
    out.file.flush().unwrap();
}

fn measure(folder: &str) {
    let start = Instant::now();
    let trace = Trace::open(folder).unwrap();
    let report = trace.check(&Options::default()).unwrap();
    let kinds: Vec<_> = report.findings.iter().map(|it| it.kind).collect();
    assert!(
        kinds == [FindingKind::EarlyCopy] && report.notes.is_empty(),
        "{report}"
    );
    println!(
        "{}: {:.1} s, {:.1} s of CPU, {:.0} MiB",
        report.subject,
        start.elapsed().as_secs_f64(),
        cpu_seconds(),
        usage::peak_kib() as f64 / 1024.0
    );
}

fn cpu_seconds() -> f64 {
    let stat = fs::read_to_string("/proc/self/schedstat").unwrap();
    stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}

fn main() {
    let args: Vec<String> = env::args().skip(1).filter(|it| it != "--bench").collect();
    if let [mode, folder] = &args[..]
        && mode == "measure"
    {
        return measure(folder);
    }
    let mut sizes: Vec<u64> = args
        .iter()
        .map(|it| it.parse().expect("a number of tokens"))
        .collect();
    if sizes.is_empty() {
        sizes = vec![500, 5000];
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("decode");
    for tokens in sizes {
        fs::create_dir_all(&folder).unwrap();
        (0..RANKS).for_each(|rank| write_rank(&folder, rank, tokens));
        let files = fs::read_dir(&folder).unwrap();
        let bytes: u64 = files.map(|it| it.unwrap().metadata().unwrap().len()).sum();
        println!("{tokens} tokens, {:.0} MB", bytes as f64 / 1e6);
        // A fresh process has a peak of its own.
        let mut child = Command::new(env::current_exe().unwrap());
        let status = child.arg("measure").arg(&folder).status().unwrap();
        fs::remove_dir_all(&folder).unwrap();
        assert!(status.success());
    }
}
