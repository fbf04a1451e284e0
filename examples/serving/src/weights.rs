//! Finding the model's files, and reading its tensors.

use std::{
    env,
    fs::{self, File},
    io::{self, Read},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use ndarray::{Array, Dimension, IntoDimension};
use safetensors::{Dtype, tensor::Metadata};
use serde::{Deserialize, Serialize};

const HUB_MODEL: &str = "distilbert/distilgpt2";

#[derive(Clone, Serialize, Deserialize)]
pub struct Files {
    config: PathBuf,
    pub tokenizer: PathBuf,
    weights: PathBuf,
}

/// The fields of a GPT-2 `config.json`.
#[derive(Deserialize)]
pub struct Shape {
    pub n_embd: usize,
    pub n_head: usize,
    pub n_layer: usize,
    pub n_positions: usize,
    pub vocab_size: usize,
    pub eos_token_id: u32,
    pub layer_norm_epsilon: f32,
}

impl Shape {
    /// The heads of one of `size` ranks.
    pub fn heads_of(&self, rank: usize, size: usize) -> Range<usize> {
        rank * self.n_head / size..(rank + 1) * self.n_head / size
    }
}

impl Files {
    /// Those in `folder`, or else the hub's.
    pub fn find(folder: Option<&Path>) -> Result<Self> {
        let file = |name: &str| match folder {
            Some(folder) => Ok(folder.join(name)),
            None => download(name)
                .with_context(|| format!("fetching {name} of {HUB_MODEL}; or pass --model DIR")),
        };
        Ok(Self {
            config: file("config.json")?,
            tokenizer: file("tokenizer.json")?,
            weights: file("model.safetensors")?,
        })
    }

    pub fn shape(&self) -> Result<Shape> {
        let read = || -> Result<Shape> {
            let bytes = fs::read(&self.config)?;
            let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
            Ok(serde_json::from_str(&text)?)
        };
        read().with_context(|| format!("reading the GPT-2 config {}", self.config.display()))
    }

    pub fn open(&self) -> Result<Tensors> {
        Tensors::open(&self.weights).with_context(|| format!("reading {}", self.weights.display()))
    }
}

/// Fetches a file into the user's cache, unless it is there. `HF_ENDPOINT` names a mirror.
fn download(name: &str) -> Result<PathBuf> {
    let cache = dirs::cache_dir().context("HOME is not set")?;
    let folder = cache.join("hccl-rs").join(HUB_MODEL);
    let path = folder.join(name);
    if !path.exists() {
        let hub = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let url = format!("{hub}/{HUB_MODEL}/resolve/main/{name}");
        eprintln!("fetching {url} into {}", folder.display());
        let client = ureq::builder()
            .timeout_read(Duration::from_secs(300))
            .build();
        fs::create_dir_all(&folder)?;
        let mut part = tempfile::NamedTempFile::new_in(&folder)?;
        io::copy(&mut client.get(&url).call()?.into_reader(), &mut part)?;
        part.persist(&path)?;
    }
    Ok(path)
}

/// A safetensors file, read a tensor at a time so that a rank never holds all of it.
pub struct Tensors {
    file: File,
    header: Metadata,
    data_start: u64,
}

impl Tensors {
    fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path)?;
        let mut len = [0; 8];
        file.read_exact(&mut len)?;
        let len = u64::from_le_bytes(len);
        let header: Metadata = serde_json::from_reader(io::BufReader::new((&file).take(len)))
            .context("it is no safetensors file")?;
        let data_start = len.saturating_add(8);
        let whole = data_start.saturating_add(header.data_len() as u64) <= file.metadata()?.len();
        ensure!(whole, "it is cut short; download it again");
        Ok(Self {
            file,
            header,
            data_start,
        })
    }

    pub fn read<D: Dimension>(
        &self,
        name: &str,
        shape: impl IntoDimension<Dim = D>,
    ) -> Result<Array<f32, D>> {
        let info = self
            .header
            .info(&format!("transformer.{name}"))
            .or(self.header.info(name))
            .with_context(|| format!("the weights lack {name}; use a GPT-2 model"))?;
        let shape = shape.into_dimension();
        ensure!(
            info.dtype == Dtype::F32 && info.shape == shape.slice(),
            "{name} is {} {:?}, but the config calls for F32 {shape:?}",
            info.dtype,
            info.shape
        );
        let mut elements = vec![0f32; shape.size()];
        let start = self.data_start + info.data_offsets.0 as u64;
        self.file
            .read_exact_at(bytemuck::cast_slice_mut(&mut elements), start)?;
        Ok(Array::from_shape_vec(shape, elements)?)
    }
}
