//! What `web_extract` makes of a page's markup, and of the ways in which a server sends it on.

use errand_fixtures::Suite;

use super::extract::{extract, open, read};
use super::{Site, reply, session};
use crate::harness::{assert_has, text};

const HTML: (&str, &str) = ("content-type", "text/html");

pub fn add(suite: &mut Suite) {
    suite.test("web::no_content_is_lost_or_run_together", no_content_is_lost);
    suite.test("web::only_declared_navigation_is_left_out", only_navigation_is_left_out);
    suite.test("web::a_refresh_is_followed_like_a_redirect", a_refresh_is_followed);
    suite.test("web::a_cookie_lasts_for_its_chain_of_redirects", a_cookie_lasts_for_its_chain);
    suite.test("web::an_errors_page_is_quoted", an_errors_page_is_quoted);
}

async fn assert_converted(cases: &[(&str, &str)]) {
    for (html, markdown) in cases {
        assert_eq!(text(&read("text/html", *html).await["content"]), *markdown, "{html}");
    }
}

async fn no_content_is_lost() {
    let merged = "| East | 1 | 6 |\n| --- | --- | --- |\n|  | 2 | 7 |";
    let links =
        "<table><tr><td><a href=x:1>a</a><td><td><a href=x:2>b</a><td><a href=x:3>c</a></table>";
    assert_converted(&[
        ("<table><tr><td rowspan=2>East<td>1<td>6<tr><td>2<td>7</table>", merged),
        ("<table border=0><tr><td rowspan=2>East<td>1<td>6<tr><td>2<td>7</table>", merged),
        (links, "| [a](x:1) |  | [b](x:2) | [c](x:3) |\n| --- | --- | --- | --- |"),
        (
            "<pre><span class=hljs-comment># why</span>\nx = <a href=y>*p</a></pre>",
            "```\n# why\nx = *p\n```",
        ),
        ("<pre><div>a</div><div></div><div>  b</div>c<br>d</pre>", "```\na\n\n  b\nc\nd\n```"),
        (
            "<div class=fragment><div class=line>a</div>\n<div class=line>&nbsp; b</div></div>",
            "```\na\n  b\n```",
        ),
        ("<table><tr><td>Use<td><pre>a\n  b</pre></table>", "Use\n\n```\na\n  b\n```"),
        ("<b><pre>a\n b</pre></b>", "```\na\n b\n```"),
        ("<h2 class=header-anchor-post>Causes<a href=#c>¶</a></h2>", "## Causes"),
        ("<h2><a href=#c>Causes</a></h2>", "## Causes"),
        (
            "<div role=tabpanel>pip</div><div role=tabpanel hidden aria-hidden=true>conda</div>",
            "pip\n\nconda",
        ),
        ("<p>Loading</p><div hidden id=S:0><h1>Streamed</h1></div>", "Loading\n\n# Streamed"),
        ("<noscript><p>The thread</p></noscript>", "The thread"),
        ("<form><h1>All of an old page</h1></form>", "# All of an old page"),
        ("impl !<a href=x:1>Send</a>", "impl !Send"),
        ("Let <script type=math/tex>x^2</script> be", "Let $x^2$ be"),
        ("<math alttext='\\frac12'><mn>1</mn><mn>2</mn></math>", "$\\frac12$"),
        ("<math><msqrt><mn>2</mn></msqrt></math>", "√(2)"),
        ("<div role=row><span role=cell>12</span><span role=cell>34</span></div>", "12 | 34 |"),
        ("<p style='display: flex'><span>12</span><span>34</span></p>", "12 34"),
        ("<div style='white-space: pre'>a\n  b</div>", "```\na\n  b\n```"),
        (
            "<svg aria-label=Supported></svg><input value=7><input type=hidden value=8>",
            "Supported 7",
        ),
        ("10<sup>6</sup>", "10^6^"),
    ])
    .await;
}

async fn only_navigation_is_left_out() {
    assert_converted(&[
        (
            "<header>Site</header><div role=navigation>Menu</div><p>Text<footer>Legal</footer>",
            "Text",
        ),
        ("<div class='sidebar comment footer'>Kept</div><aside>Too</aside>", "Kept\n\nToo"),
        ("<div class=card><header>Pro</header><footer>$20</footer></div>", "Pro\n\n$20"),
        ("<div id=app><header>Site</header><main>Text</main></div>", "Text"),
        ("<header><h1>Title</h1></header>", "# Title"),
        ("<article><header>By Ann</header><footer>Notes</footer></article>", "By Ann\n\nNotes"),
        ("<nav>Never closed<main>Text</main>", "Never closed\n\nText"),
    ])
    .await;
}

async fn a_refresh_is_followed() {
    let site = Site::start(|request, _| async move {
        let refresh =
            |content: &str| format!("<META HTTP-EQUIV=Refresh content=\"{content}\">Moved");
        let page = match request.uri.path() {
            "/old/" => refresh("0; URL='../new?a=1'"),
            "/again" => refresh("1;url=/again"),
            "/late" => refresh("900; url=/new"),
            "/long" => refresh("0; url=/new") + &" word".repeat(200),
            "/private" => {
                refresh(&format!("0;url=http://{}/new", request.uri.query().unwrap_or("")))
            }
            "/ping" => refresh("0;url=/pong"),
            "/pong" => refresh("0;url=/ping"),
            _ => "Here".into(),
        };
        reply(200, &[HTML], page)
    })
    .await;
    let followed = extract(&open(&[]), &site.at("/old/")).await;
    assert_eq!([&followed["content"], &followed["final_url"]], ["Here", &site.at("/new?a=1")]);
    for stays in ["/again", "/late", "/long"] {
        assert_has(&extract(&open(&[]), &site.at(stays)).await["content"], "Moved");
    }
    assert_has(&extract(&open(&[]), &site.at("/ping")).await["error"], "over 10 times");
    let by_name = site.url.replace("http://127.0.0.1", "localhost");
    let guarded = session(&[("web.private_hosts", ["127.0.0.1"].into())]);
    let refused = extract(&guarded, &site.at(&format!("/private?{by_name}"))).await;
    assert_eq!(refused["error_kind"], "refused");
}

async fn a_cookie_lasts_for_its_chain() {
    let site = Site::start(|request, _| async move {
        match (request.uri.query(), request.headers.get("cookie")) {
            (Some(next), _) => reply(302, &[("set-cookie", "seen=1"), ("location", next)], ""),
            (None, cookie) => reply(200, &[], format!("{cookie:?}")),
        }
    })
    .await;
    let session = open(&[]);
    assert_has(&extract(&session, &site.at("/?/")).await["content"], "seen=1");
    let other_host = site.url.replace("127.0.0.1", "localhost");
    for url in [site.at("/"), site.at(&format!("/?{other_host}"))] {
        assert_eq!(extract(&session, &url).await["content"], "None");
    }
}

async fn an_errors_page_is_quoted() {
    let page = format!("<script>x()</script><p>Your region is blocked.{}", " More.".repeat(99_999));
    let site = Site::start(move |_, _| std::future::ready(reply(403, &[HTML], page.clone()))).await;
    let result = extract(&open(&[]), &site.url).await;
    assert_eq!(result["error_kind"], "http_error");
    assert_has(&result["error"], "403 Forbidden");
    assert_has(&result["error"], "Its page begins: Your region is blocked. More.");
    assert!(text(&result["error"]).len() < 700, "{result}");
}
