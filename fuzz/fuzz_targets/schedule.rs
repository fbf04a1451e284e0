//! Dumps and JSON schedules: whatever reads can be checked and drawn, and reads back as it prints.
#![no_main]

use hccl_check::{Collective, CollectiveOp, DataType, DumpFormat, Options, Report, Schedule};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut options = Options::default();
    options.timeline = true;
    for mut schedule in Schedule::read(input).unwrap_or_default() {
        let stored = Schedule::read(schedule.to_json().as_bytes()).unwrap();
        assert_eq!(stored[0], schedule);
        let _ = schedule
            .bilateral()
            .map(|view| view.to_dump(DumpFormat::Classic));
        schedule.collective.get_or_insert(Collective::new(
            CollectiveOp::AllReduce,
            4,
            DataType::F32,
        ));
        if let Ok(report) = schedule.check(&options) {
            assert!(!report.to_string().contains('\u{1b}'));
            assert_eq!(Report::to_html(&[report]).matches("</script>").count(), 2);
        }
    }
});
