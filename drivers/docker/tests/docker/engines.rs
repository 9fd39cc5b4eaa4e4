//! Finding the engine, and engines other than the usual one.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use errand_core::Removal;
use errand_fixtures::{BUSYBOX_IMAGE, Podman, Suite, cache_dir, eventually, scratch_dir};
use tokio::net::UnixStream;
use tokio::process::Command;

use crate::inventory::listed;
use crate::lending::copies;
use crate::sandbox::{Sandbox, assert_says, docker, fails, host, no_engine, sh};
use crate::server;

pub fn add(suite: &mut Suite) {
    add!(suite, no_engine(), "engines":
        the_engine_is_the_one_that_the_docker_cli_would_use,
        a_warm_open_makes_four_calls,
    );
    add!(suite, None, "engines": an_unreachable_engine_is_one_clear_error);
    add!(suite, server::missing(&["socat", "openssl"]), "engines": an_engine_is_reached_over_tls);
    add!(suite, server::missing(&["podman", "runc"]), "engines": podman_serves_too);
}

pub async fn engine_socket() -> String {
    let address = docker(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]).await;
    address.strip_prefix("unix://").expect("a local engine").to_owned()
}

async fn the_engine_is_the_one_that_the_docker_cli_would_use() {
    let dir = scratch_dir("contexts").to_string_lossy().into_owned();
    let cli = |variables: [(&str, &str); 2], arguments: &[&str]| {
        let mut command = Command::new("docker");
        command.env("DOCKER_CONFIG", &dir).envs(variables).args(arguments);
        async move { host(&mut command).await }
    };
    let unset = [("DOCKER_HOST", ""), ("DOCKER_CONTEXT", "")];
    for name in ["current", "named"] {
        cli(unset, &["context", "create", name, "--docker", &format!("host=unix://{dir}/{name}")])
            .await;
    }
    cli(unset, &["context", "use", "current"]).await;

    let direct = format!("unix://{dir}/direct");
    let sandbox = Sandbox::new("contexts").with("$DOCKER_CONFIG", &*dir);
    for (address, context, origin) in [
        ("", "", "context current"),
        ("", "named", "context named"),
        (&direct, "named", "DOCKER_HOST"),
    ] {
        let variables = [("DOCKER_HOST", address), ("DOCKER_CONTEXT", context)];
        let theirs =
            cli(variables, &["context", "inspect", "-f", "{{.Endpoints.docker.Host}}"]).await;
        let provider =
            sandbox.with("$DOCKER_HOST", address).with("$DOCKER_CONTEXT", context).provider();
        assert_says(&provider.endpoint().await.expect("an endpoint"), &[&theirs, origin]);
    }
    let error = sandbox.with("$DOCKER_HOST", "").with("$DOCKER_CONTEXT", "typo").refusal().await;
    assert_says(&error, &["\"typo\"", "docker context ls"]);
}

async fn an_unreachable_engine_is_one_clear_error() {
    let dir = scratch_dir("unreachable");
    drop(UnixListener::bind(dir.join("stale")).expect("a socket"));
    for (address, remedy) in [
        (format!("unix://{}/none", dir.display()), "start it"),
        (format!("unix://{}/stale", dir.display()), "start it"),
        (format!("tcp://127.0.0.1:{}", server::free_port()), "start it"),
        ("ssh://127.0.0.1".to_owned(), "unix:// or tcp://"),
    ] {
        let error = Sandbox::new("unreachable").with("$DOCKER_HOST", &*address).refusal().await;
        assert_says(&error, &[&address, "DOCKER_HOST", remedy]);
    }
}

/// Each call is a connection: the image, the container, and two to start the guest.
async fn a_warm_open_makes_four_calls() {
    let (engine, path) = (engine_socket().await, scratch_dir("counted").join("sock"));
    let listener = tokio::net::UnixListener::bind(&path).expect("a socket");
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            counted.fetch_add(1, Ordering::SeqCst);
            let mut engine = UnixStream::connect(&engine).await.expect("the engine");
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut engine).await },
            );
        }
    });
    let sandbox = Sandbox::new("warm");
    sandbox.open().await.close().await.expect("it closes");
    let backend = sandbox.with("$DOCKER_HOST", format!("unix://{}", path.display())).open().await;
    assert_eq!(sh(&backend, "echo warm").await, "warm");
    backend.close().await.expect("it closes");
    assert_eq!(calls.load(Ordering::SeqCst), 4);
}

async fn an_engine_is_reached_over_tls() {
    let (dir, port) = (scratch_dir("tls"), server::free_port());
    host(Command::new("sh").args(["-c", include_str!("certificates.sh")]).current_dir(&dir)).await;
    let listen = format!(
        "OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,cert=cert.pem,key=key.pem,cafile=ca.pem,verify=1"
    );
    let engine = format!("UNIX-CONNECT:{}", engine_socket().await);
    let mut socat = Command::new("socat");
    socat.args([listen, engine]).env("OPENSSL_CONF", "openssl.cnf").current_dir(&dir);
    let _front = server::spawn(&mut socat);
    server::wait_for(port).await;

    let sandbox = Sandbox::new("tls").with("$DOCKER_HOST", format!("tcp://127.0.0.1:{port}"));
    let sandbox =
        sandbox.with("$DOCKER_TLS_VERIFY", "1").with("$DOCKER_CERT_PATH", dir.to_string_lossy());
    let backend = sandbox.open().await;
    assert_eq!(sh(&backend, "echo secure").await, "secure");
    backend.close().await.expect("it closes");
}

/// The path of an archive of BusyBox with a user `dev`, who has a file.
async fn with_dev() -> String {
    let dir = scratch_dir("with-dev");
    let script = r#"cp "$0" dev.tar; mkdir -p etc srv home/dev; echo built >home/dev/own
        printf '%s\n' root:x:0:0::/root:/bin/sh dev:x:1000:1000::/home/dev:/bin/sh >etc/passwd
        tar --delete -f dev.tar ./etc/passwd
        tar -rf dev.tar --owner=0 --group=0 ./etc/passwd ./srv
        tar -rf dev.tar --owner=1000 --group=1000 ./home/dev"#;
    let busybox = cache_dir().join("busybox.tar");
    host(Command::new("sh").args(["-ec", script]).arg(busybox).current_dir(&dir)).await;
    dir.join("dev.tar").to_string_lossy().into_owned()
}

/// Its containers have no network, so that it changes nothing on the host.
async fn podman_serves_too() {
    let podman = Podman::start("podman").await;
    podman.import(&cache_dir().join("busybox.tar"), BUSYBOX_IMAGE, &[]).await;
    let sandbox = Sandbox::new("podman").with("$DOCKER_HOST", podman.socket.clone());
    let sandbox = sandbox.with("docker_image", BUSYBOX_IMAGE).with("docker_network", false);
    eventually("Podman answers", || async { sandbox.provider().list().await.is_ok() }).await;

    let (backend, other) = tokio::join!(sandbox.open(), sandbox.open());
    sh(&backend, "echo shared >~/a").await;
    // Podman drops the end of an exec's output if input reaches it as it exits.
    for _ in 0..5 {
        let reads = futures::future::join_all((0..8).map(|_| sh(&other, "cat ~/a"))).await;
        assert_eq!(reads, ["shared"; 8]);
    }
    assert_says(&fails(&backend, "touch /bin/x").await, &["Read-only"]);
    let status = sh(&backend, "cat /proc/self/status").await;
    assert_says(&status, &["CapEff:\t00000000000000eb", "NoNewPrivs:\t1"]);
    let [info] = listed(&sandbox).await.try_into().expect("one container");
    assert!(info.in_use && info.has_data);
    drop((backend, other));
    eventually("it is idle", || async { !listed(&sandbox).await[0].in_use }).await;
    sandbox.provider().destroy(&info, Removal::WithData).await.expect("it goes");
    assert!(listed(&sandbox).await.is_empty());

    podman.import(with_dev().await.as_ref(), "dev", &["USER=dev", "WORKDIR=/srv"]).await;
    for (mode, cwd) in [("hardened", "/home/dev"), ("image", "/srv")] {
        let dev = sandbox.with("docker_image", "dev").with("container_mode", mode);
        let dev = dev.with("container_persistent", false);
        let backend = dev.open().await;
        let seen = sh(&backend, "echo more >>~/own; echo $(whoami) $HOME $PWD $(cat ~/own)").await;
        assert_eq!(seen, format!("dev /home/dev {cwd} built more"));
        backend.close().await.expect("it closes");
        let backend = dev.with("docker_extra_args", vec!["--user", "4321"]).open().await;
        assert_eq!(sh(&backend, "touch ~/a; whoami").await, "user4321");
        backend.close().await.expect("it closes");
    }

    podman.import(&cache_dir().join("debian.tar"), "lender", &["ENV=PATH=/usr/bin"]).await;
    let borrower = sandbox.with("guest_python_image", "lender").with("container_persistent", false);
    let backend = borrower.open().await;
    assert!(backend.capabilities().resident);
    backend.close().await.expect("it closes");
    let [copy] = copies(&sandbox, "lender").await.try_into().expect("one copy");
    sandbox.provider().destroy(&copy, Removal::KeepData).await.expect("it goes");
    assert!(copies(&sandbox, "lender").await.is_empty());

    let (mut errand, _) = sandbox.with("container_persistent", false).open_elsewhere().await;
    assert_eq!(listed(&sandbox).await.len(), 1);
    errand.kill().await.expect("SIGKILL");
    eventually("the container goes", || async { listed(&sandbox).await.is_empty() }).await;
}
