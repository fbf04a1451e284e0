//! Our rules against the mock's parsers, which were written separately from HCCL's source.

mod tables;

use acl::Chip;
use proptest::{
    prelude::*,
    sample::Index,
    test_runner::{RngSeed, TestRunner},
};
use serde_json::{Value, json};

use super::{Format, RankTable, target::Target};
use tables::Change;

const CHIPS: [(&str, Chip, &str); 4] = [
    ("A2", Chip::A2, "Ascend910B3"),
    ("A3", Chip::A3, "Ascend910_9391"),
    ("310P", Chip::Ascend310P, "Ascend310P3"),
    ("950", Chip::Ascend950, "Ascend950"),
];

/// A line of `rules.txt`.
struct Rule {
    line: &'static str,
    table: &'static str,
    target: Target,
    edits: Vec<(Vec<String>, Change)>,
    verdict: &'static str,
    field: &'static str,
}

fn rules() -> Vec<Rule> {
    let parse = |line: &'static str| {
        let columns = Vec::from_iter(line.split('|').map(str::trim));
        let words = Vec::from_iter(columns[0].split(' '));
        let (verdict, field) = columns[2].split_once(' ').unwrap_or((columns[2], ""));
        Rule {
            line,
            table: words[0],
            target: Target {
                chip: Some(CHIPS.iter().find(|chip| chip.0 == words[1]).unwrap().1),
                forces_roce: words.contains(&"roce"),
                retries: words.contains(&"retry"),
            },
            edits: columns[1]
                .split_whitespace()
                .map(tables::parse_edit)
                .collect(),
            verdict,
            field,
        }
    };
    let lines = include_str!("rules.txt").lines();
    lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(parse)
        .collect()
}

/// Each rank's card, as the mock reads `text`.
fn read_by_mock(text: &str, target: Target) -> Result<Vec<u32>, String> {
    let (.., soc) = CHIPS
        .iter()
        .find(|chip| Some(chip.1) == target.chip)
        .unwrap();
    hccl_mock::internal::read_rank_table(text, soc, target.forces_roce, target.retries)
}

/// Each rank's card, as we read `text`. It panics if the mock disagrees about our copies.
fn read_by_us(text: &str, target: Target) -> Result<Vec<u32>, String> {
    let table = text
        .parse::<RankTable>()
        .map_err(|error| error.to_string())?;
    let copy = table.text_for(target).map_err(|error| error.to_string())?;
    let cards = Vec::from_iter(table.ranks().iter().map(|entry| entry.physical_id().0));
    assert_eq!(
        read_by_mock(&copy, target).as_ref(),
        Ok(&cards),
        "{target:?}: {text}"
    );
    let printed = table.to_json();
    assert_eq!(
        printed.parse::<RankTable>().as_ref().ok(),
        Some(&table),
        "{text}"
    );
    if table.format() == Format::GroupList {
        // The 310P alone takes any number of devices on a bare server.
        let target = Target {
            chip: Some(Chip::Ascend310P),
            ..target
        };
        match read_by_mock(&printed, target) {
            Err(reason) => assert!(
                reason.contains("same number of devices"),
                "{reason}: {text}"
            ),
            Ok(found) => assert_eq!(found, cards, "{text}"),
        }
    }
    Ok(cards)
}

#[test]
fn every_rule_holds_on_both_sides() {
    let mut failures = Vec::new();
    for rule in rules() {
        let mut table = tables::named(rule.table);
        for (path, change) in &rule.edits {
            assert!(tables::apply(&mut table, path, change), "{}", rule.line);
        }
        let text = table.to_string();
        let mock = read_by_mock(&text, rule.target);
        let ours = read_by_us(&text, rule.target);
        let holds = match (rule.verdict, &mock, &ours) {
            ("takes", Ok(mock), Ok(ours)) => mock == ours,
            ("refuses", Err(mock), Err(ours)) => {
                mock.contains(rule.field) && ours.contains(rule.field)
            }
            ("mended", Err(reason), Ok(_)) | ("stricter", Ok(_), Err(reason)) => {
                reason.contains(rule.field)
            }
            _ => false,
        };
        if !holds {
            failures.push(format!("{}\n  mock: {mock:?}\n  ours: {ours:?}", rule.line));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_text_above_40_mib_is_refused_on_both_sides() {
    let target = rules()[0].target;
    let mut table = tables::named("one");
    table["note"] = "x".repeat(40 << 20).into();
    let text = table.to_string();
    assert!(read_by_mock(&text, target).unwrap_err().contains("40 MiB"));
    assert!(read_by_us(&text, target).unwrap_err().contains("40 MiB"));
}

/// The paths of everything within `value`.
fn paths(value: &Value) -> Vec<Vec<String>> {
    let children: Vec<(String, _)> = match value {
        Value::Object(fields) => fields.iter().map(|(key, it)| (key.clone(), it)).collect(),
        Value::Array(items) => items
            .iter()
            .zip(0..)
            .map(|(it, at)| (format!("{at}"), it))
            .collect(),
        _ => Vec::new(),
    };
    let mut all = Vec::new();
    for (step, child) in children {
        for rest in paths(child).into_iter().chain([Vec::new()]) {
            all.push([vec![step.clone()], rest].concat());
        }
    }
    all
}

/// Each case combines the edits of up to two rules with up to two changes at random paths.
#[test]
fn whatever_we_accept_the_mock_accepts_in_our_copy() {
    const CASES: u32 = 6000;
    let rules = rules();
    let mut changes = Vec::from_iter(
        rules
            .iter()
            .flat_map(|rule| &rule.edits)
            .map(|it| it.1.clone()),
    );
    let odd = [
        json!(null),
        json!(""),
        json!(" "),
        json!(true),
        json!(1.0),
        json!(" 1 "),
    ];
    changes.extend(odd.iter().cycle().take(120).cloned().map(Change::Set));
    let accepted = std::cell::Cell::new(0);
    let few = |most| prop::collection::vec(any::<(Index, Index)>(), 0..=most);
    let strategy = (any::<(Index, Index, bool, bool)>(), few(2), few(2));
    let config = ProptestConfig {
        cases: CASES,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |(start, from_rules, at_random)| {
        let (name, chip, forces_roce, retries) = start;
        let name = *name.get(&tables::NAMES);
        let related = Vec::from_iter(rules.iter().filter(|rule| rule.table == name));
        let chip = chip.get(&related).target.chip;
        let mut table = tables::named(name);
        for (rule, _) in from_rules {
            for (path, change) in &rule.get(&related).edits {
                tables::apply(&mut table, path, change);
            }
        }
        for (path, change) in at_random {
            let paths = paths(&table);
            tables::apply(
                &mut table,
                &paths[path.index(paths.len())],
                change.get(&changes),
            );
        }
        let target = Target {
            chip,
            forces_roce,
            retries,
        };
        let text = table.to_string();
        if let Ok(cards) = read_by_us(&text, target) {
            accepted.set(accepted.get() + 1);
            // Normalising must not move a rank of a table that HCCL takes as it is.
            if let Ok(original) = read_by_mock(&text, target) {
                prop_assert_eq!(original, cards, "{}", text);
            }
        }
        Ok(())
    });
    outcome.unwrap();
    let accepted = accepted.get();
    assert!(
        (CASES / 10..CASES * 9 / 10).contains(&accepted),
        "{accepted} were accepted"
    );
}
