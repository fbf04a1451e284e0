//! A shape and strides over a view.

use std::fmt;

use crate::{AnyView, AnyViewMut, DataType, Error, Result, internal::prelude::*, memory::Span};

/// No operator takes more.
const MOST_AXES: usize = 8;

/// Device memory that an operator reads, with a shape. All its elements lie within its view.
#[derive(Clone, Copy)]
#[doc(alias = "aclTensor")]
pub struct Tensor<'a> {
    /// From its first element to its last.
    pub(super) span: Span<'a>,
    pub(super) is_bool: bool,
    rank: usize,
    shape: [usize; MOST_AXES],
    strides: [usize; MOST_AXES],
}

/// Device memory that an operator writes, and may also read. No two of its elements share a place.
#[derive(Debug)]
pub struct TensorMut<'a>(pub(super) Tensor<'a>);

/// Fails if there are too many axes, or if the lengths do not fit the vendor's numbers.
#[inline]
fn count(shape: &[usize]) -> Result<usize> {
    let multiply = |all: i64, &len: &usize| all.checked_mul(len.max(1).try_into().ok()?);
    if shape.len() > MOST_AXES || shape.iter().try_fold(1, multiply).is_none() {
        return Err(too_large(shape));
    }
    Ok(shape.iter().product())
}

#[cold]
fn too_large(shape: &[usize]) -> Error {
    Error::invalid(format!(
        "the shape {shape:?} is too large; a tensor has at most {MOST_AXES} axes, and fewer than \
         2^63 elements"
    ))
}

#[cold]
fn other_length(shape: &[usize], len: usize, view: usize) -> Error {
    Error::invalid(format!(
        "the shape {shape:?} has {len} elements, and the view has {view}; slice the view"
    ))
}

impl<'a> Tensor<'a> {
    /// All of `view`, in row-major order. An empty `shape` is a single element.
    ///
    /// # Errors
    /// `InvalidInput`, if the shape has another number of elements than the view, or more than 8
    /// axes, or the view is host memory.
    #[inline]
    pub fn new(view: &'a (impl AnyView + ?Sized), shape: &[usize]) -> Result<Self> {
        Self::row_major(view.span(), shape)
    }

    /// Elements of `view`, from its first on. `strides` count elements, and 0 repeats one.
    ///
    /// # Errors
    /// `InvalidInput`, if an element lies outside the view, `shape` and `strides` differ in length
    /// or have more than 8 axes, or the view is host memory.
    pub fn strided(
        view: &'a (impl AnyView + ?Sized),
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Self::over(view.span(), shape, strides)
    }

    #[inline]
    fn row_major(span: Span<'a>, shape: &[usize]) -> Result<Self> {
        let len = count(shape)?;
        if len != span.len() {
            return Err(other_length(shape, len, span.len()));
        }
        span.require_device("a tensor's view")?;
        let mut tensor = Self {
            span,
            is_bool: false,
            rank: shape.len(),
            shape: [0; MOST_AXES],
            strides: [0; MOST_AXES],
        };
        let mut stride = 1;
        for (axis, &len) in shape.iter().enumerate().rev() {
            tensor.shape[axis] = len;
            tensor.strides[axis] = stride;
            stride *= len.max(1);
        }
        Ok(tensor)
    }

    fn over(span: Span<'a>, shape: &[usize], strides: &[usize]) -> Result<Self> {
        span.require_device("a tensor's view")?;
        let rank = shape.len();
        if strides.len() != rank || strides.iter().any(|&it| i64::try_from(it).is_err()) {
            return Err(Error::invalid(format!(
                "the shape {shape:?} needs {rank} strides below 2^63, not {strides:?}"
            )));
        }
        let extend = |end: usize, (len, &stride): (&usize, &usize)| {
            end.saturating_add((len - 1).saturating_mul(stride))
        };
        let extent = match count(shape)? {
            0 => 0,
            _ => shape.iter().zip(strides).fold(1, extend),
        };
        if extent > span.len() {
            return Err(Error::invalid(format!(
                "the shape {shape:?} with the strides {strides:?} reaches over {extent} elements, \
                 and the view has {}",
                span.len()
            )));
        }
        let mut tensor = Self {
            span: span.slice(..extent)?,
            is_bool: false,
            rank,
            shape: [0; MOST_AXES],
            strides: [0; MOST_AXES],
        };
        tensor.shape[..rank].copy_from_slice(shape);
        tensor.strides[..rank].copy_from_slice(strides);
        Ok(tensor)
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// The type of its view's elements.
    pub fn data_type(&self) -> DataType {
        self.span.data_type()
    }

    /// The same memory, with two axes swapped.
    ///
    /// # Errors
    /// `InvalidInput`, if it lacks one of them.
    pub fn transpose(mut self, a: usize, b: usize) -> Result<Self> {
        if a.max(b) >= self.rank {
            let message = format!("the shape {:?} has no axis {}", self.shape(), a.max(b));
            return Err(Error::invalid(message));
        }
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        Ok(self)
    }

    /// The same bytes as truth values, such as an attention mask. Each is 0 or 1.
    ///
    /// # Errors
    /// `InvalidInput`, unless the view holds `u8`.
    pub fn into_bool(mut self) -> Result<Self> {
        self.span.require_type(DataType::U8)?;
        self.is_bool = true;
        Ok(self)
    }
}

impl<'a> TensorMut<'a> {
    /// As [`Tensor::new`].
    ///
    /// # Errors
    /// As there.
    #[inline]
    pub fn new(view: &'a mut (impl AnyViewMut + ?Sized), shape: &[usize]) -> Result<Self> {
        Tensor::new(view, shape).map(Self)
    }

    /// As [`Tensor::strided`].
    ///
    /// # Errors
    /// As there, and if a stride is shorter than what the axes of shorter strides reach over.
    pub fn strided(
        view: &'a mut (impl AnyViewMut + ?Sized),
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let tensor = Tensor::strided(view, shape, strides)?;
        if tensor.span.is_empty() {
            return Ok(Self(tensor));
        }
        let mut axes: [_; MOST_AXES] =
            std::array::from_fn(|i| (tensor.strides[i], tensor.shape[i]));
        axes.sort_unstable();
        let mut extent = 1;
        for (stride, len) in axes.into_iter().filter(|&(_, len)| len > 1) {
            if stride < extent {
                return Err(Error::invalid(format!(
                    "an output of the shape {shape:?} with the strides {strides:?} may overlap \
                     itself; use longer strides"
                )));
            }
            extent += (len - 1) * stride;
        }
        Ok(Self(tensor))
    }

    /// As [`Tensor::transpose`].
    ///
    /// # Errors
    /// As there.
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        self.0.transpose(a, b).map(Self)
    }

    /// As [`Tensor::into_bool`].
    ///
    /// # Errors
    /// As there.
    pub fn into_bool(self) -> Result<Self> {
        self.0.into_bool().map(Self)
    }

    /// The same memory, to be read.
    pub fn as_tensor(&self) -> Tensor<'_> {
        self.0
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tensor")
            .field("shape", &self.shape())
            .field("strides", &self.strides())
            .field("memory", &self.span)
            .finish_non_exhaustive()
    }
}
