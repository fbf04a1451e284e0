//! Launching aclnn operators. [`operators!`](crate::operators) declares them.

mod arguments;
pub(crate) mod call;
mod descriptors;
mod parameter;
mod tensor;

pub use arguments::{Arguments, TensorArgument};
pub use parameter::{Parameter, Scalar};
pub use tensor::{Tensor, TensorMut};

/// Declares aclnn operators as safe functions, each of which takes a [`Stream`](crate::Stream)
/// first.
///
/// List the parameters of the operator's `GetWorkspaceSize` function, without the last two.
/// [`Parameter`] gives the Rust type for each C type.
///
/// A call finds the operator in CANN's libraries, runs both phases, and takes the workspace from
/// the stream's pool. It does not wait for the work, and the stream keeps the tensors' memory.
///
/// ```
/// use acl::operator::{Tensor, TensorMut};
///
/// acl::operators! {
///     // SAFETY: this is the signature in aclnn_matmul.h, and no tensor holds indices.
///     unsafe extern "aclnn" {
///         fn matmul(a: Tensor, b: Tensor, out: TensorMut, cube_math_type: i8) = "aclnnMatmul";
///     }
/// }
///
/// let stream = acl::Device::new(0)?.new_stream()?;
/// let a = stream.upload(&[1f32, 2.0, 3.0, 4.0])?;
/// let mut product = stream.alloc::<f32>(4)?;
/// let a = Tensor::new(&a, &[2, 2])?;
/// let out = TensorMut::new(&mut product, &[2, 2])?;
/// matmul(&stream, a, a.transpose(0, 1)?, out, 1)?;
/// assert_eq!(stream.download(&product)?, [5.0, 11.0, 11.0, 25.0]);
/// # Ok::<(), acl::Error>(())
/// ```
///
/// # Safety
/// By writing `unsafe`, you promise for each operator that:
/// - its parameters have these types, in this order, and it writes only to each `TensorMut`;
/// - it stays within its tensors, in every call that the program makes. CANN cannot check numbers
///   that are on the device, so **every index in a tensor, such as a block table, a slot mapping or
///   a token id, must be in range when the work runs**, also in each replay of a graph. The same
///   holds for lengths that the operator does not check. Keep such a function private to the code
///   that checks them.
///
/// # Errors
/// A call fails with:
/// - `InvalidInput`, if the operator refuses an argument, a tensor is on another device, or the
///   range of an output overlaps that of another tensor;
/// - `Unsupported` or `Unavailable`, if the install lacks the operator or its libraries;
/// - `OutOfMemory`, if there is no room for the workspace.
///
/// A fault of the running kernel fails the stream.
#[macro_export]
macro_rules! operators {
    (unsafe extern "aclnn" {$(
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident($($parameter:ident: $type:ty),* $(,)?) = $symbol:literal;
    )*}) => {$(
        $(#[$attribute])*
        #[allow(clippy::too_many_arguments)]
        $visibility fn $name(
            stream: &$crate::Stream,
            $($parameter: $type),*
        ) -> $crate::Result<()> {
            static OPERATOR: $crate::internal::Operator =
                $crate::internal::Operator::new(concat!($symbol, "GetWorkspaceSize"), $symbol);
            let mut call = $crate::internal::OperatorCall::new(&OPERATOR)?;
            $(let $parameter = call.add(stringify!($parameter), $parameter)?;)*
            // SAFETY: the declaration vouches for the signature, and for what the operator does.
            unsafe {
                call.launch(stream, &|address, bytes, executor| {
                    let plan = ::core::mem::transmute::<
                        *mut ::core::ffi::c_void,
                        unsafe extern "C" fn(
                            $($crate::operators!(@infer $parameter),)* _, _
                        ) -> i32,
                    >(address);
                    plan($($parameter,)* bytes, executor)
                })
            }
        }
    )*};
    (@infer $parameter:ident) => { _ };
}
