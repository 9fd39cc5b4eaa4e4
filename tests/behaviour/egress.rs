//! The egress proxy and its lists. All servers are the test's own: on 127.0.0.2, or in a network
//! namespace that it makes.

mod changes;
mod forward;
mod least;
mod names;
mod outside;
mod secrets;
mod world;

use errand::{Config, Session};
use errand_fixtures::{Suite, Target, eventually};
use serde_json::json;

use self::outside::Outside;
use crate::harness::{Place, assert_has, config_of, on, text};

const ENFORCING: &[Target] = &[Target::Confined, Target::Docker, Target::Singularity];

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        ENFORCING,
        pip_installs_from_an_allowed_index,
        there_is_no_way_round,
        a_refusal_names_the_host_and_the_setting
    );
    on!(suite, &ENFORCING[..2], each_decision_is_in_the_audit_log);
    on!(suite, &ENFORCING[1..], sessions_with_other_lists_or_secrets_share_no_sandbox);
    on!(
        suite,
        &ENFORCING[..2],
        websockets_and_bodies_pass,
        the_proxy_is_back_after_a_loss,
        a_download_holds_up_no_call
    );
    on!(
        suite,
        &[Target::Confined],
        the_hosts_own_proxy_is_used,
        requests_and_connections_are_bounded,
        web_extract_obeys_the_lists
    );
    on!(suite, &[Target::Ssh], a_host_is_offered_the_proxy_only_if_asked);
    on!(suite, &[Target::BusyboxBare], a_bare_target_can_be_closed_but_not_served);
    suite.test(
        "egress::a_setting_that_cannot_be_upheld_is_an_error",
        a_setting_that_cannot_be_upheld_is_an_error,
    );
    secrets::add(suite);
    changes::add(suite);
    names::add(suite);
    forward::add(suite);
    least::add(suite);
}

async fn pip_installs_from_an_allowed_index(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    for (directory, index) in [("a", "http://<plain>"), ("b", "https://me:${API_TOKEN}@<tls>")] {
        let pip = "PIP_CONFIG_FILE=/dev/null python3 -m pip install -q --disable-pip-version-check --no-cache-dir";
        place.sh(&outside.fill(&format!("{pip} -i {index}/simple/ -t {directory} parcel"))).await;
        assert_eq!(
            place
                .sh(&format!(
                    "PYTHONPATH={directory} python3 -c 'import parcel; print(parcel.WORD)'"
                ))
                .await,
            "delivered"
        );
    }
    assert!(outside.seen("plain").iter().all(|line| !line.to_lowercase().contains("proxy-")));
}

async fn there_is_no_way_round(target: Target) {
    let outside = Outside::start().await;
    let allow = json!(["<plain>", "<other>", "<other_tls>", "*:<closed port>"]);
    let place = outside
        .place(target, &[("egress.allow", allow), ("egress.deny", json!(["<other>"]))])
        .await;
    let code = r#"
assert get("http://<plain>/") == (200, "hello")
assert len(open("/proc/net/route").readlines()) <= 1, "there is a route"
assert fails(socket.create_connection, ("127.0.0.2", <plain port>))
socket.socket(type=socket.SOCK_DGRAM).sendto(b"out", ("127.0.0.2", <udp port>))
assert fails(socket.create_connection, ("localhost", <closed port>))
assert fails(tunnel, "<other_tls>", "front.invalid")
for host in "localhost", "127.0.0.2", "0x7f.2", "2130706434", "[::ffff:127.0.0.2]", "0.0.0.0":
    assert raw(f"CONNECT {host}:<closed port>")[1] == 403, host
    assert raw(f"GET http://{host}:<closed port>/")[1] == 403, host
assert raw("GET http://<plain>@<closed>/")[1] == 403
assert get("http://<plain>/redirect?to=http://<closed>/")[0] == 403
assert get("http://<plain>/", Host="<closed>") == (200, "hello")
assert "egress.deny" in get("http://<other>/")[1]
line, _ = raw("GET http://<plain>/redirect?to=/")
assert ask(line, "http://<closed>/", **{"Proxy-Authorization": PASS}).status == 403
"#;
    outside.run(&place, code).await;
    for server in ["closed", "other", "other_tls", "udp"] {
        assert_eq!(outside.seen(server), [""; 0], "{server}");
    }
}

async fn a_refusal_names_the_host_and_the_setting(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    let refused =
        place.call("terminal", json!({"command": "git ls-remote https://code.invalid/a"})).await;
    assert_has(&refused["notice"], "code.invalid:443 is refused, since egress.allow lacks it");
    let mut errand = place.errand();
    let output = errand
        .args(["exec", "--cwd=/", "git", "ls-remote", "https://code.invalid/a"])
        .output()
        .await;
    let said = String::from_utf8_lossy(&output.expect("it runs").stderr).into_owned();
    assert!(said.contains("lacks it. The user can run `errand --session "), "{said}");
    let many = outside.run(&place, "for n in range(50): get(f'http://{n}.invalid/')").await;
    assert_eq!(text(&many["notice"]).matches("is refused").count(), 8);
    assert_has(&many["notice"], "more connections");
    let direct = place
        .call("terminal", json!({"command": "no_proxy='*' git ls-remote https://code.invalid/a"}))
        .await;
    assert_has(&direct["notice"], "code.invalid is refused, since egress.allow lacks it");
    assert!(
        place.instructions().contains(&outside.fill("to: <plain>")),
        "{}",
        place.instructions()
    );
    assert!(place.tools().iter().all(|tool| tool.description.chars().count() <= 2048));
}

async fn sessions_with_other_lists_or_secrets_share_no_sandbox(target: Target) {
    let outside = Outside::start().await;
    let mut shared = vec![("terminal.container_persistent", json!(true))];
    // Such a container is kept whatever the lists are, since it holds files.
    shared.extend(
        (target == Target::Docker).then(|| ("terminal.docker_read_only_root", json!(false))),
    );
    let (first, same) =
        (outside.place(target, &shared).await, outside.place(target, &shared).await);
    let id = async |place: &Place| place.backend().await.expect("it is open").facts().id.clone();
    assert_eq!(id(&first).await, id(&same).await);

    // Each session hears of its own commands' lookups, whichever holds the port.
    for (place, name) in
        [(&first, "one.invalid"), (&same, "two.invalid"), (&first, "three.invalid")]
    {
        let result =
            place.call("terminal", json!({"command": format!("getent hosts {name}")})).await;
        let notice = text(&result["notice"]);
        assert!(notice.contains(&format!("{name} is refused")), "{result}");
        assert_eq!(notice.matches("is refused").count(), 1, "{result}");
    }

    let config = config_of(&same.entries);
    let mut others = vec![
        config.clone().set("egress.allow", json!([])),
        config.set_variable("API_TOKEN", "another-persons-token"),
    ];
    if target == Target::Docker {
        let mut entries = same.entries.clone();
        entries.retain(|entry| !entry.0.starts_with("egress."));
        others.push(config_of(&entries).set("terminal.docker_network", false));
    }
    for config in others {
        let why = Session::new(config).expect("a session").backend().await.err().expect("an error");
        assert!(why.to_string().contains(" is in use "), "{why}");
    }

    let why = first.set_egress([outside.fill("<plain>"), outside.fill("<closed>")]).await;
    assert!(why.expect_err("it is shared").to_string().contains("No host was added"));
    assert_eq!(first.egress(), Some(vec![outside.fill("<plain>")]));
    same.close().await.expect("it closes");
    first.set_egress([outside.fill("<closed>")]).await.expect("it is alone");
    outside.run(&first, "assert get('http://<closed>/')[0] == 200").await;
    first.close().await.expect("it closes");
    let provider = first.provider();
    for sandbox in
        provider.list().await.expect("a list").iter().filter(|it| it.name == first.names().1)
    {
        provider.destroy(sandbox, errand::backend::Removal::WithData).await.expect("it goes");
    }
}

async fn websockets_and_bodies_pass(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    let code = r#"
direct = socket.create_connection(("127.0.0.1", PROXY.port))
assert websocket(direct, "http://<plain>/socket", "<plain>") == "ping  t"
assert websocket(secure("<other_tls>"), "/socket", "<other_tls>") == "ping  t"
body = os.urandom(3 << 20).hex()
for url in "http://<plain>/", "https://<tls>/":
    assert get(url, body.encode()) == (200, body)
    assert get(url, iter([b"in ", b"chunks"])) == (200, "in chunks")

# The proxy never gives one host's reply for another's.
line = socket.create_connection(("127.0.0.1", PROXY.port))
line.sendall(b"GET http://<plain>/ HTTP/1.1\r\n\r\nGET http://<other>/private HTTP/1.1\r\n\r\n")
assert status_of(line) == 200 and line.makefile().read() == "hello"
line = socket.create_connection(("127.0.0.1", PROXY.port))
line.sendall(b"POST http://<plain>/ HTTP/1.1\r\nUpgrade: h2c\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n")
assert status_of(line) == 100
"#;
    outside.run(&place, code).await;
}

async fn the_proxy_is_back_after_a_loss(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    let before = place.sh("echo $https_proxy $API_TOKEN").await;
    let backend = place.backend().await.expect("it is open");
    place
        .call(
            "terminal",
            json!({"command": format!("echo >{}/stop; sleep 600", backend.facts().scratch_dir)}),
        )
        .await;
    eventually("the backend is lost", async || backend.is_lost()).await;
    place.raw("cat >client.py", include_bytes!("egress/client.py")).await;
    outside.run(&place, "assert get('https://<tls>/private', **BEARER) == (200, 'hello')").await;
    assert_eq!(place.sh("echo $https_proxy $API_TOKEN").await, before);
}

async fn a_download_holds_up_no_call(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    let read = "from client import *; unread, read = (urllib.request.urlopen('http://<plain>/endless') for _ in 'ab')\nwhile read.read(1 << 20): open('going', 'w')";
    let job = place.ok("terminal", json!({"command": format!("python3 -c \"{}\"", outside.fill(read)), "background": true})).await;
    eventually("the download runs", || place.holds("[ -e going ]")).await;
    for _ in 0..20 {
        assert_eq!(place.sh("echo through").await, "through");
    }
    let polled =
        place.ok("process", json!({"action": "poll", "session_id": job["session_id"]})).await;
    assert_eq!(polled["status"], "running");
}

async fn the_hosts_own_proxy_is_used(target: Target) {
    let outside = Outside::start().await;
    let extra = [
        ("egress.allow", json!(["192.0.2.1", "192.0.2.1:22"])),
        ("egress.secrets", json!({"API_TOKEN": {"hosts": ["192.0.2.1"]}})),
        ("$http_proxy", json!("http://me:pw@<proxy>")),
        ("$https_proxy", json!("http://me:pw@<proxy>")),
        ("$no_proxy", json!("none.invalid")),
    ];
    let place = outside.place(target, &extra).await;
    let code = r#"
assert get("http://192.0.2.1/a?b") == (200, "hello")
assert get("https://192.0.2.1/private", **BEARER) == (200, "hello")
assert ask(secure("192.0.2.1:22"), "/").read() == b"hello"
assert "only over TLS" in get("http://192.0.2.1/private", **BEARER)[1]
assert get("http://192.0.2.2/")[0] == 403
"#;
    outside.run(&place, code).await;
    let seen = outside.seen("proxy");
    assert_eq!(seen.len(), 3, "{seen:?}");
    for (line, start) in seen.iter().zip([
        "http://192.0.2.1/a?b ",
        "CONNECT 192.0.2.1:443 ",
        "CONNECT 192.0.2.1:22 ",
    ]) {
        assert!(line.starts_with(start) && line.contains("Basic bWU6cHc="), "{line}");
    }
}

async fn requests_and_connections_are_bounded(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[("egress.allow", json!(["<plain>", "<frozen>"]))]).await;
    let code = r#"
for line in "GET /", "GET ftp://<plain>/", "CONNECT 127.0.0.2", "CONNECT 127.0.0.2:99999", "GET http://a..b/", "\0":
    assert raw(line)[1] == 400, line
try:
    assert raw("GET http://<plain>/" + "a" * 300000)[1] in (0, 414, 431)
except ConnectionError:
    pass
held = [tunnel("<plain>") for _ in range(256)]
socket.setdefaulttimeout(1)
try:
    raw("GET http://<plain>/")
    assert False, "it was served"
except socket.timeout:
    socket.setdefaulttimeout(None)
held.clear()
assert get("http://<plain>/") == (200, "hello")

# A server that has frozen holds no slot once its clients have gone, even if they were sending.
held = [tunnel("<frozen>") for _ in range(256)]
held[0].settimeout(1)
assert fails(held[0].sendall, bytes(200 << 20))
held.clear()
socket.setdefaulttimeout(20)
held = [tunnel("<plain>") for _ in range(256)]
"#;
    assert_has(&outside.run(&place, code).await["notice"], "limit of 256 connections");
}

async fn web_extract_obeys_the_lists(target: Target) {
    let outside = Outside::start().await;
    let extra = [("egress.deny", json!(["<other>"])), ("security.allow_private_urls", json!(true))];
    let place = outside.place(target, &extra).await;
    let urls = [
        "<plain>/",
        "<closed>/",
        "<plain>/redirect?to=http://<closed>/",
        "<other>/",
        "page.invalid/",
    ];
    let result = place
        .call("web_extract", json!({"urls": urls.map(|it| outside.fill(&format!("http://{it}")))}))
        .await;
    assert_eq!(result["results"][0]["content"], "hello", "{result}");
    for (index, setting) in
        (1..).zip(["egress.allow", "egress.allow", "egress.deny", "egress.allow"])
    {
        assert_has(&result["results"][index]["error"], setting);
    }
    assert_eq!([outside.seen("closed"), outside.seen("other")].concat(), [""; 0]);
}

async fn a_host_is_offered_the_proxy_only_if_asked(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[("egress.enforce", json!(false))]).await;
    let code = r#"
assert get("https://<tls>/private", **BEARER) == (200, "hello")
assert get("http://<closed>/")[0] == 403
assert raw("GET http://<plain>/", credentials="Basic Og==")[1] == 407
assert raw("CONNECT <plain>", credentials="")[1] == 407
"#;
    outside.run(&place, code).await;
    assert_eq!(outside.seen("plain"), [""; 0]);
    let refusal = Session::new(config_of(&place.entries).set("egress.enforce", true))
        .err()
        .expect("an error");
    assert!(
        refusal.to_string().contains("cannot take the network away on the ssh backend"),
        "{refusal}"
    );
}

async fn a_bare_target_can_be_closed_but_not_served(target: Target) {
    let closed = Place::with(
        target,
        &[("egress.allow", json!([])), ("terminal.container_persistent", json!(false))],
    )
    .await;
    assert_eq!(closed.sh("wc -l </proc/net/route").await, "1");
    let open = Session::new(config_of(&closed.entries).set("egress.allow", "example.com"))
        .expect("a session");
    assert_has(
        &open.call("terminal", json!({"command": "true"})).await["error"],
        "egress: only the resident guest",
    );
}

async fn a_setting_that_cannot_be_upheld_is_an_error() {
    let secret = |name: &str| json!({name: {"hosts": ["example.com"]}});
    let cases = [
        ("terminal.backend", json!("local"), "cannot take the network away"),
        (
            "terminal.docker_extra_args",
            json!(["--network=host"]),
            "`egress` takes the network away",
        ),
        (
            "terminal.env_passthrough",
            json!(["COPY"]),
            "COPY would bring in the value of the secret A",
        ),
        ("egress.alow", json!(["example.com"]), "did you mean `egress.allow`"),
        ("egres.deny", json!(["example.com"]), "did you mean `egress.deny`"),
        ("terminal.egress.allow", json!([]), "could leave the sandbox open"),
        ("terminal.confined_hiden", json!([".env"]), "did you mean `terminal.confined_hidden`"),
        ("egress.allow", json!(["https://example.com"]), "is no host"),
        ("egress.secrets", secret("UNSET_IN_THE_TEST"), "UNSET_IN_THE_TEST is not set"),
        ("egress.secrets", secret("SHORT"), "8 to 8192"),
        ("egress.secrets", json!({"A": "the-value-itself"}), "A: write `{hosts:"),
        ("egress.secrets", json!({"A": {"hosts": ["*"]}}), "would send it to anyone"),
    ];
    let config =
        Config::default().set("terminal.backend", "docker").set("egress.secrets", secret("A"));
    let variables = [("A", "the-value-itself"), ("COPY", "x the-value-itself"), ("SHORT", "abc")];
    let config =
        variables.iter().fold(config, |config, (name, value)| config.set_variable(name, value));
    for (name, value, said) in cases {
        let why = Session::new(config.clone().set(name, value)).err().expect(said).to_string();
        assert!(why.contains(said) && !why.contains("the-value"), "{why}");
    }
    Session::new(config.clone().set("ingress.allow", "another program's")).expect("a session");
    let local = Session::new(config.set("terminal.backend", "local").set("egress.enforce", false))
        .expect("a session");
    assert_has(&local.call("terminal", json!({"command": "true"})).await["error"], "use confined");
}

async fn each_decision_is_in_the_audit_log(target: Target) {
    let (outside, log) = (Outside::start().await, crate::audit::Log::new());
    let place = outside.place(target, &[("audit.path", json!(log.path))]).await;
    outside.run(&place, r#"get("http://<plain>/"); get("http://<closed>/")"#).await;
    let decisions = log
        .events("egress")
        .into_iter()
        .map(|it| format!("{} {}", text(&it["to"]), text(&it["decision"])));
    assert_eq!(
        Vec::from_iter(decisions),
        ["<plain> allowed", "<closed> refused"].map(|it| outside.fill(it))
    );

    let code = "while not os.path.exists('go'): time.sleep(.02)\nassert 'audit log' in get('http://<plain>/')[1]";
    let seen = outside.seen("plain");
    let breaking = async {
        eventually("the script is logged", || async { log.events("start").len() == 2 }).await;
        std::fs::remove_file(&log.path)
            .and_then(|()| std::fs::create_dir(&log.path))
            .expect("no file");
        place.raw("touch go", b"").await;
    };
    let code = format!("import os, time\n{code}");
    tokio::join!(outside.run(&place, &code), breaking);
    assert!(!seen.is_empty() && outside.seen("plain") == seen);
}
