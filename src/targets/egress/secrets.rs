//! Substitutes a secret's value into a request, and scrubs it from the reply.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use errand_core::{Result, Settings, is_secret};
use http_body_util::BodyExt;
use hyper::Request;
use hyper::header::{ACCEPT_ENCODING, AUTHORIZATION, HOST, HeaderValue, SEC_WEBSOCKET_EXTENSIONS};
use memchr::memmem;
use url::form_urlencoded::byte_serialize;

use super::client_context::ClientContext;
use super::dial::Fault;
use super::placeholder::PlaceholderKey;
use super::scrub::{Body, Scrubber, replaced};
use crate::network::{Destination, Pattern, SECRETS};

/// The lengths that a secret's value may have. A shorter value would appear in replies by chance.
const LENGTHS: std::ops::RangeInclusive<usize> = 8..=8192;

pub(super) struct Secret {
    pub name: String,
    pub placeholder: String,
    pub hosts: Vec<Pattern>,
    /// A digest that identifies the value without revealing it.
    pub fingerprint: String,
    value: String,
    /// Replaces the value in each encoding that a reply may use.
    scrubber: Scrubber,
}

impl Secret {
    pub(super) fn new(
        settings: &Settings,
        name: &str,
        hosts: &[Pattern],
        seal: &PlaceholderKey,
    ) -> Result<Self> {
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
        let (placeholder, mut scrubber) = (seal.placeholder(name, &value), Scrubber::default());
        spellings(&value).iter().for_each(|spelling| scrubber.add(spelling, &placeholder));
        // In base64, a replacement of another length would garble everything after it.
        let fitted =
            String::from_iter(placeholder.chars().chain(std::iter::repeat('_')).take(value.len()));
        for engine in [BASE64_STANDARD, BASE64_URL_SAFE] {
            for before in 0..3 {
                let [old, new] = [&value, &fitted].map(|text| in_base64(&engine, text, before));
                scrubber.add(&old, &new);
            }
        }
        let (name, fingerprint) = (name.into(), seal.fingerprint(&value));
        Ok(Self { name, placeholder, hosts: hosts.into(), fingerprint, value, scrubber })
    }

    pub(super) fn is_in(&self, text: &str) -> bool {
        text.contains(&self.value)
    }

    pub(super) fn is_for(&self, to: &Destination) -> bool {
        self.hosts.iter().any(|entry| entry.admits(to))
    }

    /// Its variable and its hosts, for a model.
    pub(super) fn description(&self) -> String {
        let hosts = Vec::from_iter(self.hosts.iter().map(Pattern::to_string));
        format!("${} ({})", self.name, hosts.join(" "))
    }
}

/// The result of substituting secrets into one request.
#[derive(Default)]
pub(super) struct Substitution {
    /// The name of a secret whose value the request now holds, if any.
    pub carries: Option<String>,
    pub scrubber: Scrubber,
}

/// Replaces placeholders with their values, and asks for an uncompressed reply so that it can be
/// scrubbed. The model is told about a placeholder that is left in the URL or the body.
pub(super) fn swap(
    visit: &ClientContext,
    to: &Destination,
    request: Request<Body>,
) -> Result<(Request<Body>, Substitution), Fault> {
    let secrets = Vec::from_iter(visit.egress.secrets.iter().filter(|secret| secret.is_for(to)));
    let ((mut head, body), mut swap) = (request.into_parts(), Substitution::default());
    for (name, header) in head.headers.iter_mut().filter(|(name, _)| *name != HOST) {
        let basic = header.to_str().ok().filter(|_| name == AUTHORIZATION).and_then(|text| {
            let (_, encoded) =
                text.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("basic"))?;
            Some((encoded.trim().to_owned(), BASE64_STANDARD.decode(encoded.trim()).ok()?))
        });
        let filled = match basic.and_then(|(sent, pair)| Some((sent, swap.fill(&secrets, &pair)?)))
        {
            Some((sent, pair)) => {
                let encoded = BASE64_STANDARD.encode(pair);
                swap.scrubber.add(&encoded, &sent);
                Some(format!("Basic {encoded}").into_bytes())
            }
            None => swap.fill(&secrets, header.as_bytes()),
        };
        if let Some(value) = filled.and_then(|text| HeaderValue::from_bytes(&text).ok()) {
            *header = value;
        }
    }
    let target = head.uri.to_string();
    if let Some((path, query)) = target.split_once('?') {
        let pairs = Vec::from_iter(query.split('&').map(|pair| swap.fill_pair(&secrets, pair)));
        head.uri = format!("{path}?{}", pairs.join("&")).parse()?;
    }
    secrets.iter().for_each(|secret| swap.scrubber.extend(&secret.scrubber));
    head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    head.headers.remove("grpc-accept-encoding");
    head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);

    let (visit, to) = (visit.clone(), to.clone());
    let report_placeholders = move |text: &[u8], part: &str| {
        let is_in = |secret: &&Secret| memmem::find(text, secret.placeholder.as_bytes()).is_some();
        for secret in visit.egress.secrets.iter().filter(is_in) {
            visit.notify_model(format!(
                "The {part} of a request to {to} held the placeholder of ${}, which went as it is. \
                 Its value goes only to its own hosts, in a header or in a query parameter with a \
                 name such as `key` or `token`.",
                secret.name
            ));
        }
    };
    report_placeholders(head.uri.to_string().as_bytes(), "URL");
    let body = body.map_frame(move |frame| {
        frame.data_ref().into_iter().for_each(|data| report_placeholders(data, "body"));
        frame
    });
    Ok((Request::from_parts(head, body.boxed_unsync()), swap))
}

impl Substitution {
    /// Replaces the placeholders in `text`. `None` if it has none.
    fn fill(&mut self, secrets: &[&Secret], text: &[u8]) -> Option<Vec<u8>> {
        secrets.iter().fold(None, |filled: Option<Vec<u8>>, secret| {
            let (old, new) = (secret.placeholder.as_bytes(), secret.value.as_bytes());
            let again = replaced(filled.as_deref().unwrap_or(text), old, new);
            again.inspect(|_| self.carries = Some(secret.name.clone())).or(filled)
        })
    }

    /// Fills a query parameter only if its name marks it as a credential. A host might publish any
    /// other parameter, for example as the text of a message or the name of a file.
    fn fill_pair(&mut self, secrets: &[&Secret], pair: &str) -> String {
        let credential = pair.split_once('=').filter(|(name, _)| is_secret(name));
        let found = credential.and_then(|(name, value)| {
            Some((name, secrets.iter().find(|secret| secret.placeholder == value)?))
        });
        let Some((name, secret)) = found else { return pair.into() };
        self.carries = Some(secret.name.clone());
        format!("{name}={}", String::from_iter(byte_serialize(secret.value.as_bytes())))
    }
}

/// The base64 characters that depend only on `text`, when `before` other bytes precede it in the
/// encoded data.
fn in_base64(engine: &impl Engine, text: &str, before: usize) -> String {
    let encoded = engine.encode([&"  "[..before], text].concat());
    encoded[(before * 4).div_ceil(3)..(before + text.len()) * 4 / 3].to_owned()
}

/// The forms that `text` can take in a reply: verbatim, escaped for JSON, and escaped for a URL.
fn spellings(text: &str) -> Vec<String> {
    let json = text.replace('\\', r"\\").replace('"', "\\\"");
    // Go, Gson and .NET also escape what would mean something in HTML.
    let in_safe_json = |(escaped, is_upper): (&str, bool)| {
        let escape = |c: char| match c {
            _ if escaped.contains(c) && is_upper => format!("\\u{:04X}", c as u8),
            _ if escaped.contains(c) => format!("\\u{:04x}", c as u8),
            '"' | '\\' => format!("\\{c}"),
            _ => c.to_string(),
        };
        String::from_iter(text.chars().map(escape))
    };
    let in_safe_jsons = [("<>&", false), ("<>&='", false), ("<>&+'\"`", true)].map(in_safe_json);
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
    [text.into(), json.replace('/', r"\/"), json]
        .into_iter()
        .chain(in_safe_jsons)
        .chain(in_urls)
        .collect()
}
