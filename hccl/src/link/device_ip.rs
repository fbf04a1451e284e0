//! Finding the address of a card's network port, where the vendor's HIXL looks for it.

use std::{env, fmt, fs, io, net::IpAddr, path::PathBuf, process::Command};

use serde::{Deserialize, Serialize};

use crate::{Error, PhysicalId, Result};
use acl::internal::prelude::*;

const CONF: &str = "/etc/hccn.conf";
const DRIVER_TOOLS: &str = "/usr/local/Ascend/driver/tools";

/// Where a card's address was taken from, and so where a wrong one must be corrected.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum IpSource {
    Conf,
    Tool,
    Builder,
    RankTable,
    HixlPeer,
}

impl fmt::Display for IpSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Conf => CONF,
            Self::Tool => "hccn_tool",
            Self::Builder => "`with_device_ip`",
            Self::RankTable => "the rank table",
            Self::HixlPeer => "the peer",
        })
    }
}

/// The address is `None` if the card has none. Only a link over RoCE needs one.
pub(super) fn find(card: PhysicalId) -> Result<(Option<IpAddr>, IpSource)> {
    match fs::read(CONF) {
        Ok(conf) => parse_conf(&conf, card).map(|ip| (ip, IpSource::Conf)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok((ask_tool(card), IpSource::Tool))
        }
        Err(error) => Err(Error::io(format!("reading {CONF}"), error)),
    }
    .map_err(|error| error.with_hint("or name the address with `with_device_ip`"))
}

fn parse_conf(conf: &[u8], card: PhysicalId) -> Result<Option<IpAddr>> {
    let (conf, ..) = encoding_rs::UTF_8.decode(conf);
    let settings = conf
        .lines()
        .filter_map(|line| line.split_once('='))
        .map(|(key, value)| (key.trim(), value.trim()))
        .filter(|(_, value)| !value.is_empty());
    let setting = |key: String| settings.clone().find(|(found, _)| *found == key);
    let found = setting(format!("address_{card}")).or(setting(format!("IPv6address_{card}")));
    let parse = |(key, value): (&str, &str)| {
        value.parse().map_err(|_| {
            Error::invalid(format!(
                "{key} in {CONF} is {value:?}, which is no IP address; mend the file"
            ))
        })
    };
    found.map(parse).transpose()
}

/// The driver's `hccn_tool`, and then those on `PATH`. Looking is far cheaper than a failed start.
fn installed_tools() -> Vec<PathBuf> {
    let path = env::var_os("PATH");
    let folders = path.iter().flat_map(env::split_paths);
    let folders = [DRIVER_TOOLS.into()].into_iter().chain(folders);
    let tools = folders.map(|folder| folder.join("hccn_tool"));
    tools.filter(|tool| tool.is_file()).collect()
}

fn ask_tool(card: PhysicalId) -> Option<IpAddr> {
    let tools = installed_tools();
    let ask = |query: &[&str]| {
        let run = |tool| {
            let mut command = Command::new(tool);
            command.args(["-i", &card.to_string()]).args(query);
            command.output().ok()
        };
        let output = tools.iter().find_map(run)?;
        parse_tool_output(&String::from_utf8_lossy(&output.stdout))
    };
    ask(&["-ip", "-g"]).or_else(|| ask(&["-ip", "-inet6", "-g"]))
}

fn parse_tool_output(answer: &str) -> Option<IpAddr> {
    let (_, rest) = answer.split_once("ipaddr:")?;
    rest.lines().next()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> Option<IpAddr> {
        Some(text.parse().unwrap())
    }

    #[test]
    fn the_file_gives_each_card_its_own_address() -> Result<()> {
        let clean = "address_1=192.0.2.1\naddress_10=192.0.2.10\nnetmask_1=255.255.255.0\n\
                     IPv6address_1=2001:db8::1\naddress_2=\nIPv6address_2=2001:db8::2\n\
                     #address_3=192.0.2.3\n";
        let edited = format!(
            "\u{feff}{}",
            clean.replace('\n', " \r\n").replace('=', " = ")
        );
        let utf16 = Vec::from_iter(edited.encode_utf16().flat_map(u16::to_le_bytes));
        for conf in [clean.as_bytes(), edited.as_bytes(), &utf16] {
            assert_eq!(parse_conf(conf, PhysicalId(1))?, ip("192.0.2.1"));
            assert_eq!(parse_conf(conf, PhysicalId(10))?, ip("192.0.2.10"));
            assert_eq!(parse_conf(conf, PhysicalId(2))?, ip("2001:db8::2"));
            assert_eq!(parse_conf(conf, PhysicalId(3))?, None);
        }
        Ok(())
    }

    #[test]
    fn a_value_that_is_no_address_is_named() {
        let error = parse_conf(b"address_0=192.0.2", PhysicalId(0)).unwrap_err();
        assert!(error.to_string().contains("address_0"), "{error}");
    }

    #[test]
    fn the_tool_answers_with_an_address_or_a_complaint() {
        let answer = "ipaddr:192.0.2.7\nnetmask:255.255.255.0\n";
        assert_eq!(parse_tool_output(answer), ip("192.0.2.7"));
        assert_eq!(
            parse_tool_output("Get ipconf failed, because no ip was preset"),
            None
        );
    }
}
