//! Parses one file of a trace, a record at a time.

use std::io::Read;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::record::{Body, FORMAT, FullLine, Header, NEWEST_VERSION, Record, Signature};
use crate::error::{Error, Result, bail};
use crate::input::Lines;

/// A line that repeats a body: `n`, `id`, `t`, the time that the call took, and `task`.
type ShortLine = (u64, u16, u64, u64, Option<u64>);

pub(super) struct Parser<'a> {
    lines: Lines<'a>,
    /// Whether records are numbered, as they are from version 2 on.
    is_numbered: bool,
    count: u64,
    /// By `id`.
    bodies: Vec<Option<Arc<Body>>>,
    /// The last line, if it was cut short.
    pub cut_line: Option<usize>,
}

fn from_json<T: DeserializeOwned>(line: &[u8]) -> serde_json::Result<T> {
    match str::from_utf8(line) {
        Ok(text) => serde_json::from_str(text),
        Err(_) => serde_json::from_str(&String::from_utf8_lossy(line)),
    }
}

impl<'a> Parser<'a> {
    /// Also gives the header, unless the file ends before that does.
    pub fn new(input: impl Read + 'a) -> Result<(Self, Option<Header>)> {
        let mut parser = Self {
            lines: Lines::new(input)?,
            is_numbered: false,
            count: 0,
            bodies: Vec::new(),
            cut_line: None,
        };
        let header = parser.header()?;
        parser.is_numbered = header.as_ref().is_some_and(|header| header.version > 1);
        Ok((parser, header))
    }

    fn header(&mut self) -> Result<Option<Header>> {
        let Some(line) = self.lines.next()?.map(<[u8]>::to_vec) else {
            return Ok(None);
        };
        let number = self.lines.number;
        match self.unless_cut(from_json::<Signature>(&line)) {
            Ok(None) => Ok(None),
            Ok(Some(Signature { format, version })) if format.as_deref() == Some(FORMAT) => {
                let version = version.unwrap_or_default();
                if !matches!(version.as_u64(), Some(1..=NEWEST_VERSION)) {
                    bail!(
                        "the trace has version {version}, and this release reads the numbers 1 to \
                         {NEWEST_VERSION}"
                    );
                }
                self.unless_cut(from_json(&line))
            }
            _ => Err(Error::new(format!(
                "this is not a trace as the mock writes it, with `\"format\":\"{FORMAT}\"` in a \
                 first line of its own"
            ))
            .at(number)),
        }
    }

    /// The current line's value, or `None` if it is the file's last and was cut short.
    fn unless_cut<T>(&mut self, parsed: serde_json::Result<T>) -> Result<Option<T>> {
        let number = self.lines.number;
        match parsed {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.is_eof() && self.lines.next()?.is_none() => {
                self.cut_line = Some(number);
                Ok(None)
            }
            Err(error) => Err(Error::from(error).at(number)),
        }
    }

    pub fn next(&mut self) -> Result<Option<Record>> {
        let Some(line) = self.lines.next()? else {
            return Ok(None);
        };
        let record = if self.is_numbered && line.starts_with(b"[") {
            let parsed = from_json(line);
            self.unless_cut(parsed)?.map(|line| self.repeat(line))
        } else {
            let parsed = from_json(line);
            self.unless_cut(parsed)?.map(|line| self.define(line))
        };
        let record = record.transpose();
        record.map_err(|error| error.at(self.lines.number))
    }

    fn count(&mut self, n: Option<u64>) -> Result<()> {
        self.count += 1;
        match n {
            _ if !self.is_numbered => Ok(()),
            Some(n) if n == self.count => Ok(()),
            Some(n) => bail!(
                "record {n} stands where record {} was due, so lines were lost or moved; check \
                 the file as the mock wrote it",
                self.count
            ),
            None => bail!("missing field `n`"),
        }
    }

    fn define(&mut self, line: FullLine) -> Result<Record> {
        self.count(line.n)?;
        let id = line.id.filter(|_| self.is_numbered).map(usize::from);
        let record = line.into_record(self.lines.number)?;
        if let Some(id) = id {
            self.bodies.resize(self.bodies.len().max(id + 1), None);
            self.bodies[id] = Some(record.body.clone());
        }
        Ok(record)
    }

    fn repeat(&mut self, (n, id, t, duration, task): ShortLine) -> Result<Record> {
        self.count(Some(n))?;
        let Some(Some(body)) = self.bodies.get(usize::from(id)) else {
            bail!("no earlier line has the id {id}");
        };
        let Some(began) = t.checked_sub(duration) else {
            bail!("the call would have begun before time 0");
        };
        Ok(Record {
            t,
            began,
            task,
            line: self.lines.number,
            body: body.clone(),
        })
    }
}
