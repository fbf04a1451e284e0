//! Reads `abi.json`: signatures, layouts and values measured from each release's own headers.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::model::{Abi, Field, Function, Struct, scalar};

#[derive(Deserialize)]
pub struct Measured {
    schema: u32,
    /// Oldest first.
    pub releases: Vec<String>,
    functions: BTreeMap<String, MeasuredFunction>,
    structs: BTreeMap<String, Vec<MeasuredStruct>>,
    enums: BTreeMap<String, MeasuredEnum>,
    typedefs: BTreeMap<String, String>,
    constants: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct MeasuredFunction {
    releases: Vec<String>,
    ret: String,
    params: Vec<(String, String)>,
    lib: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct MeasuredStruct {
    releases: Vec<String>,
    size: u64,
    align: u64,
    /// Name, type, offset, size.
    fields: Vec<(String, String, u64, u64)>,
}

#[derive(Deserialize)]
struct MeasuredEnum {
    values: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Value {
    Always(i64),
    ByRelease(BTreeMap<String, i64>),
}

impl Measured {
    pub fn read(path: &Path) -> Result<Self> {
        let context = || format!("cannot read {}", path.display());
        let measured: Self =
            serde_json::from_slice(&fs::read(path).with_context(context)?).with_context(context)?;
        ensure!(
            measured.schema == 1,
            "{} has schema {}, not 1",
            path.display(),
            measured.schema
        );
        Ok(measured)
    }

    pub fn abi(&self, release: &String) -> Abi {
        let mut abi = Abi::default();
        for (name, function) in self
            .functions
            .iter()
            .filter(|(_, f)| f.releases.contains(release))
        {
            let parameters = function
                .params
                .iter()
                .map(|(name, ty)| (name.clone(), self.spell(ty)))
                .collect();
            let library = function
                .lib
                .as_ref()
                .and_then(|files| library(files.get(release)?, release));
            abi.functions.insert(
                name.clone(),
                Function {
                    parameters,
                    result: self.spell(&function.ret),
                    library,
                },
            );
        }
        for (name, forms) in &self.structs {
            if let Some(form) = forms.iter().find(|form| form.releases.contains(release)) {
                let fields = form.fields.iter().map(|(name, ty, offset, _)| Field {
                    name: name.clone(),
                    ty: self.spell(ty),
                    offset: *offset,
                });
                abi.structs.insert(
                    name.clone(),
                    Struct {
                        size: form.size,
                        align: form.align,
                        fields: fields.collect(),
                    },
                );
            }
        }
        let variants = self.enums.iter().flat_map(|(owner, measured)| {
            measured
                .values
                .iter()
                .map(move |(name, value)| (format!("{owner}::{name}"), value))
        });
        for (name, value) in self
            .constants
            .iter()
            .map(|(name, value)| (name.clone(), value))
            .chain(variants)
        {
            let value = match value {
                Value::Always(value) => Some(value),
                Value::ByRelease(values) => values.get(release),
            };
            abi.values.extend(value.map(|value| (name, *value)));
        }
        abi
    }

    /// Respells a C type as [`Abi`] does.
    fn spell(&self, c_type: &str) -> String {
        // A `const` on the outermost level is no part of a signature.
        let c_type = c_type.trim_end_matches("const").trim();
        if let Some((result, inputs)) = c_type.strip_suffix(')').and_then(|t| t.split_once("(*)("))
        {
            let inputs: Vec<_> = inputs.split(',').map(|input| self.spell(input)).collect();
            return format!("fn({}) -> {}", inputs.join(", "), self.spell(result));
        }
        if let Some((element, length)) = c_type.strip_suffix(']').and_then(|t| t.split_once('[')) {
            return format!("[{}; {length}]", self.spell(element));
        }
        if let Some(pointee) = c_type.strip_suffix('*') {
            let is_const = pointee.starts_with("const ") && !pointee.contains('*');
            return format!(
                "*{} {}",
                if is_const { "const" } else { "mut" },
                self.spell(pointee)
            );
        }
        let name = c_type.trim_start_matches("const ");
        match self.typedefs.get(name) {
            Some(target) if target != "opaque struct" => self.spell(target),
            _ => scalar(name).into(),
        }
    }
}

/// `cann_sys::Library` follows the split of 8.5, so it says nothing about 8.1.
fn library(file: &str, release: &str) -> Option<&'static str> {
    let library = match file {
        "libacl_rt.so" => "Acl",
        "libhccl.so" => "Hccl",
        "libhcomm.so" => "Hcomm",
        "libmsprofiler.so" => "Profiler",
        _ => "another library",
    };
    (!release.starts_with("8.1")).then_some(library)
}
