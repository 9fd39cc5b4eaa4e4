//! `web_search`: the choice of a provider, and what all of them share.

use std::sync::Arc;
use std::time::Duration;

use errand_core::Settings;
use reqwest::StatusCode;
use reqwest::header::{ACCEPT, HeaderMap, RETRY_AFTER};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::http::{self, Http};
use super::providers::{ALL, Answer, Hit, Profile, Query, SearchProvider};
use super::{BACKEND, SEARCH_BACKEND};
use crate::parser::TIMEOUT;
use crate::{Call, Tool, ToolError};

const MAX_LIMIT: usize = 100;
const MAX_QUERY_CHARS: usize = 2_000;
const MAX_PAGES: usize = 10;
const MAX_REPLY: usize = 8 << 20;
/// If a rate limit lifts within this many seconds, wait and retry, up to `MAX_RETRIES` times.
const MAX_WAIT: u64 = 3;
const MAX_RETRIES: usize = 3;

const DESCRIPTION: &str = "Search the web. Returns `data.web`, a list of hits with `title`, `url`, \
    `description` and `position`.";

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// What to search for.
    query: String,
    /// How many hits to return, from 1 to 100.
    #[serde(default = "default_limit")]
    limit: usize,
}

fn default_limit() -> usize {
    5
}

struct Service {
    provider: &'static dyn SearchProvider,
    profile: Profile,
    url: Url,
    key: Option<String>,
    http: Http,
}

pub(super) fn tool(settings: &Settings) -> errand_core::Result<Tool> {
    let timeout = settings.seconds(&TIMEOUT)?;
    let service =
        choose(settings, settings.get(&SEARCH_BACKEND)?, settings.get(&BACKEND)?).map(Arc::new);
    let reason = service.as_ref().err().cloned();
    let handler = move |arguments: Arguments, call: Call| {
        let service = service.clone().map_err(|why| ToolError::new("tool_disabled", why));
        async move { service?.search(arguments, Instant::now() + timeout, &call).await }
    };
    let tool = Tool::new("web_search", DESCRIPTION, handler);
    let tool = tool
        .toolset("web")
        .read_only()
        .leaving_the_host()
        .failure_keys(|_| json!({"success": false}));
    Ok(reason.into_iter().fold(tool, Tool::unavailable))
}

/// The service to use, or why there is none.
fn choose(
    settings: &Settings,
    first: Option<String>,
    second: Option<String>,
) -> Result<Service, String> {
    let named = |setting: &str, name: String| {
        let name = name.trim().to_ascii_lowercase();
        let name = if name == "brave" { "brave-free" } else { &name };
        let Some(provider) = ALL.iter().find(|provider| provider.profile().name == name) else {
            let names: Vec<_> = ALL.iter().map(|provider| provider.profile().name).collect();
            return Err(format!(
                "{setting} is `{name}`, which errand lacks; choose one of {}",
                names.join(", ")
            ));
        };
        Service::new(*provider, settings).unwrap_or_else(|| {
            Err(format!("{setting} is `{name}`, which needs {}", needs(&provider.profile())))
        })
    };
    match (first.map(|name| named(SEARCH_BACKEND.name, name)), second) {
        (Some(Ok(service)), _) => Ok(service),
        // The user chose this provider, so never fall back to another.
        (_, Some(name)) => named(BACKEND.name, name),
        (first, None) => {
            let configured = ALL.iter().find_map(|provider| Service::new(*provider, settings));
            configured.or(first).unwrap_or_else(|| {
                let variables: Vec<_> =
                    ALL.iter().map(|provider| needs(&provider.profile())).collect();
                Err(format!("it has no provider; set one of {}", variables.join(", ")))
            })
        }
    }
}

fn needs(profile: &Profile) -> &'static str {
    profile.key_variable.unwrap_or(profile.url_variable)
}

impl Service {
    /// Returns `None` if the provider's environment variables are not set.
    fn new(
        provider: &'static dyn SearchProvider,
        settings: &Settings,
    ) -> Option<Result<Self, String>> {
        let profile = provider.profile();
        let variable = |name| Some(settings.variable(name)?.trim().to_owned());
        let (key, base) = (profile.key_variable.and_then(variable), variable(profile.url_variable));
        if key.is_none() && !(profile.self_hosted && base.is_some()) {
            return None;
        }
        if key
            .as_ref()
            .is_some_and(|key| key.is_empty() || !key.chars().all(|c| c.is_ascii_graphic()))
        {
            return Some(Err(format!(
                "{} holds characters that no key has; copy it again",
                needs(&profile)
            )));
        }
        let url = Url::parse(base.as_deref().or(profile.default_url)?).ok();
        let Some(mut url) = url.filter(|url| matches!(url.scheme(), "http" | "https")) else {
            return Some(Err(format!(
                "{} must be a URL that starts with http:// or https://",
                profile.url_variable
            )));
        };
        let root = url.path().trim_end_matches('/');
        url.set_path(&format!(
            "{}{}",
            root.strip_suffix(profile.path).unwrap_or(root),
            profile.path
        ));
        Some(Ok(Self { provider, profile, url, key, http: Http::new(settings, None) }))
    }

    async fn search(
        &self,
        arguments: Arguments,
        deadline: Instant,
        call: &Call,
    ) -> Result<Value, ToolError> {
        let (text, limit) = (arguments.query.trim(), arguments.limit.clamp(1, MAX_LIMIT));
        if text.is_empty() || text.chars().count() > MAX_QUERY_CHARS {
            return Err(ToolError::invalid(format!(
                "Give a `query` of 1 to {MAX_QUERY_CHARS} characters."
            )));
        }
        if limit != arguments.limit {
            call.notice(format!("`limit` is {limit}, the nearest that is allowed."));
        }
        let mut hits: Vec<Hit> = Vec::new();
        for page in 0..MAX_PAGES {
            let query = Query { text, limit, page, key: self.key.as_deref() };
            let late =
                |_| Err(self.error("timeout", "it did not answer in time", "Try again later."));
            let answer = match timeout_at(deadline, self.ask(&query)).await.unwrap_or_else(late) {
                Ok(answer) => answer,
                Err(why) if page == 0 => return Err(why),
                Err(why) => {
                    call.notice(format!("There may be more results. {why}"));
                    break;
                }
            };
            answer.notice.filter(|_| page == 0).into_iter().for_each(|notice| call.notice(notice));
            let before = hits.len();
            for hit in answer.hits {
                if hits.len() < limit && hits.iter().all(|earlier| earlier.url != hit.url) {
                    hits.push(hit);
                }
            }
            if !answer.more || hits.len() == limit || hits.len() == before {
                break;
            }
        }
        let web = (1..).zip(hits).map(|(position, Hit { title, url, description })| {
            json!({"title": title, "url": url, "description": description, "position": position})
        });
        Ok(json!({"success": true, "data": {"web": web.collect::<Value>()}}))
    }

    async fn ask(&self, query: &Query<'_>) -> Result<Answer, ToolError> {
        let client = self.http.client_for(&self.url).await?;
        let mut retries = 0;
        loop {
            let request = self.provider.request(&client, self.url.as_str(), query);
            let response =
                request.header(ACCEPT, "application/json").send().await.map_err(http::failure)?;
            let (status, wait) = (response.status(), wait_of(response.headers()));
            let brief = wait.filter(|wait| *wait <= MAX_WAIT && retries < MAX_RETRIES);
            if let Some(wait) = brief.filter(|_| status == StatusCode::TOO_MANY_REQUESTS) {
                retries += 1;
                tokio::time::sleep(Duration::from_secs(wait)).await;
                continue;
            }
            let reply = serde_json::from_slice(&http::body(response, MAX_REPLY).await?);
            if !status.is_success() {
                return Err(self.refusal(status, wait, &reply.unwrap_or_default()));
            }
            let reply = reply.map_err(|_| {
                let advice = format!("The owner should check {}.", self.profile.url_variable);
                self.error("provider_error", "its reply is not JSON", &advice)
            })?;
            let answer = self.provider.answer(&reply, query);
            return answer.map_err(|why| self.error("provider_error", &why, "Try again later."));
        }
    }

    fn refusal(&self, status: StatusCode, wait: Option<u64>, reply: &Value) -> ToolError {
        let places = ["/detail/error", "/error/detail", "/error", "/detail", "/message"];
        let detail = places.iter().find_map(|place| reply.pointer(place)?.as_str());
        let why = format!(
            "HTTP {}{}",
            status.as_u16(),
            detail.map(|d| format!(", {d}")).unwrap_or_default()
        );
        let check = |variable| format!("The owner should check {variable}.");
        // Brave reports a wrong key as a bad parameter.
        let wrong_key = reply["error"]["code"] == "SUBSCRIPTION_TOKEN_INVALID";
        let (kind, advice) = match if wrong_key { 401 } else { status.as_u16() } {
            403 if self.profile.key_variable.is_none() => (
                "invalid_config",
                "The owner should add json to search.formats in its settings.yml.".into(),
            ),
            401 | 403 => ("invalid_config", check(needs(&self.profile))),
            402 | 432 | 433 => {
                ("rate_limited", "The account's credit or plan is used up; tell the owner.".into())
            }
            429 => (
                "rate_limited",
                wait.map_or("Wait, and search less often.".into(), |s| {
                    format!("Try again in {s} s.")
                }),
            ),
            300..400 | 404 | 405 => ("invalid_config", check(self.profile.url_variable)),
            400 | 413 | 414 | 422 => ("invalid_argument", "Shorten or reword the query.".into()),
            _ => ("provider_error", "Try again later.".into()),
        };
        self.error(kind, &why, &advice)
    }

    fn error(&self, kind: &'static str, why: &str, advice: &str) -> ToolError {
        // A service may quote the key that it refuses.
        let why = self.key.as_ref().map_or(why.into(), |key| why.replace(key, "[key]"));
        let (name, why) = (self.profile.name, why.trim_end_matches('.'));
        ToolError::new(kind, format!("The search on {name} failed: {why:.400}. {advice}"))
    }
}

/// The seconds until a rate limit lifts. Brave's headers list, for each window, how many requests
/// remain and when it resets.
fn wait_of(headers: &HeaderMap) -> Option<u64> {
    let numbers = |name: &str| {
        let list = headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        list.split(',').map_while(|number| number.trim().parse::<u64>().ok()).collect::<Vec<_>>()
    };
    let windows = numbers("x-ratelimit-remaining").into_iter().zip(numbers("x-ratelimit-reset"));
    let spent = windows.filter(|(left, _)| *left == 0).map(|(_, reset)| reset).max();
    numbers(RETRY_AFTER.as_str()).first().copied().or(spent)
}
