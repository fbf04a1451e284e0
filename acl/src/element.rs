//! The types of a buffer's elements.

use std::{fmt, str::FromStr};

use cann_sys::HcclDataType;
use half::{bf16, f16};

use crate::{Error, internal::prelude::*};

mod sealed {
    pub trait Sealed {}
}

/// An [`Element`], or [`Dyn`].
pub trait ElementOrDyn: sealed::Sealed + Send + Sync + 'static {}

/// A type that buffers can hold. Every bit pattern is a valid value of it.
pub trait Element: ElementOrDyn + bytemuck::Pod + fmt::Debug {
    /// The same type, as a value.
    const DATA_TYPE: DataType;
}

/// Stands for an element type that is known only at run time, as a [`DataType`].
#[derive(Clone, Copy, Debug)]
pub enum Dyn {}

impl sealed::Sealed for Dyn {}
impl ElementOrDyn for Dyn {}

macro_rules! byte_floats {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        // SAFETY: a transparent wrapper of a `u8`.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: a transparent wrapper of a `u8`.
        unsafe impl bytemuck::Pod for $name {}
    )*};
}

byte_floats! {
    /// The bits of an 8-bit float with 4 exponent and 3 mantissa bits.
    F8E4M3;
    /// The bits of an 8-bit float with 5 exponent and 2 mantissa bits.
    F8E5M2;
    /// The bits of an 8-bit power of two, the scale of the MX formats.
    F8E8M0;
    /// The bits of Huawei's 8-bit float of tapered precision.
    HiF8;
}

/// What `hccl` and `lccl` need of an element type.
pub trait DataTypeExt {
    /// HCCL's number for it.
    fn to_c(self) -> HcclDataType;
}

macro_rules! data_types {
    ($($variant:ident: $rust:ty = $c:ident, $name:literal $(| $alias:literal)*;)*) => {
        /// An element type, as a value. It parses from its Rust name, or from that of hccl_test,
        /// safetensors or PyTorch, such as `F8_E4M3` or `torch.bfloat16`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($rust), "`")] $variant,)*
        }

        impl DataType {
            /// Every type that this version knows.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub(crate) const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// The bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$rust>(),)*
                }
            }
        }

        impl DataTypeExt for DataType {
            #[inline]
            fn to_c(self) -> HcclDataType {
                match self {
                    $(Self::$variant => HcclDataType::$c,)*
                }
            }
        }

        impl fmt::Display for DataType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for DataType {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let name = text.trim().to_lowercase();
                match name.strip_prefix("torch.").unwrap_or(&name) {
                    $($name $(| $alias)* => Ok(Self::$variant),)*
                    _ => Err(Error::invalid(format!(
                        "{text:?} is no element type; use one of {}",
                        [$($name),*].join(", ")
                    ))),
                }
            }
        }

        $(
            impl sealed::Sealed for $rust {}
            impl ElementOrDyn for $rust {}
            impl Element for $rust {
                const DATA_TYPE: DataType = DataType::$variant;
            }
        )*
    };
}

data_types! {
    I8: i8 = HCCL_DATA_TYPE_INT8, "i8" | "int8";
    I16: i16 = HCCL_DATA_TYPE_INT16, "i16" | "int16" | "short";
    I32: i32 = HCCL_DATA_TYPE_INT32, "i32" | "int32" | "int";
    I64: i64 = HCCL_DATA_TYPE_INT64, "i64" | "int64" | "long";
    U8: u8 = HCCL_DATA_TYPE_UINT8, "u8" | "uint8";
    U16: u16 = HCCL_DATA_TYPE_UINT16, "u16" | "uint16";
    U32: u32 = HCCL_DATA_TYPE_UINT32, "u32" | "uint32";
    U64: u64 = HCCL_DATA_TYPE_UINT64, "u64" | "uint64";
    F16: f16 = HCCL_DATA_TYPE_FP16, "f16" | "fp16" | "float16" | "half";
    Bf16: bf16 = HCCL_DATA_TYPE_BFP16, "bf16" | "bfp16" | "bfloat16";
    F32: f32 = HCCL_DATA_TYPE_FP32, "f32" | "fp32" | "float32" | "float";
    F64: f64 = HCCL_DATA_TYPE_FP64, "f64" | "fp64" | "float64" | "double";
    F8E4M3: F8E4M3 = HCCL_DATA_TYPE_FP8E4M3, "f8e4m3" | "fp8e4m3" | "f8_e4m3" | "float8_e4m3fn";
    F8E5M2: F8E5M2 = HCCL_DATA_TYPE_FP8E5M2, "f8e5m2" | "fp8e5m2" | "f8_e5m2" | "float8_e5m2";
    F8E8M0: F8E8M0 = HCCL_DATA_TYPE_FP8E8M0, "f8e8m0" | "fp8e8m0" | "f8_e8m0" | "float8_e8m0fnu";
    HiF8: HiF8 = HCCL_DATA_TYPE_HIF8, "hif8" | "hifloat8";
}
