//! Reads an [`Abi`] out of bindgen's output, for our header and for the vendor's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use quote::ToTokens;
use syn::{Expr, ImplItem, Item, ReturnType, Stmt, Type};

use crate::generate::{self, Header};
use crate::model::{Abi, Field, Function, Struct, c_name, scalar};

/// Our header's ABI.
pub fn ours(header: &Header) -> Abi {
    let mut abi = Reader::new(&header.file, &header.file).abi();
    for (name, function) in &mut abi.functions {
        function.library = Some(header.libraries[name]);
    }
    abi
}

/// The ABI of the headers in `include`, the folder `torch_npu/include` of the torch-npu wheel.
pub fn wheel(include: &Path, ours: &Header) -> Result<Abi> {
    let folders = ["", "third_party/acl/inc", "third_party/hccl/inc"];
    let headers = [
        "acl/acl.h",
        "acl/acl_prof.h",
        "hccl/hccl.h",
        "hccl/lcal_api.h",
    ];
    let bindings = generate::builder()
        .header_contents(
            "wheel.hpp",
            &headers.map(|name| format!("#include <{name}>\n")).concat(),
        )
        .clang_args(["-x", "c++"])
        .clang_args(folders.map(|folder| format!("-I{}", include.join(folder).display())))
        .allowlist_file(".*/third_party/.*")
        .generate()?;
    Ok(Reader::new(&syn::parse_file(&bindings.to_string())?, &ours.file).abi())
}

struct Reader<'a> {
    file: &'a syn::File,
    aliases: BTreeMap<String, &'a Type>,
    /// Our name for each struct and enum. The vendor's is often a typedef of another tag.
    our_names: BTreeMap<String, String>,
    /// clang's numbers, from bindgen's assertions: `Size of X`, `Offset of field: X::y`.
    layout: BTreeMap<String, u64>,
}

impl<'a> Reader<'a> {
    fn new(file: &'a syn::File, ours: &syn::File) -> Self {
        let wanted: BTreeSet<String> = ours
            .items
            .iter()
            .filter_map(record)
            .map(|(name, _)| name)
            .collect();
        let mut reader = Self {
            file,
            aliases: BTreeMap::new(),
            our_names: BTreeMap::new(),
            layout: BTreeMap::new(),
        };
        for item in &file.items {
            match item {
                Item::Type(alias) if wanted.contains(&text(&alias.ident)) => {
                    reader.our_names.insert(text(&alias.ty), text(&alias.ident));
                }
                Item::Type(alias) => {
                    reader.aliases.insert(text(&alias.ident), &alias.ty);
                }
                // bindgen writes an enum's typedef as `pub use self::Tag as Name;`.
                Item::Use(import) => {
                    if let Some((tag, name)) = text(&import.tree)
                        .trim_start_matches("self::")
                        .split_once(" as ")
                    {
                        reader.our_names.insert(tag.into(), name.into());
                    }
                }
                Item::Const(assertions) => {
                    if let Expr::Block(body) = &*assertions.expr {
                        reader
                            .layout
                            .extend(body.block.stmts.iter().filter_map(assertion));
                    }
                }
                _ => {}
            }
        }
        reader
    }

    fn abi(&self) -> Abi {
        let mut abi = Abi::default();
        for function in generate::functions(self.file) {
            let parameters = generate::parameters(function)
                .map(|(name, ty)| (c_name(&name), self.spell(ty)))
                .collect();
            let result = self.spell_result(&function.sig.output);
            abi.functions.insert(
                text(&function.sig.ident),
                Function {
                    parameters,
                    result,
                    library: None,
                },
            );
        }
        for item in &self.file.items {
            match item {
                Item::Const(constant) => abi
                    .values
                    .extend(integer(&constant.expr).map(|value| (text(&constant.ident), value))),
                Item::Impl(block) => abi.values.extend(block.items.iter().filter_map(|item| {
                    let ImplItem::Const(variant) = item else {
                        return None;
                    };
                    Some((
                        format!("{}::{}", self.spell(&block.self_ty), variant.ident),
                        integer(&variant.expr)?,
                    ))
                })),
                _ => abi.structs.extend(self.structure(item)),
            }
        }
        abi
    }

    /// `None` for enums and opaque structs, which have no layout assertions.
    fn structure(&self, item: &Item) -> Option<(String, Struct)> {
        let (tag, fields) = record(item)?;
        let number = |key: String| self.layout.get(&key).copied();
        let field = |field: &syn::Field| {
            let name = text(field.ident.as_ref()?);
            let offset = number(format!("Offset of field: {tag}::{name}"))?;
            Some(Field {
                name: c_name(&name),
                ty: self.spell(&field.ty),
                offset,
            })
        };
        let structure = Struct {
            size: number(format!("Size of {tag}"))?,
            align: number(format!("Alignment of {tag}"))?,
            fields: fields.into_iter().filter_map(field).collect(),
        };
        Some((self.our_names.get(&tag).unwrap_or(&tag).clone(), structure))
    }

    fn spell(&self, ty: &Type) -> String {
        match ty {
            Type::Ptr(pointer) if pointer.mutability.is_some() => {
                format!("*mut {}", self.spell(&pointer.elem))
            }
            Type::Ptr(pointer) => format!("*const {}", self.spell(&pointer.elem)),
            Type::Array(array) => format!(
                "[{}; {}]",
                self.spell(&array.elem),
                integer(&array.len).unwrap_or(-1)
            ),
            Type::BareFn(function) => {
                let inputs: Vec<_> = function
                    .inputs
                    .iter()
                    .map(|input| self.spell(&input.ty))
                    .collect();
                format!(
                    "fn({}) -> {}",
                    inputs.join(", "),
                    self.spell_result(&function.output)
                )
            }
            Type::Path(path) => {
                let Some(last) = path.path.segments.last() else {
                    return text(ty);
                };
                // A function pointer is `Option<fn>`.
                if let syn::PathArguments::AngleBracketed(generics) = &last.arguments
                    && let Some(syn::GenericArgument::Type(inner)) = generics.args.first()
                {
                    return self.spell(inner);
                }
                let name = text(&last.ident);
                match self.aliases.get(&name) {
                    Some(target) => self.spell(target),
                    None => scalar(self.our_names.get(&name).unwrap_or(&name)).into(),
                }
            }
            _ => text(ty),
        }
    }

    fn spell_result(&self, result: &ReturnType) -> String {
        match result {
            ReturnType::Default => scalar("void").into(),
            ReturnType::Type(_, ty) => self.spell(ty),
        }
    }
}

/// The name and fields of a struct, a union or an enum's newtype.
fn record(item: &Item) -> Option<(String, Vec<&syn::Field>)> {
    match item {
        Item::Struct(item) => Some((text(&item.ident), item.fields.iter().collect())),
        Item::Union(item) => Some((text(&item.ident), item.fields.named.iter().collect())),
        _ => None,
    }
}

/// Reads `["Size of X"][size_of::<X>() - 8usize];`.
fn assertion(statement: &Stmt) -> Option<(String, u64)> {
    let Stmt::Expr(Expr::Index(index), _) = statement else {
        return None;
    };
    let (Expr::Array(label), Expr::Binary(difference)) = (&*index.expr, &*index.index) else {
        return None;
    };
    let label: syn::LitStr = syn::parse2(label.elems.to_token_stream()).ok()?;
    Some((label.value(), integer(&difference.right)?.try_into().ok()?))
}

/// Reads `7`, `-7` or `Enum(7)`.
fn integer(expression: &Expr) -> Option<i64> {
    match expression {
        Expr::Lit(syn::ExprLit {
            lit: syn::Lit::Int(value),
            ..
        }) => value.base10_parse().ok(),
        Expr::Unary(negated) => integer(&negated.expr).map(|value| -value),
        Expr::Call(newtype) => integer(newtype.args.first()?),
        _ => None,
    }
}

fn text(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string().replace(" :: ", "::")
}
