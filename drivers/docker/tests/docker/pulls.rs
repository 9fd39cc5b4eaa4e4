//! Pulling images from a real registry on loopback that asks for a password.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use errand_core::{OpenRequest, Progress, Settings, random_hex};
use errand_fixtures::{RUN_LABEL, Suite, cache_dir, run_id, scratch_dir};
use serde_json::json;
use tokio::process::{Child, Command};

use crate::sandbox::{Sandbox, assert_says, docker, host, sh};
use crate::server;

/// Wherever it falls in a header, its base64 differs between the two alphabets.
const PASSWORD: &str = "pw???>>>~~~";
const HTPASSWD: &str = "me:$2b$04$5G.cnTchUIxphTyITkrUCuSPH4z.yJ7mooYIDDuw3TCB7GMn5ulvC";

pub fn add(suite: &mut Suite) {
    add!(suite, server::missing(&["docker-registry"]), "pulls":
        a_private_image_is_pulled_with_progress,
        the_confined_backend_pulls_by_itself_and_once,
        a_credential_helper_is_asked,
        a_missing_image_is_one_clear_error,
        closing_the_session_stops_a_pull,
    );
}

struct Registry {
    process: Child,
    address: String,
    dir: PathBuf,
}

impl Registry {
    async fn start(name: &str) -> Self {
        let (dir, port) = (scratch_dir(name), server::free_port());
        let address = format!("127.0.0.1:{port}");
        let config = json!({
            "version": "0.1",
            "storage": {"inmemory": {}},
            "http": {"addr": address},
            "auth": {"htpasswd": {"realm": "test", "path": dir.join("htpasswd")}},
        });
        fs::write(dir.join("htpasswd"), HTPASSWD).expect("a scratch file");
        fs::write(dir.join("registry.yaml"), config.to_string()).expect("a scratch file");
        let process = server::spawn(
            Command::new("docker-registry").arg("serve").arg(dir.join("registry.yaml")),
        );
        server::wait_for(port).await;
        Self { process, address, dir }
    }

    /// Stores a password as `docker login` does.
    fn log_in(&self, password: &str) {
        let auth = BASE64_STANDARD.encode(format!("me:{password}"));
        let config = json!({"auths": {&self.address: {"auth": auth}}});
        fs::write(self.dir.join("config.json"), config.to_string()).expect("a scratch file");
    }

    /// A sandbox of one of its images, whose user's `docker` configuration is in its directory.
    async fn sandbox(&self, name: &str) -> Sandbox {
        let engine =
            docker(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]).await;
        let sandbox = Sandbox::new(name).with("docker_image", format!("{}/{name}", self.address));
        sandbox.with("$DOCKER_CONFIG", self.dir.to_string_lossy()).with("$DOCKER_HOST", engine)
    }

    /// Publishes BusyBox with a new `/mark`, so that the engine has no layer of it. Gives the mark.
    async fn publish(&self, name: &str) -> String {
        let (mark, tar) = (random_hex(16), self.dir.join("image.tar"));
        fs::write(self.dir.join("mark"), &mark).expect("a scratch file");
        fs::copy(cache_dir().join("busybox.tar"), &tar).expect("the cached tree");
        host(Command::new("tar").args(["-rf", "image.tar", "mark"]).current_dir(&self.dir)).await;
        let (image, label) =
            (format!("{}/{name}", self.address), format!("LABEL {RUN_LABEL}={}", run_id()));
        docker(&["import", "--change", &label, &tar.to_string_lossy(), &image]).await;
        let engine =
            docker(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]).await;
        docker(&["--host", &engine, "--config", &self.dir.to_string_lossy(), "push", &image]).await;
        docker(&["rmi", &image]).await;
        mark
    }
}

async fn a_private_image_is_pulled_with_progress() {
    let registry = Registry::start("private").await;
    let sandbox = registry.sandbox("private").await;
    registry.log_in(PASSWORD);
    let mark = registry.publish("private").await;

    registry.log_in("not-the-password");
    let error = sandbox.refusal().await;
    assert_says(&error, &["/private", "docker login"]);
    assert!(!error.contains("not-the-password"), "{error}");

    registry.log_in(PASSWORD);
    let steps = Arc::new(Mutex::new(Vec::<Progress>::new()));
    let (mut request, sink) = (sandbox.request(), steps.clone());
    request.progress = Arc::new(move |step| sink.lock().expect("no panic").push(step));
    let backend = sandbox.provider().open(&request).await.expect("the pull works");
    assert_eq!(sh(&backend, "cat /mark").await, mark);
    let steps = steps.lock().expect("no panic");
    let (last, earlier) = steps.split_last().expect("some progress");
    assert_says(&last.task, &["pulling", "/private"]);
    assert!(last.done > 100_000 && last.total == Some(last.done), "{steps:?}");
    assert!(
        !earlier.is_empty() && earlier.iter().all(|step| Some(step.done) != step.total),
        "{steps:?}"
    );
}

async fn the_confined_backend_pulls_by_itself_and_once() {
    let mut registry = Registry::start("daemonless").await;
    registry.log_in(PASSWORD);
    let mark = registry.publish("daemonless").await;
    let mut settings = Settings::default();
    settings.set("terminal.confined_image", format!("{}/daemonless", registry.address), "the test");
    settings.set("terminal.sandbox_dir", registry.dir.join("state").to_string_lossy(), "the test");
    settings.set("terminal.container_persistent", false, "the test");
    settings.set_variable("DOCKER_CONFIG", &registry.dir.to_string_lossy());
    settings.set_variable("DOCKER_HOST", &format!("unix://{}/none", registry.dir.display()));
    let provider = (errand_confined::DRIVER.build)(&settings).expect("a provider");
    let open = async || provider.open(&OpenRequest::new(&settings).expect("a request")).await;

    registry.log_in("not-the-password");
    let error = open().await.err().expect("a refusal").to_string();
    assert_says(&error, &["/daemonless", "docker login"]);
    assert!(!error.contains("not-the-password"), "{error}");
    registry.log_in(PASSWORD);
    assert_eq!(sh(&open().await.expect("the pull works"), "cat /mark").await, mark);
    registry.process.kill().await.expect("our own child");
    assert_eq!(sh(&open().await.expect("it is unpacked"), "cat /mark").await, mark);
}

async fn a_credential_helper_is_asked() {
    let registry = Registry::start("helped").await;
    registry.log_in(PASSWORD);
    let mark = registry.publish("helped").await;

    let (dir, address) = (&registry.dir, &registry.address);
    let answer = json!({"Username": "me", "Secret": PASSWORD});
    let helper = format!("#!/bin/sh\n[ \"$1 $(cat)\" = 'get {address}' ] && echo '{answer}'\n");
    fs::write(dir.join("draft"), helper).expect("a scratch file");
    // A file that this process wrote may still be open in another test's fork, and so busy.
    host(Command::new("install").args(["draft", "docker-credential-test"]).current_dir(dir)).await;
    let config = json!({"credHelpers": {address: "test"}});
    fs::write(dir.join("config.json"), config.to_string()).expect("a scratch file");

    let path = format!("{}:/usr/bin:/bin", dir.display());
    let (_errand, id) = registry.sandbox("helped").await.with("$PATH", path).open_elsewhere().await;
    assert_eq!(docker(&["exec", &id, "cat", "/mark"]).await, mark);
}

async fn a_missing_image_is_one_clear_error() {
    let mut registry = Registry::start("absent").await;
    let sandbox = registry.sandbox("absent").await;
    registry.log_in(PASSWORD);
    assert_says(&sandbox.refusal().await, &["/absent", "not found", "check terminal.docker_image"]);

    fs::write(registry.dir.join("config.json"), r#"{"credsStore": "errand-test-absent"}"#)
        .expect("a scratch file");
    assert_says(&sandbox.refusal().await, &["credentials were not sent", "docker login"]);

    registry.process.kill().await.expect("the registry stops");
    assert_says(&sandbox.refusal().await, &["/absent", "refused", "check terminal.docker_image"]);
    sandbox.assert_nothing_is_left().await;
}

async fn closing_the_session_stops_a_pull() {
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a port");
    let image = format!("{}/slow", silent.local_addr().expect("its address"));
    let sandbox = Sandbox::new("pull-closed").with("docker_image", image);
    let (provider, request) = (sandbox.provider(), sandbox.request());
    let registry = async {
        let (mut engine, _) = silent.accept().await.expect("the engine connects");
        request.closing.cancel();
        let _ = tokio::io::copy(&mut engine, &mut tokio::io::sink()).await;
    };
    let (opened, ()) = tokio::join!(provider.open(&request), registry);
    assert_says(&opened.err().expect("a refusal").to_string(), &["the session closed"]);
    sandbox.assert_nothing_is_left().await;
}
