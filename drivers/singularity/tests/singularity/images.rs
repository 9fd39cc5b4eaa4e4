//! SIF files, and references to a real registry on loopback.

use std::process::Stdio;
use std::sync::{Arc, Mutex};

use errand_core::{ErrorKind, OpenRequest};
use errand_fixtures::{Suite, Target, cache_dir, eventually};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};

use crate::{Site, assert_says, sh, tests};

pub fn add(suite: &mut Suite) {
    tests!(suite: a_sif_with_no_python_has_the_guest);
    let registry = std::process::Command::new("docker-registry").arg("--version").output();
    let no_registry = registry.err().map(|_| "docker-registry is not installed".to_owned());
    let missing = Target::Singularity.missing().or(no_registry);
    suite.test_if(missing, "a_reference_is_built_once", a_reference_is_built_once);
}

async fn a_sif_with_no_python_has_the_guest() {
    let sif = cache_dir().join("busybox.sif");
    let backend = Site::new().await.with("singularity_image", sif.to_string_lossy()).open().await;
    assert!(backend.capabilities().resident && backend.facts().python.is_none());
    assert_eq!(sh(&*backend, "echo written >/bin/new; cat /bin/new").await, "written");
}

/// Starts a registry that holds `test/box:1`, and gives its address.
async fn registry(site: &Site) -> (Child, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
    let address = listener.local_addr().expect("an address").to_string();
    drop(listener);
    let storage = json!({"filesystem": {"rootdirectory": site.dir.join("registry")}});
    let config = json!({"version": "0.1", "storage": storage, "http": {"addr": address}});
    let path = site.dir.join("registry.yml");
    std::fs::write(&path, config.to_string()).expect("room");
    let mut command = Command::new("docker-registry");
    command.arg("serve").arg(path).stdout(Stdio::null()).stderr(Stdio::null());
    let server = command.kill_on_drop(true).spawn().expect("the registry starts");
    eventually("it listens", || async { TcpStream::connect(&address).await.is_ok() }).await;
    let mut push = Command::new("python3");
    push.args(["-c", include_str!("push.py"), &address]).arg(cache_dir().join("busybox.tar"));
    assert!(push.status().await.expect("Python runs").success());
    (server, address)
}

async fn a_reference_is_built_once() {
    let site = Site::new().await;
    let (mut server, address) = registry(&site).await;
    let builds = site.dir.join("builds");
    let site = site.behind(&format!("[ $2 = build ] && echo >>'{}'", builds.display()));
    let named = |name| site.with("singularity_image", format!("docker://{address}/test/{name}"));

    let steps = Arc::new(Mutex::new(Vec::new()));
    let mut request = OpenRequest::new(&site.settings()).expect("a request");
    let sink = steps.clone();
    request.progress = Arc::new(move |step| sink.lock().expect("no panic").push(step));
    let (provider, rival) = (named("box:1").provider(), named("box:1").with("sandbox", "rival"));
    let (first, _rival) = tokio::join!(provider.open(&request), rival.open());
    assert_eq!(sh(&*first.expect("it opens"), "echo $FROM_IMAGE").await, "yes");
    assert_eq!(std::fs::read(&builds).expect("a count"), b"\n");
    let last = steps.lock().expect("no panic").pop().expect("progress");
    assert!(last.done > 0 && last.total == Some(last.done) && last.task.contains("box:1"));

    let error = named("none:1").refusal().await;
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_says(error, "could not build");
    let cache = std::fs::read_dir(site.dir.join("images")).expect("a cache").flatten();
    assert_eq!(cache.filter(|it| it.path().extension() != Some("lock".as_ref())).count(), 1);

    server.kill().await.expect("the registry stops");
    assert_eq!(sh(&*named("box:1").with("sandbox", "late").open().await, "echo up").await, "up");
}
