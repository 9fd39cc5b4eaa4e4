//! Secrets that work in a sandbox, and never enter it.

use errand::Session;
use errand_fixtures::{Suite, Target};
use serde_json::json;

use super::ENFORCING;
use super::outside::Outside;
use crate::harness::{assert_has, config_of, on, text};

pub fn add(suite: &mut Suite) {
    on!(suite, ENFORCING, git_clones_with_a_token_that_is_nowhere_inside);
    on!(suite, &ENFORCING[..2], a_value_goes_only_to_its_host, an_echo_is_replaced);
    on!(
        suite,
        &[Target::Confined],
        the_real_server_is_verified,
        curl_and_strict_scripts_trust_the_session,
        errands_own_variable_stays_out,
        a_saved_remote_works_in_the_next_session,
        a_value_in_the_projects_dotenv_is_an_error
    );
    on!(
        suite,
        &[Target::Docker],
        a_value_that_is_also_forwarded_is_an_error,
        another_user_gets_the_placeholder_too
    );
}

async fn git_clones_with_a_token_that_is_nowhere_inside(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    place.admit_variables(["API_TOKEN"]);
    let without = outside.fill("git -c credential.helper= clone -q https://<tls>/repo");
    let without = place.call("terminal", json!({"command": without})).await;
    assert_eq!(without["exit_code"], 128, "{without}");
    let clones = r#"git clone -q "https://me:$API_TOKEN@<tls>/repo" a &&
        git -c http.extraHeader="Authorization: Bearer $API_TOKEN" clone -q https://<tls>/repo b && cat a/file b/file"#;
    assert_eq!(place.sh(&outside.fill(clones)).await, "clonedcloned");

    // Only the value's start enters, and the search is for what follows that.
    let (start, rest) = outside.token.split_at(12);
    let search = format!(
        r#"
import glob, re
found, count = set(), 0
def search(data):
    global count
    count += os.environ["API_TOKEN"].encode() in data
    found.update(re.findall(re.escape(b"{start}") + b"([0-9a-f]+)", data))
for name in glob.glob("/proc/[0-9]*/environ") + glob.glob("/tmp/**", recursive=True) + glob.glob("?/.git/config"):
    if os.path.isfile(name) and os.access(name, os.R_OK):
        try: search(open(name, "rb").read())
        except OSError: pass
for process in glob.glob("/proc/[0-9]*"):
    try:
        memory = open(process + "/mem", "rb", 0)
        for first, last in re.findall(r"^(\w+)-(\w+) rw", open(process + "/maps").read(), re.M):
            search(os.pread(memory.fileno(), int(last, 16) - int(first, 16), int(first, 16)))
    except OSError: pass
assert count > 1 and "PRIVATE KEY" not in open(os.environ["SSL_CERT_FILE"]).read()
print(found)"#
    );
    assert!(!text(&outside.run(&place, &search).await["output"]).contains(rest));
}

async fn a_value_goes_only_to_its_host(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    let code = r#"
assert get("https://<tls>/private", **BEARER) == (200, "hello")
assert get("http://<other>/private", Host="<tls>", **BEARER)[0] == 401
assert get("https://<tls>/redirect?to=http://<other>/private", **BEARER)[0] == 401
assert ask(tunnel("<other_tls>", "127.0.0.2"), "/private", Host="<tls>", **BEARER).status == 401
assert fails(tunnel, "<tls>", "front.invalid")
assert ask(secure("<tls>"), "/fronted", Host="front.invalid", **BEARER).status == 403
assert ask(secure("<tls>"), "https://front.invalid/fronted", Host="<tls>", **BEARER).status == 403
assert ask(secure("<tls>"), "https://<other_tls>/private", Host="<other_tls>", **BEARER).status == 200
placeholder = os.environ["API_TOKEN"]
assert get(f"https://<tls>/private?api_key={placeholder}")[0] == 200
assert get(f"https://<tls>/kept?text={placeholder}", placeholder.encode()) == (200, placeholder)
"#;
    let result = outside.run(&place, code).await;
    for part in ["URL", "body"] {
        let said = format!("The {part} of a request to <tls> held the placeholder of $API_TOKEN");
        assert_has(&result["notice"], &outside.fill(&said));
    }
    let others = [outside.seen("other"), outside.seen("other_tls")].concat();
    assert!(others.len() == 3 && !others.concat().contains(&outside.token), "{others:?}");
    let own = outside.seen("tls");
    assert!(
        !own.concat().contains("front") && !own[own.len() - 1].contains(&outside.token[4..]),
        "{own:?}"
    );
}

async fn an_echo_is_replaced(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    let code = r#"
placeholder = os.environ["API_TOKEN"]
for given in BEARER["Authorization"], "Basic " + base64.b64encode(f"me:{placeholder}".encode()).decode():
    reply = ask(secure("<tls>"), "/echo", Host="<tls>", Authorization=given)
    echoed, in_json, in_url, *in_base64 = reply.read().decode().split("\n")
    assert (reply.reason, reply.headers["X-Given"], echoed) == ("OK", given, given)
    assert in_json.count(placeholder) == 2 and placeholder in in_url
    assert all(placeholder[1:32].encode() in base64.b64decode(it) for it in in_base64)
assert websocket(secure("<tls>"), "/socket", "<tls>", **BEARER) == f"ping Bearer {placeholder} t"
assert get("https://<tls>/abrupt") == (200, "hello")
try:
    assert not get("https://<tls>/abrupt?cut=1")
except (http.client.HTTPException, OSError):
    pass
assert get("https://<tls>/packed", **BEARER)[0] == 403
"#;
    assert_has(&outside.run(&place, code).await["notice"], "it is compressed");
}

async fn the_real_server_is_verified(target: Target) {
    let (outside, stranger) = (Outside::start().await, Outside::start().await);
    let place =
        outside.place(target, &[("$SSL_CERT_FILE", json!(stranger.dir.join("ca.pem")))]).await;
    let result =
        outside.run(&place, "assert get('https://<tls>/private', **BEARER)[0] == 502").await;
    assert_has(&result["notice"], "invalid peer certificate");
    assert_eq!(outside.seen("tls"), [""; 0]);
}

async fn curl_and_strict_scripts_trust_the_session(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[("code_execution.mode", json!("strict"))]).await;
    assert_eq!(
        place.sh(&outside.fill("curl -sS -u me:$API_TOKEN https://<tls>/private")).await,
        "hello"
    );
    let code =
        format!("{}\nprint(get('https://<tls>/private', **BEARER)[1])", include_str!("client.py"));
    assert_eq!(place.py(&outside.fill(&code)).await, "hello\n");
}

async fn errands_own_variable_stays_out(target: Target) {
    let outside = Outside::start().await;
    let secrets = json!({"PLAIN_NAME": {"hosts": ["<tls>"]}});
    let place = outside
        .place(target, &[("egress.secrets", secrets), ("$PLAIN_NAME", json!(outside.token))])
        .await;
    let output = place
        .errand()
        .args(["exec", "--", "sh", "-c", "cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline"])
        .output()
        .await
        .expect("it runs");
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("PLAIN_NAME=errand_") && !said.contains(&outside.token), "{output:?}");
}

async fn a_saved_remote_works_in_the_next_session(target: Target) {
    let outside = Outside::start().await;
    let first = outside.place(target, &[]).await;
    assert!(first.instructions().contains(&outside.fill("$API_TOKEN (<tls>)")));
    first.sh(&outside.fill(r#"git clone -q "https://me:$API_TOKEN@<tls>/repo" a"#)).await;
    first.close().await.expect("it closes");

    let fetch = async |config| {
        let command = json!({"command": "git -C a -c credential.helper= fetch -q"});
        Session::new(config).expect("a session").call("terminal", command).await
    };
    let config = config_of(&first.entries);
    assert_eq!(fetch(config.clone()).await["exit_code"], 0);
    let of_another_machine = config.set("terminal.sandbox_dir", json!(outside.dir.join("state")));
    assert_has(&fetch(of_another_machine).await["output"], "Authentication failed");
}

async fn a_value_in_the_projects_dotenv_is_an_error(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    std::fs::write(format!("{}/.env", place.dir), format!("A={}", outside.token)).expect("a file");
    let first_result = async |config| {
        Session::new(config).expect("a session").call("terminal", json!({"command": "true"})).await
    };
    let config = config_of(&place.entries);
    assert_has(
        &first_result(config.clone()).await["error"],
        ".env, which holds the value of API_TOKEN",
    );
    assert_eq!(first_result(config.set("terminal.confined_hidden", ".env")).await["exit_code"], 0);
}

async fn a_value_that_is_also_forwarded_is_an_error(target: Target) {
    let outside = Outside::start().await;
    let config = config_of(&outside.place(target, &[]).await.entries)
        .set("terminal.docker_forward_env", "API_TOKEN");
    let result =
        Session::new(config).expect("a session").call("terminal", json!({"command": "env"})).await;
    assert_has(&result["error"], "variable API_TOKEN holds the value");
}

async fn another_user_gets_the_placeholder_too(target: Target) {
    let outside = Outside::start().await;
    let place = outside.place(target, &[]).await;
    let code =
        outside.fill("from client import *; print(get('https://<tls>/private', **BEARER)[1])");
    let request = errand::backend::ExecRequest::new(["python3", "-c", &code]);
    let output = place
        .as_user("nobody")
        .exec(request)
        .await
        .expect("it starts")
        .output()
        .await
        .expect("it ends");
    assert_eq!(output.stdout, &b"hello\n"[..], "{output:?}");
}
