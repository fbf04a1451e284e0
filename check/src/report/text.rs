//! Reports for a terminal.

use std::fmt::{self, Display, Formatter};

use super::{Finding, Report, Site};

/// `text` with its control characters escaped, so that an input cannot send codes to the terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            shown.extend(c.escape_default())
        } else {
            shown.push(c)
        }
    }
    shown
}

/// `1 rank`, `2 ranks`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    match (count, noun.ends_with('s')) {
        (1, _) => format!("1 {noun}"),
        (_, true) => format!("{count} {noun}es"),
        (_, false) => format!("{count} {noun}s"),
    }
}

impl Display for Site {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{}", printable(&self.lane), self.index)?;
        if let Some(line) = self.line {
            write!(f, " (line {line})")?;
        }
        write!(f, ": {}", printable(&self.task))
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, printable(&self.message))?;
        self.witness
            .iter()
            .try_for_each(|site| write!(f, "\n    {site}"))
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", printable(&self.subject))?;
        for finding in &self.findings {
            writeln!(f, "{finding}")?;
        }
        for note in &self.notes {
            writeln!(f, "note: {}", printable(note))?;
        }
        let listed = counted(self.findings.len(), "finding");
        match self.omitted {
            0 if self.is_sound() => write!(f, "no findings"),
            0 => write!(f, "{listed}"),
            more => write!(f, "{listed}, and {more} more that are not listed"),
        }
    }
}
