//! Reports as JSON. The keys are printed in the order of the fields.

use serde::Serialize;

use super::{Finding, Report};

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    sound: bool,
    findings: Vec<ListedFinding<'a>>,
    reports: Vec<Summary<'a>>,
}

#[derive(Serialize)]
struct ListedFinding<'a> {
    #[serde(flatten)]
    finding: &'a Finding,
    /// The index in [`Document::reports`].
    report: usize,
}

#[derive(Serialize)]
struct Summary<'a> {
    subject: &'a str,
    sound: bool,
    omitted: usize,
    notes: &'a [String],
}

impl Report {
    /// One versioned JSON object for `reports`. Its `findings` are those of them all, each with
    /// the position of its `report` in `reports`.
    pub fn to_json(reports: &[Report]) -> String {
        let mut document = Document {
            version: VERSION,
            sound: reports.iter().all(Report::is_sound),
            findings: Vec::new(),
            reports: Vec::new(),
        };
        for (index, report) in reports.iter().enumerate() {
            for finding in &report.findings {
                document.findings.push(ListedFinding {
                    finding,
                    report: index,
                });
            }
            document.reports.push(Summary {
                subject: &report.subject,
                sound: report.is_sound(),
                omitted: report.omitted,
                notes: &report.notes,
            });
        }
        serde_json::to_string(&document).expect("a report has only string keys")
    }
}
