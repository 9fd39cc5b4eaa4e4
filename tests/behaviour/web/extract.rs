//! `web_extract`.

use std::io::Write;
use std::sync::Arc;

use errand::{CancellationToken, Session};
use errand_fixtures::{Suite, Target, eventually};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{Site, reply, sealed, session};
use crate::harness::{Extra, Place, capable, text};

pub fn add(suite: &mut Suite) {
    suite.test("web::results_keep_the_order_given", results_keep_the_order_given);
    suite.test("web::an_article_becomes_markdown", an_article_becomes_markdown);
    suite.test("web::charsets_are_honoured", charsets_are_honoured);
    suite.test("web::text_passes_and_pictures_do_not", text_passes_and_pictures_do_not);
    suite.test("web::a_pdf_gives_its_text", a_pdf_gives_its_text);
    suite.test("web::a_malformed_document_fails_alone", a_malformed_document_fails_alone);
    suite.test("web::size_and_time_are_limited", size_and_time_are_limited);
    suite.test(
        "web::private_addresses_are_refused_at_each_hop",
        private_addresses_are_refused_at_each_hop,
    );
    suite.test("web::proxy_variables_are_honoured", proxy_variables_are_honoured);
    suite.test("web::bad_arguments_are_named", bad_arguments_are_named);
    suite.on(capable(), "web::a_long_page_is_cut_and_kept", a_long_page_is_cut_and_kept);
}

const HTML: (&str, &str) = ("content-type", "text/html");

pub(super) fn open(extra: Extra) -> Session {
    session(&[&[("security.allow_private_urls", json!(true))], extra].concat())
}

pub(super) async fn extract(session: &Session, url: &str) -> Value {
    session.call("web_extract", json!({"urls": [url]})).await["results"][0].clone()
}

pub async fn serve(content_type: &'static str, body: impl Into<Vec<u8>>) -> Site {
    let body = body.into();
    Site::start(move |_, _| {
        std::future::ready(reply(200, &[("content-type", content_type)], body.clone()))
    })
    .await
}

pub(super) async fn read(content_type: &'static str, body: impl Into<Vec<u8>>) -> Value {
    extract(&open(&[]), &serve(content_type, body).await.url).await
}

async fn results_keep_the_order_given() {
    let last_asked = Arc::new(Notify::new());
    let site = Site::start(move |request, _| {
        let last_asked = last_asked.clone();
        async move {
            match request.uri.path() {
                "/slow" => {
                    // Only a parallel fetch gets past this.
                    last_asked.notified().await;
                    reply(200, &[HTML], "<title>Slow</title><p>late</p>")
                }
                "/empty" => {
                    last_asked.notify_one();
                    reply(200, &[HTML], "<div id=app></div><script>run()</script>")
                }
                _ => reply(500, &[HTML], "<p>oops</p>"),
            }
        }
    })
    .await;
    let urls = json!([site.at("/fails"), {"href": site.at("/slow")}, {"url": site.at("/empty")}]);
    let result = open(&[]).call("web_extract", json!({"urls": urls})).await;
    let [failed, slow, empty] = [0, 1, 2].map(|index| &result["results"][index]);
    assert!(text(&failed["error"]).contains("500") && failed["content"] == "", "{result}");
    assert_eq!(
        *slow,
        json!({"url": site.at("/slow"), "title": "Slow", "content": "late", "error": null})
    );
    assert_eq!(
        [&empty["empty"], &empty["content"], &empty["error"]],
        [&json!(true), &json!(""), &Value::Null]
    );
}

async fn an_article_becomes_markdown() {
    let prose = "<p>Tides rise and fall, twice a day, as the moon pulls on the sea.</p>"
        .replace(".<", &format!(". {}<", "So it goes, on and on. ".repeat(20)));
    let page = format!(
        "<title>Tides &amp; moons</title><nav><a href=/>Menu</a></nav><article><h2>Causes</h2>{prose}{prose}\
         <p>Call tide_table, or see <a href=more>this</a>.</p><pre><code class=language-py>a_b = 1\n  c</code></pre>\
         <img src='data:image/png;base64,AAAA'></article><footer>Cookies</footer><script>track()</script>"
    );
    let site = serve("text/html", page).await;
    let result = extract(&open(&[]), &site.at("/docs/")).await;
    let content = text(&result["content"]);
    assert_eq!(result["title"], "Tides & moons");
    for wanted in [
        "## Causes",
        "tide_table",
        &format!("[this]({}/docs/more)", site.url),
        "```py\na_b = 1\n  c\n```",
    ] {
        assert!(content.contains(wanted), "{wanted} is not in {content}");
    }
    for unwanted in ["Menu", "Cookies", "track", "base64"] {
        assert!(!content.contains(unwanted), "{unwanted} is in {content}");
    }
    let index = serve("text/html", "<ul><li><a href=a>One</a><li><a href=/b>Two</a></ul>").await;
    let result = extract(&open(&[]), &index.at("/x/")).await;
    assert_eq!(result["content"], format!("- [One]({0}/x/a)\n- [Two]({0}/b)", index.url));
}

async fn charsets_are_honoured() {
    let japan: &[u8] = b"<p>\x93\xfa\x96\x7b</p>";
    let equiv = b"<!-- <meta charset=utf-8> --><META http-equiv=Content-Type content='text/html; charset=ISO-8859-1'>";
    let wide: Vec<u8> = "\u{feff}<p>é</p>".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (content_type, body, wanted) in [
        ("text/html", [b"<meta charset=\"Shift_JIS\">", japan].concat(), "日本"),
        ("text/html", [&equiv[..], b"<p>\xc3\xa9 caf\xe9</p>"].concat(), "Ã© café"),
        ("text/html; Charset=\"shift_jis\"", [b"<meta charset=utf-8>", japan].concat(), "日本"),
        ("text/html; charset=latin1", wide, "é"),
        ("text/html", "<p>日本</p>".into(), "日本"),
        ("text/plain", b"d\xe9j\xe0 vu, tr\xe8s bien".into(), "déjà vu, très bien"),
    ] {
        assert_eq!(read(content_type, body).await["content"], wanted, "{content_type}");
    }
}

async fn text_passes_and_pictures_do_not() {
    for (content_type, body) in
        [("application/json", "{\"a_b\": \"<é>\"}"), ("text/plain", " <b>*x*</b>\n")]
    {
        assert_eq!(read(content_type, body).await["content"], body);
    }
    assert_eq!(read("application/octet-stream", "<!DOCTYPE html><p>hi").await["content"], "hi");
    assert_eq!(read("image/png", "PNG").await["error_kind"], "unsupported");
    assert_eq!(read("application/zip", b"PK\x03\x04\0\0").await["error_kind"], "unsupported");
}

/// A PDF whose pages draw `contents`. `/F` is a font, and `/X` a form that draws itself.
pub fn pdf(contents: &[&str]) -> String {
    let stream = |keys: &str, data: &str| {
        format!("<<{keys}/Length {}>>\nstream\n{data}\nendstream", data.len())
    };
    let kids: Vec<_> = (0..contents.len()).map(|page| format!("{} 0 R", 6 + 2 * page)).collect();
    let shared = "/MediaBox[0 0 600 800]/Resources<</Font<</F 3 0 R>>/XObject<</X 4 0 R>>>>";
    let mut objects = vec![
        "<</Type/Catalog/Pages 2 0 R>>".to_owned(),
        format!("<</Type/Pages/Kids[{}]/Count {}{shared}>>", kids.join(" "), kids.len()),
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>".into(),
        stream("/Subtype/Form", "/X Do"),
        "<</Title(A paper)>>".into(),
    ];
    for content in contents {
        objects.push(format!("<</Type/Page/Parent 2 0 R/Contents {} 0 R>>", objects.len() + 2));
        objects.push(stream("", content));
    }
    let (mut file, mut table) = (String::from("%PDF-1.4\n"), String::from("0000000000 65535 f \n"));
    for (number, object) in (1..).zip(&objects) {
        table += &format!("{:010} 00000 n \n", file.len());
        file += &format!("{number} 0 obj\n{object}\nendobj\n");
    }
    let (size, start) = (objects.len() + 1, file.len());
    format!(
        "{file}xref\n0 {size}\n{table}trailer\n<</Size {size}/Root 1 0 R/Info 5 0 R>>\nstartxref\n{start}\n%%EOF\n"
    )
}

async fn a_pdf_gives_its_text() {
    let pages = ["BT /F 12 Tf (First page) Tj ET", "", "BT /F 12 Tf (Third) Tj ET"];
    let result = read("application/octet-stream", pdf(&pages)).await;
    assert_eq!(
        [&result["title"], &result["content"]],
        ["A paper", "First page\n\nThird"],
        "{result}"
    );
    assert!(text(&result["notice"]).contains("(2) have no text"), "{result}");
    assert_eq!(read("application/pdf", pdf(&[""])).await["empty"], true);
}

async fn a_malformed_document_fails_alone() {
    let session = open(&[("web.timeout", json!(5))]);
    let sites = [
        serve("application/pdf", &pdf(&["BT ET"])[..90]).await,
        serve("text/html", "<div>".repeat(300_000) + "deep").await,
    ];
    let urls: Vec<_> = sites.iter().map(|site| &site.url).collect();
    let result = session.call("web_extract", json!({"urls": urls})).await;
    for index in 0..sites.len() {
        assert_eq!(result["results"][index]["error_kind"], "unreadable", "{result}");
    }
    let endless = pdf(&["/X Do BT /F 12 Tf (After) Tj ET"]);
    assert_eq!(read("application/pdf", endless).await["content"], "After");
    assert_eq!(read("text/html", "<p>fine").await["content"], "fine");
}

async fn size_and_time_are_limited() {
    let site = Site::start(|request, _| async move {
        let Ok(size) = request.uri.path()[1..].parse() else { return std::future::pending().await };
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer.write_all(&vec![b'a'; size]).expect("it packs");
        reply(200, &[("content-encoding", "gzip")], packer.finish().expect("it packs"))
    })
    .await;
    let session = open(&[("web.max_bytes", json!(5000))]);
    assert_eq!(extract(&session, &site.at("/5000")).await["content"], "a".repeat(5000));
    assert_eq!(extract(&session, &site.at("/5001")).await["error_kind"], "too_large");

    let (session, cancel) = (open(&[("web.timeout", json!(3600))]), CancellationToken::new());
    let call = session.call("web_extract", json!({"urls": [site.at("/never")]})).cancel_on(&cancel);
    let interrupt = async {
        eventually("the request arrives", || async { site.requests().len() == 3 }).await;
        cancel.cancel();
    };
    assert_eq!(tokio::join!(call.into_future(), interrupt).0["error_kind"], "interrupted");
    let hasty = open(&[("web.timeout", json!(0.2))]);
    assert_eq!(extract(&hasty, &site.at("/never")).await["error_kind"], "timeout");
}

async fn private_addresses_are_refused_at_each_hop() {
    let inner = serve("text/plain", "inner").await;
    let by_name = inner.url.replace("127.0.0.1", "localhost");
    let redirector = Site::start(|request, _| async move {
        reply(302, &[("location", request.uri.query().unwrap_or("/"))], "")
    })
    .await;
    let via = |url: &str| redirector.at(&format!("/?{url}"));
    let allowing = |host: &str| session(&[("web.private_hosts", json!([host]))]);
    for (session, url) in [
        (session(&[]), inner.url.clone()),
        (session(&[]), by_name.clone()),
        (allowing("127.0.0.1"), via(&by_name)),
        (allowing("localhost"), via(&inner.url).replacen("127.0.0.1", "localhost", 1)),
    ] {
        let result = extract(&session, &url).await;
        assert_eq!(result["error_kind"], "refused", "{result}");
        assert!(text(&result["error"]).contains("security.allow_private_urls"), "{result}");
    }
    assert_eq!((redirector.requests().len(), inner.requests().len()), (2, 0));

    let followed = extract(&open(&[]), &via(&by_name)).await;
    assert_eq!([&followed["content"], &followed["final_url"]], ["inner", &format!("{by_name}/")]);
    assert_eq!(
        extract(&open(&[]), &via("file:///no/such")).await["error_kind"],
        "invalid_argument"
    );
    assert!(text(&extract(&open(&[]), &redirector.url).await["error"]).contains("over 10 times"));
}

async fn proxy_variables_are_honoured() {
    let (site, proxy) = (serve("text/plain", "direct").await, serve("text/plain", "proxied").await);
    // The proxy is private and not listed: the owner chose it.
    let address = proxy.url.replace("127.0.0.1", "me:pw@localhost");
    let base = [("web.private_hosts", json!(["127.0.0.1"])), ("$HTTP_PROXY", json!(address))];
    let with = |extra: Extra| session(&[&base, extra].concat());
    assert_eq!(extract(&with(&[]), &site.at("/a")).await["content"], "proxied");
    let (request, _) = &proxy.requests()[0];
    assert_eq!(request.uri.to_string(), site.at("/a"));
    assert_eq!(request.headers["proxy-authorization"], "Basic bWU6cHc=");
    assert_eq!(
        extract(&with(&[]), &site.url.replace("127.0.0.1", "localhost")).await["error_kind"],
        "refused"
    );
    let broken = extract(&with(&[("$http_proxy", json!("ftp://localhost"))]), &site.url).await;
    assert!(text(&broken["error"]).contains("http_proxy is not a proxy's URL"), "{broken}");
    assert_eq!((proxy.requests().len(), site.requests().len()), (1, 0));
    assert_eq!(
        extract(&with(&[("$no_proxy", json!("a.test, 127.0.0.0/8"))]), &site.url).await["content"],
        "direct"
    );
}

async fn bad_arguments_are_named() {
    let (site, session) = (serve("text/plain", "ok").await, open(&[]));
    for urls in [json!([]), json!([site.url, site.at("/?api_key=hunter2")])] {
        let result = session.call("web_extract", json!({"urls": urls})).await;
        assert!(result.is_error() && result["success"] == false, "{result}");
        assert!(!result.to_string().contains("hunter2"), "{result}");
    }
    assert_eq!(site.requests().len(), 0);
    let urls =
        json!([7, "no scheme", {"title": "x"}, site.at(&"/a".repeat(5000)), site.url, site.url]);
    let result = session.call("web_extract", json!({"urls": urls, "char_limit": 1})).await;
    let results = result["results"].as_array().expect("results");
    let kinds: Vec<_> =
        results.iter().map(|page| page["error_kind"].as_str().unwrap_or("ok")).collect();
    assert_eq!(kinds, [["invalid_argument"; 4].as_slice(), &["ok"]].concat());
    assert!(
        text(&result["notice"]).contains("first 5 of 6")
            && text(&result["notice"]).contains("is 2000")
    );
    assert_eq!(
        session.call("web_extract", json!({"urls": site.url})).await["results"][0]["content"],
        "ok"
    );
}

async fn a_long_page_is_cut_and_kept(target: Target) {
    let whole = format!("{}{}", "é\n".repeat(5000), "z\n".repeat(5000));
    let site = serve("text/plain", whole.clone()).await;
    let place = Place::with(target, &sealed(&[("security.allow_private_urls", json!(true))])).await;
    let page = extract(&place, &site.url).await;
    let (content, path) = (text(&page["content"]), text(&page["full_content_path"]));
    assert_eq!([&page["truncated"], &page["total_chars"]], [&json!(true), &json!(20000)]);
    assert_eq!(content.chars().count(), 15000);
    let (head, tail) = content.split_once("\n\n[…]\n\n").expect("a gap");
    assert!(whole.starts_with(head) && head.chars().count() > 11000 && tail.contains(path));
    let last = place.ok("read_file", json!({"path": path, "offset": 10000})).await;
    assert_eq!([&last["content"], &last["file_size"]], [&json!("10000|z"), &json!(whole.len())]);

    place.disable_toolset("file").expect("a known set");
    let page = extract(&place, &site.url).await;
    assert!(page["full_content_path"].is_null() && text(&page["content"]).contains("char_limit"));
}
