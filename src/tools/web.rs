//! `web_search` and `web_extract`. Both run in the host, whatever the backend.

mod address;
mod document;
mod extract;
mod fetch;
mod html;
mod http;
mod isolate;
mod providers;
mod search;

use errand_core::KeyKind::{Flag, Integer, List, Number, Text};
use errand_core::{Key, Result, Settings};

pub(crate) use self::http::{Http, causes};
use crate::Tool;

const BACKEND: Key = Key::new(
    "web.backend",
    Text,
    "",
    "The search provider: `tavily`, `exa`, `firecrawl`, `searxng` or `brave-free`. By default, the first of these whose variable is set.",
);
const SEARCH_BACKEND: Key = Key::new(
    "web.search_backend",
    Text,
    "",
    "A search provider that beats `web.backend`, if its variable is set.",
);
const CHAR_LIMIT: Key = Key::new(
    "web.extract_char_limit",
    Integer,
    "15000",
    "How many characters of a page `web_extract` returns unless the call says, from 2000 to 500000.",
);
const MAX_BYTES: Key = Key::new(
    "web.max_bytes",
    Integer,
    "20000000",
    "The largest page that `web_extract` takes, after decompression.",
);
const TIMEOUT: Key = Key::new(
    "web.timeout",
    Number,
    "30",
    "The seconds allowed for a search, for fetching a page, and again for converting it.",
);
const PRIVATE_HOSTS: Key = Key::new(
    "web.private_hosts",
    List,
    "",
    "Host names and addresses, as URLs spell them, that `web_extract` may fetch though they are private.",
);
const ALLOW_PRIVATE: Key = Key::new(
    "security.allow_private_urls",
    Flag,
    "false",
    "Whether `web_extract` may fetch any private, loopback or link-local address.",
);

pub(super) const KEYS: &[&Key] =
    &[&BACKEND, &SEARCH_BACKEND, &CHAR_LIMIT, &MAX_BYTES, &TIMEOUT, &PRIVATE_HOSTS, &ALLOW_PRIVATE];

pub(super) fn tools(settings: &Settings) -> Result<Vec<Tool>> {
    Ok(vec![search::tool(settings)?, extract::tool(settings)?])
}
