//! A HIXL peer's description of its device: both ends make the same rank table of it, or neither does.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| hccl::internal::hixl_parsers::description(text));
