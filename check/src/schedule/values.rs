//! What tasks are made of: buffers, slices, links, notifies and element types.

use std::collections::BTreeMap;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, bail, excerpt};

/// The largest offset or size: 256 TiB. Sums of a few such numbers cannot overflow.
pub(crate) const MAX_EXTENT: u64 = 1 << 48;

named! {
    /// One of a rank's buffers. Different buffers never overlap.
    pub enum Buffer as "buffer" {
        /// The caller's input.
        Input = "INPUT",
        /// The caller's output.
        Output = "OUTPUT",
        /// Staging for input.
        InputCcl = "INPUT_CCL",
        /// Staging for output.
        OutputCcl = "OUTPUT_CCL",
        Scratch = "SCRATCH",
        /// The single staging buffer of newer releases.
        Ccl = "CCL",
        InputAiv = "INPUT_AIV",
        OutputAiv = "OUTPUT_AIV",
        AivCommInfo = "AIV_COMMINFO",
        UserBufAiv = "USERBUF_AIV",
        /// The CCU's on-chip memory.
        Ms = "MS",
        Reserved = "RESERVED",
    }
}

named! {
    /// What carries a transfer or a signal between ranks.
    pub enum Link as "link" {
        /// A transfer finishes before its queue goes on.
        Sdma = "SDMA",
        /// A transfer is only started. It finishes before later RDMA work for the same peer.
        Rdma = "RDMA",
        Ccu = "CCU",
        Invalid = "INVALID_A",
    }
}

named! {
    /// Which of a link's signals is meant.
    pub enum Notify as "notify" {
        Ready = "READY",
        Fin = "FIN",
        FinAck = "FIN_ACK",
        Ccu = "CCU",
        Invalid = "INVALID_A",
    }
}

named! {
    /// An element type. Dumps number the types in this order.
    pub enum DataType as "data type" {
        I8 = "int8" | "i8",
        I16 = "int16" | "i16",
        I32 = "int32" | "i32" | "int",
        F16 = "fp16" | "f16" | "float16",
        F32 = "fp32" | "f32" | "float32",
        I64 = "int64" | "i64",
        U64 = "uint64" | "u64",
        U8 = "uint8" | "u8",
        U16 = "uint16" | "u16",
        U32 = "uint32" | "u32",
        F64 = "fp64" | "f64" | "float64",
        Bf16 = "bfp16" | "bf16" | "bfloat16",
        I128 = "int128" | "i128",
        Hif8 = "hif8",
        F8E4M3 = "fp8e4m3" | "f8e4m3",
        F8E5M2 = "fp8e5m2" | "f8e5m2",
    }
}

impl DataType {
    /// Bytes per element.
    pub fn size(self) -> u64 {
        match self {
            Self::I8 | Self::U8 | Self::Hif8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            Self::I128 => 16,
        }
    }
}

named! {
    /// How elements are combined. Dumps number the operations in this order.
    pub enum ReduceOp as "reduce operation" {
        Sum = "sum",
        Prod = "prod",
        Max = "max",
        Min = "min",
    }
}

/// The type and operation of a reducing task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Reduction {
    /// How the bytes are read.
    pub dtype: DataType,
    /// How they are combined.
    pub op: ReduceOp,
}

impl Reduction {
    /// Combines elements of `dtype` by `op`.
    pub const fn new(dtype: DataType, op: ReduceOp) -> Self {
        Self { dtype, op }
    }
}

/// A range of bytes in a buffer.
///
/// A task moves as many bytes as its source holds. Its destination's size is only a capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Slice {
    /// The buffer.
    pub buffer: Buffer,
    /// Bytes from the buffer's start.
    pub offset: u64,
    /// Bytes in the slice. It may be 0.
    pub size: u64,
}

impl Slice {
    /// `size` bytes of `buffer`, from `offset` on.
    pub const fn new(buffer: Buffer, offset: u64, size: u64) -> Self {
        Self {
            buffer,
            offset,
            size,
        }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.size
    }
}

/// The sizes of buffers in bytes. Slices of a buffer that is not listed are not checked for bounds.
///
/// It parses from `INPUT=4000,SCRATCH=0`, or from up to five bare numbers: INPUT, OUTPUT,
/// INPUT_CCL (and CCL), OUTPUT_CCL and SCRATCH. `unknown` and `-` list nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BufferSizes(BTreeMap<Buffer, u64>);

impl BufferSizes {
    /// The size of `buffer`, if it is known.
    pub fn get(&self, buffer: Buffer) -> Option<u64> {
        self.0.get(&buffer).copied()
    }

    /// Sets the size of `buffer`.
    pub fn set(&mut self, buffer: Buffer, bytes: u64) {
        self.0.insert(buffer, bytes);
    }

    /// Whether no size is known.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }
}

impl FromStr for BufferSizes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut sizes = Self::default();
        for (position, item) in text.split(',').map(str::trim).enumerate() {
            let (buffers, bytes): (&[Buffer], _) = match (item.split_once('='), position) {
                (Some((name, bytes)), _) => (&[name.parse()?], bytes.trim()),
                (None, 2) => (&[Buffer::InputCcl, Buffer::Ccl], item),
                (None, 0..5) => (&Buffer::ALL[position..=position], item),
                (None, _) => {
                    bail!("only five sizes go by position; write the rest as NAME=BYTES")
                }
            };
            if matches!(bytes, "unknown" | "-") {
                continue;
            }
            let Ok(bytes) = bytes.parse() else {
                bail!("`{}` is not a number of bytes", excerpt(bytes));
            };
            buffers.iter().for_each(|&buffer| sizes.set(buffer, bytes));
        }
        Ok(sizes)
    }
}
