//! What the recorder is told of one operation.

use hccl_records::{Batch, Operation, Reduction};

use crate::DataType;

/// One operation, or one item of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// What was called.
    pub operation: Operation,
    /// The elements' type, if it has elements.
    pub data_type: Option<DataType>,
    /// The elements in one rank's part. For uneven parts, those of all.
    pub count: u64,
    /// How they are combined.
    pub reduction: Option<Reduction>,
    /// The root, or the other rank of a transfer.
    pub peer: Option<u32>,
    pub(super) batch: Option<Batch>,
    /// What the ranks must agree on about the sizes.
    shape: u64,
}

impl Call {
    /// An operation on no elements.
    #[inline]
    pub fn of(operation: Operation) -> Self {
        Self {
            operation,
            data_type: None,
            count: 0,
            reduction: None,
            peer: None,
            batch: None,
            shape: 0,
        }
    }

    /// An operation on `count` elements, on which the ranks must agree.
    #[inline]
    pub fn new(operation: Operation, data_type: DataType, count: usize) -> Self {
        Self {
            data_type: Some(data_type),
            count: count as u64,
            shape: count as u64,
            ..Self::of(operation)
        }
    }

    /// Adds the operator.
    #[inline]
    #[must_use]
    pub fn with_reduction(mut self, reduction: Reduction) -> Self {
        self.reduction = Some(reduction);
        self
    }

    /// Adds the root, or the other rank.
    #[inline]
    #[must_use]
    pub fn with_peer(mut self, peer: u32) -> Self {
        self.peer = Some(peer);
        self
    }

    /// Says that the ranks must agree on `shape`, a hash of their splits, and not on the count.
    #[inline]
    #[must_use]
    pub fn with_shape(mut self, shape: u64) -> Self {
        self.shape = shape;
        self
    }

    /// Makes it the item of a batch at `index`.
    #[inline]
    #[must_use]
    pub fn in_batch(mut self, index: usize) -> Self {
        self.batch = Some(if index == 0 {
            Batch::First
        } else {
            Batch::Next
        });
        self
    }

    #[inline]
    pub(super) fn bytes(&self) -> u64 {
        self.count * self.data_type.map_or(0, DataType::size) as u64
    }

    #[inline]
    pub(super) fn is_message(&self) -> bool {
        matches!(self.operation, Operation::Send | Operation::Recv)
    }

    /// All but the sizes, in one word. Each option is stored as its value plus 1, or as 0.
    #[inline]
    pub(super) fn pack(&self) -> u64 {
        let option = |value: Option<u64>| value.map_or(0, |value| value + 1);
        self.operation as u64
            | option(self.data_type.map(|it| it as u64)) << 8
            | option(self.reduction.map(|it| it as u64)) << 16
            | option(self.batch.map(|it| it as u64)) << 20
            | option(self.peer.map(u64::from)) << 24
    }

    /// The reverse of [`pack`](Self::pack).
    pub(super) fn unpack(word: u64, count: u64) -> Self {
        let option = |shift: u32, mask: u64| ((word >> shift & mask) as usize).checked_sub(1);
        Self {
            operation: Operation::ALL[usize::from(word as u8)],
            data_type: option(8, 0xff).map(|index| DataType::ALL[index]),
            count,
            reduction: option(16, 0xf).map(|index| Reduction::ALL[index]),
            batch: option(20, 0xf).map(|index| [Batch::First, Batch::Next][index]),
            peer: option(24, 0x1_ffff_ffff).map(|peer| peer as u32),
            shape: 0,
        }
    }

    /// The digest of a channel after this call. It holds all that the ranks must agree on.
    #[inline]
    pub(super) fn extend_digest(&self, digest: u64) -> u64 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mut agreed = *self;
        if self.is_message() {
            // The two ends differ in these, and may have the item at different places of a batch.
            agreed.operation = Operation::Send;
            agreed.peer = None;
            agreed.batch = self.batch.map(|_| Batch::First);
        }
        // Each step can be undone, so digests that differ stay different after equal calls.
        let mix = |digest: u64, word: u64| (digest ^ word).wrapping_mul(ODD).rotate_left(29);
        mix(mix(digest, agreed.pack()), self.shape)
    }
}
