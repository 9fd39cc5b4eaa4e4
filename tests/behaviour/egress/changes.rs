//! The owner's changes to the list of a session that runs.

use errand_fixtures::{Suite, Target, eventually, scratch_dir};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::process::Command;

use super::ENFORCING;
use super::outside::Outside;
use crate::harness::{Place, assert_has, binary, config_file, finish, on, text};

pub fn add(suite: &mut Suite) {
    on!(suite, ENFORCING, a_port_of_the_host_comes_and_goes);
    on!(
        suite,
        &ENFORCING[..2],
        taking_a_host_away_ends_its_connections,
        the_command_in_a_notice_works
    );
    on!(suite, &[Target::Local], a_model_cannot_give_the_command, only_the_list_is_saved);
}

async fn a_port_of_the_host_comes_and_goes(target: Target) {
    let server = TcpListener::bind("127.0.0.1:0").await.expect("a port");
    let port = server.local_addr().expect("its address").port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = server.accept().await {
            let _ = client.read(&mut [0; 1000]).await;
            let _ = client.write_all(b"HTTP/1.0 200 OK\r\n\r\nof the host").await;
        }
    });
    let (outside, entry) = (Outside::start().await, format!("localhost:{port}"));
    let place = outside.place(target, &[("egress.allow", json!([entry]))]).await;
    let reaches = format!(
        "assert get('http://{entry}/') == get('http://127.0.0.1:{port}/') == (200, 'of the host')"
    );
    outside.run(&place, &reaches).await;
    place.set_egress([""; 0]).await.expect("it changes");
    outside
        .run(
            &place,
            &format!("assert fails(get, 'http://{entry}/'); socket.create_server(('', {port}))"),
        )
        .await;
    place.set_egress([entry]).await.expect("it changes");
    outside.run(&place, &reaches).await;
}

async fn taking_a_host_away_ends_its_connections(target: Target) {
    let (outside, log) = (Outside::start().await, crate::audit::Log::new());
    let place = outside.place(target, &[("audit.path", json!(log.path))]).await;
    let code = r#"
download, idle, kept = urllib.request.urlopen("http://<plain>/endless"), tunnel("<plain>"), tunnel("<other>")
open("going", "w")
def drain():
    while download.read(1 << 20): pass
assert fails(drain) and fails(idle.recv, 1)
assert ask(kept, "/").read() == b"hello"
assert get("http://<plain>/")[0] == 403 and get("http://<closed>/")[0] == 200
assert get("https://<tls>/private", **BEARER)[0] == 200
"#;
    let list = ["<other>", "<closed>"].map(|it| outside.fill(it));
    let changing = async {
        eventually("the download runs", || place.holds("[ -e going ]")).await;
        let why = place.set_egress(["https://a.test"]).await.expect_err("that is no host");
        assert!(why.to_string().contains("is no host"), "{why}");
        place.set_egress(list.clone()).await.expect("it changes");
    };
    let (result, ()) = tokio::join!(outside.run(&place, code), changing);
    assert_has(&result["notice"], &outside.fill("leads only to: <other>, <closed>, <tls>."));
    assert_has(&result["notice"], &outside.fill("A connection to <plain> was ended"));
    let page = place.call("web_extract", json!({"urls": [outside.fill("http://<plain>/")]})).await;
    assert_has(&page["results"][0]["error"], "egress.allow");
    let fork = errand::Session::new(place.config_of_a_fork()).expect("a session");
    assert_eq!(fork.egress(), Some(list.into()));
    let added =
        Vec::from_iter(log.events("egress").into_iter().filter(|it| it["decision"] == "added"));
    assert_eq!(Vec::from_iter(added.iter().map(|it| text(&it["to"]))), [outside.fill("<closed>")]);
}

/// A user's shell in the project, which has `errand` and one config file.
struct Owner {
    config: std::path::PathBuf,
    dir: std::path::PathBuf,
    entries: errand_fixtures::Config,
}

impl Owner {
    fn new(place: &Place) -> Self {
        let dir = scratch_dir(&format!("owner-{}", errand::backend::random_hex(6)));
        let own = std::path::Path::new(&place.dir);
        let (config, entries) = (config_file(&place.entries), place.entries.clone());
        std::os::unix::fs::symlink(if own.exists() { own } else { &dir }, dir.join("project"))
            .expect("a link");
        Self { config, dir, entries }
    }

    async fn sh(&self, script: &str) -> (i32, String) {
        let mut shell = Command::new("sh");
        shell.current_dir(self.dir.join("project")).env("ERRAND_CONFIG", &self.config);
        shell.env("ERRAND_SESSIONS_DIR", self.dir.join("s")).env("ERRAND", binary());
        shell.envs(self.entries.iter().filter_map(|it| it.0.strip_prefix('$').zip(it.1.as_str())));
        shell.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped());
        let script = format!("errand() {{ \"$ERRAND\" \"$@\"; }}\nexec 2>&1\n{script}");
        let (code, said, _) = finish(shell, &["-c", &script], "").await;
        (code, said)
    }

    async fn terminal(&self, session: &str, command: &str) -> Value {
        let arguments = errand::backend::quote(&json!({"command": command}).to_string());
        let (_, result) = self.sh(&format!("errand {session} call terminal {arguments}")).await;
        serde_json::from_str(&result).unwrap_or_else(|_| panic!("{result}"))
    }
}

async fn the_command_in_a_notice_works(target: Target) {
    let outside = Outside::start().await;
    let mut place = outside.place(target, &[]).await;
    place.entries.push(("session_idle_seconds".into(), json!(60)));
    if target == Target::Docker {
        place.entries.push(("terminal.container_persistent".into(), json!(true)));
        place.entries.retain(|entry| entry.0 != "terminal.cwd");
    }
    let owner = Owner::new(&place);
    let fetch =
        outside.fill("python3 -c \"import urllib.request as r; r.urlopen('http://<closed>/')\"");
    let command_for = async |session| {
        let refused = owner.terminal(session, &fetch).await;
        text(&refused["notice"]).split('`').nth(1).expect("a command").to_owned()
    };
    let (command, _) = (command_for("--session a").await, command_for("--session b").await);
    assert_eq!(command, outside.fill("errand --session a allow <closed>"));
    let (code, said) = owner.sh(&format!("cd /; unset ERRAND_CONFIG; {command}")).await;
    assert!(code == 0 && said.contains(&outside.fill("<other_tls>, <closed>]")), "{said}");
    assert_eq!(owner.terminal("--session a", &fetch).await["exit_code"], 0);
    // On Docker the two share a container, and so a list.
    assert_eq!(
        owner.terminal("--session b", &fetch).await["exit_code"],
        i32::from(target != Target::Docker)
    );

    assert_eq!(owner.sh(&outside.fill("errand allow --remove <closed>")).await.0, 0);
    assert_eq!(owner.terminal("--session a", &fetch).await["exit_code"], 1);
    let (code, said) = owner.sh(&outside.fill("errand allow --remove <tls>")).await;
    assert!(code == 1 && said.contains("egress.secrets"), "{said}");

    // A session of one call has ended by the time that its notice is read.
    let command = command_for("").await;
    assert_eq!(command, outside.fill("errand allow --save <closed>"));
    assert_eq!(owner.sh(&command).await.0, 0);
    assert_eq!(owner.sh("errand --session a allow --save '*.a.test' b.a.test").await.0, 0);
    let (code, said) = owner.sh("errand --session a allow --remove b.a.test").await;
    assert!(code == 1 && said.contains("still allowed, by `*.a.test`"), "{said}");
    assert_eq!(owner.sh("errand --session a allow b.a.test").await.0, 0);
    for session in ["", "--session a", "--session b"] {
        assert_eq!(owner.terminal(session, &fetch).await["exit_code"], 0, "{session}");
    }
    let (code, said) =
        owner.sh("errand session close a; errand session close b; errand allow a.test").await;
    assert!(code == 1 && said.contains("no session with `egress` is running"), "{said}");
}

async fn a_model_cannot_give_the_command(target: Target) {
    let settings = [
        ("egress.allow", json!([])),
        ("egress.enforce", json!(false)),
        ("session_idle_seconds", json!(60)),
    ];
    let owner = Owner::new(&Place::with(target, &settings).await);
    let result = owner.terminal("--session a", "\"$ERRAND\" --session a allow a.test").await;
    assert_has(&result["output"], "only the user can change the list");
    assert_eq!(
        owner.sh("errand allow; errand session close a").await,
        (0, "The session a allows []\n".into())
    );
}

async fn only_the_list_is_saved(target: Target) {
    let owner = Owner::new(&Place::new(target).await);
    let (code, said) = owner.sh("errand allow --save a.test").await;
    assert!(code == 2 && said.contains("no `egress` section"), "{said}");
    let before =
        "# Mine\negress:\n  allow:\n    - A.test  # docs\ntargets:\n  box:\n    backend: docker\n";
    std::fs::write(&owner.config, before).expect("a file");
    let script = "errand --on box allow --save '*.b.test:22' && errand allow --save a.test c.test \
        && errand allow --save --remove c.test";
    assert_eq!(owner.sh(script).await.0, 0);
    let after =
        before.replace("box:\n", "box:\n    egress:\n      allow: [\"A.test\", \"*.b.test:22\"]\n");
    assert_eq!(std::fs::read_to_string(&owner.config).expect("a file"), after);

    std::fs::write(&owner.config, "egress: {enforce: false, allow: [a.test], deny: [b.test]}")
        .expect("a file");
    assert_eq!(owner.sh("errand allow --save --remove a.test && errand exec true").await.0, 0);
    assert_eq!(owner.sh("errand allow --save --remove a.test").await.0, 1);
}
