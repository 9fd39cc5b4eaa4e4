//! Engines that cannot run here. A go-between changes the real engine's replies to theirs.

use errand_fixtures::{BUSYBOX_IMAGE, Suite, scratch_dir};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::engines::engine_socket;
use crate::sandbox::{Sandbox, assert_says, docker, no_engine};

pub fn add(suite: &mut Suite) {
    add!(suite, no_engine(), "other_engines":
        limits_that_podman_denies_on_cgroup_v2_are_asked_for,
        the_containerd_store_is_asked_for_no_quota,
        a_mount_that_selinux_closes_is_named,
    );
}

/// Gets a request's first line and the engine's reply, and may change that.
type Change = fn(&str, &mut Value);
/// Gets a request's first line and its body, and says whether to refuse it.
type Refuses = fn(&str, &Value) -> bool;

async fn behind(tag: &str, change: Change, refuses: Refuses) -> Sandbox {
    let path = scratch_dir(tag).join("sock");
    let (listener, engine) = (UnixListener::bind(&path).expect("a socket"), engine_socket().await);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let engine = UnixStream::connect(&engine).await.expect("the engine");
            tokio::spawn(serve(BufReader::new(client), engine, change, refuses));
        }
    });
    let sandbox = Sandbox::new(tag).with("docker_image", BUSYBOX_IMAGE);
    sandbox.with("$DOCKER_HOST", format!("unix://{}", path.display()))
}

/// Each call is a connection.
async fn serve(
    mut client: BufReader<UnixStream>,
    mut engine: UnixStream,
    change: Change,
    refuses: Refuses,
) -> std::io::Result<()> {
    let mut head = String::new();
    while client.read_line(&mut head).await? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    client.read_exact(&mut body).await?;
    let (line, request) = (head.lines().next().unwrap_or_default(), serde_json::from_slice(&body));
    let request = request.unwrap_or_default();
    let (status, reply) = if refuses(line, &request) {
        ("500", json!({"message": "the requested cgroup controller `cpu` is not available"}))
    } else if line.contains("/info") || line.contains("/json") && !line.contains("/containers/json")
    {
        // HTTP/1.0 has no chunks.
        engine.write_all(head.replacen("HTTP/1.1", "HTTP/1.0", 1).as_bytes()).await?;
        let mut answer = String::new();
        engine.read_to_string(&mut answer).await?;
        let mut reply = serde_json::from_str(answer.split_once("\r\n\r\n").expect("a body").1)?;
        change(line, &mut reply);
        (if answer[9..].starts_with("200") { "200" } else { "404" }, reply)
    } else {
        engine.write_all(&[head.as_bytes(), &body].concat()).await?;
        return tokio::io::copy_bidirectional(&mut client, &mut engine).await.map(drop);
    };
    let reply = format!("HTTP/1.1 {status} \r\nconnection: close\r\n\r\n{reply}");
    client.write_all(reply.as_bytes()).await
}

async fn limits_that_podman_denies_on_cgroup_v2_are_asked_for() {
    let podman: Change = |line, reply| {
        if line.contains("/info") {
            reply["CgroupVersion"] = "2".into();
            (reply["CpuCfsQuota"], reply["SwapLimit"]) = (false.into(), false.into());
        }
    };
    let limits = async |id: &str| {
        docker(&["inspect", "-f", "{{.HostConfig.NanoCpus}} {{.HostConfig.MemorySwap}}", id]).await
    };
    let backend = behind("v2", podman, |_, _| false).await.open().await;
    assert_eq!(backend.facts().notices, [""; 0]);
    assert_eq!(limits(&backend.facts().id).await, "1000000000 5368709120");

    let at_create: Refuses = |_, body| body["HostConfig"]["NanoCpus"].is_number();
    let at_start: Refuses = |line, _| {
        static IS_FIRST: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(true);
        let is_start = line.contains("/containers/") && line.contains("/start");
        is_start && IS_FIRST.swap(false, std::sync::atomic::Ordering::SeqCst)
    };
    for (tag, refuses) in [("v2-create", at_create), ("v2-start", at_start)] {
        let sandbox = behind(tag, podman, refuses).await;
        let backend = sandbox.open().await;
        assert_says(&backend.facts().notices.concat(), &["container_cpu is not applied"]);
        assert!(limits(&backend.facts().id).await.starts_with("0 "));
        assert_says(&sandbox.with("container_cpu", 1).refusal().await, &["container_cpu"]);
    }
}

async fn the_containerd_store_is_asked_for_no_quota() {
    let containerd: Change = |line, reply| {
        if line.contains("/info") {
            reply["DriverStatus"] = json!([["driver-type", "io.containerd.snapshotter.v1"]]);
        }
    };
    static WAS_ASKED: std::sync::OnceLock<()> = std::sync::OnceLock::new();
    let notes: Refuses =
        |_, body| body["HostConfig"]["StorageOpt"].is_object() && WAS_ASKED.set(()).is_ok();
    let sandbox = behind("containerd", containerd, notes).await.with("container_disk", 100);
    let backend = sandbox.with("docker_read_only_root", false).open().await;
    assert_says(&backend.facts().notices.concat(), &["container_disk is not applied"]);
    assert!(WAS_ASKED.get().is_none());
}

async fn a_mount_that_selinux_closes_is_named() {
    let selinux: Change = |_, reply| {
        if reply.get("ProcessLabel").is_some() {
            reply["ProcessLabel"] = "system_u:system_r:container_t:s0:c1,c2".into();
        }
    };
    let (closed, open) = (scratch_dir("unlabelled"), scratch_dir("relabelled"));
    let mounts = json!([format!("{}:/a", closed.display()), format!("{}:/b:ro,z", open.display())]);
    let sandbox = behind("selinux", selinux, |_, _| false).await.with("docker_volumes", mounts);
    let [notice] = sandbox.open().await.facts().notices.clone().try_into().expect("one notice");
    assert_says(&notice, &["SELinux", &closed.to_string_lossy(), "option z"]);
}
