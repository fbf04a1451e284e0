//! One rank's shard of GPT-2.
//!
//! A rank has some of the heads, of the MLP's columns and of the vocabulary. An all-reduce follows
//! the embedding, each attention and each MLP, and an all-gather picks the next token.

use std::ops::Range;

use anyhow::{Context, Result};
use hccl::{Collectives, ReduceOp, Stream};
use ndarray::{Array1, Array2, Axis, s};

use crate::{
    cache::Cache,
    weights::{Files, Shape, Tensors},
};

/// A matrix and a bias, or a layer norm's gain and bias.
struct Affine<W>(W, Array1<f32>);
type Linear = Affine<Array2<f32>>;
type Norm = Affine<Array1<f32>>;

struct Layer {
    norms: [Norm; 2],
    /// This rank's columns of the queries, keys and values.
    qkv: [Linear; 3],
    attention_out: Linear,
    up: Linear,
    down: Linear,
}

pub struct Model {
    shape: Shape,
    group: Box<dyn Collectives>,
    stream: Stream,
    vocabulary: Range<usize>,
    embeddings: Array2<f32>,
    positions: Array2<f32>,
    layers: Vec<Layer>,
    last_norm: Norm,
}

impl Model {
    pub fn load(files: &Files, group: Box<dyn Collectives>) -> Result<Self> {
        let shape = files.shape()?;
        let tensors = files.open()?;
        let share =
            |len: usize| group.rank() * len / group.size()..(group.rank() + 1) * len / group.size();
        let width = shape.n_embd;
        let vocabulary = share(shape.vocab_size);
        let layer = |index: usize| {
            let name = |part: &str| format!("h.{index}.{part}");
            let qkv = Linear::read(&tensors, &name("attn.c_attn"), width, 3 * width)?;
            let own = share(width);
            Ok(Layer {
                norms: [
                    Norm::read(&tensors, &name("ln_1"), width)?,
                    Norm::read(&tensors, &name("ln_2"), width)?,
                ],
                qkv: [0, width, 2 * width]
                    .map(|start| qkv.columns(start + own.start..start + own.end)),
                attention_out: Linear::read(&tensors, &name("attn.c_proj"), width, width)?
                    .rows(own),
                up: Linear::read(&tensors, &name("mlp.c_fc"), width, 4 * width)?
                    .columns(share(4 * width)),
                down: Linear::read(&tensors, &name("mlp.c_proj"), 4 * width, width)?
                    .rows(share(4 * width)),
            })
        };
        let embeddings = tensors.read("wte.weight", (shape.vocab_size, width))?;
        Ok(Self {
            embeddings: embeddings.slice(s![vocabulary.clone(), ..]).to_owned(),
            positions: tensors.read("wpe.weight", (shape.n_positions, width))?,
            layers: (0..shape.n_layer).map(layer).collect::<Result<_>>()?,
            last_norm: Norm::read(&tensors, "ln_f", width)?,
            stream: group.device().new_stream()?,
            vocabulary,
            shape,
            group,
        })
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Generates up to `tokens` tokens, starting with `first`. `cache` holds the earlier ones.
    pub fn decode(&self, first: u32, tokens: usize, cache: &mut Cache) -> Result<Vec<u32>> {
        let mut ids = vec![first];
        let mut last = first;
        while ids.len() < tokens && last != self.shape.eos_token_id {
            last = self.next_token(&[last], cache)?;
            ids.push(last);
        }
        Ok(ids)
    }

    /// Adds `ids` to the sequence in `cache`, and gives the likeliest token after them.
    pub fn next_token(&self, ids: &[u32], cache: &mut Cache) -> Result<u32> {
        let start = cache.grow(ids.len())?;
        let epsilon = self.shape.layer_norm_epsilon;
        let mut own = Array2::zeros((ids.len(), self.shape.n_embd));
        for (mut row, &id) in own.rows_mut().into_iter().zip(ids) {
            if self.vocabulary.contains(&(id as usize)) {
                row.assign(&self.embeddings.row(id as usize - self.vocabulary.start));
            }
        }
        let mut x = self.sum(own)? + self.positions.slice(s![start..start + ids.len(), ..]);
        for (index, layer) in self.layers.iter().enumerate() {
            let normed = layer.norms[0].apply(&x, epsilon);
            let [queries, keys, values] = layer.qkv.each_ref().map(|part| part.apply(&normed));
            let past = cache.append(index, [keys.view(), values.view()])?;
            let attended = attend(queries, &past, self.shape.n_embd / self.shape.n_head);
            x = x + self.sum(attended.dot(&layer.attention_out.0))? + &layer.attention_out.1;
            let hidden = layer
                .up
                .apply(&layer.norms[1].apply(&x, epsilon))
                .mapv(gelu);
            x = x + self.sum(hidden.dot(&layer.down.0))? + &layer.down.1;
        }
        let last = self.last_norm.apply(&x, epsilon);
        self.argmax(self.embeddings.dot(&last.row(ids.len() - 1)))
    }

    fn sum(&self, part: Array2<f32>) -> Result<Array2<f32>> {
        let x = self.stream.upload(&part.flatten().to_vec())?;
        let mut y = self.group.device().alloc::<f32>(x.len())?;
        self.group
            .all_reduce(&self.stream, &x, &mut y, ReduceOp::Sum)?;
        Ok(Array2::from_shape_vec(
            part.dim(),
            self.stream.download(&y)?,
        )?)
    }

    /// Each rank offers its best logit and that token's id, which an `f32` holds exactly.
    fn argmax(&self, logits: Array1<f32>) -> Result<u32> {
        let better = |best: [f32; 2], next: [f32; 2]| if next[0] > best[0] { next } else { best };
        let candidates = logits
            .iter()
            .zip(self.vocabulary.clone())
            .map(|(&logit, id)| [logit, id as f32]);
        let own = self
            .stream
            .upload(&candidates.fold([f32::NEG_INFINITY, 0.0], better))?;
        let mut all = self.group.device().alloc::<f32>(2 * self.group.size())?;
        self.group.all_gather(&self.stream, &own, &mut all)?;
        let all = self.stream.download(&all)?;
        let best = all.as_chunks().0.iter().copied().reduce(better);
        Ok(best.context("the group is empty")?[1] as u32)
    }
}

/// Causal attention of the last tokens' queries over the whole sequence.
fn attend(
    mut queries: Array2<f32>,
    [keys, values]: &[Array2<f32>; 2],
    head_width: usize,
) -> Array2<f32> {
    let earlier = keys.nrows() - queries.nrows();
    for start in (0..queries.ncols()).step_by(head_width) {
        let head = s![.., start..start + head_width];
        let mut scores =
            queries.slice(head).dot(&keys.slice(head).t()) / (head_width as f32).sqrt();
        for (index, mut row) in scores.rows_mut().into_iter().enumerate() {
            row.slice_mut(s![earlier + index + 1..])
                .fill(f32::NEG_INFINITY);
            let greatest = row.fold(f32::NEG_INFINITY, |a, &b| a.max(b));
            row.mapv_inplace(|score| (score - greatest).exp());
            row /= row.sum();
        }
        queries
            .slice_mut(head)
            .assign(&scores.dot(&values.slice(head)));
    }
    queries
}

fn gelu(x: f32) -> f32 {
    let inner = std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
    0.5 * x * (1.0 + inner.tanh())
}

impl Linear {
    fn read(tensors: &Tensors, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        let matrix = tensors.read(&format!("{name}.weight"), (inputs, outputs))?;
        Ok(Self(
            matrix,
            tensors.read(&format!("{name}.bias"), outputs)?,
        ))
    }

    fn columns(&self, range: Range<usize>) -> Self {
        Self(
            self.0.slice(s![.., range.clone()]).to_owned(),
            self.1.slice(s![range]).to_owned(),
        )
    }

    /// The bias stays whole, to be added once the ranks' products are summed.
    fn rows(self, range: Range<usize>) -> Self {
        Self(self.0.slice(s![range, ..]).to_owned(), self.1)
    }

    fn apply(&self, x: &Array2<f32>) -> Array2<f32> {
        x.dot(&self.0) + &self.1
    }
}

impl Norm {
    fn read(tensors: &Tensors, name: &str, width: usize) -> Result<Self> {
        let gain = tensors.read(&format!("{name}.weight"), width)?;
        Ok(Self(gain, tensors.read(&format!("{name}.bias"), width)?))
    }

    fn apply(&self, x: &Array2<f32>, epsilon: f32) -> Array2<f32> {
        let mean = x.sum_axis(Axis(1)).insert_axis(Axis(1)) / x.ncols() as f32;
        let deviation = (x.var_axis(Axis(1), 0.0) + epsilon)
            .sqrt()
            .insert_axis(Axis(1));
        (x - mean) / deviation * &self.0 + &self.1
    }
}
