//! The sizes of a sweep.

use std::iter::successors;

use hccl::Result;

use crate::errors;

const DEFAULT_MIN: usize = 1 << 10;
const DEFAULT_MAX: usize = 64 << 20;
const DEFAULT_FACTOR: f64 = 4.0;
/// Above the memory of any NPU.
const MAX_BYTES: usize = 1 << 40;
const MAX_SIZES: usize = 100_000;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Sizes (of the larger per-rank buffer; K, M and G are powers of 1024)"
)]
#[group(skip)]
pub struct Sizes {
    /// The first size [default: 1K]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    minbytes: Option<usize>,

    /// The last size [default: 64M]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    maxbytes: Option<usize>,

    /// Multiply the size by this at each step; overrides -i [default, without -b: 4]
    #[arg(short = 'f', long, value_name = "FACTOR", value_parser = factor)]
    stepfactor: Option<f64>,

    /// Add this at each step [default, with -b: a tenth of the range]
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    stepbytes: Option<usize>,

    /// Exactly these sizes, such as 1K,24K,4M
    #[arg(long, value_name = "SIZE,...", value_parser = size, value_delimiter = ',')]
    #[arg(conflicts_with_all = ["minbytes", "maxbytes", "stepfactor", "stepbytes"])]
    sizes: Vec<usize>,
}

impl Sizes {
    /// The sizes in bytes, as they were asked for.
    pub fn list(&self) -> Result<Vec<usize>> {
        if !self.sizes.is_empty() {
            return Ok(self.sizes.clone());
        }
        let last = self
            .maxbytes
            .unwrap_or(DEFAULT_MAX.max(self.minbytes.unwrap_or(0)));
        let first = self.minbytes.unwrap_or(DEFAULT_MIN.min(last));
        if first > last {
            return Err(errors::invalid(format!(
                "the first size (-b, {first} bytes) is above the last (-e, {last} bytes)"
            )));
        }
        let (factor, step) = match (self.stepfactor, self.stepbytes, self.minbytes) {
            (Some(factor), ..) => (factor, 0),
            (None, Some(step), _) => (1.0, step),
            (None, None, Some(_)) => (1.0, (last - first) / 10),
            (None, None, None) => (DEFAULT_FACTOR, 0),
        };
        let next = |&size: &usize| {
            ((size as f64 * factor) as usize)
                .max(size + step.max(1))
                .into()
        };
        let sizes = successors(Some(first), |size| {
            (*size <= last).then(|| next(size)).flatten()
        });
        let sizes: Vec<_> = sizes
            .take_while(|&size| size <= last)
            .take(MAX_SIZES + 1)
            .collect();
        if sizes.len() > MAX_SIZES {
            return Err(errors::invalid(format!(
                "the sweep has over {MAX_SIZES} sizes; raise -i or -f"
            )));
        }
        Ok(sizes)
    }
}

/// Rounds each size down to a multiple of `granularity`, but not to 0, and drops the duplicates
/// that the rounding makes.
pub fn fit(sizes: &[usize], granularity: usize) -> Vec<usize> {
    let mut pairs: Vec<_> = sizes
        .iter()
        .map(|&size| (size, (size / granularity).max(1) * granularity))
        .collect();
    pairs.dedup_by(|this, previous| this.1 == previous.1 && this.0 != previous.0);
    pairs.into_iter().map(|(_, fitted)| fitted).collect()
}

pub fn size(text: &str) -> Result<usize, String> {
    const ADVICE: &str = "write a size as 4096, 16K, 1.5M or 2GiB";
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, unit) = text.split_at(digits.unwrap_or(text.len()));
    let shift = match unit.trim_start() {
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(ADVICE.into()),
    };
    // A point is ambiguous: in many countries, 1.000 means a thousand.
    if shift == 0 && number.contains('.') {
        return Err(format!("a number of bytes has no point; {ADVICE}"));
    }
    let bytes = number.parse::<f64>().map_err(|_| ADVICE)? * (1u64 << shift) as f64;
    match bytes as usize {
        0 => Err("a size is at least 1 byte".into()),
        bytes @ ..=MAX_BYTES => Ok(bytes),
        _ => Err("a size is at most 1 TiB".into()),
    }
}

fn factor(text: &str) -> Result<f64, String> {
    let factor = text.trim().parse::<f64>().ok();
    let factor = factor.filter(|factor| factor.is_finite() && *factor > 1.0);
    factor.ok_or("a factor is a number above 1, such as 2 or 1.5".into())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn sweep(flags: &str) -> Result<Vec<usize>> {
        #[derive(Parser)]
        struct Line {
            #[command(flatten)]
            sizes: Sizes,
        }
        Line::parse_from(format!("bench {flags}").split_whitespace())
            .sizes
            .list()
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in [
            "1572864",
            "1_572_864",
            "1572864B",
            "1536k",
            "1536KB",
            "1.5M",
            " 1.5 MiB ",
            "1.5Mi",
        ] {
            assert_eq!(size(text), Ok(1_572_864), "{text}");
        }
        assert_eq!(size("8G"), Ok(8_589_934_592));
        for text in [
            "", "K", "0", "0K", "-1", "1,024", "1.024", "1,5M", "1e6", "0x10", "1KK", "2T",
            "1..5M", "４K",
        ] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sweeps_follow_hccl_tests_rules() {
        assert_eq!(sweep("-b 8 -e 100 -f 2").unwrap(), [8, 16, 32, 64]);
        assert_eq!(sweep("-b 8 -e 32 -f 2 -i 1").unwrap(), [8, 16, 32]);
        assert_eq!(sweep("-b 1 -e 7 -f 1.5").unwrap(), [1, 2, 3, 4, 6]);
        assert_eq!(sweep("-b 1K -e 2K -i 512").unwrap(), [1024, 1536, 2048]);
        assert_eq!(
            sweep("-b 10 -e 60").unwrap(),
            [10, 15, 20, 25, 30, 35, 40, 45, 50, 55, 60]
        );
        assert_eq!(sweep("-b 1K -e 1K").unwrap(), [1024]);
        assert_eq!(sweep("-b 1K -e 1G -f 1e300").unwrap(), [1024]);
    }

    #[test]
    fn the_default_range_adapts_to_one_given_bound() {
        assert_eq!(sweep("").unwrap().len(), 9);
        assert_eq!(sweep("-e 16K").unwrap(), [1024, 4096, 16384]);
        assert_eq!(sweep("-e 64").unwrap(), [64]);
        assert_eq!(sweep("-b 1G").unwrap(), [1 << 30]);
        assert_eq!(sweep("--sizes 2K,8").unwrap(), [2048, 8]);
    }

    #[test]
    fn sizes_are_fitted_to_whole_elements_on_each_rank() {
        assert_eq!(fit(&[4, 8, 16, 32, 64], 12), [12, 24, 60]);
        assert_eq!(fit(&[64, 64], 12), [60, 60]);
    }
}
