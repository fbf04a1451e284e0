//! The frames of HIXL and Mooncake, and the messages in them.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| hccl::internal::hixl_parsers::frame(bytes));
