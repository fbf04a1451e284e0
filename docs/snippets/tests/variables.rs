//! The page of variables lists exactly the `HCCL_RS_*` and `HCCL_MOCK_*` that the source uses.

use std::{collections::BTreeSet, fs, path::Path};

const PAGE: &str = include_str!("../../variables.md");
const SOURCE_FOLDERS: [&str; 8] = [
    "acl/src",
    "cann-sys/src",
    "check/src",
    "hccl/src",
    "lccl/src",
    "mock/cdylib/src",
    "mock/src",
    "src",
];

fn variables_in_text(text: &str) -> BTreeSet<String> {
    let is_ours = |word: &&str| word.starts_with("HCCL_RS_") || word.starts_with("HCCL_MOCK_");
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(is_ours)
        // A bare prefix, as in `HCCL_RS_*`, is no variable.
        .filter(|word| !word.ends_with('_'))
        .map(String::from)
        .collect()
}

fn variables_in_folder(folder: &Path) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(variables_in_folder(&path));
        } else if path.extension() == Some("rs".as_ref()) {
            found.extend(variables_in_text(&fs::read_to_string(path).unwrap()));
        }
    }
    found
}

#[test]
fn the_page_lists_exactly_the_variables_of_the_source() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let used: BTreeSet<_> = SOURCE_FOLDERS
        .iter()
        .flat_map(|folder| variables_in_folder(&root.join(folder)))
        .collect();
    assert!(used.contains("HCCL_RS_BACKEND"), "no source was read");

    let listed = variables_in_text(PAGE);
    let missing = Vec::from_iter(used.difference(&listed));
    assert!(missing.is_empty(), "add {missing:?} to docs/variables.md");
    let stale = Vec::from_iter(listed.difference(&used));
    assert!(stale.is_empty(), "remove {stale:?} from docs/variables.md");
}
