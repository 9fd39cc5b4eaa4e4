//! The search services: how to ask each, and how to read its answer.

use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};

/// The most characters of a hit's title or description.
const MAX_FIELD_CHARS: usize = 2_000;

pub(super) struct Hit {
    pub title: String,
    pub url: String,
    pub description: String,
}

/// One page of an answer.
#[derive(Default)]
pub(super) struct Answer {
    pub hits: Vec<Hit>,
    /// Whether the next page may have more.
    pub more: bool,
    pub notice: Option<String>,
}

pub(super) struct Query<'a> {
    pub text: &'a str,
    pub limit: usize,
    /// The page number, counted from 0.
    pub page: usize,
    pub key: Option<&'a str>,
}

/// A search service's name, environment variables and address.
pub(super) struct Profile {
    pub name: &'static str,
    pub key_variable: Option<&'static str>,
    pub url_variable: &'static str,
    pub default_url: Option<&'static str>,
    /// Whether the service can be self-hosted, in which case it needs no key.
    pub self_hosted: bool,
    pub path: &'static str,
}

pub(super) trait SearchProvider: Sync {
    fn profile(&self) -> Profile;

    fn request(&self, client: &Client, url: &str, query: &Query) -> RequestBuilder;

    /// Parses a reply with a 2xx status. The error says why the reply is unusable.
    fn answer(&self, reply: &Value, query: &Query) -> Result<Answer, String>;
}

/// The providers, in order of preference.
pub(super) const ALL: &[&dyn SearchProvider] = &[&Tavily, &Exa, &Firecrawl, &Searxng, &Brave];

/// The hits in `list`, each described by the first of `fields` that has text.
fn hits(list: &Value, fields: &[&str]) -> Result<Answer, String> {
    let text = |value: &Value| -> String {
        let parts = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let parts: Vec<_> = parts.iter().filter_map(Value::as_str).collect();
        parts.join(" ").trim().chars().take(MAX_FIELD_CHARS).collect()
    };
    let hit = |item: &Value| {
        let url = item["url"].as_str().filter(|url| !url.is_empty())?.to_owned();
        let description =
            fields.iter().map(|field| text(&item[field])).find(|text| !text.is_empty());
        Some(Hit { title: text(&item["title"]), url, description: description.unwrap_or_default() })
    };
    let list = list.as_array().ok_or("its reply has no list of results")?;
    Ok(Answer { hits: list.iter().filter_map(hit).collect(), ..Answer::default() })
}

/// Adds the key, if there is one, as a header that is never logged.
fn keyed(request: RequestBuilder, header: &str, prefix: &str, query: &Query) -> RequestBuilder {
    let value =
        query.key.map(|key| reqwest::header::HeaderValue::try_from(format!("{prefix}{key}")));
    let Some(Ok(mut value)) = value else { return request };
    value.set_sensitive(true);
    request.header(header, value)
}

struct Tavily;

impl Tavily {
    const MAX_RESULTS: usize = 20;
}

impl SearchProvider for Tavily {
    fn profile(&self) -> Profile {
        Profile {
            name: "tavily",
            key_variable: Some("TAVILY_API_KEY"),
            url_variable: "TAVILY_BASE_URL",
            default_url: Some("https://api.tavily.com"),
            self_hosted: false,
            path: "/search",
        }
    }

    fn request(&self, client: &Client, url: &str, query: &Query) -> RequestBuilder {
        let body = json!({"query": query.text, "max_results": query.limit.min(Self::MAX_RESULTS)});
        keyed(client.post(url).json(&body), "authorization", "Bearer ", query)
    }

    fn answer(&self, reply: &Value, query: &Query) -> Result<Answer, String> {
        let notice = format!("Tavily gives at most {} results.", Self::MAX_RESULTS);
        let notice = (query.limit > Self::MAX_RESULTS).then_some(notice);
        Ok(Answer { notice, ..hits(&reply["results"], &["content"])? })
    }
}

struct Exa;

impl SearchProvider for Exa {
    fn profile(&self) -> Profile {
        Profile {
            name: "exa",
            key_variable: Some("EXA_API_KEY"),
            url_variable: "EXA_BASE_URL",
            default_url: Some("https://api.exa.ai"),
            self_hosted: false,
            path: "/search",
        }
    }

    fn request(&self, client: &Client, url: &str, query: &Query) -> RequestBuilder {
        // Without `contents`, a result has no snippet.
        let contents = json!({"highlights": {"maxCharacters": 500}});
        let body = json!({"query": query.text, "numResults": query.limit, "contents": contents});
        keyed(client.post(url).json(&body), "x-api-key", "", query)
    }

    fn answer(&self, reply: &Value, _: &Query) -> Result<Answer, String> {
        hits(&reply["results"], &["highlights", "summary", "text"])
    }
}

struct Firecrawl;

impl SearchProvider for Firecrawl {
    fn profile(&self) -> Profile {
        Profile {
            name: "firecrawl",
            key_variable: Some("FIRECRAWL_API_KEY"),
            url_variable: "FIRECRAWL_API_URL",
            default_url: Some("https://api.firecrawl.dev"),
            self_hosted: true,
            path: "/v2/search",
        }
    }

    fn request(&self, client: &Client, url: &str, query: &Query) -> RequestBuilder {
        let body = json!({"query": query.text, "limit": query.limit});
        keyed(client.post(url).json(&body), "authorization", "Bearer ", query)
    }

    fn answer(&self, reply: &Value, _: &Query) -> Result<Answer, String> {
        if reply["success"] != true {
            return Err(reply["error"].as_str().unwrap_or("its reply does not say success").into());
        }
        let notice =
            reply["warning"].as_str().map(|warning| format!("Firecrawl says: {warning:.300}"));
        Ok(Answer {
            notice,
            ..hits(reply["data"].get("web").unwrap_or(&json!([])), &["description"])?
        })
    }
}

struct Searxng;

impl SearchProvider for Searxng {
    fn profile(&self) -> Profile {
        Profile {
            name: "searxng",
            key_variable: None,
            url_variable: "SEARXNG_URL",
            default_url: None,
            self_hosted: true,
            path: "/search",
        }
    }

    fn request(&self, client: &Client, url: &str, query: &Query) -> RequestBuilder {
        let page = (query.page + 1).to_string();
        client.get(url).query(&[("q", query.text), ("format", "json"), ("pageno", &page)])
    }

    fn answer(&self, reply: &Value, _: &Query) -> Result<Answer, String> {
        let answer = hits(&reply["results"], &["content"])?;
        let describe = |engine: &Value| match (engine[0].as_str(), engine[1].as_str()) {
            (Some(name), Some(cause)) => format!("{name} ({cause})"),
            _ => engine.to_string(),
        };
        let silent = reply["unresponsive_engines"].as_array().into_iter().flatten().map(describe);
        let silent = silent.collect::<Vec<_>>().join(", ");
        if answer.hits.is_empty() && !silent.is_empty() {
            return Err(format!("it has no results, and these engines did not respond: {silent}"));
        }
        let notice =
            (!silent.is_empty()).then(|| format!("These engines did not respond: {silent:.300}."));
        Ok(Answer { more: true, notice, ..answer })
    }
}

struct Brave;

impl SearchProvider for Brave {
    fn profile(&self) -> Profile {
        Profile {
            name: "brave-free",
            key_variable: Some("BRAVE_SEARCH_API_KEY"),
            url_variable: "BRAVE_SEARCH_BASE_URL",
            default_url: Some("https://api.search.brave.com"),
            self_hosted: false,
            path: "/res/v1/web/search",
        }
    }

    fn request(&self, client: &Client, url: &str, query: &Query) -> RequestBuilder {
        // `offset` counts pages of `count`, which is at most 20.
        let request = client.get(url).query(&[("q", query.text), ("text_decorations", "false")]);
        let request = request.query(&[("count", query.limit.min(20)), ("offset", query.page)]);
        keyed(request, "x-subscription-token", "", query)
    }

    fn answer(&self, reply: &Value, query: &Query) -> Result<Answer, String> {
        // A search that finds nothing has no `web` at all.
        if reply["type"] == "search" && reply["web"].is_null() {
            return Ok(Answer::default());
        }
        let more = query.limit > 20 && reply["query"]["more_results_available"] == true;
        Ok(Answer { more, ..hits(&reply["web"]["results"], &["description"])? })
    }
}
