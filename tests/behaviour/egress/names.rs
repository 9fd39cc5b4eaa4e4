//! Allowed names, which any client reaches as it would with no sandbox.

use std::process::Stdio;
use std::time::Duration;

use errand_fixtures::{Config, DEBIAN_IMAGE, Podman, RUN_LABEL, Suite, Target, cache_dir, run_id};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use super::world::{NOBODY, World, missing, output, tools};
use crate::harness::assert_has;

const CLIENTS: &str = "java maven node streams npm yarn aiohttp urllib3 pip grpcio go grpcurl cargo uv git ssh \
    busybox curl wget apt";
const NO_PROXY: [&str; 6] =
    ["env", "-uhttp_proxy", "-uhttps_proxy", "-uHTTP_PROXY", "-uHTTPS_PROXY", "--"];

pub fn add(suite: &mut Suite) {
    let mut add = |name: &str,
                   target: Target,
                   test: fn(Target) -> futures::future::BoxFuture<'static, ()>| {
        suite.allowing(Duration::from_secs(600), |suite| {
            let name = format!("egress::names::{name}::{}", target.name());
            suite.test_if(missing(target), &name, move || test(target));
        });
    };
    macro_rules! on {
        ($test:ident: $($target:ident),+) => {
            $(add(stringify!($test), Target::$target, |target| Box::pin($test(target)));)+
        };
    }
    on!(real_clients_give_what_they_give_outside: Docker);
    on!(no_name_leads_round_the_list: Confined, Docker, Singularity);
    on!(podman_has_names_too: Docker);
    on!(odd_peers_behave_as_they_do_outside: Confined);
    on!(a_wall_that_errand_does_not_see_is_named: Confined);
    on!(a_connection_does_not_depend_on_another_session: Docker);
}

async fn real_clients_give_what_they_give_outside(docker: Target) {
    let world = World::start().await;
    let rust = Command::new("rustc").args(["--print", "sysroot"]).output().await.expect("rustc");
    let rust = String::from_utf8_lossy(&rust.stdout).trim().to_owned();
    // A container gets this machine's programs, but has a trust store of its own.
    let image = format!("errand-test:java-{}", run_id());
    let prepare = r#"cd "$0"; javac Fetch.java; mkdir bin; ln -s "$1/bin/cargo" "$1/bin/rustc" bin
        cp "$2"/debian.dir/*bin/busybox bin; mkdir -p image/etc/ssl/certs/java; cp cacerts "$_"
        printf 'FROM %s\nCOPY etc /etc' "$3" >image/Dockerfile; docker build -q -t "$4" --label "$5" image"#;
    let (dir, cache, label) = (world.path(""), cache_dir(), format!("{RUN_LABEL}={}", run_id()));
    let arguments = [
        "bash",
        "-ec",
        prepare,
        &dir,
        &rust,
        &cache.to_string_lossy(),
        DEBIAN_IMAGE,
        &image,
        &label,
    ];
    output(world.command("0"), &arguments).await;

    let script = world.path("clients.sh");
    let clients =
        Vec::from_iter(["bash", &script, &dir].into_iter().chain(CLIENTS.split_whitespace()));
    let mut outside = world.command(NOBODY);
    let helper = "'credential.helper=!echo username=me; echo password=$API_TOKEN; :'";
    outside.env("GIT_CONFIG_PARAMETERS", helper).env("SYSTEM_WGETRC", world.path("wgetrc"));
    std::fs::write(world.path("wgetrc"), format!("ca_certificate = {}", world.path("ca.pem")))
        .expect("a file");
    let (expected, _) = output(outside, &clients).await;
    let count = 2 * CLIENTS.split_whitespace().count();
    assert_eq!(expected.matches("\nexit 0\n").count(), count, "{expected}");
    assert!(expected.contains("2.0 true") && expected.contains("b'two ghp_'"), "{expected}");

    let shared = [world.dir.clone(), tools(), rust.into()];
    let confined =
        world.config(Target::Confined, &[("terminal.confined_readable", json!(shared))]).await;
    let of_java = std::fs::read_dir("/etc").expect("/etc").flatten().map(|entry| entry.path());
    let of_java = of_java.filter(|path| path.to_string_lossy().starts_with("/etc/java"));
    let system =
        ["/usr/bin", "/usr/lib", "/usr/share", "/usr/local", "/etc/alternatives", "/etc/maven"]
            .map(Into::into);
    let mounts = shared.into_iter().chain(system).chain(of_java);
    let settings = [
        ("terminal.docker_image", json!(image)),
        (
            "terminal.docker_volumes",
            Value::from_iter(mounts.map(|it| format!("{0}:{0}:ro", it.display()))),
        ),
        ("terminal.docker_env", Value::from_iter(world.variables())),
        ("terminal.docker_extra_args", json!(["--user", NOBODY])),
    ];
    let docker = world.config(docker, &settings).await;
    let path = format!("PATH={}", world.variables().pop().expect("PATH is the last").1);
    for (user, config, start) in
        [(NOBODY, &confined, &[][..]), (NOBODY, &confined, &NO_PROXY), ("0", &docker, &[])]
    {
        let arguments = [&["exec", "-e", &path, "--"], start, &clients].concat();
        let (got, notices) = output(world.errand(user, config), &arguments).await;
        for (got, expected) in got.split("== ").zip(expected.split("== ")) {
            assert_eq!(got, expected, "{:?} {start:?}: {notices}", config[0]);
        }
        assert!(got == expected && !notices.contains(".test"), "{notices}");
    }
}

/// Runs `ways.py`, and checks what reached the world and what the session was told.
async fn find_no_way(world: &World, user: &str, config: &Config) {
    let (found, notices) =
        output(world.errand(user, config), &["exec", "python3", &world.path("ways.py")]).await;
    assert_eq!(found, "none\n");
    for said in [
        "leak.test is refused, since egress.allow lacks it. The user can run `errand --session ",
        "no.under.test is refused by egress.deny",
        "missing.under.test is allowed, but errand could not reach it",
    ] {
        assert!(notices.contains(said), "{notices}");
    }
    let mut names = world.seen("dns");
    names.retain(|name| !["site.test", "a.under.test", "missing.under.test"].contains(&&**name));
    assert_eq!([names, world.seen("closed"), world.seen("udp")].concat(), [""; 0]);
}

async fn no_name_leads_round_the_list(target: Target) {
    let world = World::start().await;
    let config = world.config(target, &[]).await;
    find_no_way(&world, "0", &config).await;
    if target != Target::Docker {
        find_no_way(&world, NOBODY, &config).await;
    }
}

async fn podman_has_names_too(target: Target) {
    let (world, podman) = (World::start().await, Podman::start("podman-names").await);
    podman.import(&cache_dir().join("debian.tar"), "debian", &["ENV=PATH=/usr/bin"]).await;
    let settings =
        [("$DOCKER_HOST", json!(podman.socket)), ("terminal.docker_image", json!("debian"))];
    let config = world.config(target, &settings).await;
    find_no_way(&world, "0", &config).await;
    let (hosts, _) = output(world.errand("0", &config), &["exec", "cat", "/etc/hosts"]).await;
    assert_eq!(hosts, errand::backend::network::HOSTS);
}

async fn odd_peers_behave_as_they_do_outside(target: Target) {
    let world = World::start().await;
    let (config, script) = (world.config(target, &[]).await, world.path("pipe.py"));
    let (expected, _) = output(world.command("0"), &["/usr/bin/python3", &script, "name"]).await;
    assert!(
        expected.contains("the start' ConnectionResetError") && expected.contains("cba"),
        "{expected}"
    );
    for way in ["name", "tunnel", "proxy"] {
        let (got, _) =
            output(world.errand("0", &config), &["exec", "/usr/bin/python3", &script, way]).await;
        let applies = |line: &&str| match &line[..6] {
            "still " => way != "proxy",
            "binary" => way == "name",
            _ => true,
        };
        assert_eq!(
            Vec::from_iter(got.lines()),
            Vec::from_iter(expected.lines().filter(applies)),
            "{way}"
        );
    }
    assert_eq!(world.seen("odd"), ["b'after the end'"; 3]);

    let curl = r#"curl -sS https://secret.test:9443/reset; echo " $?"; curl -gs 'https://secret.test:9443/?<'
        curl -s https://secret.test:9443/ancient >/dev/null; curl -s https://secret.test:9443/silent; :"#;
    let (got, notices) = output(world.errand("0", &config), &["exec", "sh", "-c", curl]).await;
    assert_eq!(got, "the start 56\n");
    assert!(notices.contains("escaped in a URL"), "{notices}");
    assert_eq!(notices.matches("gave no reply that errand can pass on").count(), 2, "{notices}");
}

async fn a_wall_that_errand_does_not_see_is_named(target: Target) {
    let world = World::start().await;
    let config =
        world.config(target, &[("egress.allow", json!(["site.test", "site.test:9"]))]).await;
    let python = |code: &str| format!("python3 -c 'from socket import *; {code}'");
    let cases = [
        (
            "ssh -F /dev/null site.test".into(),
            "site.test:22 is refused, since egress.allow lacks it",
        ),
        (
            "busybox nc site.test 81 || curl --noproxy '*' site.test:81".into(),
            "site.test:81 is refused",
        ),
        (
            "ssh -F /dev/null -p 9 site.test".into(),
            "site.test:9 is allowed, but errand could not reach it: Connection refused",
        ),
        ("ssh -F /dev/null 192.0.2.10".into(), "no route to any address"),
        (python(r#"create_connection(("site.test", 81))"#), "open only on the ports [9, 80, 443]"),
        (python(r#"gethostbyname("site.test"); create_server(("", 80))"#), "bind it to 127.0.0.1"),
        (
            python(r#"held = create_server(("", 80)); gethostbyname("site.test")"#),
            "it gets those connections",
        ),
        (
            "curl -k --connect-to ::site.test: https://front.test".into(),
            "names another site: front.test:443",
        ),
    ];
    for (command, said) in cases {
        let arguments = json!({"command": command}).to_string();
        let result =
            world.errand("0", &config).args(["call", "terminal", &arguments]).output().await;
        let result: Value = serde_json::from_slice(&result.expect("it runs").stdout).expect("JSON");
        assert_has(&result["notice"], said);
    }
}

async fn a_connection_does_not_depend_on_another_session(target: Target) {
    let world = World::start().await;
    let config = world.config(target, &[("terminal.container_persistent", json!(true))]).await;
    let code = "import socket\nprint(flush=True); input()
line = socket.create_connection(('site.test', 80)); print(flush=True); input()
line.sendall(b'GET / HTTP/1.0\\r\\n\\r\\n'); socket.gethostbyname('a.under.test')
print(line.makefile().read()[-5:])";
    let start = async || {
        let mut errand = world.errand("0", &config);
        let mut child = errand
            .args(["exec", "python3", "-c", code])
            .stdin(Stdio::piped())
            .spawn()
            .expect("errand");
        let mut lines = BufReader::new(child.stdout.take().expect("a pipe")).lines();
        lines.next_line().await.expect("output").expect("it has started");
        (child, lines)
    };
    // The later one holds the DNS port until it ends.
    let ((mut first, mut lines), (mut later, _)) = (start().await, start().await);
    let mut go_on = async || {
        first.stdin.as_mut().expect("a pipe").write_all(b"\n").await.expect("it reads");
        lines.next_line().await.expect("output")
    };
    go_on().await.expect("it has connected");
    later.wait().await.expect("its input ends, and so does it");
    assert_eq!(go_on().await.as_deref(), Some("hello"));
}
