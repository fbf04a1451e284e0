//! What can be sent, and what a receiver learns of it in advance.

use std::{any::Any, fmt, sync::Arc};

use acl::{DataType, Element, ElementOrDyn, SharedBuffer, internal::prelude::*};

use super::transport::{Id, Route, Tag};
use crate::{Error, Result};

/// A buffer that a request can own and send.
///
/// These are `Vec<T>`, `Box<[T]>`, `Arc<[T]>` (for many peers at once), `String` (as `u8`),
/// [`Block`](super::Block) and [`SharedBuffer`]. The trait is sealed.
///
/// A `SharedBuffer` must lie in a [device pool](super::Config::with_device_pools). Messages are on
/// no stream: wait for the work that uses it before you send it or receive into it, and queue no
/// more until the request is over.
pub trait Payload: Memory {}

/// A [`Payload`] that can also be received into: any but `Arc<[T]>` and `String`.
pub trait PayloadMut: Payload {}

pub(super) use sealed::Memory;
mod sealed {
    use super::*;

    pub trait Memory: Any + Send {
        fn data_type(&self) -> DataType;

        /// Empty for device memory.
        fn bytes(&self) -> &[u8] {
            &[]
        }

        /// Empty unless it is host memory that can be received into.
        fn bytes_mut(&mut self) -> &mut [u8] {
            &mut []
        }

        /// The bytes of device memory.
        fn on_device(&self) -> Option<SharedBuffer<u8>> {
            None
        }
    }
}

/// A type-erased buffer. The request's handle knows its type, and restores it with [`downcast`].
pub(super) type AnyBuffer = Box<dyn Memory>;

pub(super) fn downcast<B: Payload>(buffer: AnyBuffer) -> B {
    *(buffer as Box<dyn Any>)
        .downcast()
        .expect("a request hands back the buffer that it was given")
}

macro_rules! host_payload {
    ($($buffer:ty $(: $mutable:ident)?),*) => {$(
        impl<T: Element> Payload for $buffer {}
        $(impl<T: Element> $mutable for $buffer {})?
        impl<T: Element> Memory for $buffer {
            fn data_type(&self) -> DataType {
                T::DATA_TYPE
            }

            fn bytes(&self) -> &[u8] {
                bytemuck::cast_slice(self)
            }

            $(fn bytes_mut(&mut self) -> &mut [u8] where Self: $mutable {
                bytemuck::cast_slice_mut(self)
            })?
        }
    )*};
}
host_payload!(Vec<T>: PayloadMut, Box<[T]>: PayloadMut, super::Block<T>: PayloadMut, Arc<[T]>);

impl Payload for String {}
impl Memory for String {
    fn data_type(&self) -> DataType {
        u8::DATA_TYPE
    }

    fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl<T: ElementOrDyn> Payload for SharedBuffer<T> {}
impl<T: ElementOrDyn> PayloadMut for SharedBuffer<T> {}
impl<T: ElementOrDyn> Memory for SharedBuffer<T> {
    fn data_type(&self) -> DataType {
        Self::data_type(self)
    }

    fn on_device(&self) -> Option<SharedBuffer<u8>> {
        Some(self.clone().cast().expect("any elements are bytes"))
    }
}

/// The size, element type and kind of memory of a message.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub(super) id: Id,
    data_type: DataType,
    byte_len: usize,
    is_on_device: bool,
}

impl Envelope {
    pub(super) fn of(buffer: &dyn Memory, id: Id) -> Self {
        let on_device = buffer.on_device();
        Self {
            id,
            data_type: buffer.data_type(),
            is_on_device: on_device.is_some(),
            byte_len: on_device.map_or(buffer.bytes().len(), |bytes| bytes.len()),
        }
    }

    /// The number of elements.
    #[doc(alias = "HcclGetCount")]
    pub fn len(&self) -> usize {
        self.byte_len / self.data_type.size()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.byte_len == 0
    }

    /// The number of bytes.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// Whether it was sent from device memory, and so must be received into device memory.
    pub fn is_on_device(&self) -> bool {
        self.is_on_device
    }

    /// Whether this message can be received into `buffer`.
    pub(super) fn check_fits(&self, buffer: &Self, route: Route) -> Result<()> {
        if self.is_on_device == buffer.is_on_device
            && self.data_type == buffer.data_type
            && self.byte_len <= buffer.byte_len
        {
            Ok(())
        } else {
            Err(self.mismatch(route, format_args!("the buffer holds {buffer:?}")))
        }
    }

    pub(super) fn mismatch(&self, Route { peer, tag }: Route, found: fmt::Arguments<'_>) -> Error {
        Error::invalid(format!(
            "the message from rank {peer} on {tag} is {self:?}, but {found}; \
             it can still be received"
        ))
    }

    /// For a trace: what the sender did before sending precedes what the receiver does next.
    pub(super) fn sent(&self) -> TraceToken {
        TraceToken("sent", self.id)
    }

    /// For a trace: the receiver is done with the sender's buffer.
    pub(super) fn taken(&self) -> TraceToken {
        TraceToken("taken", self.id)
    }
}

impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = if self.is_on_device { "device" } else { "host" };
        write!(f, "{} x {} in {memory} memory", self.len(), self.data_type)
    }
}

pub(super) struct TraceToken(&'static str, Id);

impl fmt::Display for TraceToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "message-{:x}-{}", self.1, self.0)
    }
}

/// An envelope and its tag, as both transports send them. Ascend hosts are all little-endian.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct WireEnvelope {
    tag: u64,
    id: u64,
    byte_len: u32,
    data_type: u16,
    is_on_device: u16,
}

impl WireEnvelope {
    pub(super) fn new(tag: Tag, envelope: Envelope) -> Self {
        Self {
            tag: tag.0,
            id: envelope.id,
            byte_len: envelope.byte_len as u32,
            data_type: envelope.data_type.to_c().0 as u16,
            is_on_device: envelope.is_on_device.into(),
        }
    }

    /// The error says what the peer did wrong.
    pub(super) fn decode(self, max_message: usize) -> Result<(Tag, Envelope), String> {
        let byte_len = self.byte_len as usize;
        if byte_len > max_message {
            return Err(format!(
                "announced a message of {byte_len} bytes, above the limit of {max_message}"
            ));
        }
        let data_type = DataType::ALL
            .iter()
            .copied()
            .find(|data_type| data_type.to_c().0 == u32::from(self.data_type))
            .filter(|data_type| byte_len.is_multiple_of(data_type.size()))
            .ok_or_else(|| format!("announced {byte_len} bytes of type {}", self.data_type))?;
        let envelope = Envelope {
            id: self.id,
            data_type,
            byte_len,
            is_on_device: self.is_on_device != 0,
        };
        Ok((Tag(self.tag), envelope))
    }
}
