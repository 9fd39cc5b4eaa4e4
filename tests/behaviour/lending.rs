//! `terminal.guest_python_image`, on an image that has only BusyBox.

use errand_fixtures::{Suite, Target};
use serde_json::json;

use crate::harness::{Extra, Place, assert_has, errand, finish, on};
use crate::images;

const LENDING: &[Target] = &[Target::Docker, Target::Kubernetes];

pub fn add(suite: &mut Suite) {
    on!(suite, LENDING, busybox_gets_scripts, an_image_with_no_python_cannot_lend_one,);
    on!(
        suite,
        &[Target::Docker],
        scripts_can_be_strict_or_persistent_and_reach_the_proxy,
        an_images_own_python_comes_first_unless_it_is_broken,
    );
    suite.test_if(images::missing(Target::Docker, "testbed"), "lending::conda_lends", conda_lends);
    on!(suite, &[Target::Busybox], the_errors_name_the_setting);
}

async fn config(target: Target, image: &str, lender: &str) -> errand_fixtures::Config {
    let mut config = images::config(target, image).await;
    let registry = if target == Target::Kubernetes { "localhost/" } else { "" };
    let lender = format!("{registry}errand-test:{lender}");
    config.push(("terminal.guest_python_image".into(), json!(lender)));
    config.push(("terminal.container_persistent".into(), json!(false)));
    config
}

async fn borrowing(target: Target, extra: Extra<'_>) -> Place {
    Place::built(config(target, "busybox", "debian").await, extra, |it| it).await
}

async fn busybox_gets_scripts(target: Target) {
    let place = borrowing(target, &[("checkpoints.enabled", json!(true))]).await;
    assert!(place.backend().await.expect("it opens").capabilities().resident);
    let code = r#"
import ctypes, lzma, multiprocessing, socket, sqlite3, ssl, subprocess, sys, threading, time
from hermes_tools import write_file
if __name__ == "__main__":
    write_file("made", "here")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(abs, [-4]), socket.gethostbyname("localhost"))
    print(subprocess.check_output([sys.executable, "-c", "print(2)"]), subprocess.getoutput("cat made"))
    print(ssl.create_default_context().cert_store_stats()["x509_ca"] > 0)
    threading.Thread(target=lambda: [time.sleep(0) for _ in iter(int, 1)], daemon=True).start()
"#;
    let ran = place.ok("execute_code", json!({"code": code})).await;
    assert_eq!(ran["output"], "4 127.0.0.1\nb'2\\n' here\nTrue\n", "{ran}");
    assert_eq!(ran["changes"], json!({"added": ["made"]}));
    place.undo().await.expect("it is undone");
    let hidden =
        "ls; command -v python3; env | grep -i 'python\\|^LD_\\|^SSL_'; touch /.errand/python/a";
    let seen = place.ok("terminal", json!({"command": hidden})).await;
    assert_eq!(seen["output"], "touch: /.errand/python/a: Read-only file system");
}

async fn scripts_can_be_strict_or_persistent_and_reach_the_proxy(target: Target) {
    let settings = [
        ("terminal.docker_extra_args", json!(["--user", "4321"])),
        ("egress.allow", json!(["allowed.test"])),
        ("code_execution.persistent", json!(true)),
    ];
    let place = borrowing(target, &settings).await;
    place.py("import os, urllib.request as web").await;
    let code = "try: web.urlopen('http://other.test')\nexcept OSError as why: print(os.getuid(), why.code)";
    assert_eq!(place.py(code).await, "4321 403\n");

    let strict = borrowing(target, &[("code_execution.mode", json!("strict"))]).await;
    let code =
        "import sqlite3, subprocess, sys; subprocess.run([sys.executable, '-c', 'print(7)'])";
    assert_eq!(strict.py(code).await, "7\n");
}

async fn an_images_own_python_comes_first_unless_it_is_broken(target: Target) {
    let mut entries = config(target, "debian", "debian").await;
    entries.push(("terminal.container_persistent".into(), json!(true)));
    entries.push(("terminal.container_mode".into(), json!("image")));
    let which = "import sys; print(sys.executable)";
    let place = Place::built(entries.clone(), &[], |it| it).await;
    assert_eq!(place.py(which).await, "/usr/bin/python3\n");
    place.sh("ln -s /bin/false /usr/local/bin/python3").await;
    let later = Place::built(entries, &[], |it| it).await;
    assert_eq!(later.py(which).await, "/.errand/python/bin/python3\n");
}

/// Its libraries are in its prefix, and it has packages.
async fn conda_lends() {
    let tag = format!("errand-test:{}", errand_fixtures::sandbox_name("conda"));
    let recipe = format!(
        "FROM errand-test:testbed\nENV PATH=/opt/conda/envs/testbed/bin\nLABEL {}={}",
        errand_fixtures::RUN_LABEL,
        errand_fixtures::run_id()
    );
    let mut docker = tokio::process::Command::new("docker");
    docker.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::piped());
    assert_eq!(finish(docker, &["build", "--quiet", "--tag", &tag, "-"], &recipe).await.0, 0);
    let lender = tag.trim_start_matches("errand-test:");
    let place = Place::built(config(Target::Docker, "busybox", lender).await, &[], |it| it).await;
    let code =
        "import pytest, sqlite3, ssl, sys; print(*sys.version_info[:2], pytest.__version__[0])";
    assert_eq!(place.py(code).await, "3 9 8\n");
}

async fn an_image_with_no_python_cannot_lend_one(target: Target) {
    for lender in ["busybox", "debian/"] {
        let entries = config(target, "busybox", lender).await;
        let (code, _, stderr) = finish(errand(&entries), &["exec", "true"], "").await;
        assert!(code != 0 && stderr.contains("terminal.guest_python_image"), "{stderr}");
    }
}

async fn the_errors_name_the_setting(target: Target) {
    let place = Place::new(target).await;
    let refused = place.call("execute_code", json!({"code": "1"})).await;
    assert_has(&refused["error"], "terminal.guest_python_image");
    let (_, report, _) = finish(place.errand(), &["doctor"], "").await;
    let failure = report.lines().find(|line| line.starts_with("FAIL"));
    assert!(failure.is_some_and(|it| it.contains("terminal.guest_python_image")), "{report}");
}
