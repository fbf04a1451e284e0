//! The vendor's descriptors of one call's arguments.

use std::ffi::{CString, c_char, c_void};

use cann_sys::{Api, aclDataType, aclFormat};
use smallvec::SmallVec;

use super::Tensor;
use crate::{
    DataType, Error, ErrorKind, Result, Runtime,
    internal::{log_failure, missing, prelude::*},
    status::vendor_message,
};

/// What the vendor requires of a tensor's address.
const ALIGNMENT: usize = 32;

#[derive(Clone, Copy)]
enum Kind {
    Tensor,
    TensorList,
    Scalar,
    IntArray,
    FloatArray,
    BoolArray,
}

/// It destroys them when it is dropped. The device does not need them once the call has returned.
pub(super) struct Descriptors {
    api: &'static Api,
    handles: SmallVec<[(Kind, *mut c_void); 8]>,
    texts: Vec<CString>,
}

/// Calls a function that makes a descriptor, and takes that over.
macro_rules! create {
    ($this:expr, $kind:ident, $name:ident($($argument:expr),*)) => {{
        let create = $this.api.$name.ok_or_else(|| missing(stringify!($name)))?;
        $this.adopt(Kind::$kind, stringify!($name), create($($argument),*).cast())
    }};
}

pub(super) fn to_acl(data_type: DataType) -> aclDataType {
    match data_type {
        DataType::I8 => aclDataType::ACL_INT8,
        DataType::I16 => aclDataType::ACL_INT16,
        DataType::I32 => aclDataType::ACL_INT32,
        DataType::I64 => aclDataType::ACL_INT64,
        DataType::U8 => aclDataType::ACL_UINT8,
        DataType::U16 => aclDataType::ACL_UINT16,
        DataType::U32 => aclDataType::ACL_UINT32,
        DataType::U64 => aclDataType::ACL_UINT64,
        DataType::F16 => aclDataType::ACL_FLOAT16,
        DataType::Bf16 => aclDataType::ACL_BF16,
        DataType::F32 => aclDataType::ACL_FLOAT,
        DataType::F64 => aclDataType::ACL_DOUBLE,
        DataType::F8E4M3 => aclDataType::ACL_FLOAT8_E4M3FN,
        DataType::F8E5M2 => aclDataType::ACL_FLOAT8_E5M2,
        DataType::F8E8M0 => aclDataType::ACL_FLOAT8_E8M0,
        DataType::HiF8 => aclDataType::ACL_HIFLOAT8,
    }
}

#[cold]
fn no_descriptor(call: &'static str) -> Error {
    // The descriptors' table may hold only the functions of libnnopbase.
    let reason = Runtime::loaded().and_then(|runtime| vendor_message(runtime.api()));
    let reason = reason.unwrap_or_else(|| "it gave no reason".into());
    let message = format!("CANN made no descriptor: {reason}");
    Error::new(ErrorKind::Vendor, message).in_call(call)
}

impl Descriptors {
    #[inline]
    pub(super) fn new(api: &'static Api) -> Self {
        Self {
            api,
            handles: SmallVec::new(),
            texts: Vec::new(),
        }
    }

    pub(super) fn api(&self) -> &'static Api {
        self.api
    }

    #[inline]
    fn adopt(
        &mut self,
        kind: Kind,
        call: &'static str,
        handle: *mut c_void,
    ) -> Result<*mut c_void> {
        if handle.is_null() {
            return Err(no_descriptor(call));
        }
        self.handles.push((kind, handle));
        Ok(handle)
    }

    /// As torch_npu does, it gives the storage one axis, and a view's start as an offset.
    pub(super) fn tensor(&mut self, tensor: &Tensor<'_>) -> Result<*mut c_void> {
        let start = tensor.span.as_ptr();
        let skipped = start.addr() % ALIGNMENT;
        let offset = skipped >> tensor.data_type().size().trailing_zeros();
        let storage = (offset + tensor.span.len()) as i64;
        let data_type = if tensor.is_bool {
            aclDataType::ACL_BOOL
        } else {
            to_acl(tensor.data_type())
        };
        let shape = tensor.shape();
        // SAFETY: the call copies the arrays, which have these lengths. Their numbers are below
        // 2^63, and so read the same as `i64`.
        unsafe {
            create!(
                self,
                Tensor,
                aclCreateTensor(
                    shape.as_ptr().cast(),
                    shape.len() as u64,
                    data_type,
                    tensor.strides().as_ptr().cast(),
                    offset as i64,
                    aclFormat::ACL_FORMAT_ND,
                    &storage,
                    1,
                    start.wrapping_byte_sub(skipped)
                )
            )
        }
    }

    /// Makes a list of the last `len` descriptors, which are tensors.
    pub(super) fn list(&mut self, len: usize) -> Result<*mut c_void> {
        let first = self.handles.len() - len;
        let tensors: SmallVec<[_; 8]> = self.handles[first..].iter().map(|it| it.1).collect();
        let start = tensors.as_ptr().cast();
        // SAFETY: the call copies the array, which holds `len` live tensors.
        let list = unsafe { create!(self, TensorList, aclCreateTensorList(start, len as u64)) }?;
        // The list destroys its tensors.
        self.handles.drain(first..first + len);
        Ok(list)
    }

    /// The value is in the low bytes of `bits`.
    pub(super) fn scalar(&mut self, data_type: aclDataType, bits: u64) -> Result<*mut c_void> {
        let mut value = bits.to_le();
        let value = (&raw mut value).cast();
        // SAFETY: the call copies the value, and no type that we pass is longer than it.
        unsafe { create!(self, Scalar, aclCreateScalar(value, data_type)) }
    }

    pub(super) fn ints(&mut self, values: &[i64]) -> Result<*mut c_void> {
        let len = values.len() as u64;
        // SAFETY: the call copies the `len` values.
        unsafe { create!(self, IntArray, aclCreateIntArray(values.as_ptr(), len)) }
    }

    pub(super) fn floats(&mut self, values: &[f32]) -> Result<*mut c_void> {
        let len = values.len() as u64;
        // SAFETY: the call copies the `len` values.
        unsafe { create!(self, FloatArray, aclCreateFloatArray(values.as_ptr(), len)) }
    }

    pub(super) fn bools(&mut self, values: &[bool]) -> Result<*mut c_void> {
        let len = values.len() as u64;
        // SAFETY: the call copies the `len` values.
        unsafe { create!(self, BoolArray, aclCreateBoolArray(values.as_ptr(), len)) }
    }

    pub(super) fn text(&mut self, text: &str) -> Result<*const c_char> {
        let has_nul = |_| Error::invalid(format!("{text:?} must not hold a NUL"));
        self.texts.push(CString::new(text).map_err(has_nul)?);
        Ok(self.texts[self.texts.len() - 1].as_ptr())
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        let api = self.api;
        for &(kind, handle) in &self.handles {
            // SAFETY: the handle is a live descriptor of this kind, and no executor points to it.
            let destroyed = unsafe {
                match kind {
                    Kind::Tensor => call!(api, aclDestroyTensor(handle.cast())),
                    Kind::TensorList => call!(api, aclDestroyTensorList(handle.cast())),
                    Kind::Scalar => call!(api, aclDestroyScalar(handle.cast())),
                    Kind::IntArray => call!(api, aclDestroyIntArray(handle.cast())),
                    Kind::FloatArray => call!(api, aclDestroyFloatArray(handle.cast())),
                    Kind::BoolArray => call!(api, aclDestroyBoolArray(handle.cast())),
                }
            };
            log_failure("destroying an operator's descriptor", destroyed);
        }
    }
}
