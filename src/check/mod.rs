//! The `check` subcommand.

mod collective;

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, atomic::AtomicBool},
};

use hccl_check::{BufferSizes, DumpFormat, Options, Records, Report, Schedule, Trace};
use serde::Serialize;
use signal_hook::{consts::SIGABRT, flag};

use crate::json;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Find deadlocks, races and wrong results in a schedule or a program's trace, or explain a hang
/// from a job's records
///
/// Exits with 0 if the input is sound, 1 if there are findings, and 2 if it cannot be read.
#[derive(clap::Args, Default)]
pub struct Args {
    /// A log with HCCL task dumps, a JSON schedule (either may be gzipped; `-` is standard input),
    /// or a folder that HCCL_MOCK_TRACE or HCCL_RS_DUMP named
    path: PathBuf,

    /// Print the report as JSON
    #[arg(long)]
    json: bool,

    /// Also write the report as a page with a timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    collective: collective::Flags,

    /// Buffer sizes in bytes, as INPUT,OUTPUT,INPUT_CCL,OUTPUT_CCL,SCRATCH or as NAME=BYTES pairs.
    /// Without them, bounds are not checked
    #[arg(long, value_name = "SIZES", help_heading = "Schedules")]
    buffers: Option<BufferSizes>,

    /// Count unordered reductions into the same bytes as conflicts
    #[arg(long, help_heading = "Schedules")]
    strict_reduce: bool,

    /// Take only the Nth dump of a log, counted from 1
    #[arg(long, value_name = "N", help_heading = "Schedules")]
    dump: Option<std::num::NonZeroUsize>,

    /// Print the schedule in this form instead of checking it
    #[arg(long, value_name = "FORM", conflicts_with_all = ["json", "html"])]
    #[arg(help_heading = "Schedules")]
    print: Option<Form>,

    /// Also write the trace in the Chrome trace format, for Perfetto
    #[arg(long, value_name = "FILE", help_heading = "Traces")]
    chrome: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Form {
    Classic,
    Newer,
    Json,
    /// A classic dump with Being and shadow tasks
    Bilateral,
}

#[derive(Serialize)]
struct JsonError {
    version: u32,
    error: String,
}

pub fn main(args: Args) -> ExitCode {
    // The checker stops when memory runs short. Should an allocation fail all the same, Rust says
    // so and raises this signal, which then gives the exit code of an error.
    let _ = flag::register_conditional_shutdown(SIGABRT, 2, Arc::new(AtomicBool::new(true)));
    match run(&args) {
        Ok(sound) => ExitCode::from(u8::from(!sound)),
        Err(error) => {
            let message = format!("{}: {error}", args.path.display());
            let _ = writeln!(io::stderr(), "error: {message}");
            if args.json {
                let line = json::to_line(&JsonError {
                    version: 1,
                    error: message,
                });
                // A failure to print is ignored: the exit code already reports an error.
                let _ = print(&(line + "\n"));
            }
            ExitCode::from(2)
        }
    }
}

/// Checks the traces in `folder` and prints the report, as `hccl-rs check FOLDER` does.
pub(crate) fn check_trace_folder(folder: &Path) -> ExitCode {
    main(Args {
        path: folder.to_owned(),
        ..Args::default()
    })
}

/// Returns whether the input is sound.
fn run(args: &Args) -> Outcome<bool> {
    let mut options = Options::default();
    options.strict_reduce = args.strict_reduce;
    options.timeline = args.html.is_some();
    let reports = if args.path.is_dir() || is_of_a_run(&args.path) {
        check_run(args, &options)?
    } else {
        let schedules = read_schedules(args)?;
        if let Some(form) = args.print {
            return print_schedules(&schedules, form).map(|()| true);
        }
        let reports = schedules.iter().map(|schedule| schedule.check(&options));
        reports.collect::<Result<Vec<_>, _>>()?
    };
    if args.json {
        print(&(Report::to_json(&reports) + "\n"))?;
    } else {
        print(
            &reports
                .iter()
                .map(|it| format!("{it}\n"))
                .collect::<Vec<_>>()
                .join("\n"),
        )?;
    }
    if let Some(file) = &args.html {
        save(file, &Report::to_html(&reports), &args.path)?;
    }
    Ok(reports.iter().all(Report::is_sound))
}

/// Whether `file` is named as a trace or a record is.
fn is_of_a_run(file: &Path) -> bool {
    Trace::is_named_like(file) || Records::is_named_like(file)
}

/// Checks what a program has left: records, traces, or a folder with both.
fn check_run(args: &Args, options: &Options) -> Outcome<Vec<Report>> {
    let files = if args.path.is_dir() {
        let entries = fs::read_dir(&args.path)?;
        entries
            .map(|it| Ok(it?.path()))
            .collect::<io::Result<_>>()?
    } else {
        vec![args.path.clone()]
    };
    let has_records = files.iter().any(|file| Records::is_named_like(file));
    let has_trace = files.iter().any(|file| Trace::is_named_like(file));
    if !has_records && !has_trace {
        Err(
            "the folder holds no trace (*.jsonl) and no record (*.hccl-record.json); run the \
             program with HCCL_MOCK_TRACE or HCCL_RS_DUMP set to it",
        )?;
    }
    if args.print.is_some() || args.dump.is_some() || args.collective.names_an_op() {
        let input = if has_trace {
            "a trace"
        } else {
            "a job's records"
        };
        Err(format!(
            "--op, --dump and --print are for schedules, and this is {input}"
        ))?;
    }
    if args.chrome.is_some() && !has_trace {
        Err("--chrome needs a trace, since records do not say how long a call took; try --html")?;
    }
    let mut reports = Vec::new();
    if has_records {
        reports.push(Records::open(&args.path)?.check(options)?);
    }
    if has_trace {
        reports.push(check_trace(args, options)?);
    }
    Ok(reports)
}

fn check_trace(args: &Args, options: &Options) -> Outcome<Report> {
    let trace = Trace::open(&args.path)?;
    if let Some(file) = &args.chrome {
        save(file, &trace.to_chrome()?, &args.path)?;
    }
    Ok(trace.check(options)?)
}

fn read_schedules(args: &Args) -> Outcome<Vec<Schedule>> {
    if args.chrome.is_some() {
        Err("--chrome needs a trace folder, since a schedule has no times; try --html")?;
    }
    let mut schedules = match args.path.to_str() {
        Some("-") => Schedule::read(io::stdin())?,
        _ => Schedule::read(File::open(&args.path)?)?,
    };
    let count = schedules.len();
    for (number, schedule) in (1..).zip(&mut schedules) {
        args.collective.apply(&mut schedule.collective)?;
        if let Some(sizes) = &args.buffers {
            schedule.set_buffers(sizes);
        }
        if count > 1 {
            let test = schedule
                .name
                .iter()
                .map(|name| format!(" ({name})"))
                .collect::<String>();
            schedule.name = Some(format!("dump {number} of {count}{test}"));
        }
    }
    match args.dump.map(usize::from) {
        None => Ok(schedules),
        Some(number) if number <= count => Ok(vec![schedules.swap_remove(number - 1)]),
        Some(number) => Err(format!("there is no dump {number}: the last is {count}").into()),
    }
}

fn print_schedules(schedules: &[Schedule], form: Form) -> Outcome<()> {
    if let Some(gap) = schedules.iter().flat_map(Schedule::gaps).next() {
        Err(format!(
            "a printed copy would hide that lines are missing: {gap}"
        ))?;
    }
    for schedule in schedules {
        print(&match form {
            Form::Classic => schedule.to_dump(DumpFormat::Classic),
            Form::Newer => schedule.to_dump(DumpFormat::Newer),
            Form::Bilateral => schedule.bilateral()?.to_dump(DumpFormat::Classic),
            Form::Json if schedules.len() == 1 => schedule.to_json(),
            Form::Json => Err("a JSON schedule holds one dump; choose it with --dump N")?,
        })?;
    }
    Ok(())
}

/// Writes to standard output. A reader such as `head` may stop early without changing the verdict.
fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

fn save(file: &Path, text: &str, input: &Path) -> Outcome<()> {
    let same = |a: &Path| {
        fs::canonicalize(a).is_ok_and(|a| fs::canonicalize(input).is_ok_and(|it| it == a))
    };
    if same(file) || is_of_a_run(file) {
        Err(
            "the output would replace the input, or be taken for a trace or a record; name \
             another file",
        )?;
    }
    fs::write(file, text)
        .map_err(|error| format!("cannot write {}: {error}", file.display()).into())
}
