//! Reports as a page that needs no other file.

use serde::{Serialize, Serializer};

use super::Report;

/// How a step is drawn.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Shape {
    Copy,
    Reduce,
    Transfer,
    Collective,
    Post,
    Wait,
    Other,
}

/// One step in the timeline.
#[derive(Clone, Debug)]
pub(crate) struct Mark {
    pub column: u32,
    pub shape: Shape,
    pub text: String,
    pub ran: bool,
}

impl Mark {
    /// A step whose column is not known yet.
    pub fn new(shape: Shape, text: String) -> Self {
        Self {
            column: 0,
            shape,
            text,
            ran: false,
        }
    }
}

/// As a list, which keeps the page of a large schedule small.
impl Serialize for Mark {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.column, self.shape, &self.text, self.ran).serialize(serializer)
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Row {
    /// As in [`Site::lane`](super::Site::lane).
    pub name: String,
    /// By [`Site::index`](super::Site::index).
    pub marks: Vec<Mark>,
}

/// A signal, from one row and index to another.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Arrow(pub (u32, u32), pub (u32, u32));

/// Every step, in a column to the right of all that it waits for.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Timeline {
    pub lanes: Vec<Row>,
    pub arrows: Vec<Arrow>,
}

impl Timeline {
    /// Fails unless a timeline of so many steps, and its page, fit in memory.
    pub fn require_memory(steps: usize) -> crate::Result<()> {
        const BYTES_PER_STEP: usize = 600;
        crate::memory::require(steps * BYTES_PER_STEP)
    }
}

impl Report {
    /// A self-contained page with the findings of `reports`. It draws a lane per queue for those
    /// that were made with [`Options::timeline`](crate::Options::timeline).
    pub fn to_html(reports: &[Report]) -> String {
        let timelines: Vec<_> = reports.iter().map(|report| &report.timeline).collect();
        let timelines = serde_json::to_string(&timelines).expect("a timeline has only string keys");
        let data = format!("[{},{timelines}]", Self::to_json(reports));
        // Without a `<`, nothing in the data can end its script element or open a comment. The
        // script puts it on the page only as text.
        let data = data.replace('<', "\\u003c");
        format!(
            include_str!("page.html"),
            style = include_str!("page.css"),
            script = include_str!("page.js"),
            data = data,
        )
    }
}
