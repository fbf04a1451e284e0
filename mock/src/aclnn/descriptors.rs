//! Tensors, scalars, arrays and lists, as handles.

use std::{ffi::c_void, ptr, slice, sync::Arc};

use cann_sys::*;

use super::{
    element::{Scalar, Type},
    invalid,
    tensor::{Tensor, packed_strides},
};
use crate::{
    entry::{Bind, enter},
    error::{Fail, Result},
    handle::Handles,
};

static DESCRIPTORS: Handles<Descriptor> = Handles::new(40);
/// What the manual requires of a tensor's address.
const ALIGNMENT: usize = 32;
/// The formats that only name the axes, and leave the elements where the strides say.
const PLAIN_FORMATS: [aclFormat; 6] = [
    aclFormat::ACL_FORMAT_ND,
    aclFormat::ACL_FORMAT_NCL,
    aclFormat::ACL_FORMAT_NCHW,
    aclFormat::ACL_FORMAT_NHWC,
    aclFormat::ACL_FORMAT_NCDHW,
    aclFormat::ACL_FORMAT_NDHWC,
];

enum Descriptor {
    /// The vendor makes a tensor of any numbers, so a fault shows only when it is used.
    Tensor(Result<Tensor>),
    Scalar(Scalar),
    /// The handles of its tensors.
    List(Vec<usize>),
    Integers(Vec<i64>),
    /// Of floats or of booleans. None of the mock's operators takes one, so its values are not kept.
    OtherArray,
}

pub(super) fn install(api: &mut Api) {
    api.aclCreateTensor = Some(create_tensor);
    api.aclCreateTensorList = Some(create_list);
    api.aclCreateScalar = Some(create_scalar);
    api.aclCreateIntArray = Some(create_int_array);
    api.aclCreateFloatArray = Some(create_float_array);
    api.aclCreateBoolArray = Some(create_bool_array);
    api.aclDestroyTensor(|it: *const aclTensor| destroy(it.addr()));
    api.aclDestroyTensorList(|it: *const aclTensorList| destroy(it.addr()));
    api.aclDestroyScalar(|it: *const aclScalar| destroy(it.addr()));
    api.aclDestroyIntArray(|it: *const aclIntArray| destroy(it.addr()));
    api.aclDestroyFloatArray(|it: *const aclFloatArray| destroy(it.addr()));
    api.aclDestroyBoolArray(|it: *const aclBoolArray| destroy(it.addr()));
}

pub(super) fn count() -> usize {
    DESCRIPTORS.filter(|_| true).len()
}

fn null(name: &str) -> Fail {
    Fail::new(ACLNN_ERR_PARAM_NULLPTR, format!("{name} is null"))
}

fn get(name: &str, handle: usize) -> Result<Arc<Descriptor>> {
    match DESCRIPTORS.get(ptr::without_provenance_mut(handle)) {
        Some(descriptor) => Ok(descriptor),
        None if handle == 0 => Err(null(name)),
        None => Err(invalid(format!(
            "{name} is no descriptor, or it was destroyed"
        ))),
    }
}

pub(super) fn tensor(name: &str, handle: *const aclTensor) -> Result<Tensor> {
    let handle = handle.addr();
    match &*get(name, handle)? {
        Descriptor::Tensor(Ok(tensor)) => Ok(Tensor {
            handle,
            ..tensor.clone()
        }),
        Descriptor::Tensor(Err(fault)) => Err(fault.clone().about(name)),
        _ => Err(invalid(format!("{name} is no tensor"))),
    }
}

pub(super) fn scalar(name: &str, handle: *const aclScalar) -> Result<Scalar> {
    match *get(name, handle.addr())? {
        Descriptor::Scalar(scalar) => Ok(scalar),
        _ => Err(invalid(format!("{name} is no scalar"))),
    }
}

pub(super) fn integers(name: &str, handle: *const aclIntArray) -> Result<Vec<i64>> {
    match &*get(name, handle.addr())? {
        Descriptor::Integers(values) => Ok(values.clone()),
        _ => Err(invalid(format!("{name} is no array of integers"))),
    }
}

pub(super) fn tensors(name: &str, handle: *const aclTensorList) -> Result<Vec<Tensor>> {
    let Descriptor::List(handles) = &*get(name, handle.addr())? else {
        return Err(invalid(format!("{name} is no list of tensors")));
    };
    let item = |(index, &it)| tensor(&format!("{name}[{index}]"), ptr::without_provenance(it));
    handles.iter().enumerate().map(item).collect()
}

/// An executor points to its tensors until it is launched.
pub(super) fn require_alive(tensor: &Tensor) -> Result {
    get("a tensor of the executor", tensor.handle).map(drop)
}

fn destroy(handle: usize) -> Result {
    if handle == 0 {
        return Ok(());
    }
    let descriptor = get("the argument", handle)?;
    DESCRIPTORS.remove(ptr::without_provenance_mut(handle));
    match &*descriptor {
        Descriptor::List(tensors) => tensors.iter().try_for_each(|&tensor| destroy(tensor)),
        _ => Ok(()),
    }
}

/// Gives null if `make` or an injected fault fails.
fn create(call: &'static str, make: &dyn Fn() -> Result<Descriptor>) -> *mut c_void {
    let mut handle = ptr::null_mut();
    enter::<()>(Library::Nnopbase, call, || {
        let inserted = DESCRIPTORS.insert(Arc::new(make()?));
        handle = inserted.ok_or_else(|| Fail::new(ACLNN_ERR_INNER, "too many descriptors"))?;
        Ok(())
    });
    handle
}

/// # Safety
/// Unless it is null, `start` must point to `len` values that outlive the result.
unsafe fn array<'a, T>(name: &str, start: *const T, len: u64) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() => Err(null(name)),
        // SAFETY: the caller vouches for the values.
        _ => Ok(unsafe { slice::from_raw_parts(start, len as usize) }),
    }
}

fn lengths(numbers: &[i64]) -> Result<Vec<usize>> {
    let negative = |_| invalid(format!("{numbers:?} holds a negative number"));
    let length = |&number| usize::try_from(number).map_err(negative);
    numbers.iter().map(length).collect()
}

/// The number of elements. It fails if that overflows with the empty axes left out.
fn product(shape: &[usize]) -> Result<usize> {
    let multiply = |all: usize, &len: &usize| all.checked_mul(len.max(1));
    let most = shape.iter().try_fold(size_of::<u64>(), multiply);
    most.ok_or_else(|| invalid(format!("{shape:?} is too large")))?;
    Ok(shape.iter().product())
}

/// The arguments of `aclCreateTensor`.
struct Description<'a> {
    shape: &'a [i64],
    data_type: aclDataType,
    strides: Option<&'a [i64]>,
    offset: i64,
    format: aclFormat,
    storage: &'a [i64],
    base: usize,
}

impl Description<'_> {
    fn check(&self) -> Result<Tensor> {
        let data_type = Type::from_c(self.data_type)?;
        let shape = lengths(self.shape)?;
        product(&shape)?;
        let row_major = || Ok(packed_strides(&shape));
        let strides = self.strides.map_or_else(row_major, lengths)?;
        let offset = lengths(&[self.offset])?[0];
        if !PLAIN_FORMATS.contains(&self.format) {
            return Err(invalid(
                "the mock has only the formats ND, NCL, NCHW, NHWC, NCDHW and NDHWC",
            ));
        }
        if !self.base.is_multiple_of(ALIGNMENT) {
            let message = format!("its address is no multiple of {ALIGNMENT}; pass an offset");
            return Err(invalid(message));
        }
        let tensor = Tensor {
            handle: 0,
            address: self
                .base
                .wrapping_add(offset.wrapping_mul(data_type.size())),
            data_type,
            format: self.format,
            shape,
            strides,
        };
        let stored = product(&lengths(self.storage)?)?;
        match tensor.extent() {
            Some(extent) if extent <= stored.saturating_sub(offset) => Ok(tensor),
            _ => Err(invalid(format!(
                "it reaches past the {stored} elements of its storage"
            ))),
        }
    }
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn create_tensor(
    shape: *const i64,
    rank: u64,
    data_type: aclDataType,
    strides: *const i64,
    offset: i64,
    format: aclFormat,
    storage: *const i64,
    storage_rank: u64,
    base: *mut c_void,
) -> *mut aclTensor {
    let make = || {
        // SAFETY: the call's contract gives each array these lengths.
        let description = unsafe {
            Description {
                shape: array("viewDims", shape, rank)?,
                data_type,
                strides: array("stride", strides, rank).ok(),
                offset,
                format,
                storage: array("storageDims", storage, storage_rank)?,
                base: base.addr(),
            }
        };
        Ok(Descriptor::Tensor(description.check()))
    };
    create("aclCreateTensor", &make).cast()
}

unsafe extern "C" fn create_list(start: *const *const aclTensor, len: u64) -> *mut aclTensorList {
    let make = || {
        // SAFETY: the call's contract gives the array this length.
        let tensors = unsafe { array("value", start, len) }?;
        Ok(Descriptor::List(
            tensors.iter().map(|it| it.addr()).collect(),
        ))
    };
    create("aclCreateTensorList", &make).cast()
}

unsafe extern "C" fn create_scalar(value: *mut c_void, data_type: aclDataType) -> *mut aclScalar {
    let make = || {
        let data_type = Type::from_c(data_type)?;
        // SAFETY: by the call's contract, the value is of this type.
        let bytes = unsafe { array("value", value.cast(), data_type.size() as u64) }?;
        let value = data_type.unpack(bytes).next().expect("it holds an element");
        Ok(Descriptor::Scalar(Scalar { data_type, value }))
    };
    create("aclCreateScalar", &make).cast()
}

unsafe extern "C" fn create_int_array(start: *const i64, len: u64) -> *mut aclIntArray {
    let make = || {
        // SAFETY: the call's contract gives the array this length.
        let values = unsafe { array("value", start, len) }?;
        Ok(Descriptor::Integers(values.into()))
    };
    create("aclCreateIntArray", &make).cast()
}

extern "C" fn create_float_array(_: *const f32, _: u64) -> *mut aclFloatArray {
    create("aclCreateFloatArray", &|| Ok(Descriptor::OtherArray)).cast()
}

extern "C" fn create_bool_array(_: *const bool, _: u64) -> *mut aclBoolArray {
    create("aclCreateBoolArray", &|| Ok(Descriptor::OtherArray)).cast()
}
