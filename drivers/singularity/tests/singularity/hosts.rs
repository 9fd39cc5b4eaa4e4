//! Hosts that refuse things. A script in front of Apptainer plays the refusal, so that each case
//! runs on any machine.

use std::path::Path;
use std::process::Stdio;

use errand_core::{ErrorKind, Removal};
use errand_fixtures::{Suite, apptainer, cache_dir};
use serde_json::Value;
use tokio::process::Command;

use crate::{AS_HOST, Site, assert_says, sh, tests};

pub fn add(suite: &mut Suite) {
    tests!(suite:
        user_namespaces_serve_where_the_plain_start_is_refused,
        a_refused_limit_is_a_notice_by_default_and_an_error_if_set,
        a_limit_that_works_stays_when_another_is_refused,
        without_an_overlay_home_and_workspace_are_still_kept,
        singularity_serves_where_there_is_no_apptainer,
        an_unprivileged_user_can_run_a_sandbox,
    );
}

fn refusing(option: &str) -> String {
    format!(r#"case "$*" in *{option}*) echo "FATAL: not on this host" >&2; exit 255 ;; esac"#)
}

async fn user_namespaces_serve_where_the_plain_start_is_refused() {
    let site = Site::new().await.behind(r#"case "$*" in *--userns*) ;; *) exit 255 ;; esac"#);
    assert_eq!(sh(&*site.open().await, "echo in").await, "in");
}

async fn a_refused_limit_is_a_notice_by_default_and_an_error_if_set() {
    let site = Site::new().await.behind(&refusing("--memory"));
    let error = site.with("container_memory", 512).refusal().await;
    assert_eq!(error.kind(), ErrorKind::Config);
    assert_says(&error, "terminal.container_memory");
    assert_says(error, "not on this host");
    assert!(site.is_empty());

    let by_default = site.with("container_memory", Value::Null);
    let (first, joiner) = (by_default.open().await, by_default.open().await);
    assert_says(&first.facts().notices[0], "terminal.container_memory");
    assert_eq!(first.facts().notices, joiner.facts().notices);
}

async fn a_limit_that_works_stays_when_another_is_refused() {
    let accept =
        r#"for a; do shift; set -- "$@" "$(echo "$a" | sed s/^--memory=/--env=CAP=/)"; done"#;
    let site = Site::new().await.behind(&format!("{}\n{accept}", refusing("--cpus")));
    let backend =
        site.with("container_memory", 512).with("container_cpu", Value::Null).open().await;
    assert_eq!(sh(&*backend, "echo $CAP").await, "512M");
    assert_says(&backend.facts().notices[0], "default of terminal.container_cpu,");
}

async fn without_an_overlay_home_and_workspace_are_still_kept() {
    let site = Site::new().await;
    let backend = site.behind(&refusing("--overlay")).open().await;
    assert_says(&backend.facts().notices[0], "no overlay");
    assert_eq!(sh(&*backend, "ls -A ~").await, ".bashrc\n.profile", "the image's own");
    assert_eq!(sh(&*backend, "echo 1 >~/a; echo 2 >/workspace/b; echo 3 >/opt/c").await, "");
    let provider = site.provider();
    let listed = provider.list().await.expect("a list");
    provider.destroy(&listed[0], Removal::KeepData).await.expect("it stops");
    assert_eq!(sh(&*site.open().await, "cat ~/a /workspace/b /opt/c 2>/dev/null").await, "1\n2");
}

async fn singularity_serves_where_there_is_no_apptainer() {
    let site = Site::new().await.with("singularity_binary", Value::Null);
    let link = site.dir.join("singularity");
    std::os::unix::fs::symlink(apptainer().expect("Apptainer"), &link).expect("room");
    let endpoint = site.with("$PATH", site.dir.to_string_lossy()).provider().endpoint().await;
    assert_says(endpoint.expect("an endpoint"), &link.to_string_lossy());
}

async fn an_unprivileged_user_can_run_a_sandbox() {
    const NOBODY: u32 = 65534;
    let mut site = Site::new().await.with("container_persistent", false);
    let mut binary = std::env::current_exe().expect("this binary");
    let root = rustix::process::geteuid().is_root();
    if root {
        // Nobody else may be able to reach root's cache or build directory.
        let dir = site.dir.clone();
        let within_reach = async |path: &Path| {
            let mut copy = Command::new("sh");
            copy.args(["-c", r#"cp -al "$0" "$1" 2>/dev/null || cp -a "$0" "$1""#]);
            assert!(copy.args([path, &dir]).status().await.expect("sh runs").success());
            dir.join(path.file_name().expect("a name"))
        };
        binary = within_reach(&binary).await;
        let image = within_reach(&cache_dir().join("debian.dir")).await;
        site = site.with("singularity_image", image.to_string_lossy());
        if apptainer().is_some_and(|program| program.starts_with(cache_dir())) {
            let program = within_reach(&cache_dir().join("apptainer")).await.join("bin/apptainer");
            site = site.with("singularity_binary", program.to_string_lossy());
        }
        std::os::unix::fs::chown(&dir, Some(NOBODY), Some(NOBODY)).expect("root may");
    }
    let mut host = Command::new(binary);
    host.args([AS_HOST, &serde_json::to_string(&site.config).expect("JSON")]);
    host.arg("id -u | tee ~/a >/workspace/b && cat ~/a").stdin(Stdio::null());
    if root {
        host.uid(NOBODY).gid(NOBODY).current_dir("/").env("HOME", &site.dir);
    }
    let output = host.output().await.expect("it runs");
    let uid = if root { NOBODY } else { rustix::process::geteuid().as_raw() };
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{uid}\n"), "{errors}");
    assert!(output.status.success() && site.is_empty(), "{errors}");
}
