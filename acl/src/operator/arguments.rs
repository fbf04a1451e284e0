//! One call's arguments, as a stand-in sees them.

use super::Tensor;
use crate::{DataType, Error, Result, internal::prelude::*};

/// The arguments of a [stand-in](crate::testing::stand_in), by the names in its declaration.
///
/// Each accessor fails with `InvalidInput` if the argument is `None`, or of another sort.
#[derive(Debug, Default)]
pub struct Arguments(pub(super) Vec<(&'static str, Value)>);

#[derive(Debug)]
pub(super) enum Value {
    Tensors(Vec<TensorArgument>),
    Int(i64),
    Float(f64),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Text(String),
    DataType(DataType),
}

/// A tensor among a stand-in's [`Arguments`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TensorArgument {
    /// Its index for [`KernelMemory`](crate::testing::KernelMemory). That operand reaches from the
    /// tensor's first element to its last.
    pub operand: usize,
    /// The type of its elements. That of a tensor of truth values is `u8`.
    pub data_type: DataType,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The step along each axis, in elements.
    pub strides: Vec<usize>,
}

impl TensorArgument {
    pub(super) fn new(operand: usize, tensor: &Tensor<'_>) -> Self {
        Self {
            operand,
            data_type: tensor.data_type(),
            shape: tensor.shape().to_vec(),
            strides: tensor.strides().to_vec(),
        }
    }
}

/// An accessor for one sort of value.
macro_rules! accessors {
    ($($(#[$doc:meta])* $name:ident -> $type:ty: $pattern:pat => $value:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self, name: &str) -> Result<$type> {
            match self.find(name) {
                Some($pattern) => Ok($value),
                _ => Err(self.lacks(stringify!($name), name)),
            }
        }
    )*};
}

impl Arguments {
    fn find(&self, name: &str) -> Option<&Value> {
        let (_, value) = self.0.iter().find(|(known, _)| *known == name)?;
        Some(value)
    }

    fn lacks(&self, sort: &str, name: &str) -> Error {
        let names: Vec<_> = self.0.iter().map(|(name, _)| name).collect();
        Error::invalid(format!(
            "no argument {name:?} gives `{sort}`; the call has {names:?}"
        ))
    }

    /// Whether the argument was given, and is not `None`.
    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// A tensor, or a list of just one.
    pub fn tensor(&self, name: &str) -> Result<&TensorArgument> {
        match self.tensors(name) {
            Ok([tensor]) => Ok(tensor),
            _ => Err(self.lacks("tensor", name)),
        }
    }

    accessors! {
        /// A list of tensors.
        tensors -> &[TensorArgument]: Value::Tensors(tensors) => tensors;
        /// An integer or a truth value, plain or as a scalar.
        int -> i64: Value::Int(value) => *value;
        /// A float, plain or as a scalar.
        float -> f64: Value::Float(value) => *value;
        /// An array of integers or truth values.
        ints -> &[i64]: Value::Ints(values) => values;
        /// An array of floats.
        floats -> &[f32]: Value::Floats(values) => values;
        /// A string.
        text -> &str: Value::Text(text) => text;
        /// An element type.
        data_type -> DataType: Value::DataType(data_type) => *data_type;
    }
}
