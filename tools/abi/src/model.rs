//! An ABI as plain data, and the comparison of two.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// Types are spelled as in Rust, with aliases resolved: `*mut c_void`, `[c_char; 128]`.
#[derive(Default)]
pub struct Abi {
    pub functions: BTreeMap<String, Function>,
    pub structs: BTreeMap<String, Struct>,
    /// Constants by name, and enum values as `Enum::NAME`.
    pub values: BTreeMap<String, i64>,
}

pub struct Function {
    /// Names count: only they tell two arguments of one type apart.
    pub parameters: Vec<(String, String)>,
    pub result: String,
    /// The variant of `cann_sys::Library`, where the source says.
    pub library: Option<&'static str>,
}

#[derive(Default)]
pub struct Struct {
    pub size: u64,
    pub align: u64,
    pub fields: Vec<Field>,
}

#[derive(Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub ty: String,
    pub offset: u64,
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list: Vec<_> = self
            .parameters
            .iter()
            .map(|(name, ty)| format!("{name}: {ty}"))
            .collect();
        write!(f, "({}) -> {}", list.join(", "), self.result)
    }
}

/// The one struct that grows with releases. It states its own size and version.
const GROWING_STRUCT: &str = "HcclCommConfig";
const GROWING_VERSION: &str = "HCCL_COMM_CONFIG_VERSION";

/// What two descriptions share, and where they disagree.
#[derive(Default)]
pub struct Comparison {
    pub shared: BTreeSet<String>,
    pub differences: Vec<String>,
}

impl Comparison {
    /// `is_older` allows `theirs` a shorter `HcclCommConfig`.
    pub fn new(ours: &Abi, theirs: &Abi, is_older: bool) -> Self {
        let mut all = Self::default();
        all.compare(&ours.functions, &theirs.functions, |_, ours, theirs| {
            if (&ours.parameters, &ours.result) != (&theirs.parameters, &theirs.result) {
                return differ(ours, theirs);
            }
            differ(ours.library?, theirs.library?)
        });
        all.compare(&ours.structs, &theirs.structs, |name, ours, theirs| {
            let mut pairs = ours.fields.iter().zip(&theirs.fields);
            if let Some((ours, theirs)) = pairs.find(|(ours, theirs)| ours != theirs) {
                return differ(format!("{ours:?}"), format!("{theirs:?}"));
            }
            if is_older && name == GROWING_STRUCT && theirs.size < ours.size {
                return None;
            }
            let outline = |s: &Struct| {
                format!(
                    "{} fields in {} bytes aligned to {}",
                    s.fields.len(),
                    s.size,
                    s.align
                )
            };
            differ(outline(ours), outline(theirs))
        });
        all.compare(&ours.values, &theirs.values, |name, ours, theirs| {
            differ(ours, theirs).filter(|_| !(is_older && name == GROWING_VERSION && theirs < ours))
        });
        all
    }

    fn compare<T>(
        &mut self,
        ours: &BTreeMap<String, T>,
        theirs: &BTreeMap<String, T>,
        difference: impl Fn(&str, &T, &T) -> Option<String>,
    ) {
        for (name, ours) in ours {
            if let Some(theirs) = theirs.get(name) {
                self.shared.insert(name.clone());
                self.differences
                    .extend(difference(name, ours, theirs).map(|how| format!("{name}: {how}")));
            }
        }
    }
}

fn differ(ours: impl ToString, theirs: impl ToString) -> Option<String> {
    let ours = ours.to_string();
    let theirs = theirs.to_string();
    (ours != theirs).then(|| format!("ours is {ours}, the vendor's is {theirs}"))
}

/// The fixed-width name of a C or Rust integer type on 64-bit Linux; any other name as it is.
pub fn scalar(name: &str) -> &str {
    match name {
        "void" => "c_void",
        "char" => "c_char",
        "float" => "f32",
        "uint8_t" => "u8",
        "int" | "c_int" | "int32_t" => "i32",
        "c_uint" | "uint32_t" => "u32",
        "int64_t" => "i64",
        "uint64_t" => "u64",
        "size_t" => "usize",
        other => other,
    }
}

/// A C name, without the underscore that bindgen appends to Rust's keywords.
pub fn c_name(name: &str) -> String {
    name.trim_end_matches('_').to_owned()
}
