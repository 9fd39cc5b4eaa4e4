//! A secret's value goes into a request's headers, and is taken out of the reply.

use base64::prelude::{BASE64_STANDARD, Engine};
use errand_core::{Result, Settings, random_hex};
use hyper::HeaderMap;
use hyper::header::{ACCEPT_ENCODING, AUTHORIZATION, HOST, HeaderValue, SEC_WEBSOCKET_EXTENSIONS};

use super::scrub::Scrubber;
use crate::network::{Destination, Pattern, SECRETS};

/// A shorter value would turn up in replies by chance.
const LENGTHS: std::ops::RangeInclusive<usize> = 8..=8192;

pub(super) struct Secret {
    pub name: String,
    /// As long as the value, so that replacing one with the other keeps a body's length.
    pub placeholder: String,
    value: String,
    hosts: Vec<Pattern>,
}

impl Secret {
    pub(super) fn new(settings: &Settings, name: &str, hosts: &[Pattern]) -> Result<Self> {
        let invalid = |why| settings.invalid(&SECRETS, format!("{name} {why}"));
        let value = settings.variable(name).ok_or_else(|| {
            invalid("is not set: export it to errand, or put it in the .env file beside the config")
        })?;
        if !LENGTHS.contains(&value.len())
            || !value.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        {
            return Err(invalid(
                "must have 8 to 8192 printable ASCII characters, to go in a header",
            ));
        }
        let mark = if value.len() >= 20 { "errand_" } else { "" };
        let placeholder = format!("{mark}{}", random_hex(value.len() - mark.len()));
        Ok(Self { name: name.into(), placeholder, value, hosts: hosts.into() })
    }

    pub(super) fn is_in(&self, text: &str) -> bool {
        text.contains(&self.value)
    }

    pub(super) fn is_for(&self, to: &Destination) -> bool {
        self.hosts.iter().any(|entry| entry.admits(to))
    }
}

/// What was done to one request.
pub(super) struct Swap {
    /// A secret whose value it now holds.
    pub carries: Option<String>,
    pub scrubber: Scrubber,
}

/// Puts the values in place of their placeholders, and asks for a reply that can be searched.
pub(super) fn swap(secrets: &[&Secret], headers: &mut HeaderMap) -> Swap {
    let mut swap = Swap { carries: None, scrubber: Scrubber::default() };
    for (name, header) in headers.iter_mut().filter(|(name, _)| *name != HOST) {
        let basic = header.to_str().ok().filter(|_| name == AUTHORIZATION).and_then(|text| {
            let (_, encoded) =
                text.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("basic"))?;
            Some((encoded.trim().to_owned(), BASE64_STANDARD.decode(encoded.trim()).ok()?))
        });
        let mut fill = |text: &[u8]| {
            let mut text = text.to_vec();
            let mut is_changed = false;
            for secret in secrets {
                if super::scrub::replace(
                    &mut text,
                    secret.placeholder.as_bytes(),
                    secret.value.as_bytes(),
                ) {
                    (is_changed, swap.carries) = (true, Some(secret.name.clone()));
                }
            }
            is_changed.then_some(text)
        };
        let filled = match basic.and_then(|(sent, pair)| Some((sent, fill(&pair)?))) {
            Some((sent, pair)) => {
                let encoded = BASE64_STANDARD.encode(pair);
                swap.scrubber.add(&encoded, &sent);
                Some(format!("Basic {encoded}").into_bytes())
            }
            None => fill(header.as_bytes()),
        };
        if let Some(value) = filled.and_then(|text| HeaderValue::from_bytes(&text).ok()) {
            *header = value;
        }
    }
    for secret in secrets {
        for (spelling, stand_in) in
            spellings(&secret.value).iter().zip(spellings(&secret.placeholder))
        {
            swap.scrubber.add(spelling, &stand_in);
        }
    }
    headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
    swap
}

/// As it is, in JSON, in a URL, and within base64 at each alignment.
fn spellings(text: &str) -> Vec<String> {
    let json = text.replace('\\', r"\\").replace('"', "\\\"");
    let in_base64 = |before: usize| {
        let encoded = BASE64_STANDARD.encode([&"  "[..before], text].concat());
        encoded[(before * 4).div_ceil(3)..(before + text.len()) * 4 / 3].to_owned()
    };
    // Encoders differ in what they keep, in their case, and in how they write a space.
    let in_url = |kept: &str, is_upper: bool, space: &str| {
        let escape = |c: char| match c {
            _ if c.is_ascii_alphanumeric() || kept.contains(c) => c.to_string(),
            ' ' => space.into(),
            _ if is_upper => format!("%{:02X}", c as u8),
            _ => format!("%{:02x}", c as u8),
        };
        String::from_iter(text.chars().map(escape))
    };
    let in_urls = ["-_.~", "-_.~/", "-_.*", "-_.~!*'()"].into_iter().flat_map(|kept| {
        [(true, "%20"), (true, "+"), (false, "%20"), (false, "+")]
            .map(|(is_upper, space)| in_url(kept, is_upper, space))
    });
    [text.into(), json.replace('/', r"\/"), json, in_base64(0), in_base64(1), in_base64(2)]
        .into_iter()
        .chain(in_urls)
        .collect()
}
