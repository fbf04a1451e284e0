//! Removes private data from a report, so that it can be pasted into a public bug.

use std::{
    env,
    net::{Ipv4Addr, Ipv6Addr},
};

/// Writes the home folder, which holds the user's name, as `~`.
pub fn home(text: &str) -> String {
    match env::var("HOME")
        .as_deref()
        .map(|home| home.trim_end_matches('/'))
    {
        Ok(home) if !home.is_empty() => text.replace(&format!("{home}/"), "~/"),
        _ => text.into(),
    }
}

/// For errors, in which CANN names hosts, addresses and pointers.
pub fn message(text: &str) -> String {
    let mut text = home(text);
    if let Some(secret) = env::var("HCCL_RS_SECRET")
        .ok()
        .filter(|secret| !secret.is_empty())
    {
        text = text.replace(&secret, "<secret>");
    }
    let uname = rustix::system::uname();
    addresses(&text, &uname.nodename().to_string_lossy())
}

fn addresses(text: &str, host: &str) -> String {
    let is_ipv6 = |run: &str| run.parse::<Ipv6Addr>().is_ok();
    let text = replace_runs(
        text,
        |c| c.is_ascii_digit() || c == '.',
        |run| {
            let address = run.trim_matches('.');
            address
                .parse::<Ipv4Addr>()
                .ok()
                .map(|_| run.replace(address, "<ip>"))
        },
    );
    let text = replace_runs(
        &text,
        |c| c.is_ascii_alphanumeric() || c == ':',
        |run| {
            let labelled = run.split_once(':').map(|(_, rest)| rest);
            let mut forms = [Some(run), labelled]
                .into_iter()
                .flatten()
                .flat_map(|run| [run, run.trim_end_matches(':')]);
            forms
                .find(|form| is_ipv6(form))
                .map(|address| run.replace(address, "<ip>"))
        },
    );
    let text = replace_runs(
        &text,
        |c| c.is_ascii_alphanumeric(),
        |run| {
            // Codes have up to 32 bits.
            (run.starts_with("0x") && run.len() > 10).then(|| "<pointer>".into())
        },
    );
    let host = host.split('.').next().unwrap_or(host);
    replace_runs(
        &text,
        |c| c.is_ascii_alphanumeric() || c == '-',
        |run| (run == host).then(|| "<host>".into()),
    )
}

/// Calls `replace` on each longest run of the characters that `belongs` accepts.
fn replace_runs(
    text: &str,
    belongs: fn(char) -> bool,
    replace: impl Fn(&str) -> Option<String>,
) -> String {
    let mut result = String::new();
    for piece in text.split_inclusive(|c| !belongs(c)) {
        let run = piece.trim_end_matches(|c| !belongs(c));
        result += replace(run).as_deref().unwrap_or(run);
        result += &piece[run.len()..];
    }
    result
}

#[cfg(test)]
mod tests {
    use super::addresses;

    #[test]
    fn addresses_are_removed_in_the_forms_that_cann_prints() {
        for (text, clean) in [
            (
                "group[192.0.2.7%eth0_60000_0_17]",
                "group[<ip>%eth0_60000_0_17]",
            ),
            (
                "to 192.0.2.7:16666, from 192.0.2.8.",
                "to <ip>:16666, from <ip>.",
            ),
            (
                "ip:2001:db8::7, [2001:db8::]:80, 2001:db8::9: lost",
                "ip:<ip>, [<ip>]:80, <ip>: lost",
            ),
            (
                "addr=0x12c0c0013000 code 0x7020010",
                "addr=<pointer> code 0x7020010",
            ),
            (
                "连接npu-7.example失败 on npu-7",
                "连接<host>.example失败 on <host>",
            ),
        ] {
            assert_eq!(addresses(text, "npu-7.example"), clean);
        }
    }

    #[test]
    fn versions_times_and_codes_are_kept() {
        let text =
            "Stream::copy and Comm::add at 12:30:05 on 7.7.0.1.238 (8.5.0): 507046 on npu-70";
        assert_eq!(addresses(text, "npu-7"), text);
    }
}
