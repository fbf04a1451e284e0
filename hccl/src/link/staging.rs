//! A link's staging, and the operator that rearranges blocks between staging and a cache.

use std::{cmp::Reverse, sync::OnceLock};

use acl::{
    DataType, Device, SharedBuffer, Stream, ViewMut,
    internal::{Operator, OperatorCall, prelude::*},
    operator::{Tensor, TensorMut},
};
use smallvec::SmallVec;

use super::{Extent, Region, buffers::Buffers, plan::Direction, steps::Step, tiles::Tile};
use crate::Result;

/// The operator leaves an output with shorter rows than this to the slow AI CPU.
const MIN_ROW_LEN: usize = 32;

acl::operators! {
    // SAFETY: this is the signature in aclnn_copy.h, and no tensor holds indices.
    unsafe extern "aclnn" {
        fn inplace_copy(to: TensorMut, from: Tensor) = "aclnnInplaceCopy";
    }
}

/// Whether the install has the operator. One with only the runtime and HCCL lacks it.
pub(super) fn can_rearrange() -> bool {
    static COPY: Operator = Operator::new("aclnnInplaceCopyGetWorkspaceSize", "aclnnInplaceCopy");
    static IS_FOUND: OnceLock<bool> = OnceLock::new();
    let warn = |error: &_| tracing::warn!("blocks of unlike caches move piece by piece: {error}");
    *IS_FOUND.get_or_init(|| OperatorCall::new(&COPY).inspect_err(warn).is_ok())
}

/// Device memory that only one link uses, in the order of its stream. So nothing that a failed link
/// still writes can reach the data of another.
#[derive(Clone, Debug)]
pub(super) struct Staging {
    pub(super) region: Region,
    pub(super) buffer: SharedBuffer<u8>,
}

impl Staging {
    pub(super) fn new(device: Device, byte_len: usize) -> Result<Option<Self>> {
        if byte_len == 0 || !can_rearrange() {
            return Ok(None);
        }
        let staging = device.alloc_aligned(byte_len).and_then(|buffer| {
            let region = Region::register("staging", &buffer)?;
            Ok(Some(Self { region, buffer }))
        });
        staging.map_err(|error| {
            error.with_hint("that was the link's staging; see `LinkBuilder::with_staging`")
        })
    }
}

/// Queues the copies of `step`: into `staging` for a put, and out of it for a get.
pub(super) fn rearrange(
    stream: &Stream,
    direction: Direction,
    step: &Step,
    cache: &Buffers,
    staging: &SharedBuffer<u8>,
) -> Result<()> {
    step.copies.iter().try_for_each(|tile| {
        let Extent { local, remote, len } = tile.first;
        let mut ends = [local + len, remote + len];
        for axis in &tile.axes {
            ends[0] += (axis.len - 1) * axis.local;
            ends[1] += (axis.len - 1) * axis.remote;
        }
        let views = [
            cache.slice(local..ends[0])?,
            staging.slice_mut(remote..ends[1])?,
        ];
        copy_tile(stream, direction, tile, views)
    })
}

fn copy_tile(
    stream: &Stream,
    direction: Direction,
    tile: &Tile,
    [local, staging]: [ViewMut<'_, u8>; 2],
) -> Result<()> {
    let data_type = element_type(tile);
    let size = data_type.size();
    let (to, from) = match direction {
        Direction::Get => (local, staging),
        Direction::Put => (staging, local),
    };
    let mut axes = SmallVec::<[_; 5]>::from_iter(tile.axes.iter().map(|axis| match direction {
        Direction::Get => [axis.len, axis.local / size, axis.remote / size],
        Direction::Put => [axis.len, axis.remote / size, axis.local / size],
    }));
    // The operator runs on the AI Cores only if the output's strides descend.
    axes.sort_unstable_by_key(|&[_, to, _]| Reverse(to));
    axes.push([tile.first.len / size, 1, 1]);
    let [shape, to_strides, from_strides] =
        [0, 1, 2].map(|column| SmallVec::<[_; 5]>::from_iter(axes.iter().map(|it| it[column])));
    let mut to = to.cast_dyn(data_type)?;
    let from = from.cast_dyn(data_type)?;
    inplace_copy(
        stream,
        TensorMut::strided(&mut to, &shape, &to_strides)?,
        Tensor::strided(&from, &shape, &from_strides)?,
    )
}

/// The bits are copied as signed integers, which every form of the operator takes on every chip.
fn element_type(tile: &Tile) -> DataType {
    let Extent { local, remote, len } = tile.first;
    let strides = tile.axes.iter().map(|axis| axis.local | axis.remote);
    let bits = strides.fold(local | remote | len, |all, more| all | more);
    let suits = |it: &DataType| bits.is_multiple_of(it.size()) && len >= MIN_ROW_LEN * it.size();
    let wide = [DataType::I64, DataType::I32, DataType::I16];
    wide.into_iter().find(suits).unwrap_or(DataType::I8)
}
