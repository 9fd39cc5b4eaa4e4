//! `web_search`: SearXNG's client against a real searx, and the others against stand-ins.

use std::process::Stdio;

use errand::{Session, ToolResult};
use errand_fixtures::{Suite, Target, eventually, scratch_dir};
use serde_json::{Value, json};

use super::{Site, reply, sealed, session};
use crate::harness::{Extra, Place, capable, text};

pub fn add(suite: &mut Suite) {
    let installed = std::path::Path::new("/usr/bin/searx-run").exists();
    let missing = (!installed).then(|| "it is not installed; run scripts/test --all".to_owned());
    let missing =
        errand_fixtures::left_to_the_full_run().or(missing).map(|why| format!("searx: {why}"));
    suite.test_if(
        missing.clone(),
        "web::searx_pages_and_reports_outages",
        searx_pages_and_reports_outages,
    );
    let missing = missing.or(Target::Docker.missing());
    suite.test_if(
        missing,
        "web::a_script_digests_hits_with_no_network",
        a_script_digests_hits_with_no_network,
    );
    suite.test("web::each_vendor_is_asked_in_its_own_way", each_vendor_is_asked_in_its_own_way);
    suite.test("web::a_vendors_refusal_names_the_remedy", a_vendors_refusal_names_the_remedy);
    suite.test("web::brave_is_paged_within_its_rate_limit", brave_is_paged_within_its_rate_limit);
    suite.test("web::the_provider_is_chosen_in_order", the_provider_is_chosen_in_order);
    suite.test("web::doctor_says_why_there_is_no_search", doctor_says_why_there_is_no_search);
    suite.on(capable(), "web::a_key_stays_in_the_host", a_key_stays_in_the_host);
}

/// A query that must arrive as it is.
const QUERY: &str = "a&b=c #é+\"d\"";
const KEY: &str = "the-test-key";

/// Starts searx, whose hits are pages of `site`. Returns its URL, and the process.
async fn searx(site: &Site) -> (String, tokio::process::Child) {
    let address = std::net::TcpListener::bind("127.0.0.1:0")
        .and_then(|free| free.local_addr())
        .expect("a port");
    let settings = include_str!("../../../fixtures/web/searx.yml");
    let settings = settings.replace("PORT", &address.port().to_string()).replace("SITE", &site.url);
    let path = scratch_dir("searx").join(format!("{}.yml", address.port()));
    std::fs::write(&path, settings).expect("its settings");
    let mut command = tokio::process::Command::new("/usr/bin/searx-run");
    command.env("SEARX_SETTINGS_PATH", path).stdout(Stdio::null()).stderr(Stdio::null());
    let child = command.kill_on_drop(true).spawn().expect("searx starts");
    eventually("searx listens", || async { tokio::net::TcpStream::connect(address).await.is_ok() })
        .await;
    (format!("http://{address}"), child)
}

async fn pages() -> Site {
    Site::start(|request, _| async move {
        let page = format!("<title>T</title><p>Text of {}</p>", request.uri.path());
        reply(200, &[("content-type", "text/html")], page)
    })
    .await
}

async fn search(session: &Session, query: &str, limit: usize) -> ToolResult {
    session.call("web_search", json!({"query": query, "limit": limit})).await
}

fn count(result: &ToolResult) -> Option<usize> {
    result["data"]["web"].as_array().map(Vec::len)
}

async fn searx_pages_and_reports_outages() {
    let site = pages().await;
    let (url, _searx) = searx(&site).await;
    let session = session(&[("$SEARXNG_URL", json!(format!("{url}/search/")))]);
    let hit = json!({"title": "Page 1", "url": site.at("/page/1"), "description": format!("About {QUERY}"), "position": 1});
    assert_eq!(*search(&session, QUERY, 1).await, json!({"success": true, "data": {"web": [hit]}}));
    assert_eq!(count(&session.call("web_search", json!({"query": "a"})).await), Some(5));
    assert_eq!(search(&session, "a", 12).await["data"]["web"][11]["title"], "Page 12");
    assert_eq!(count(&search(&session, "a", 500).await), Some(25));
    assert_eq!(
        *search(&session, "nothing", 5).await,
        json!({"success": true, "data": {"web": []}})
    );
    let outage = search(&session, "outage", 5).await;
    assert_eq!(outage["success"], false, "{outage}");
    assert!(text(&outage["error"]).contains("did not respond: pages ("), "{outage}");
    assert_eq!(search(&session, " ", 5).await["error_kind"], "invalid_argument");
}

async fn a_script_digests_hits_with_no_network() {
    let site = pages().await;
    let (url, _searx) = searx(&site).await;
    let extra = [
        ("$SEARXNG_URL", json!(url)),
        ("web.private_hosts", json!(["127.0.0.1"])),
        ("terminal.docker_network", json!(false)),
        ("terminal.container_persistent", json!(false)),
    ];
    let place = Place::with(Target::Docker, &sealed(&extra)).await;
    let script = "import os\nfrom hermes_tools import web_extract, web_search\n\
                  print(os.listdir('/sys/class/net'), 'SEARXNG_URL' in os.environ)\n\
                  for hit in web_search('tides', limit=2)['data']['web']:\n    \
                  print(hit['title'], web_extract([hit['url']])['results'][0]['content'], sep=': ')";
    assert_eq!(
        place.py(script).await,
        "['lo'] False\nPage 1: Text of /page/1\nPage 2: Text of /page/2\n"
    );
    place.close().await.expect("it closes");
}

/// The variables that point a vendor's client at `site`.
fn vendor(name: &str, site: &Site) -> [(&'static str, Value); 2] {
    let (key, url) = match name {
        "tavily" => ("$TAVILY_API_KEY", "$TAVILY_BASE_URL"),
        "exa" => ("$EXA_API_KEY", "$EXA_BASE_URL"),
        "firecrawl" => ("$FIRECRAWL_API_KEY", "$FIRECRAWL_API_URL"),
        "brave" => ("$BRAVE_SEARCH_API_KEY", "$BRAVE_SEARCH_BASE_URL"),
        _ => ("$UNUSED", "$SEARXNG_URL"),
    };
    [(key, json!(KEY)), (url, json!(site.url))]
}

/// Answers each request with the next of `bodies`, and then with the last again.
async fn stand_in(status: u16, bodies: Vec<Value>) -> Site {
    Site::start(move |_, count| {
        std::future::ready(reply(status, &[], bodies[count.min(bodies.len() - 1)].to_string()))
    })
    .await
}

async fn each_vendor_is_asked_in_its_own_way() {
    let item =
        |field: &str, snippet| json!([{"title": "T", "url": "https://a.test/", field: snippet}]);
    let bearer = format!("Bearer {KEY}");
    let brave = "/res/v1/web/search?q=a%26b%3Dc+%23%C3%A9%2B%22d%22&text_decorations=false&count=3&offset=0";
    for (name, replies, target, (header, value), body) in [
        (
            "tavily",
            [json!({"results": item("content", json!("S s"))}), json!({"results": []})],
            "/search",
            ("authorization", &*bearer),
            json!({"query": QUERY, "max_results": 3}),
        ),
        (
            "exa",
            [json!({"results": item("highlights", json!(["S", "s"]))}), json!({"results": []})],
            "/search",
            ("x-api-key", KEY),
            json!({"query": QUERY, "numResults": 3, "contents": {"highlights": {"maxCharacters": 500}}}),
        ),
        (
            "firecrawl",
            [
                json!({"success": true, "data": {"web": item("description", json!("S s"))}}),
                json!({"success": true, "data": {}}),
            ],
            "/v2/search",
            ("authorization", &*bearer),
            json!({"query": QUERY, "limit": 3}),
        ),
        (
            "brave",
            [
                json!({"type": "search", "web": {"results": item("description", json!("S s"))}}),
                json!({"type": "search"}),
            ],
            brave,
            ("x-subscription-token", KEY),
            Value::Null,
        ),
    ] {
        let site = stand_in(200, [&replies[..], &[json!({"status": "ok"})]].concat()).await;
        let session = session(&vendor(name, &site));
        let hit =
            json!({"title": "T", "url": "https://a.test/", "description": "S s", "position": 1});
        assert_eq!(
            *search(&session, QUERY, 3).await,
            json!({"success": true, "data": {"web": [hit]}}),
            "{name}"
        );
        let (request, sent) = &site.requests()[0];
        assert_eq!((request.uri.to_string().as_str(), sent), (target, &body));
        assert_eq!(request.headers[header], value);
        assert_eq!(count(&search(&session, QUERY, 3).await), Some(0), "{name}");
        assert_eq!(search(&session, QUERY, 3).await["error_kind"], "provider_error", "{name}");
    }
}

async fn a_vendors_refusal_names_the_remedy() {
    let brave = json!({"error": {"code": "SUBSCRIPTION_TOKEN_INVALID", "detail": "Bad token."}});
    for (name, status, body, kind, words) in [
        (
            "tavily",
            401,
            json!({"detail": {"error": format!("No {KEY}")}}),
            "invalid_config",
            "No [key]. The owner should check TAVILY_API_KEY",
        ),
        (
            "tavily",
            432,
            json!({"detail": {"error": "Over the plan"}}),
            "rate_limited",
            "Over the plan",
        ),
        (
            "exa",
            402,
            json!({"error": "No credits", "tag": "NO_MORE_CREDITS"}),
            "rate_limited",
            "No credits",
        ),
        (
            "firecrawl",
            429,
            json!({"success": false, "error": "Slow down"}),
            "rate_limited",
            "Slow down",
        ),
        (
            "firecrawl",
            200,
            json!({"success": false, "error": "It broke"}),
            "provider_error",
            "It broke",
        ),
        ("brave", 422, brave, "invalid_config", "BRAVE_SEARCH_API_KEY"),
        ("brave", 503, Value::Null, "provider_error", "HTTP 503"),
        ("searxng", 403, Value::Null, "invalid_config", "search.formats"),
    ] {
        let site = stand_in(status, vec![body]).await;
        let result = search(&session(&vendor(name, &site)), "a", 5).await;
        assert_eq!(
            [&result["success"], &result["error_kind"]],
            [&json!(false), &json!(kind)],
            "{result}"
        );
        assert!(text(&result["error"]).contains(words), "{result}");
    }
    let elsewhere = pages().await;
    let target = elsewhere.url.clone();
    let moved =
        Site::start(move |_, _| std::future::ready(reply(307, &[("location", &target)], ""))).await;
    assert!(search(&session(&vendor("exa", &moved)), "a", 5).await.is_error());
    assert_eq!(elsewhere.requests().len(), 0, "a key must not follow a redirect");
}

async fn brave_is_paged_within_its_rate_limit() {
    let site = Site::start(|_, count| async move {
        let limited = |left| {
            reply(429, &[("x-ratelimit-remaining", left), ("x-ratelimit-reset", "0, 86400")], "")
        };
        let hits: Vec<_> =
            (0..20).map(|n| json!({"url": format!("https://a.test/{}", count * 9 + n)})).collect();
        let page = json!({"query": {"more_results_available": true}, "web": {"results": hits}});
        match count {
            0 | 2 => reply(200, &[], page.to_string()),
            1 => limited("0, 500"),
            _ => limited("0, 0"),
        }
    })
    .await;
    let result = search(&session(&vendor("brave", &site)), "a", 50).await;
    assert_eq!(count(&result), Some(38), "the two pages share two hits: {result}");
    assert!(text(&result["notice"]).contains("Try again in 86400 s"), "{result}");
    let offsets: Vec<_> =
        site.requests().iter().filter_map(|(r, _)| r.uri.query()?.chars().last()).collect();
    assert_eq!(offsets, ['0', '1', '1', '2']);
}

async fn the_provider_is_chosen_in_order() {
    let site = stand_in(500, vec![Value::Null]).await;
    let two = [vendor("searxng", &site), vendor("exa", &site)].concat();
    let said = async |base: Extra<'_>, extra: Extra<'_>| {
        let session = session(&[base, extra].concat());
        let result = search(&session, "a", 5).await;
        let offered = session.tools().iter().any(|tool| tool.name == "web_search");
        assert_eq!(offered, result["error_kind"] != "tool_disabled", "{result}");
        assert_eq!(session.why_not_offered("web_extract"), None);
        text(&result["error"]).to_owned()
    };
    let named = |search: &str, general: &str| {
        [("web.search_backend", json!(search)), ("web.backend", json!(general))]
    };
    for (extra, words) in [
        (named("", ""), "on exa"),
        (named("", "SearXNG"), "on searxng"),
        (named("searxng", "exa"), "on searxng"),
        (named("tavily", "searxng"), "on searxng"),
        (named("", "tavily"), "needs TAVILY_API_KEY"),
        (named("", "ddgs"), "which errand lacks"),
    ] {
        let error = said(&two, &extra).await;
        assert!(error.contains(words), "{error}");
    }
    assert!(said(&[], &[]).await.contains("no provider; set one of TAVILY_API_KEY"));
    assert!(
        said(&[], &[("$SEARXNG_URL", json!("localhost:8888"))])
            .await
            .contains("starts with http://")
    );
}

async fn doctor_says_why_there_is_no_search() {
    let place = Place::with(Target::Local, &sealed(&[])).await;
    let output = place.errand().arg("doctor").output().await.expect("errand runs");
    let said = String::from_utf8_lossy(&output.stdout);
    let line = said.lines().find(|line| line.contains("web_search is not offered"));
    assert!(line.is_some_and(|line| line.contains("TAVILY_API_KEY")), "{output:?}");
}

/// The key is in the environment of the real binary, which is what commands inherit from.
async fn a_key_stays_in_the_host(target: Target) {
    let site = stand_in(200, vec![json!({"results": [{"url": "https://a.test/"}]})]).await;
    let place = Place::with(target, &sealed(&vendor("tavily", &site))).await;
    let script = "import os\nfrom hermes_tools import terminal, web_search\n\
                  print(web_search('a'), os.environ, terminal('env'))";
    let arguments = json!({"code": script}).to_string();
    let output = place.errand().args(["call", "execute_code", &arguments]).output().await;
    let said = String::from_utf8(output.expect("errand runs").stdout).expect("text");
    assert!(said.contains("https://a.test/") && said.contains("PATH=") && !said.contains(KEY));
    assert_eq!(site.requests()[0].0.headers["authorization"], format!("Bearer {KEY}"));
}
