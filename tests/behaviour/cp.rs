//! `errand cp`, through the real binary.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Output;

use errand::Event;
use errand::backend::{ExecRequest, Exit, PtySize, Stdin, random_hex};
use errand_fixtures::{Suite, Target, eventually, scratch_dir};
use futures::StreamExt;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Place, config_file};

/// The size of the large file in MiB. Set it to 1024 for the full trial.
const SIZE: &str = "ERRAND_TEST_CP_MIB";
/// This leaves out the pages of errand's code, which depend on how it was built.
const MAX_DATA_KIB: u64 = 24 << 10;

pub fn add(suite: &mut Suite) {
    let drivers =
        [Target::Local, Target::Docker, Target::Ssh, Target::Singularity, Target::Kubernetes];
    let all = [&drivers[..], &[Target::SshBare, Target::Busybox, Target::BusyboxBare]].concat();
    let with_clouds = [&all[..], crate::cloud::STAND_INS].concat();
    suite.on(&with_clouds, "cp::files_and_trees_go_both_ways", both_ways);
    suite.on(&with_clouds, "cp::a_large_file_stays_intact_in_little_memory", large_file);
    suite.on(&all, "cp::a_broken_transfer_leaves_no_half_file", broken);
    suite.on(&all, "cp::copies_at_once_to_a_new_directory_are_merged", at_once);
    let layers = [Target::Local, Target::Docker, Target::DockerBare];
    suite.on(&layers, "cp::a_stage_goes_though_its_shell_was_too_slow_to_remove_it", too_slow);
    suite.test("cp::mistakes_are_named", mistakes);
    suite.test("cp::the_library_reports_progress", progress);
    suite.test("cp::a_terminal_gets_a_progress_bar", bar);
}

fn host_dir() -> PathBuf {
    let dir = scratch_dir("cp").join(random_hex(8));
    fs::create_dir_all(&dir).expect("a directory");
    dir
}

/// A place on a real disk: a container's /tmp is small, and other tests need it.
async fn roomy_place(target: Target) -> Place {
    let mut place = Place::new(target).await;
    if target != Target::Local {
        let backend = place.backend().await.expect("a backend");
        place.dir = format!("{}/cp-{}", backend.facts().home, random_hex(8));
        place.entries.push(("terminal.cwd".into(), place.dir.as_str().into()));
    }
    place
}

fn cp(place: &Place, here: &Path, from: &str, to: &str) -> tokio::process::Command {
    let mut command = place.errand();
    command.current_dir(here).args(["cp", "--", from, to]);
    command
}

fn assert_quiet_success(output: &Output) {
    assert!(output.status.success() && output.stdout.is_empty(), "{output:?}");
}

fn names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).expect("a directory").flatten();
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().to_string_lossy().into()));
    names.sort();
    names
}

async fn both_ways(target: Target) {
    let (place, here) = (Place::new(target).await, host_dir());
    let copy = async |from, to| {
        assert_quiet_success(&cp(&place, &here, from, to).output().await.expect("errand runs"));
    };
    fs::create_dir(here.join("tree")).expect("a directory");
    fs::write(here.join("tree/-run me"), b"\0\xff\n").expect("a file");
    fs::set_permissions(here.join("tree/-run me"), PermissionsExt::from_mode(0o751))
        .expect("a mode");
    symlink("-run me", here.join("tree/link")).expect("a link");

    copy("tree", ":").await;
    copy("tree/link", ":new/").await;
    copy("tree/.", ":new").await;
    copy("tree/-run me", ":named").await;
    let seen = place.raw("find . -type f -perm 751 | sort; find . -type l | sort", b"").await;
    let expected = "./named\n./new/-run me\n./tree/-run me\n./new/link\n./tree/link\n";
    assert_eq!(String::from_utf8_lossy(&seen), expected);

    copy(":tree", "back").await;
    copy(":named", "back").await;
    assert_eq!(names(&here.join("back")), ["-run me", "link", "named"]);
    assert_eq!(fs::read_link(here.join("back/link")).expect("a link"), Path::new("-run me"));
    for name in ["back/link", "back/named"] {
        assert_eq!(fs::read(here.join(name)).expect("a file"), b"\0\xff\n");
        let about = fs::metadata(here.join(name)).expect("a file");
        assert_eq!(about.permissions().mode() & 0o777, 0o751);
    }
    place.close().await.expect("the session closes");
}

/// Runs `command` to a good end, and gives its peak memory in KiB where `/proc` tells it: in all,
/// and without the pages of its own code.
async fn peak_memory(mut command: tokio::process::Command) -> (u64, u64) {
    let mut child = command.spawn().expect("errand runs");
    let status = format!("/proc/{}/status", child.id().expect("a pid"));
    let (mut peak, mut code) = (0, 0);
    while child.try_wait().expect("a status").is_none() {
        let status = fs::read_to_string(&status).unwrap_or_default();
        let field = |name| {
            let line = status.lines().find_map(|line| line.strip_prefix(name));
            line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(0)
        };
        (peak, code) = (field("VmHWM:").max(peak), field("RssFile:").max(code));
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    assert_quiet_success(&child.wait_with_output().await.expect("its output"));
    assert!(peak > 0 || !cfg!(target_os = "linux"));
    (peak, peak.saturating_sub(code))
}

/// The default is more than errand may hold, so that a copy that is not streamed fails.
async fn large_file(target: Target) {
    let size: u32 = std::env::var(SIZE).map_or(48, |size| size.parse().expect("a number"));
    let (place, here) = (roomy_place(target).await, host_dir());
    let mut block = Vec::from_iter((0..1 << 18_u32).flat_map(|n: u32| n.to_le_bytes()));
    let mut file = fs::File::create(here.join("sent")).expect("a file");
    for number in 0..size {
        block[..4].copy_from_slice(&number.to_le_bytes());
        file.write_all(&block).expect("room for the file");
    }
    let up = peak_memory(cp(&place, &here, "sent", ":large")).await;
    let down = peak_memory(cp(&place, &here, ":large", "back")).await;
    place.raw("rm large", b"").await;
    let mut compare = tokio::process::Command::new("cmp");
    let same = compare.current_dir(&here).args(["sent", "back"]).status().await.expect("cmp runs");
    fs::remove_dir_all(here).expect("the files go");
    assert!(same.success());
    if std::env::var_os(SIZE).is_some() {
        println!("{}: KiB in all and of data: {up:?} up, {down:?} down", target.name());
    }
    for (_, data) in [up, down] {
        assert!((1..MAX_DATA_KIB).contains(&data), "{up:?} up, {down:?} down");
    }
    place.close().await.expect("the session closes");
}

/// Each source is sparse, and far too large to arrive before the signal.
async fn broken(target: Target) {
    let (place, here) = (roomy_place(target).await, host_dir());
    fs::create_dir_all(here.join("in")).expect("a directory");
    fs::create_dir_all(here.join("out")).expect("a directory");
    fs::File::create(here.join("out/big")).and_then(|file| file.set_len(1 << 36)).expect("a file");
    fs::write(here.join("in/big"), "old").expect("a file");
    let script = "mkdir in out; printf old >in/big; dd if=/dev/null of=out/big bs=1M seek=65536";
    place.raw(script, b"").await;
    let cut = async |mut child: tokio::process::Child, signal| {
        let pid = child.id().and_then(|id| Pid::from_raw(id as i32)).expect("a pid");
        kill_process(pid, signal).expect("errand still runs");
        child.wait().await.expect("errand ends").code()
    };

    for (from, signal) in [":out/big", ":out/."]
        .into_iter()
        .flat_map(|from| [(from, Signal::INT), (from, Signal::KILL)])
    {
        let child = cp(&place, &here, from, "in").spawn().expect("errand runs");
        eventually("a stage on the host", async || names(&here.join("in")).len() == 2).await;
        assert_eq!(cut(child, signal).await, (signal == Signal::INT).then_some(130));
        if signal == Signal::KILL {
            eventually("the stage to go", async || names(&here.join("in")).len() == 1).await;
        }
        assert_eq!(names(&here.join("in")), ["big"], "{from}");
        assert_eq!(fs::read(here.join("in/big")).expect("the old file"), b"old");
    }
    for (from, signal) in
        [("out/big", Signal::INT), ("out/.", Signal::INT), ("out/.", Signal::KILL)]
    {
        let child = cp(&place, &here, from, ":in").spawn().expect("errand runs");
        let is_clean = async || place.holds(r#"[ "$(ls -A in)" = big ]"#).await;
        eventually("a stage on the target", async || !is_clean().await).await;
        assert_ne!(cut(child, signal).await, Some(0));
        eventually("the stage to go", is_clean).await;
        assert_eq!(place.raw("cat in/big", b"").await, b"old", "{from}");
    }
    place.close().await.expect("the session closes");
}

async fn too_slow(target: Target) {
    let (place, here) = (roomy_place(target).await, host_dir());
    fs::File::create(here.join("big")).and_then(|file| file.set_len(1 << 36)).expect("a file");
    place.raw("mkdir in", b"").await;
    let mut child = cp(&place, &here, ".", ":in").spawn().expect("errand runs");
    let is_clean = async || place.holds(r#"[ -z "$(ls -A in)" ]"#).await;
    eventually("a stage on the target", async || !is_clean().await).await;
    // A stopped shell is as good as one that waits for the disk.
    let stop = r#"for process in /proc/[0-9]*; do
        case $(readlink $process/cwd) in "$PWD"/in/*) kill -STOP ${process##*/} ;; esac
    done"#;
    place.raw(stop, b"").await;
    child.kill().await.expect("our own child");
    eventually("the stage to go", is_clean).await;
    place.close().await.expect("the session closes");
}

async fn at_once(target: Target) {
    let (place, here) = (Place::new(target).await, host_dir());
    let sources = ["a", "b", "c", "d"];
    for name in sources {
        fs::create_dir_all(here.join(name).join("shared")).expect("a directory");
        fs::write(here.join(name).join("shared").join(name), name).expect("a file");
        place.upload(here.join(name), name).await.expect("an upload");
    }
    let expected = "shared\nshared/a\nshared/b\nshared/c\nshared/d\n";
    for round in 0..5 {
        let (there, back) = (format!("out{round}/new"), here.join(format!("back{round}/new")));
        let up = sources.map(async |name| place.upload(here.join(name).join("."), &there).await);
        futures::future::try_join_all(up).await.expect("all arrive");
        let listing = format!("cd {there}; find . -mindepth 1 | cut -c3- | sort");
        assert_eq!(String::from_utf8_lossy(&place.raw(&listing, b"").await), expected);
        let down = sources.map(async |name| place.download(&format!("{name}/."), &back).await);
        futures::future::try_join_all(down).await.expect("all arrive");
        assert_eq!(names(&back), ["shared"]);
        assert_eq!(names(&back.join("shared")), sources);
    }
}

async fn mistakes() {
    let (place, here) = (Place::new(Target::Local).await, host_dir());
    place.raw("mkfifo fifo; mkdir -p dir/inner; : >file", b"").await;
    let (inner, fifo) = (format!("{}/dir/inner", place.dir), format!("{}/fifo", place.dir));
    let cases = [
        ("a", "b", 2, "start one of the two paths with ':'"),
        (":a", ":b", 2, "start one of the two paths with ':'"),
        (":file", "", 2, "a path is empty"),
        ("none", ":", 1, "none: No such file or directory"),
        (":none", "new/x", 1, "/none: No such file or directory"),
        (":fifo", ".", 1, "/fifo: not a regular file"),
        (&fifo, ":x", 1, "/fifo: not a regular file"),
        (":file", &fifo, 1, "/fifo: not a regular file"),
        (".", ":file", 1, "/file: Not a directory"),
        (":dir", &inner, 1, "a directory cannot be copied into itself"),
    ];
    for (from, to, code, words) in cases {
        let output = cp(&place, &here, from, to).output().await.expect("errand runs");
        assert_eq!(output.status.code(), Some(code), "{from} {to}: {output:?}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(words), "{from} {to}: {output:?}");
    }
    assert_eq!((names(&here), names(Path::new(&inner))), (vec![], vec![]));

    let output = cp(&place, &here, ":", "all").output().await.expect("errand runs");
    assert_quiet_success(&output);
    assert!(String::from_utf8_lossy(&output.stderr).contains("FIFOs and devices were left out: 1"));
}

async fn progress() {
    let (place, here) = (Place::new(Target::Local).await, host_dir());
    fs::write(here.join("five"), "12345").expect("a file");
    let events = place.events();
    let up = place.upload(&here, "tree").await.expect("an upload");
    let down = place.download("tree/five", here.join("back")).await.expect("a download");
    assert_eq!([(up.files, up.bytes), (down.files, down.bytes)], [(1, 5); 2]);
    let ends = events.filter(|event| {
        std::future::ready(
            matches!(event, Event::Progress(step) if (step.done, step.total) == (5, Some(5))),
        )
    });
    assert_eq!(ends.take(2).count().await, 2);
}

/// The source is sparse, and far too large to arrive before the bar is drawn.
async fn bar() {
    let place = Place::new(Target::Local).await;
    place.raw("dd if=/dev/null of=big bs=1M seek=65536", b"").await;
    let config = config_file(&place.entries).to_string_lossy().into_owned();
    let errand = env!("CARGO_BIN_EXE_errand");
    let mut request = ExecRequest::new([errand, "--config", &config, "cp", "big", ":copy"]);
    (request.pty, request.stdin) = (Some(PtySize { rows: 24, cols: 200 }), Stdin::Piped);
    request.env = vec![("TERM".into(), "xterm".into())];
    let mut process = place.exec(request).await.expect("errand runs");
    let mut screen = Vec::new();
    while !String::from_utf8_lossy(&screen).contains("/64.00 GiB") {
        let size = process.stdout.read_buf(&mut screen).await.expect("the terminal");
        assert!(size > 0, "no bar in {:?}", String::from_utf8_lossy(&screen));
    }
    assert!(String::from_utf8_lossy(&screen).contains(&format!("copying {}/copy", place.dir)));
    process.stdin.as_mut().expect("a keyboard").write_all(b"\x03").await.expect("Ctrl-C");
    assert_eq!(process.control.wait().await.exit, Exit::Code(130));
    assert_eq!(place.raw("ls -A", b"").await, b"big\n");
}
