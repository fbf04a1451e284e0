//! One JSON object of a table. Reading a field also rewrites it in the form that HCCL demands.

use std::{fmt::Display, ops::RangeInclusive};

use serde_json::{Map, Value};

use super::Address;
use crate::{Error, Result};
use acl::internal::prelude::*;

pub(super) struct Object<'a> {
    fields: &'a mut Map<String, Value>,
    /// The path to the object that holds this one, as a prefix for error messages.
    within: String,
    name: String,
    /// Format 2.0 wants JSON numbers, and the others want strings.
    pub(super) bare_numbers: bool,
}

impl<'a> Object<'a> {
    pub(super) fn new(value: &'a mut Value, name: String) -> Result<Self> {
        Self::nested(value, String::new(), name, false)
    }

    fn nested(
        value: &'a mut Value,
        within: String,
        name: String,
        bare_numbers: bool,
    ) -> Result<Self> {
        match value {
            Value::Object(fields) => Ok(Self {
                fields,
                within,
                name,
                bare_numbers,
            }),
            _ => Err(Error::invalid(format!(
                "{within}{name} must be a JSON object"
            ))),
        }
    }

    /// From now on, errors call this object by `name` and not by its index.
    pub(super) fn rename(&mut self, name: String) {
        self.name = name;
    }

    pub(super) fn problem(&self, problem: impl Display) -> Error {
        Error::invalid(format!("{}{}: {problem}", self.within, self.name))
    }

    pub(super) fn wrong(&self, field: &str, expected: impl Display) -> Error {
        let found = self
            .fields
            .get(field)
            .map_or("missing".into(), Value::to_string);
        self.problem(format!("{field} is {found:.80}, but must be {expected}"))
    }

    /// Whether the key is there, even with a null.
    pub(super) fn has_key(&self, field: &str) -> bool {
        self.fields.contains_key(field)
    }

    pub(super) fn has(&self, field: &str) -> bool {
        self.fields.get(field).is_some_and(|value| !value.is_null())
    }

    pub(super) fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.fields.insert(field.to_owned(), value.into());
    }

    /// An optional string. Null and blank count as absent.
    pub(super) fn text(&mut self, field: &str) -> Result<Option<String>> {
        let text = match self.fields.get(field) {
            None => return Ok(None),
            Some(Value::Null) => {
                self.fields.remove(field);
                return Ok(None);
            }
            Some(Value::String(text)) => text.trim().to_owned(),
            Some(scalar @ (Value::Number(_) | Value::Bool(_))) => scalar.to_string(),
            Some(_) => return Err(self.wrong(field, "a single value")),
        };
        self.set(field, text.as_str());
        Ok((!text.is_empty()).then_some(text))
    }

    /// A string that must be there.
    pub(super) fn id(&mut self, field: &str, max_len: usize) -> Result<String> {
        self.text(field)?
            .filter(|id| id.len() <= max_len)
            .ok_or_else(|| self.wrong(field, format!("a name of 1 to {max_len} bytes")))
    }

    pub(super) fn number(&mut self, field: &str, range: RangeInclusive<u32>) -> Result<u32> {
        let text = self.text(field)?.unwrap_or_default();
        // Spreadsheets and data frames save 3 as 3.0.
        let number = text.strip_suffix(".0").unwrap_or(&text).parse().ok();
        let Some(number) = number.filter(|number| range.contains(number)) else {
            let (low, high) = range.into_inner();
            return Err(self.wrong(field, format!("a whole number from {low} to {high}")));
        };
        if self.bare_numbers {
            self.set(field, number)
        } else {
            self.set(field, number.to_string())
        }
        Ok(number)
    }

    pub(super) fn optional_number(
        &mut self,
        field: &str,
        range: RangeInclusive<u32>,
    ) -> Result<Option<u32>> {
        self.drop_blank(field)?;
        self.has(field)
            .then(|| self.number(field, range))
            .transpose()
    }

    pub(super) fn port(&mut self, field: &str) -> Result<Option<u16>> {
        let port = self.optional_number(field, 1..=u16::MAX.into())?;
        Ok(port.map(|port| port as u16))
    }

    /// A card's addresses, with commas between them, or none.
    pub(super) fn addresses(&mut self, field: &str) -> Result<Vec<Address>> {
        let Some(text) = self.text(field)? else {
            return Ok(Vec::new());
        };
        let parts: Vec<_> = text.split_terminator(',').map(str::trim).collect();
        let addresses: Option<Vec<_>> = parts.iter().copied().map(Address::parse).collect();
        let addresses = addresses.ok_or_else(|| self.wrong(field, Address::EXPECTED))?;
        if addresses.iter().any(Address::is_placeholder) {
            return Err(self.wrong(field, "the card's real address, or empty if it has none"));
        }
        self.set(field, parts.join(","));
        Ok(addresses)
    }

    /// Whether an optional list or object is there. A null is removed, because HCCL refuses it.
    pub(super) fn has_container(&mut self, field: &str) -> bool {
        if !self.has(field) {
            self.fields.remove(field);
        }
        self.has(field)
    }

    /// An optional object within this one.
    pub(super) fn child(&mut self, field: &str) -> Result<Option<Object<'_>>> {
        if !self.has_container(field) {
            return Ok(None);
        }
        let within = format!("{}{}, ", self.within, self.name);
        let value = &mut self.fields[field];
        Object::nested(value, within, field.to_owned(), self.bare_numbers).map(Some)
    }

    /// Removes an optional field that is blank, which HCCL would try to parse.
    pub(super) fn drop_blank(&mut self, field: &str) -> Result<()> {
        if self.text(field)?.is_none() {
            self.fields.remove(field);
        }
        Ok(())
    }

    /// Checks an optional field that repeats how many `things` there are.
    pub(super) fn count(&mut self, field: &str, actual: usize, things: &str) -> Result<()> {
        match self.optional_number(field, 0..=u32::MAX)? {
            Some(count) if count as usize != actual => Err(self.problem(format!(
                "{field} is {count}, but {actual} {things} are listed"
            ))),
            _ => Ok(()),
        }
    }

    /// Like [`count`](Self::count), for a field that HCCL needs. It is added if it is missing.
    pub(super) fn fill_count(&mut self, field: &str, actual: usize, things: &str) -> Result<()> {
        self.count(field, actual, things)?;
        self.set(field, actual.to_string());
        Ok(())
    }

    pub(super) fn list(
        &mut self,
        field: &str,
        lengths: RangeInclusive<usize>,
    ) -> Result<&mut Vec<Value>> {
        let len = self
            .fields
            .get(field)
            .and_then(Value::as_array)
            .map(Vec::len);
        if !len.is_some_and(|len| lengths.contains(&len)) {
            let (low, high) = lengths.into_inner();
            return Err(self.wrong(field, format!("a list of {low} to {high} items")));
        }
        Ok(self.fields[field]
            .as_array_mut()
            .expect("it was just seen to be a list"))
    }

    /// Reads each object of a list, and returns how many there are.
    pub(super) fn each(
        &mut self,
        field: &str,
        lengths: RangeInclusive<usize>,
        mut read: impl FnMut(&mut Object<'_>) -> Result<()>,
    ) -> Result<usize> {
        let within = format!("{}{}, ", self.within, self.name);
        let bare_numbers = self.bare_numbers;
        let items = self.list(field, lengths)?;
        for (index, item) in items.iter_mut().enumerate() {
            let name = format!("{field}[{index}]");
            read(&mut Object::nested(
                item,
                within.clone(),
                name,
                bare_numbers,
            )?)?;
        }
        Ok(items.len())
    }
}
