//! Traces: whatever reads can be checked, drawn and exported. A blank line starts another process.
#![no_main]

use hccl_check::{Options, Trace};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut trace = Trace::default();
    let _ = trace.add("whole", input);
    for (number, file) in String::from_utf8_lossy(input).split("\n\n").enumerate() {
        let _ = trace.add(&number.to_string(), file.as_bytes());
    }
    let mut options = Options::default();
    options.timeline = true;
    if let Ok(report) = trace.check(&options) {
        assert!(!report.to_string().contains('\u{1b}'));
        trace.to_chrome().unwrap();
    }
});
