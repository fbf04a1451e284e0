//! The messages of HIXL and Mooncake: one byte of type, and JSON. With no length to keep right, more
//! of the mutations reach the JSON.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((&kind, body)) = bytes.split_first() {
        hccl::internal::hixl_parsers::message(kind.into(), body);
    }
});
