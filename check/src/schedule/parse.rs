//! Parses one task, as either dump format prints it.

use std::str::FromStr;

use super::fields::Fields;
use super::task::{Task, is_opaque};
use super::values::{DataType, ReduceOp, Slice};
use crate::error::{Error, Result, bail, excerpt};

/// The rest of a line. Spaces between tokens are free.
pub(super) struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    /// Takes `token` if it comes next.
    pub fn eat(&mut self, token: &str) -> bool {
        let rest = self.0.trim_start().strip_prefix(token);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    /// Takes each of `tokens` in turn.
    pub fn expect(&mut self, tokens: &[&str]) -> Result<()> {
        match tokens.iter().find(|token| !self.eat(token)) {
            Some(token) => Err(self.wanted(&format!("`{token}`"))),
            None => Ok(()),
        }
    }

    pub fn wanted(&self, what: &str) -> Error {
        Error::new(match self.0.trim() {
            "" => format!("the line ends where {what} should be; was it cut short or wrapped?"),
            rest => format!("expected {what}, found `{}`", excerpt(rest)),
        })
    }

    pub fn at_end(&self) -> bool {
        self.0.trim_start().is_empty()
    }

    fn word(&mut self, what: &str) -> Result<&'a str> {
        let text = self.0.trim_start();
        let inside = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let (word, rest) = text.split_at(text.bytes().take_while(inside).count());
        if word.is_empty() {
            return Err(self.wanted(what));
        }
        self.0 = rest;
        Ok(word)
    }

    /// A decimal number, or a hexadecimal one after `0x`.
    pub fn number<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let word = self.word("a number")?;
        let value = match word.strip_prefix("0x").or(word.strip_prefix("0X")) {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => word.parse(),
        };
        match value.ok().and_then(|value| value.try_into().ok()) {
            Some(value) => Ok(value),
            None => bail!("`{}` is not a number, or is too large", excerpt(word)),
        }
    }

    /// A name, after its C++ scope if it has one.
    fn name<T: FromStr<Err = Error>>(&mut self) -> Result<T> {
        let word = self.word("a name")?;
        if self.eat("::") {
            self.word("a name")?.parse()
        } else {
            word.parse()
        }
    }

    fn numbered<T: Copy>(&mut self, what: &str, all: &[T]) -> Result<T> {
        let code: usize = self.number()?;
        match all.get(code) {
            Some(value) => Ok(*value),
            None => bail!("unknown {what} {code}; the last is {}", all.len() - 1),
        }
    }

    fn slice(&mut self) -> Result<Slice> {
        self.expect(&["DataSlice", "["])?;
        let buffer = self.name()?;
        self.expect(&[",", "offset", "="])?;
        let offset = self.number()?;
        self.expect(&[",", "size", "="])?;
        let size = self.number()?;
        self.expect(&["]"])?;
        Ok(Slice::new(buffer, offset, size))
    }

    /// The rest of a list whose `[` has been taken.
    fn slices(&mut self) -> Result<Vec<Slice>> {
        let mut slices = Vec::new();
        while !self.eat("]") {
            if !slices.is_empty() {
                self.expect(&[","])?;
            }
            slices.push(self.slice()?);
        }
        Ok(slices)
    }

    fn field(&mut self, f: &mut Fields) -> Result<()> {
        fn set<T>(slot: &mut Option<T>, value: T) -> bool {
            slot.replace(value).is_none()
        }
        self.eat("originated ");
        let name = self.word("a field's name")?;
        self.expect(&["="])?;
        let first = match name {
            "remoteRank" | "neighborRank" => set(&mut f.peer, self.number()?),
            "link" => {
                self.eat("link prototyp=");
                set(&mut f.link, self.name()?)
            }
            "notifyType" => set(&mut f.notify, self.name()?),
            "topicId" | "notifyId" => set(&mut f.topic, self.number()?),
            "postQid" | "waitQid" => set(&mut f.queue, self.number()?),
            "dataType" => set(&mut f.dtype, self.numbered(name, DataType::ALL)?),
            "reduceOp" => set(&mut f.reduce, self.numbered(name, ReduceOp::ALL)?),
            "srcSlice" if self.eat("[") => set(&mut f.srcs, self.slices()?),
            "srcSlice" => set(&mut f.src, self.slice()?),
            "dstSlice" => set(&mut f.dst, self.slice()?),
            "localSlice" => set(&mut f.local, self.slice()?),
            "remoteSlice" => set(&mut f.remote, self.slice()?),
            "loopGroupIdx" => set(&mut f.group, self.number()?),
            "loopIdx" => set(&mut f.index, self.number()?),
            // A tag is free text and comes last, so it runs up to the final bracket.
            "tag" => {
                let (tag, rest) = self.0.split_at(self.0.rfind(']').unwrap_or(self.0.len()));
                self.0 = rest;
                set(&mut f.tag, tag.to_owned())
            }
            _ => bail!("{} has no field `{}`", f.kind, excerpt(name)),
        };
        if first {
            Ok(())
        } else {
            bail!("`{name}` is given twice")
        }
    }
}

impl FromStr for Task {
    type Err = Error;

    fn from_str(text: &str) -> Result<Task> {
        let text = text.trim();
        if is_opaque(text) {
            let task = Task::Opaque(text.to_owned());
            return task.validate().map(|()| task);
        }
        let mut cursor = Cursor(text);
        let newer = cursor.eat("[");
        let mut fields = Fields::new(cursor.word("a task")?.parse()?);
        cursor.expect(if newer { &["]", ":", "["] } else { &["["] })?;
        cursor.field(&mut fields)?;
        while cursor.eat(",") {
            cursor.field(&mut fields)?;
        }
        cursor.expect(&["]"])?;
        if !cursor.at_end() {
            return Err(cursor.wanted("the end of the line"));
        }
        fields.try_into()
    }
}
