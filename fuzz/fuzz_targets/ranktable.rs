//! Rank tables: whatever reads also reads back as it is written.
#![no_main]

use hccl::ranktable::RankTable;

libfuzzer_sys::fuzz_target!(|input: &str| {
    if let Ok(table) = input.parse::<RankTable>() {
        let again: RankTable = table.to_json().parse().unwrap();
        assert_eq!(again.ranks(), table.ranks());
    }
});
