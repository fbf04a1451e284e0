//! Generates text with GPT-2, sharded for tensor parallelism over one process per device.
//!
//! The arithmetic runs on the host, in place of kernels. All that the ranks exchange goes through
//! device buffers and hccl-rs, as it would in a real server.

mod cache;
mod front_end;
mod model;
mod protocol;
mod weights;
mod worker;

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use tokenizers::Tokenizer;

use protocol::{Library, Request, Role};
use weights::Files;

/// Generates text greedily with distilgpt2, on several Ascend devices or on the mock.
#[derive(Parser)]
struct Arguments {
    /// The text to continue
    #[arg(long, allow_hyphen_values = true, required_unless_present = "work_for")]
    prompt: Option<String>,
    /// The most tokens to generate
    #[arg(long, default_value_t = 24)]
    tokens: usize,
    /// The ranks of a tensor-parallel group; it must divide the model's heads
    #[arg(long, default_value_t = 1)]
    tp: usize,
    /// The library for the collectives
    #[arg(long, value_enum, default_value = "hccl")]
    lib: Library,
    /// Prefill and decode in two groups, each on devices of its own
    #[arg(long)]
    disaggregate: bool,
    /// The ranks of the decode group, where --tp is then the prefill group's [default: as --tp]
    #[arg(long, value_name = "M", requires = "disaggregate")]
    decode_tp: Option<usize>,
    /// A folder with config.json, tokenizer.json and model.safetensors [default:
    /// distilbert/distilgpt2 from the Hugging Face hub, 350 MB]
    #[arg(long, value_name = "DIR")]
    model: Option<PathBuf>,
    /// Print `prompt_ids`, `new_ids`, `text` and `backend` as JSON
    #[arg(long)]
    json: bool,
    /// Be a worker of the front end at this address
    #[arg(long, hide = true)]
    work_for: Option<SocketAddr>,
}

fn main() {
    if let Err(error) = run() {
        eprintln!("Error: {error:#}");
        // After a failed start, a normal exit would wait for HCCL for minutes.
        signal_hook::low_level::exit(1);
    }
}

fn run() -> Result<()> {
    let arguments = Arguments::parse();
    if let Some(front_end) = arguments.work_for {
        return worker::serve(front_end);
    }
    let Arguments { tokens, tp, .. } = arguments;
    let prompt = arguments.prompt.unwrap_or_default();
    let files = Files::find(arguments.model.as_deref())?;
    let shape = files.shape()?;
    let tokenizer = Tokenizer::from_file(&files.tokenizer)
        .map_err(|error| anyhow!(error))
        .with_context(|| format!("reading {}", files.tokenizer.display()))?;
    let encoding = tokenizer.encode(&*prompt, false);
    let prompt_ids = encoding.map_err(|error| anyhow!(error))?.get_ids().to_vec();

    ensure!(
        !prompt_ids.is_empty(),
        "the prompt is empty; give some text"
    );
    ensure!(tokens > 0, "--tokens must be 1 or more");
    ensure!(
        tokens.saturating_add(prompt_ids.len()) <= shape.n_positions,
        "the prompt's {} tokens and {tokens} more exceed the model's {}; shorten either",
        prompt_ids.len(),
        shape.n_positions
    );
    let decode_tp = arguments.decode_tp.unwrap_or(tp);
    for (flag, size) in [("--tp", tp), ("--decode-tp", decode_tp)] {
        ensure!(
            size > 0 && shape.n_head.is_multiple_of(size),
            "{flag} {size} does not divide the model's {} heads",
            shape.n_head
        );
    }

    let groups: &[_] = if arguments.disaggregate {
        &[(Role::Prefill, tp), (Role::Decode, decode_tp)]
    } else {
        &[(Role::Both, tp)]
    };
    let request = Request { prompt_ids, tokens };
    let new_ids = front_end::generate(&files, groups, arguments.lib, &request)?;
    let text = tokenizer
        .decode(&new_ids, true)
        .map_err(|error| anyhow!(error))?;
    let backend = hccl::Runtime::get()?.backend().to_string();
    if arguments.json {
        let prompt_ids = request.prompt_ids;
        let report = serde_json::json!({
            "prompt_ids": prompt_ids, "new_ids": new_ids, "text": text, "backend": backend,
        });
        println!("{report}");
    } else {
        eprintln!("backend: {backend}");
        println!("{prompt}{text}");
    }
    Ok(())
}
