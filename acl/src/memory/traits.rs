//! What calls take as their inputs and outputs.

use crate::{Dyn, ElementOrDyn, View, ViewMut};

pub trait Sealed {
    #[doc(hidden)]
    fn span(&self) -> super::Span<'_>;
}

/// A buffer or view of any element type, which a call may read. It is sealed and object-safe.
pub trait AnyView: Sealed {
    /// A view whose element type is known at run time.
    fn as_dyn(&self) -> View<'_, Dyn> {
        View::of(self.span())
    }
}

/// A buffer or view of any element type, which a call may write. It is sealed and object-safe.
pub trait AnyViewMut: AnyView {
    /// A writable view whose element type is known at run time.
    fn as_dyn_mut(&mut self) -> ViewMut<'_, Dyn> {
        ViewMut::of(self.span())
    }
}

/// A buffer or view of `T`, which a call may read.
pub trait AsView<T: ElementOrDyn>: AnyView + Holds<T> {
    /// A view of all of it.
    fn as_view(&self) -> View<'_, T> {
        View::of(self.span())
    }
}

/// A buffer or view of `T`, which a call may write.
pub trait AsViewMut<T: ElementOrDyn>: AsView<T> + AnyViewMut {
    /// A writable view of all of it.
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::of(self.span())
    }
}

pub trait Holds<T> {}

/// What every buffer and view has. It keeps its elements in a field `span`, and `T` in `_type`.
macro_rules! readable {
    ($name:ident $(<$lt:lifetime>)?, $span:ty) => {
        impl<$($lt,)? T: $crate::ElementOrDyn> $name<$($lt,)? T> {
            /// The caller has made sure that `span` holds `T`, and may be used in this type's ways.
            #[inline]
            pub(crate) fn of(span: $span) -> Self {
                Self { span, _type: ::std::marker::PhantomData }
            }

            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.span.len()
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.span.is_empty()
            }

            /// The number of bytes.
            pub fn byte_len(&self) -> usize {
                self.span.byte_len()
            }

            /// The type of the elements.
            pub fn data_type(&self) -> $crate::DataType {
                self.span.data_type()
            }

            /// The device that the memory is on or, for host memory, that allocated it.
            pub fn device(&self) -> $crate::Device {
                self.span.device()
            }

            /// The address of the first element, for a kernel of your own.
            ///
            /// Launch it within [`Stream::enqueue`](crate::Stream::enqueue), which keeps the memory
            /// until the kernel has run, and orders it behind a pooled buffer's earlier owners.
            pub fn as_raw(&self) -> *mut ::std::ffi::c_void {
                self.span.as_ptr()
            }
        }

        impl<$($lt,)? T: $crate::ElementOrDyn> $crate::memory::Sealed for $name<$($lt,)? T> {
            #[inline]
            fn span(&self) -> $crate::memory::Span<'_> {
                self.span.borrowed()
            }
        }
        impl<$($lt,)? T: $crate::ElementOrDyn> $crate::memory::Holds<T> for $name<$($lt,)? T> {}
        impl<$($lt,)? T: $crate::ElementOrDyn> $crate::AnyView for $name<$($lt,)? T> {}
        impl<$($lt,)? T: $crate::ElementOrDyn> $crate::AsView<T> for $name<$($lt,)? T> {}

        impl<$($lt,)? T: $crate::ElementOrDyn> ::std::fmt::Debug for $name<$($lt,)? T> {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.span).finish()
            }
        }
    };
}

/// Lending views, with writable ones from `&mut self` or, for a shared buffer, from `&self`.
macro_rules! writable {
    ($name:ident $(<$lt:lifetime>)?, &$($exclusive:ident)?) => {
        impl<$($lt,)? T: $crate::ElementOrDyn> $name<$($lt,)? T> {
            /// A view of all elements.
            pub fn view(&self) -> $crate::View<'_, T> {
                $crate::View::of(self.span.borrowed())
            }

            /// A view of some elements. Fails if `range` is out of bounds.
            pub fn slice(
                &self,
                range: impl ::std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::View<'_, T>> {
                self.view().slice(range)
            }

            /// A writable view of all elements.
            pub fn view_mut(&$($exclusive)? self) -> $crate::ViewMut<'_, T> {
                $crate::ViewMut::of(self.span.borrowed())
            }

            /// A writable view of some elements. Fails if `range` is out of bounds.
            pub fn slice_mut(
                &$($exclusive)? self,
                range: impl ::std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::ViewMut<'_, T>> {
                self.view_mut().into_slice(range)
            }

            /// Writable views of the elements before `mid`, and of the rest.
            pub fn split_at_mut(
                &$($exclusive)? self,
                mid: usize,
            ) -> $crate::Result<($crate::ViewMut<'_, T>, $crate::ViewMut<'_, T>)> {
                self.view_mut().into_split_at(mid)
            }
        }

        impl<$($lt,)? T: $crate::ElementOrDyn> $crate::AnyViewMut for $name<$($lt,)? T> {}
        impl<$($lt,)? T: $crate::ElementOrDyn> $crate::AsViewMut<T> for $name<$($lt,)? T> {}
    };
}

/// Changing the element type.
macro_rules! castable {
    ($name:ident $(<$lt:lifetime>)?) => {
        impl<$($lt,)? T: $crate::ElementOrDyn> $name<$($lt,)? T> {
            /// The same elements, with their type known only at run time.
            pub fn into_dyn(self) -> $name<$($lt,)? $crate::Dyn> {
                $name::of(self.span)
            }

            /// The same elements, with their type known at compile time. Fails if it is not `U`.
            pub fn into_typed<U: $crate::Element>(self) -> $crate::Result<$name<$($lt,)? U>> {
                self.span.require_type(U::DATA_TYPE).map($name::of)
            }

            /// The same bytes, read as `U`. Fails if their start or length does not suit it.
            pub fn cast<U: $crate::Element>(self) -> $crate::Result<$name<$($lt,)? U>> {
                self.span.cast(U::DATA_TYPE).map($name::of)
            }

            /// Like [`cast`](Self::cast), to a type that is chosen at run time.
            pub fn cast_dyn(
                self,
                data_type: $crate::DataType,
            ) -> $crate::Result<$name<$($lt,)? $crate::Dyn>> {
                self.span.cast(data_type).map($name::of)
            }
        }
    };
}

/// What the buffers that several owners can write have in common.
macro_rules! shared {
    ($name:ident) => {
        impl<T: $crate::ElementOrDyn> $name<T> {
            /// Another owner of some of the elements. Fails if `range` is out of bounds.
            pub fn share(
                &self,
                range: impl ::std::ops::RangeBounds<usize>,
            ) -> $crate::Result<Self> {
                Ok(Self::of(self.span.borrowed().slice(range)?.owned()))
            }
        }

        impl<T: $crate::ElementOrDyn> Clone for $name<T> {
            /// Another owner of the same memory.
            fn clone(&self) -> Self {
                Self::of(self.span.clone())
            }
        }
    };
}
