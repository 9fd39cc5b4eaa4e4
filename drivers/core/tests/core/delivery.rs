//! How the guest gets to a target, and what happens when it cannot.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use errand_core::{
    Backend, Channel, Command, Delivery, ErrorKind, Facts, Guest, Result, Transport, conformance,
    connect, random_hex,
};
use errand_fixtures::{Suite, scratch_dir};

use crate::{PATH, assert_says, open, request, start, tests, transport, with_programs};

pub fn add(suite: &mut Suite) {
    if !cfg!(target_os = "linux") {
        return suite.test_if(Some("the guest's tests need Linux".into()), "delivery", async || {});
    }
    tests!(suite:
        a_sent_guest_leaves_no_file,
        a_cached_guest_is_private_and_is_checked_before_use,
        a_home_that_cannot_hold_the_cache_is_no_obstacle,
        a_placed_guest_is_not_sent_unless_it_is_missing,
        a_named_guest_serves_or_is_an_error,
        with_no_guest_for_the_target_sh_serves_and_says_why,
        sh_borrows_the_guest_as_its_helper,
        a_tree_is_copied_with_no_tar_on_the_target,
    );
    let unshare = std::process::Command::new("unshare").args(["-rm", "true"]).output();
    let missing = (!unshare.is_ok_and(|it| it.status.success())).then(|| "mounts".to_owned());
    suite.test_if(missing, "a_noexec_temp_dir_is_passed_over", a_noexec_temp_dir_is_passed_over);
}

/// This machine, reached by a transport that delivers the guest in a given way.
struct Delivering(Command, Delivery);

#[async_trait]
impl Transport for Delivering {
    async fn spawn(&self, argv: &[String]) -> Result<Channel> {
        self.0.spawn(argv).await
    }

    fn delivery(&self) -> Delivery {
        self.1.clone()
    }

    fn describe(&self, _: &mut Facts) {}

    async fn close(&self) -> Result<()> {
        Ok(())
    }
}

async fn deliver(transport: Command, delivery: Delivery) -> Arc<dyn Backend> {
    let backend = connect(Arc::new(Delivering(transport, delivery)), &request()).await;
    let backend = backend.expect("it connects");
    assert!(backend.capabilities().resident, "{:?}", backend.facts().notices);
    backend
}

fn guest() -> &'static Guest {
    Guest::for_the_host().expect("the build made a guest")
}

fn installed_guest() -> String {
    guest().on_the_host(&scratch_dir("installed")).expect("it is written").display().to_string()
}

/// The file that the guest of `backend` was started from.
fn running_file(backend: &dyn Backend) -> PathBuf {
    let helper = &backend.facts().helper.as_ref().expect("a helper")[0];
    fs::read_link(helper).unwrap_or_else(|_| helper.into())
}

fn names(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).expect("a directory").map(|entry| entry.expect("an entry").path()).collect()
}

/// A target on which no guest can arrive.
fn receiving_nothing() -> Command {
    with_programs(&[("head", "exit 1")])
}

async fn a_sent_guest_leaves_no_file() {
    let (home, temp) = (scratch_dir(&random_hex(8)), scratch_dir(&random_hex(8)));
    let backend =
        deliver(transport().env("HOME", &home).env("TMPDIR", &temp), Delivery::Sent).await;
    assert_says(running_file(&*backend).display(), "(deleted)");
    backend.close().await.expect("it closes");
    assert_eq!([names(&home), names(&temp)].concat(), [] as [PathBuf; 0]);
}

async fn a_cached_guest_is_private_and_is_checked_before_use() {
    let home = scratch_dir(&random_hex(8));
    let first = deliver(transport().env("HOME", &home), Delivery::Cached).await;
    let (cache, file) = (home.join(".cache/errand/guests"), running_file(&*first));
    assert_eq!(names(&cache), [&*file]);
    for path in [&cache, &file] {
        assert_eq!(path.metadata().expect("it is there").mode() & 0o777, 0o700);
    }
    assert_eq!(
        running_file(&*deliver(receiving_nothing().env("HOME", &home), Delivery::Cached).await),
        file
    );

    let trace = home.join("ran");
    fs::remove_file(&file).expect("it is ours");
    fs::write(&file, format!("touch {}", trace.display())).expect("room");
    fs::set_permissions(&file, PermissionsExt::from_mode(0o700)).expect("it is ours");
    deliver(transport().env("HOME", &home), Delivery::Cached).await;
    assert!(!trace.exists() && fs::read(file).ok() == guest().program().ok());
}

async fn a_home_that_cannot_hold_the_cache_is_no_obstacle() {
    let full = with_programs(&[("mv", "exit 1")]).env("HOME", scratch_dir(&random_hex(8)));
    for target in [transport().env("HOME", "/proc"), transport().env("HOME", "/none"), full] {
        let backend = deliver(target, Delivery::Cached).await;
        assert_says(running_file(&*backend).display(), "(deleted)");
        assert_eq!(names(backend.facts().scratch_dir.as_ref()).len(), 1);
    }
}

async fn a_placed_guest_is_not_sent_unless_it_is_missing() {
    let path = installed_guest();
    let backend = deliver(receiving_nothing(), Delivery::Placed(path.clone())).await;
    assert_eq!(running_file(&*backend), Path::new(&path));
    for wrong in ["/none", "/bin/false"] {
        deliver(transport(), Delivery::Placed(wrong.into())).await;
    }
}

async fn a_named_guest_serves_or_is_an_error() {
    let (mut request, path) = (request(), PathBuf::from(installed_guest()));
    let name = path.file_name().expect("a name").display();
    request.guest_path = Some(format!("~/{name}"));
    let target = receiving_nothing().env("HOME", path.parent().expect("a directory"));
    assert_eq!(running_file(&*open(target, &request).await), path);

    let older = scratch_dir("older").join("guest");
    let script = format!("#!/bin/sh\nshift 2; exec {} serve 0.0.1 \"$@\"", path.display());
    start(
        &*open(transport(), &crate::request()).await,
        &format!(
            "printf %s {} >{1} && chmod +x {1}; echo",
            errand_core::quote(&script),
            older.display()
        ),
    )
    .await;
    for (path, said) in [("/none", "/none"), (&*older.to_string_lossy(), "errand's 0.0.1")] {
        request.guest_path = Some(path.into());
        let error = connect(Arc::new(transport()), &request).await.err().expect("a refusal");
        assert_says(&error, "terminal.guest_path does not start");
        assert_says(&error, said);
    }
}

async fn with_no_guest_for_the_target_sh_serves_and_says_why() {
    let mut cases = vec![
        (with_programs(&[("uname", "echo s390")]), "no guest for s390: build errand-guest"),
        (receiving_nothing(), "guest did not start"),
    ];
    if let Some(other) =
        ["x86_64", "aarch64"].into_iter().find(|it| Guest::for_machine(it).is_none())
    {
        cases.push((with_programs(&[("uname", &format!("echo {other}"))]), "rustup target add"));
    }
    for (target, said) in cases {
        let backend = open(target, &request()).await;
        assert!(!backend.capabilities().resident);
        assert_says(&backend.facts().notices[0], said);
        let refusal = backend.helper().await.expect_err("it has no helper");
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert_says(refusal, said);
        assert_eq!(start(&*backend, "echo served").await.1, "served");
    }
}

async fn sh_borrows_the_guest_as_its_helper() {
    let (mut request, temp) = (request(), scratch_dir(&random_hex(8)));
    request.resident = false;
    let backend = open(transport().env("TMPDIR", &temp), &request).await;
    assert_eq!((names(&temp).len(), &*backend.facts().notices), (1, &[][..]));
    let helper = backend.helper().await.expect("it is brought").join(" ");
    assert_eq!(
        start(&*backend, &format!("{helper} job list {}", scratch_dir("none").display())).await.1,
        "{}"
    );
    backend.close().await.expect("it closes");
    errand_fixtures::eventually("nothing is left", async || names(&temp).is_empty()).await;
}

async fn a_noexec_temp_dir_is_passed_over() {
    let (home, temp) = (scratch_dir(&random_hex(8)), scratch_dir(&random_hex(8)));
    let with_noexec = |more: &str| {
        let mount = format!(
            r#"for dir in "$TMPDIR" /dev/shm /var/tmp {more}; do mount -t tmpfs -o noexec none "$dir"; done"#
        );
        let script = format!(r#"{mount}; exec "$@""#);
        let command = Command::new(["unshare", "-rm", "sh", "-ec", &script, "sh"]).clear_env();
        command.env("PATH", PATH).env("HOME", &home).env("TMPDIR", &temp)
    };
    let backend = deliver(with_noexec(""), Delivery::Sent).await;
    assert!(running_file(&*backend).starts_with(&home) && names(&home).is_empty());
    let backend = open(with_noexec(r#""$HOME""#), &request()).await;
    assert_says(&backend.facts().notices[0], "noexec");
    assert_eq!(start(&*backend, "echo served").await.1, "served");
}

async fn a_tree_is_copied_with_no_tar_on_the_target() {
    let programs = scratch_dir("no-tar");
    for program in ["/usr/bin", "/bin"].into_iter().flat_map(|dir| names(Path::new(dir))) {
        let name = program.file_name().expect("a name");
        if name != "tar" && !programs.join(name).is_symlink() {
            std::os::unix::fs::symlink(&program, programs.join(name)).expect("a link");
        }
    }
    let backend = deliver(transport().env("PATH", programs), Delivery::Sent).await;
    assert_eq!(start(&*backend, "command -v tar || echo none").await.1, "none");
    for case in conformance::cases().into_iter().filter(|it| it.name.starts_with("trees::")) {
        (case.run_or_skip)(backend.clone()).await;
    }
    backend.close().await.expect("it closes");
}
