//! The Rust types of operators' parameters.

use std::{ffi::c_void, ptr};

use cann_sys::aclDataType;

use super::{Tensor, TensorMut, arguments::Value, call::Call, descriptors::to_acl};
use crate::{DataType, Result};

/// A type that [`operators!`](crate::operators) takes for a parameter. It is sealed.
///
/// | C | Rust |
/// |---|---|
/// | `aclTensor *` | [`Tensor`], or [`TensorMut`] if the operator writes it |
/// | `aclTensorList *` | `&[Tensor]`, or `&mut [TensorMut]` |
/// | `aclScalar *` | [`Scalar`] |
/// | `aclIntArray *`, `aclFloatArray *`, `aclBoolArray *` | `&[i64]`, `&[f32]`, `&[bool]` |
/// | `char *` | `&str` |
/// | any of those that may be null | an `Option` of it |
/// | `aclDataType` | [`DataType`] |
/// | a number or `bool` | the same |
pub trait Parameter<'a>: Describe<'a> {}

impl<'a, P: Describe<'a>> Parameter<'a> for P {}

pub trait Describe<'a> {
    /// What the C function takes.
    type C: Copy;

    fn describe(self, call: &mut Call<'a>) -> Result<Self::C>;
}

/// A number on the host, for a parameter of type `aclScalar *`. Make it with `into()`.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "aclScalar")]
pub struct Scalar(Number);

#[derive(Clone, Copy, Debug)]
enum Number {
    Bool(bool),
    I32(i32),
    I64(i64),
    F32(f32),
    F64(f64),
}

macro_rules! scalars {
    ($($variant:ident: $type:ty),*) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self(Number::$variant(value))
            }
        }
    )*};
}
scalars!(Bool: bool, I32: i32, I64: i64, F32: f32, F64: f64);

impl Describe<'_> for Scalar {
    type C = *mut c_void;

    fn describe(self, call: &mut Call<'_>) -> Result<Self::C> {
        let (data_type, bits, value) = match self.0 {
            Number::Bool(it) => (aclDataType::ACL_BOOL, it.into(), Value::Int(it.into())),
            Number::I32(it) => (aclDataType::ACL_INT32, it as u64, Value::Int(it.into())),
            Number::I64(it) => (aclDataType::ACL_INT64, it as u64, Value::Int(it)),
            Number::F32(it) => (
                aclDataType::ACL_FLOAT,
                it.to_bits().into(),
                Value::Float(it.into()),
            ),
            Number::F64(it) => (aclDataType::ACL_DOUBLE, it.to_bits(), Value::Float(it)),
        };
        call.note(|| value);
        call.descriptors.scalar(data_type, bits)
    }
}

impl<'a> Describe<'a> for Tensor<'a> {
    type C = *mut c_void;

    #[inline]
    fn describe(self, call: &mut Call<'a>) -> Result<Self::C> {
        call.add_tensors([&self].into_iter(), false)
    }
}

impl<'a> Describe<'a> for TensorMut<'a> {
    type C = *mut c_void;

    #[inline]
    fn describe(self, call: &mut Call<'a>) -> Result<Self::C> {
        call.add_tensors([&self.0].into_iter(), true)
    }
}

impl<'a> Describe<'a> for &[Tensor<'a>] {
    type C = *mut c_void;

    fn describe(self, call: &mut Call<'a>) -> Result<Self::C> {
        call.add_tensors(self.iter(), false)?;
        call.descriptors.list(self.len())
    }
}

impl<'a, 'b: 'a> Describe<'a> for &mut [TensorMut<'b>] {
    type C = *mut c_void;

    fn describe(self, call: &mut Call<'a>) -> Result<Self::C> {
        call.add_tensors(self.iter().map(|tensor| &tensor.0), true)?;
        call.descriptors.list(self.len())
    }
}

macro_rules! arrays {
    ($($type:ty => $create:ident, $variant:ident;)*) => {$(
        impl Describe<'_> for &[$type] {
            type C = *mut c_void;

            fn describe(self, call: &mut Call<'_>) -> Result<Self::C> {
                call.note(|| Value::$variant(self.iter().map(|&it| it.into()).collect()));
                call.descriptors.$create(self)
            }
        }
    )*};
}
arrays! {
    i64 => ints, Ints;
    f32 => floats, Floats;
    bool => bools, Ints;
}

impl Describe<'_> for &str {
    type C = *mut c_void;

    fn describe(self, call: &mut Call<'_>) -> Result<Self::C> {
        call.note(|| Value::Text(self.into()));
        Ok(call.descriptors.text(self)?.cast_mut().cast())
    }
}

impl<'a, P: Describe<'a, C = *mut c_void>> Describe<'a> for Option<P> {
    type C = *mut c_void;

    fn describe(self, call: &mut Call<'a>) -> Result<Self::C> {
        self.map_or(Ok(ptr::null_mut()), |value| value.describe(call))
    }
}

impl Describe<'_> for DataType {
    type C = aclDataType;

    fn describe(self, call: &mut Call<'_>) -> Result<Self::C> {
        call.note(|| Value::DataType(self));
        Ok(to_acl(self))
    }
}

macro_rules! numbers {
    ($variant:ident: $($type:ty),*) => {$(
        impl Describe<'_> for $type {
            type C = Self;

            #[inline]
            fn describe(self, call: &mut Call<'_>) -> Result<Self> {
                call.note(|| Value::$variant(self as _));
                Ok(self)
            }
        }
    )*};
}
numbers!(Int: bool, i8, i16, i32, i64, u8, u16, u32, u64);
numbers!(Float: f32, f64);
