//! `web_search` and `web_extract`. Both run in the host, whatever the backend.

mod address;
mod document;
mod extract;
mod fetch;
mod http;
mod providers;
mod search;

use std::sync::Arc;

use errand_core::{Result, Settings};

pub(crate) use self::http::{Http, innermost_causes};
use crate::Tool;
use crate::network::Rules;

errand_core::define_keys! { KEYS:
    BACKEND = "web.backend", Text, "",
        "The search provider: `tavily`, `exa`, `firecrawl`, `searxng` or `brave-free`. By default, the first of these whose variable is set.";
    SEARCH_BACKEND = "web.search_backend", Text, "",
        "A search provider that beats `web.backend`, if its variable is set.";
    CHAR_LIMIT = "web.extract_char_limit", Integer, "15000",
        "How many characters of a page `web_extract` returns unless the call says, from 2000 to 500000.";
    ALLOW_PRIVATE = "security.allow_private_urls", Flag, "false",
        "Whether `web_extract` may fetch any private, loopback or link-local address. With `egress` it has no effect.";
}

pub(crate) fn tools(settings: &Settings, egress: Option<Arc<Rules>>) -> Result<Vec<Tool>> {
    Ok(vec![search::tool(settings)?, extract::tool(settings, egress)?])
}
