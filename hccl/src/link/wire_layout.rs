//! A cache's layout, as the peer is sent it.

use serde::{Deserialize, Serialize};

use super::layout::{Layout, Strides, TensorLayout};

/// Each tensor gets a copy of the name, so a long one would multiply the size of the message.
const MAX_TYPE_NAME: usize = 32;

#[derive(Serialize, Deserialize)]
pub(super) enum WireLayout {
    /// Its tensors are alike, and their number has no limit, so each takes only an address.
    Opaque {
        blocks: usize,
        data_type: String,
        block_bytes: usize,
        layers: Vec<Vec<usize>>,
    },
    Described {
        blocks: usize,
        block_tokens: usize,
        tensors: Vec<TensorLayout>,
    },
}

impl From<Layout> for WireLayout {
    fn from(layout: Layout) -> Self {
        let blocks = layout.blocks;
        let Some(first) = layout.tensors.first().filter(|_| layout.is_opaque) else {
            return Self::Described {
                blocks,
                block_tokens: layout.block_tokens,
                tensors: layout.tensors,
            };
        };
        let layers = layout.tensors.chunk_by(|a, b| a.layer == b.layer);
        let addresses = |layer: &[TensorLayout]| layer.iter().map(|it| it.address).collect();
        Self::Opaque {
            blocks,
            data_type: first.data_type.clone(),
            block_bytes: first.head_bytes,
            layers: layers.map(addresses).collect(),
        }
    }
}

/// The result has yet to pass [`Layout::check`].
impl TryFrom<WireLayout> for Layout {
    type Error = &'static str;

    fn try_from(wire: WireLayout) -> Result<Self, Self::Error> {
        match wire {
            WireLayout::Described {
                blocks,
                block_tokens,
                tensors,
            } => Ok(Self {
                blocks,
                block_tokens,
                is_opaque: false,
                tensors,
            }),
            WireLayout::Opaque { data_type, .. } if data_type.len() > MAX_TYPE_NAME => {
                Err("a cache's type has too long a name")
            }
            WireLayout::Opaque {
                blocks,
                data_type,
                block_bytes,
                layers,
            } => {
                let tensor = |(layer, address)| TensorLayout {
                    layer,
                    role: String::new(),
                    data_type: data_type.clone(),
                    address,
                    heads: 0..1,
                    head_bytes: block_bytes,
                    strides: Strides {
                        block: block_bytes,
                        token: block_bytes,
                        head: block_bytes,
                    },
                };
                let layers = layers.into_iter().enumerate();
                let places = layers.flat_map(|(n, all)| all.into_iter().map(move |it| (n, it)));
                Ok(Self {
                    blocks,
                    block_tokens: 1,
                    is_opaque: true,
                    tensors: places.map(tensor).collect(),
                })
            }
        }
    }
}
