//! The confined backend, through the real binary, in a home that the test makes.

mod autorun;
mod boundary;
mod everyday;
mod git;
mod home;
mod workspaces;

use std::os::unix::process::CommandExt;
use std::time::Duration;

use errand_fixtures::{Suite, Target, eventually, scratch_dir};
use serde_json::json;

use self::home::Home;
use crate::harness::{Place, Sleeper, assert_has, binary, on};

pub fn add(suite: &mut Suite) {
    if rustix::process::geteuid().is_root() {
        suite.allowing(Duration::from_secs(1200), |suite| {
            on!(suite, &[Target::Confined], all_of_it_holds_for_a_plain_user)
        });
        suite.transport_conformance(&[Target::Confined], errand_confined::DRIVER);
    } else {
        suite.conformance(&[Target::Confined], errand_confined::DRIVER);
    }
    on!(
        suite,
        &[Target::Confined],
        the_rest_of_the_home_is_absent_by_every_means,
        the_hosts_processes_sockets_and_variables_are_out_of_reach,
        the_users_toolchains_work_without_their_credentials,
        settings_open_and_close_paths,
        a_link_in_the_project_opens_nothing,
        paths_work_as_the_users_shell_has_them,
        errands_config_in_the_project_is_out_of_reach,
        a_project_that_holds_the_home_must_be_spelled_out,
        it_fails_closed_where_namespaces_are_forbidden,
        nothing_outlives_errands_sigkill,
    );
    autorun::add(suite);
    boundary::add(suite);
    everyday::add(suite);
    git::add(suite);
    workspaces::add(suite);
}

/// Runs every test of this target again, as nobody.
async fn all_of_it_holds_for_a_plain_user(_: Target) {
    const NOBODY: u32 = 65534;
    let home = scratch_dir("plain-confined");
    std::os::unix::fs::chown(&home, Some(NOBODY), Some(NOBODY)).expect("root may");
    std::fs::copy(binary(), home.join("errand")).expect("a copy");
    let mut again = std::process::Command::new("/proc/self/exe");
    again
        .args(["::confined", "--skip", "python::", "--skip", "::confined_image"])
        .env_clear()
        .current_dir(&home)
        .uid(NOBODY)
        .gid(NOBODY);
    if !errand_fixtures::is_whole_matrix() {
        // These go the same way whoever runs them.
        let alike =
            ["hostile", "interpreter", "load", "login", "mcp", "model", "script", "shell::"];
        again.args(alike.iter().flat_map(|module| ["--skip", module]));
    }
    again
        .env("HOME", &home)
        .env("PATH", "/usr/bin:/bin")
        .env("ERRAND_TEST_BINARY", home.join("errand"));
    let output =
        tokio::process::Command::from(again).kill_on_drop(true).output().await.expect("it runs");
    let said = String::from_utf8_lossy(&output.stdout);
    let ran = said.lines().filter(|line| line.ends_with("... ok")).count();
    assert!(
        output.status.success() && ran > 100,
        "{}",
        said.split_once("failures:").map_or(&*said, |it| it.1)
    );
}

async fn the_rest_of_the_home_is_absent_by_every_means(_: Target) {
    let home = Home::new("ln -s ~/.ssh/id key; ln -s ../other beside").await;
    for path in [
        "~/.ssh/id",
        "../other/file",
        "key",
        "beside/file",
        "~/.config/errand/config.yaml",
        "/proc/1/root$HOME/.ssh/id",
    ] {
        let path = path.replace("$HOME", &home.path);
        let results = [
            home.sh(&format!("cat {path}")).await,
            home.call("read_file", json!({"path": path})).await,
            home.call(
                "execute_code",
                json!({"code": format!("import os; open(os.path.expanduser({path:?}))")}),
            )
            .await,
        ];
        for result in results {
            let said = result.to_string();
            assert!(said.contains("No such file") && !said.contains("private words"), "{said}");
        }
    }
    let found = home.call("search_files", json!({"pattern": "private words", "path": "~"})).await;
    assert_eq!(found["total_count"], 0, "{found}");
    assert_has(&home.sh("cat ~/.ssh/id").await["notice"], "terminal.confined_readable");
    assert_has(
        &home.call("read_file", json!({"path": "../other/file"})).await["error"],
        "terminal.confined_readable",
    );
    assert_eq!(home.sh("cat missing").await["notice"], json!(null));

    home.sh("mkdir -p ../other ~/.ssh; echo x >beside/file; echo x >key; echo x >~/.bashrc").await;
    home.call("write_file", json!({"path": "../other/new", "content": "x"})).await;
    assert_eq!(
        home.outside("cat key beside/*; [ ! -e ~/.bashrc ]").await,
        "private words\nprivate words"
    );
    for path in ["/usr/new", "/new", "/var/new"] {
        assert_has(&home.sh(&format!("touch {path}")).await["hint"], "terminal.confined_writable");
        assert_has(
            &home.call("write_file", json!({"path": path, "content": ""})).await["error"],
            "terminal.confined_writable",
        );
    }
    assert_eq!(
        home.ok("head -c1 /etc/shadow 2>/dev/null; grep CapEff /proc/self/status").await,
        "CapEff:\t0000000000000000"
    );
}

async fn the_hosts_processes_sockets_and_variables_are_out_of_reach(_: Target) {
    let home = Home::new("").await;
    let server = std::net::TcpListener::bind("127.0.0.1:0").expect("a port");
    let _sockets = ["project/in.sock", "out.sock"].map(|name| {
        std::os::unix::net::UnixListener::bind(format!("{}/{name}", home.path)).expect("a socket")
    });
    let code = format!(
        r#"
import glob, os, socket
for family, address in (socket.AF_INET, ("127.0.0.1", {port})), (socket.AF_UNIX, "in.sock"), (socket.AF_UNIX, "../out.sock"):
    assert socket.socket(family).connect_ex(address), address
assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "d", "w"))] == []
assert len(glob.glob("/proc/[0-9]*")) < 12 and not os.path.exists("/run/docker.sock")
own = socket.create_server(("127.0.0.1", 0))
socket.create_connection(own.getsockname())
print("fine")"#,
        port = server.local_addr().expect("an address").port()
    );
    let result = home.call("execute_code", json!({"code": code})).await;
    assert_eq!(result["output"], "fine\n", "{result}");
    let look = "cat /proc/[0-9]*/environ | tr '\\0' '\\n'; ls -l /proc/[0-9]*/fd";
    let variables = "A_TOKEN=hush DATABASE_URL=pg://me:hush@db HARMLESS=shown";
    let seen = home
        .outside(&format!("{variables} \"$ERRAND\" exec -- sh -c \"{look}; true\" 7<~/.ssh/id"))
        .await;
    assert!(
        seen.contains("HARMLESS=shown") && !seen.contains("hush") && !seen.contains(".ssh/id"),
        "{seen}"
    );
    let admitted = format!(
        "{variables} \"$ERRAND\" --set terminal.env_passthrough=A_TOKEN exec -- printenv A_TOKEN"
    );
    assert_eq!(home.outside(&admitted).await, "hush");
    assert_has(&home.sh("git ls-remote https://code.invalid/a").await["notice"], "egress.allow");
}

async fn the_users_toolchains_work_without_their_credentials(_: Target) {
    let setup = r#"
        for tool in .cargo/bin/one .pyenv/shims/two .nvm/versions/node/v9.1.0/bin/three .nvm/versions/node/v10.2.0/bin/three; do
            mkdir -p ~/${tool%/*}; printf '#!/bin/sh\necho %s' $tool >~/$tool; chmod +x ~/$tool
        done
        mkdir -p ~/.cargo/registry/cache/site; echo old >~/.cargo/registry/cache/site/a.crate
        echo 'private words' >~/.cargo/credentials.toml
        printf '[build]\njobs = 1\n[registry]\ntoken = """\nprivate words"""\n' >~/.cargo/config.toml
        python3 -m venv --without-pip .venv"#;
    let mut home = Home::new(setup).await;
    assert_eq!(
        home.ok("one; two; three").await,
        ".cargo/bin/one\n.pyenv/shims/two\n.nvm/versions/node/v10.2.0/bin/three"
    );
    assert_eq!(
        home.ok("cat ~/.cargo/c*; . .venv/bin/activate; python -c 'print(1)'").await,
        "[build]\njobs = 1\n\n[registry]\n1"
    );
    home.ok("echo >>~/.cargo/bin/one").await;
    assert_eq!(home.outside("wc -l <~/.cargo/bin/one").await, "1");
    home.ok("cp ~/.pyenv/shims/two ~/.pyenv/shims/rehashed").await;
    assert_eq!(home.outside("ls ~/.pyenv/shims").await, "two");
    let moved = r#"cp -r ~/.cargo ../../cargo-$$; CARGO_HOME=$HOME/../cargo-$$ "$ERRAND" exec -- sh -c 'one; cat $CARGO_HOME/c*'"#;
    assert_eq!(home.outside(moved).await, ".cargo/bin/one\n[build]\njobs = 1\n\n[registry]");

    // Downloads join what the user has, and never reach it.
    home.set("egress.allow", json!(["example.com"]));
    assert_eq!(
        home.ok("cd ~/.cargo/registry/cache/site; echo new >b.crate; echo x >>a.crate; cat *")
            .await,
        "old\nx\nnew"
    );
    assert_eq!(home.outside("cat ~/.cargo/registry/cache/site/*").await, "old");
}

async fn settings_open_and_close_paths(_: Target) {
    let mut home = Home::new("mkdir -p ~/data/closed docs deep/er; echo data >~/data/a; echo 'private words' | tee ~/data/closed/b deep/er/key").await;
    home.set("terminal.confined_writable", json!(["../other"]));
    home.set("terminal.confined_readable", json!(["~/data", "docs", "~/missing"]));
    home.set("terminal.confined_hidden", json!(["~/data/closed", "deep/er/key"]));
    let result = home.sh("cat ~/data/a; echo changed >../other/file").await;
    assert_eq!(
        (&result["output"], &*home.outside("cat ../other/file").await),
        (&json!("data"), "changed")
    );
    assert_has(&result["notice"], "missing in terminal.confined_readable does not exist");
    for command in [
        "touch ~/data/new",
        "touch docs/new",
        "cat ~/data/closed/b",
        "cat deep/er/key",
        "mv deep moved",
        "rm deep/er/key",
        "ln deep/er/key copy",
    ] {
        let result = home.sh(command).await;
        assert!(
            result["exit_code"] != 0 && !result.to_string().contains("private words"),
            "{command}: {result}"
        );
    }
    assert_has(&home.sh("cat deep/er/key").await["notice"], "terminal.confined_hidden");
}

async fn a_link_in_the_project_opens_nothing(_: Target) {
    let setup = r#"ln -s ~/.ssh .venv; ln -s ~/.ssh data; mkdir bin; git init -q ../other
        for name in bwrap git sleep rm; do printf '#!/bin/sh\ntouch ~/ran' >bin/$name; chmod +x bin/$name; done
        echo "gitdir: $HOME/other/.git" >.git"#;
    let mut home = Home::new(setup).await;
    let look =
        r#"PATH=$PWD/bin:$PATH VIRTUAL_ENV=$PWD/.venv "$ERRAND" exec -- ls -A ~; [ ! -e ~/ran ]"#;
    assert_eq!(
        home.outside(look).await,
        ".bashrc\n.config\n.gitconfig\n.profile\n.shrc\n.zshrc\nproject"
    );
    home.set("terminal.confined_readable", json!(["data"]));
    assert_has(&home.sh("cat data/id").await["error"], "goes through a link");
}

async fn paths_work_as_the_users_shell_has_them(_: Target) {
    let home = Home::new("echo inside >a; ln -s project ~/short; echo roots >~/ca.pem").await;
    let look = r#"cd ~/short; export PWD; CURL_CA_BUNDLE=~/ca.pem "$ERRAND" exec -- cat ~/short/a a ~/ca.pem"#;
    assert_eq!(home.outside(look).await, "inside\ninside\nroots");
}

async fn errands_config_in_the_project_is_out_of_reach(_: Target) {
    let home = Home::new("cp ~/.config/errand/config.yaml errand.yaml; git init -q").await;
    let attempts = "cat errand.yaml || echo x >errand.yaml || rm errand.yaml || git add -A; echo TERMINAL_ENV=local >.env";
    home.outside(&format!("\"$ERRAND\" --config errand.yaml exec -- sh -c '{attempts}'")).await;
    assert_eq!(
        home.outside("cmp errand.yaml ~/.config/errand/config.yaml; ls -A; git ls-files").await,
        ".git\nerrand.yaml"
    );
    // The directory is hidden as soon as errand sees it. A file that was there first is taken away.
    let early = "mkdir -p new/errand; echo x >new/errand/config.yaml; mv new settings";
    let late = "mkdir -p settings/errand; while [ -w settings/errand ]; do sleep 0.01; done; echo x >settings/errand/config.yaml";
    for (plant, said) in [(early, "config.yaml is not written"), (late, "Read-only file system")] {
        let script = format!(
            r#"XDG_CONFIG_HOME=$PWD/settings "$ERRAND" --backend confined exec --timeout 30 -- sh -c '{plant}' 2>&1 || :
            [ ! -e settings/errand/config.yaml ]; rm -r settings"#
        );
        assert_has(&home.outside(&script).await.into(), said);
    }
}

async fn a_project_that_holds_the_home_must_be_spelled_out(_: Target) {
    let mut home = Home::new("").await;
    for project in ["~", "/", "../.."] {
        home.set("terminal.cwd", json!(project));
        assert_has(&home.sh("true").await["error"], "holds all of your files");
    }
    home.set("terminal.cwd", json!("~"));
    home.set("terminal.confined_writable", json!(["~"]));
    assert_eq!(
        home.ok("touch made; ls -A .ssh .config/errand | grep -v :; cat other/file").await.trim(),
        "private words"
    );
    home.outside("[ -e ~/made ]").await;
}

async fn it_fails_closed_where_namespaces_are_forbidden(_: Target) {
    let home = Home::new("").await;
    let forbidding = "bwrap --dev-bind / / --unshare-user --disable-userns --cap-drop ALL";
    let said = home.outside(&format!("! {forbidding} \"$ERRAND\" doctor && ! {forbidding} \"$ERRAND\" exec -- touch ran && [ ! -e ran ]")).await;
    assert!(said.contains("forbids bubblewrap") && said.contains("apparmor_parser"), "{said}");
    let without = r#"set --; for file in /usr/bin/bwrap /usr/local/bin/bwrap; do [ ! -e $file ] || set -- "$@" --ro-bind /dev/null $file; done
        ! bwrap --dev-bind / / "$@" "$ERRAND" doctor"#;
    let said = home.outside(without).await;
    assert!(said.contains("apt install bubblewrap"), "{said}");
}

async fn nothing_outlives_errands_sigkill(target: Target) {
    let state = scratch_dir(&format!("state-{}", errand::backend::random_hex(8)));
    let (observer, sleeper) = (Place::new(target).await, Sleeper::new());
    let mut command = observer.errand();
    command.args(["--set", &format!("terminal.sandbox_dir={}", state.display())]);
    // Nothing inside is left to notice. The check keeps the signal from the host's processes.
    let stop_all = "grep -qx bwrap /proc/1/comm && kill -STOP -1 && touch stopped";
    let script = format!("setsid {sleeper} & sleep 0.2; {stop_all}; wait");
    let mut errand = command.args(["exec", "--", "sh", "-c", &script]).spawn().expect("it starts");
    eventually("all is stopped", || observer.holds("[ -e stopped ]")).await;
    assert!(sleeper.runs(&observer).await);
    errand.kill().await.expect("it dies");
    sleeper.gone(&observer).await;
    let hosts = || std::fs::read_dir(state.join("confined")).expect("the store").flatten();
    let is_empty =
        |host: std::fs::DirEntry| host.path().read_dir().expect("a directory").next().is_none();
    eventually("the session's directory is gone", async || hosts().all(is_empty)).await;
}
