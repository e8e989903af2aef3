//! A sandbox's own rules, and what they say of a destination.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const MAX_RULES: usize = 256;

/// A name as rules compare it: in lower case, with no final dot. `None` if it is not a host name.
pub(crate) fn host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_number = name.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() <= 253 && !is_number && name.split('.').all(is_label))
        .then(|| name.to_ascii_lowercase())
}

/// A name, or with `*.` every name below one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Domain(String);

impl Domain {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.strip_prefix('*').map_or(self.0 == name, |suffix| name.ends_with(suffix))
    }
}

impl TryFrom<String> for Domain {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (star, name) = text.strip_prefix("*.").map_or(("", &*text), |name| ("*.", name));
        let domain = host_name(name).map(|name| Self(format!("{star}{name}")));
        domain.ok_or_else(|| format!("{text:?} is not a domain, or `*.` and a domain"))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Rule {
    Address(IpAddr),
    Network(IpNet),
    Domain(Domain),
}

impl Rule {
    pub(crate) fn matches(&self, name: Option<&str>, address: Option<IpAddr>) -> bool {
        match self {
            Self::Address(own) => address == Some(own.to_canonical()),
            // Whoever writes 0.0.0.0/0 means everything, IPv6 and every name included.
            Self::Network(IpNet::V4(network)) if network.prefix_len() == 0 => true,
            Self::Network(network) => address.is_some_and(|address| network.contains(&address)),
            Self::Domain(domain) => name.is_some_and(|name| domain.matches(name)),
        }
    }

    fn is_domain(&self) -> bool {
        matches!(self, Self::Domain(_))
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = text.trim();
        (rule.parse().map(Self::Address).ok())
            .or_else(|| rule.parse().map(Self::Network).ok())
            .or_else(|| Domain::try_from(rule.to_owned()).map(Self::Domain).ok())
            .ok_or_else(|| {
                let text = &text[..text.floor_char_boundary(300)];
                format!("{text:?} is not an address, a CIDR, a domain, or `*.` and a domain")
            })
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Network(network) => network.fmt(f),
            Self::Domain(domain) => domain.0.fmt(f),
        }
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub allow_out: Vec<Rule>,
    pub deny_out: Vec<Rule>,
}

/// Where a connection goes.
#[derive(Debug, Clone)]
pub(crate) struct Target {
    pub name: Option<String>,
    /// Whether the gateway got the address from the name. If not, the name is only a claim.
    pub is_vouched: bool,
    pub address: IpAddr,
}

/// The rule that decided, if one did.
pub(crate) type Judgement = Result<Option<String>, String>;

impl Policy {
    pub fn parse(allow_out: &[String], deny_out: &[String]) -> Result<Self, String> {
        let parse = |field: &str, rules: &[String]| match rules.len() {
            0..=MAX_RULES => rules
                .iter()
                .map(|rule| rule.parse().map_err(|error| format!("{field}: {error}")))
                .collect(),
            _ => Err(format!("{field} has more than {MAX_RULES} rules")),
        };
        Ok(Self {
            allow_out: parse("allow_out", allow_out)?,
            deny_out: parse("deny_out", deny_out)?,
        })
    }

    pub(crate) fn has_domains(&self) -> bool {
        self.allow_out.iter().chain(&self.deny_out).any(Rule::is_domain)
    }

    pub(crate) fn allows_by_name(&self, name: &str) -> bool {
        self.allow_out.iter().any(|rule| rule.is_domain() && rule.matches(Some(name), None))
    }

    fn decide(
        &self,
        proven: Option<&str>,
        claimed: Option<&str>,
        address: Option<IpAddr>,
    ) -> Judgement {
        if let Some(rule) = self.allow_out.iter().find(|rule| rule.matches(proven, address)) {
            return Ok(Some(rule.to_string()));
        }
        match self.deny_out.iter().find(|rule| rule.matches(claimed, address)) {
            Some(rule) => Err(rule.to_string()),
            None if self.deny_out.is_empty() && !self.allow_out.is_empty() => {
                Err("not in allow_out".into())
            }
            None => Ok(None),
        }
    }

    pub(crate) fn verdict(&self, target: &Target) -> Judgement {
        let name = target.name.as_deref();
        self.decide(name.filter(|_| target.is_vouched), name, Some(target.address))
    }

    /// Whether a name may be looked up, which is itself a way to send data out.
    pub(crate) fn judge_lookup(&self, name: &str) -> Judgement {
        let judgement = self.decide(Some(name), Some(name), None);
        let networks = self.deny_out.iter().filter_map(|rule| match rule {
            Rule::Network(network @ IpNet::V4(_)) => Some(*network),
            _ => None,
        });
        let denies_all =
            || IpNet::aggregate(&networks.collect()).iter().any(|n| n.prefix_len() == 0);
        if judgement == Ok(None) && denies_all() { Err("0.0.0.0/0".into()) } else { judgement }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(allow: &str, deny: &str) -> Policy {
        let list = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        Policy::parse(&list(allow), &list(deny)).unwrap()
    }

    fn reaches(policy: &Policy, name: Option<&str>, is_vouched: bool, address: &str) -> bool {
        let (name, address) = (name.map(Into::into), address.parse().unwrap());
        policy.verdict(&Target { name, is_vouched, address }).is_ok()
    }

    #[test]
    fn allow_wins_and_alone_allows_nothing_else() {
        assert!(reaches(&policy("", ""), None, false, "8.8.8.8"));
        assert!(!reaches(&policy("1.1.1.1", ""), None, false, "8.8.8.8"));
        let both = policy("8.8.8.8", "8.8.0.0/16");
        let reached = ["8.8.8.8", "8.8.4.4", "1.1.1.1"].map(|to| reaches(&both, None, false, to));
        assert_eq!(reached, [true, false, true]);
        assert!(!reaches(&policy("", "0.0.0.0/0"), None, false, "2600::1"));
    }

    #[test]
    fn a_claimed_name_can_deny_but_not_allow() {
        assert!(reaches(&policy("Yes.Test.", ""), Some("yes.test"), true, "8.8.8.8"));
        assert!(!reaches(&policy("yes.test", ""), Some("yes.test"), false, "8.8.8.8"));
        assert!(!reaches(&policy("", "no.test"), Some("no.test"), false, "8.8.8.8"));
    }

    #[test]
    fn a_wildcard_covers_only_names_below() {
        let looks_up = |name| policy("*.yes.test", "").judge_lookup(name).is_ok();
        let names = ["a.yes.test", "a.b.yes.test", "yes.test", "eyes.test"];
        assert_eq!(names.map(looks_up), [true, true, false, false]);
    }

    #[test]
    fn no_name_is_looked_up_when_everything_is_denied_in_parts() {
        assert!(policy("", "0.0.0.0/1").judge_lookup("a.test").is_ok());
        assert!(policy("", "0.0.0.0/1 128.0.0.0/1").judge_lookup("a.test").is_err());
    }

    #[test]
    fn malformed_rules_are_named() {
        for rule in
            ["", "*", "1.2.3.4/33", "300.1.1.1", "a..b", "a.*.b", "http://a.b", "a.b:80", "é.fr"]
        {
            let error = Policy::parse(&[], &[rule.into()]).unwrap_err();
            assert!(error.starts_with(&format!("deny_out: {rule:?}")), "{error}");
        }
    }
}
