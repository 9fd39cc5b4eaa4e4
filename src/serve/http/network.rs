//! A sandbox's network as E2B describes it, and as `egress` applies it.

use errand::Session;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::refusal::{Answer, Refusal};

const EVERY_ADDRESS: [&str; 2] = ["0.0.0.0/0", "::/0"];
const MAX_ENTRIES: usize = 1000;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    pub allow_public_traffic: Option<bool>,
    /// The `Host` that the sandbox's servers are shown. `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(flatten, skip_serializing)]
    pub others: Map<String, Value>,
}

/// Whether a client has asked for anything with this value.
pub fn asks(value: &Value) -> bool {
    match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        other => !other.is_null(),
    }
}

impl Network {
    /// The client can close what the server's `egress` allows, and can open nothing more. As in E2B, an
    /// allowed entry beats a denied one.
    pub async fn apply(&self, allows_internet: Option<bool>, session: &Session) -> Answer<()> {
        let is_given_anyway =
            |name: &str, value: &Value| name == "exposeLocalhostPorts" && value == true;
        if let Some((name, _)) =
            self.others.iter().find(|it| asks(it.1) && !is_given_anyway(it.0, it.1))
        {
            return Err(Refusal::unsupported(
                &format!("the network option {name:.40}"),
                "leave it out",
            ));
        }
        let has_all = |list: &[String]| list.iter().any(|it| it == EVERY_ADDRESS[0]);
        let (allowed, mut denied) = (hosts(&self.allow_out)?, hosts(&self.deny_out)?);
        let is_closed = allows_internet == Some(false) || has_all(&self.deny_out);
        denied.retain(|it| !allowed.contains(it));
        let only = is_closed.then_some(&allowed[..]);
        let (only, denied) =
            if has_all(&self.allow_out) { (None, &[][..]) } else { (only, &denied[..]) };
        if session.egress().is_none() && only.is_none() && denied.is_empty() {
            return Ok(());
        }
        if let Some(host) = allowed.iter().find(|it| !session.may_reach(it)) {
            let why = format!(
                "the server does not let sandboxes reach {host}: its owner can add that to egress.allow"
            );
            return Err(Refusal::invalid(why));
        }
        match session.narrow_egress(only, denied).await {
            Err(_) if only.is_none() && denied.is_empty() => Ok(()),
            narrowed => Ok(narrowed?),
        }
    }
}

/// The entries as `egress` writes them, without those for every address.
fn hosts(entries: &[String]) -> Answer<Vec<String>> {
    if entries.len() > MAX_ENTRIES {
        return Err(Refusal::invalid(format!("a list may have {MAX_ENTRIES} hosts at most")));
    }
    let host = |entry: &String| {
        let range = entry.parse::<ipnet::IpNet>();
        if range.as_ref().is_ok_and(|it| it.prefix_len() < it.max_prefix_len()) {
            return Err(Refusal::unsupported(
                &format!("the range {entry}"),
                "list names or single addresses",
            ));
        }
        Ok(match range.map(|it| it.addr()).or_else(|_| entry.parse()) {
            Ok(std::net::IpAddr::V6(address)) => format!("[{address}]"),
            Ok(address) => address.to_string(),
            Err(_) => entry.clone(),
        })
    };
    entries.iter().filter(|it| !EVERY_ADDRESS.contains(&it.as_str())).map(host).collect()
}
