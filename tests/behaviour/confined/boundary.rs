//! The filter of system calls, the limits, devices, hidden patterns, and the home that lasts.

use errand_fixtures::{Suite, Target, eventually};
use serde_json::{Value, json};

use super::home::{Home, REPOSITORY};
use crate::harness::{assert_has, on};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        &[Target::Confined],
        the_filter_closes_vsock_and_the_kernels_back_doors,
        a_limit_holds_or_is_an_error,
        devices_are_admitted_by_name,
        patterns_hide_files_now_and_later,
        a_protected_file_can_be_hidden_too,
        a_socket_that_the_host_opens_later_is_hidden,
        the_home_lasts_until_it_is_removed,
        a_link_left_in_the_home_changes_nothing_outside,
        two_sessions_share_a_home_and_its_layers,
        a_prompt_shows_the_sandbox,
    );
}

async fn the_filter_closes_vsock_and_the_kernels_back_doors(_: Target) {
    // The families' sockets are only made, and lead nowhere.
    #[cfg(target_os = "linux")]
    let calls = {
        use libc::*;
        [SYS_keyctl, SYS_io_uring_setup, SYS_bpf, SYS_perf_event_open, SYS_mount, SYS_setns]
    };
    #[cfg(not(target_os = "linux"))]
    let calls = [0; 0];
    let code = format!(
        r#"
import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
def refused(result):
    return result == -1 and ctypes.get_errno() == errno.EPERM
# In a namespace of its own it has every capability, so only the filter can say EPERM.
assert libc.unshare(0x10000000 | 0x40000000 | 0x20000) == 0
for call in {calls:?}:
    assert refused(libc.syscall(call, -1, 0, 0, 0, 0)), call
for family, kind, protocol in (40, 1, 0), (38, 5, 0), (17, 3, 0), (16, 3, 12):
    assert refused(libc.socket(family, kind, protocol)), family
assert min(libc.socket(2, 1, 0), libc.socket(16, 3, 0), libc.personality(0x40000)) >= 0
print("fine")"#
    );
    let home = Home::new("").await;
    let result =
        home.call("terminal", json!({"command": format!("python3 - <<'END'{code}\nEND")})).await;
    assert_eq!(result["output"], "fine", "{result}");
    assert_has(&home.sh("bwrap --dev-bind / / true").await["notice"], "refuses some system calls");
}

async fn a_limit_holds_or_is_an_error(_: Target) {
    let mut home = Home::new("").await;
    assert_has(&home.sh("touch /dev/file").await["output"], "Read-only");
    let has_no_cgroup =
        home.outside("\"$ERRAND\" doctor 2>&1").await.contains("may have no cgroup");
    home.set("terminal.container_memory", json!(200));
    home.set("terminal.confined_pids_limit", json!(64));
    let session = home.session();
    let sh = async |command: &str| {
        session.call("terminal", json!({"command": command})).await.into_json()
    };
    if has_no_cgroup {
        return assert_has(&sh("touch ran").await["error"], "terminal.container_memory");
    }
    let group = sh("touch /tmp/same; grep -o 'errand-[0-9a-f]*$' /proc/self/cgroup | head -1")
        .await["output"]
        .clone();
    assert_has(&sh("cat /dev/zero >/dev/shm/full").await["notice"], "terminal.container_memory");
    let killed = sh("python3 -c 'b\"x\" * (300 << 20)'").await;
    assert_has(
        &killed["notice"],
        "lack of memory. Use less memory, or raise terminal.container_memory",
    );
    let threads = "import threading as t, time; [t.Thread(target=time.sleep, args=[9], daemon=True).start() for _ in range(99)]";
    assert_has(
        &sh(&format!("python3 -c '{threads}'")).await["notice"],
        "terminal.confined_pids_limit",
    );
    assert_eq!(sh("ls /tmp/same").await["exit_code"], 0);
    session.close().await.expect("it closes");
    assert_eq!(
        home.outside(&format!("find /sys/fs/cgroup -name {group} 2>/dev/null; true")).await,
        ""
    );
}

async fn devices_are_admitted_by_name(_: Target) {
    // This machine may have no GPU, so any device that bubblewrap leaves out stands for one.
    let device = ["/dev/fuse", "/dev/net/tun", "/dev/kmsg"]
        .into_iter()
        .find(|it| std::fs::File::open(it).is_ok());
    let mut home = Home::new("").await;
    assert_has(&home.sh("cat /dev/nvidia0").await["notice"], "terminal.confined_devices");
    home.set(
        "terminal.confined_devices",
        json!([format!("{}*", device.unwrap_or("/dev/zero")), "/dev/no-gpu*"]),
    );
    let result = home.sh(&format!(": <{}", device.unwrap_or("/dev/zero"))).await;
    assert_eq!(result["exit_code"], 0, "{result}");
    assert_has(&result["notice"], "/dev/no-gpu* in terminal.confined_devices does not exist");
    let said = home
        .outside(r#"! "$ERRAND" --set terminal.confined_writable=/dev/dri exec -- true 2>&1"#)
        .await;
    assert!(said.contains("list it in terminal.confined_devices"), "{said}");
}

async fn patterns_hide_files_now_and_later(_: Target) {
    let setup = format!(
        "{REPOSITORY}; mkdir -p deep/er keys ~/data; echo 'private words' | tee a.pem deep/er/b.pem keys/c.key ~/data/d.key >c.key"
    );
    let mut home = Home::new(&setup).await;
    home.set("terminal.confined_readable", json!(["~/data"]));
    home.set("terminal.confined_hidden", json!(["*.pem", "keys/*.key", "~/data/*.key"]));
    let session = home.session();
    let sh = async |command: &str| {
        session.call("terminal", json!({"command": command})).await.into_json()
    };
    assert_eq!(
        sh("mv keys moved; grep -rls private . ~/data; git add -A; git ls-files").await["output"]
            .as_str()
            .map(|it| it.split_once('\n').expect("lines").1),
        Some("./c.key\na\nc.key")
    );
    assert_has(&sh("cat deep/er/b.pem").await["notice"], "terminal.confined_hidden");
    home.outside("mkdir new; echo 'private words' >new/e.pem").await;
    eventually("the new one is hidden", async || sh("cat new/e.pem").await["exit_code"] != 0).await;
    session.close().await.expect("it closes");
}

async fn a_protected_file_can_be_hidden_too(_: Target) {
    let setup = format!(
        "{REPOSITORY}; git config a.b private; echo private | tee .mcp.json >lefthook.yml; mkdir part"
    );
    let mut home = Home::new(&setup).await;
    home.set("terminal.confined_hidden", json!([".git/config", "*.json", "lefthook.yml"]));
    let session = home.session();
    let found = async || {
        session.call("terminal", json!({"command": "grep -Rls private ."})).await["output"].clone()
    };
    assert_eq!(found().await, "");
    home.outside("git config c.d private; for file in .mcp.json lefthook.yml; do cp $file draft; mv draft $file; done").await;
    eventually("they are hidden again", async || found().await == "").await;
    session.close().await.expect("it closes");
    home.set("terminal.cwd", json!("part"));
    home.set("terminal.confined_hidden", json!([".."]));
    assert_eq!(home.ok("touch mine; ls -A ..").await, "part");
}

async fn a_socket_that_the_host_opens_later_is_hidden(_: Target) {
    let home = Home::new("").await;
    let session = home.session();
    let connects = async |name: &str| {
        let code = format!(
            "import socket as s; own = s.socket(s.AF_UNIX); own.bind('own'); own.listen(); print(s.socket(s.AF_UNIX).connect_ex('{name}'))"
        );
        let command = format!("rm -f own; python3 -c \"{code}\"");
        session.call("terminal", json!({"command": command})).await["output"] == "0"
    };
    assert!(connects("own").await);
    let _socket =
        std::os::unix::net::UnixListener::bind(format!("{}/project/late.sock", home.path))
            .expect("a socket");
    eventually("it is hidden", async || !connects("late.sock").await).await;
    session.close().await.expect("it closes");
}

async fn the_home_lasts_until_it_is_removed(_: Target) {
    let mut home = Home::new("").await;
    home.ok("echo kept >~/note; touch /tmp/note; git config --global alias.mine status; mkdir -p ~/ro/a; chmod 500 ~/ro").await;
    assert_eq!(
        home.ok("cat ~/note; git config alias.mine; [ ! -e /tmp/note ]").await,
        "kept\nstatus"
    );
    let others = r#"[ ! -e ~/note ]; "$ERRAND" --set terminal.sandbox=other exec -- test ! -e ~/note
        cd ../other; "$ERRAND" exec -- test ! -e ~/note; cd ../project; "$ERRAND" sandbox list --json"#;
    let listed: Value = serde_json::from_str(&home.outside(others).await).expect("JSON");
    let listed = listed.as_array().expect("a list");
    assert_eq!((listed.len(), listed.iter().filter(|it| it["name"] == "default").count()), (3, 1));
    assert!(listed.iter().any(|it| it["image"] == format!("{}/other", home.path)), "{listed:?}");
    let removal = r#"! "$ERRAND" sandbox rm default; "$ERRAND" sandbox rm --data default >/dev/null; ls -A ~/.local/state/errand/homes | wc -l"#;
    assert_eq!(home.outside(removal).await, "2");
    home.ok("[ ! -e ~/note ]").await;
    home.outside(
        r#"sed -i 's/"format":1/"format":2/' ~/.local/state/errand/homes/default-*/about.json"#,
    )
    .await;
    assert_has(&home.sh("true").await["error"], "upgrade errand");
    home.set("terminal.container_persistent", json!(false));
    home.ok("touch ~/note").await;
    home.ok("[ ! -e ~/note ]").await;
}

async fn a_link_left_in_the_home_changes_nothing_outside(_: Target) {
    let home = Home::new("").await;
    home.ok("rm -r ~/.gitconfig ~/.config; for name in .local .config .cargo; do ln -s ~/other ~/$name; done; ln -s ~/other/file ~/.gitconfig; ln -s /oldroot$HOME/other ~/go").await;
    home.outside("mkdir -p ~/.local/bin ~/go/bin ~/.cargo; echo '[a]' >~/.cargo/config.toml; git config --global user.name Changed").await;
    assert_eq!(
        home.ok("git config user.name; ls -d ~/.local/bin ~/go/bin | wc -l").await,
        "Changed\n2"
    );
    assert_eq!(home.outside("ls -A ~/other; cat ~/other/file").await, "file\nprivate words");
}

async fn two_sessions_share_a_home_and_its_layers(_: Target) {
    let home = Home::new("mkdir -p ~/.cargo/bin; echo old >~/.cargo/bin/a").await;
    let first = home.session();
    first.call("terminal", json!({"command": "echo new >~/.cargo/bin/b"})).await;
    assert_eq!(
        home.ok("echo home >~/note; touch ~/.cargo/bin/c; cat ~/.cargo/bin/*").await,
        "old\nnew"
    );
    assert_eq!(first.call("terminal", json!({"command": "cat ~/note"})).await["output"], "home");
    first.close().await.expect("it closes");
    assert_eq!(home.ok("cat ~/.cargo/bin/[ab]").await, "old\nnew");
    assert_eq!(home.outside("ls ~/.cargo/bin").await, "a");
}

async fn a_prompt_shows_the_sandbox(_: Target) {
    let home = Home::new("").await;
    for shell in ["bash -i", "bash -il", "sh -i"] {
        let shown = home.outside(&format!("echo exit | \"$ERRAND\" exec -- {shell} 2>&1")).await;
        assert_eq!(shown.matches("(errand) ").count(), 1, "{shell}: {shown}");
    }
}
