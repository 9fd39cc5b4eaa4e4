//! Each setting, by its effect in the container.

use std::fs;

use errand_core::{ErrorKind, ExecRequest, PtySize, Stdin};
use errand_fixtures::{BUSYBOX_IMAGE, Suite, eventually, scratch_dir};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::sandbox::{Sandbox, assert_says, docker, fails, no_engine, sh};

pub fn add(suite: &mut Suite) {
    add!(suite, no_engine(), "options":
        volumes_are_mounted,
        the_launch_directory_can_be_the_workspace,
        only_the_variables_asked_for_enter,
        another_user_has_a_writable_home,
        extra_arguments_take_effect,
        what_the_engine_refuses_leaves_nothing,
        the_engines_terminal_passes_every_byte,
        the_config_in_the_manual_is_valid,
    );
    suite.test("options::a_bad_setting_is_refused_by_name", a_bad_setting_is_refused_by_name);
}

async fn volumes_are_mounted() {
    let dir = scratch_dir("mounted dír");
    fs::write(dir.join("in"), "from the host").expect("a scratch file");
    let path = dir.display();
    let volumes = json!([format!("{path}:/data:ro"), format!("{path}:/workspace")]);
    let sandbox = Sandbox::new("volumes").with("docker_volumes", volumes);
    let backend = sandbox.open().await;
    assert_eq!(sh(&backend, "cat /data/in").await, "from the host");
    assert_says(&fails(&backend, "touch /data/out").await, &["Read-only"]);
    sh(&backend, "printf back >/workspace/out").await;
    assert_eq!(fs::read_to_string(dir.join("out")).expect("the container's file"), "back");
    assert_eq!(sandbox.volumes().await, [format!("errand-{}-home", sandbox.name)]);
}

async fn the_launch_directory_can_be_the_workspace() {
    let sandbox = Sandbox::new("cwd").with("docker_mount_cwd_to_workspace", true);
    let backend =
        sandbox.with("docker_run_as_host_user", true).with("docker_network", false).open().await;
    let manifest = fs::read_to_string("Cargo.toml").expect("tests run in their package");
    assert_eq!(
        sh(&backend, "pwd; cat Cargo.toml").await,
        format!("/workspace\n{}", manifest.trim())
    );

    let (user, group) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    assert_eq!(sh(&backend, "touch ~/x; echo $(id -u):$(id -g)").await, format!("{user}:{group}"));
    assert_says(&sh(&backend, "grep CapBnd /proc/self/status").await, &["000000000000000b"]);
    assert_eq!(sh(&backend, "sed 1d /proc/net/route").await, "");
}

async fn only_the_variables_asked_for_enter() {
    let sandbox = Sandbox::new("env")
        .with("docker_env", json!({"PLAIN": "a b='c'\n$d"}))
        .with("docker_forward_env", json!(["DEMO_TOKEN", "DEMO_UNSET"]))
        .with("$DEMO_TOKEN", "hunter2")
        .with("$DEMO_OTHER", "unasked");
    let backend = sandbox.open().await;
    let script = r#"echo "$PLAIN|$DEMO_TOKEN|${DEMO_UNSET-no}|${DEMO_OTHER-no}|${CARGO-no}""#;
    assert_eq!(sh(&backend, script).await, "a b='c'\n$d|hunter2|no|no|no");
    assert!(!docker(&["inspect", &backend.facts().id]).await.contains("hunter2"));

    let rotated = sandbox.with("$DEMO_TOKEN", "hunter3").open().await;
    assert_eq!(rotated.facts().id, backend.facts().id);
    assert_eq!(sh(&rotated, "echo $DEMO_TOKEN").await, "hunter3");
    assert_eq!(sh(&backend, "echo $DEMO_TOKEN").await, "hunter2");
}

async fn another_user_has_a_writable_home() {
    for (user, uid, persistent) in [("1234:1234", "1234", true), ("nobody", "65534", false)] {
        let sandbox = Sandbox::new("user").with("docker_extra_args", json!(["--user", user]));
        let backend = sandbox.with("container_persistent", persistent).open().await;
        assert_eq!(sh(&backend, "touch x ~/y /workspace/z /tmp/z; id -u").await, uid);
        assert_says(&sh(&backend, "grep CapEff /proc/self/status").await, &["0000000000000000"]);
        backend.close().await.expect("it closes");
    }
}

async fn extra_arguments_take_effect() {
    let dir = scratch_dir("extra");
    fs::write(dir.join("f"), "mounted").expect("a scratch file");
    let mount = format!("{}:/extra", dir.display());
    let flags = "--add-host db:127.0.0.7 --device /dev/zero:/dev/nought --shm-size=128m --cap-add \
        net_raw -p 127.0.0.1::7000 -e A=1 --network bridge --runtime runc -v";
    let words: Vec<&str> = flags.split(' ').chain([&*mount]).collect();
    let backend = Sandbox::new("extra").with("docker_extra_args", words).open().await;
    assert_says(&sh(&backend, "getent hosts db").await, &["127.0.0.7"]);
    assert_eq!(
        sh(&backend, "head -c 3 /dev/nought | wc -c; echo $A; cat /extra/f").await,
        "3\n1\nmounted"
    );
    assert_eq!(sh(&backend, "df -m --output=size /dev/shm | sed 1d").await, "128");
    assert_says(&sh(&backend, "grep CapEff /proc/self/status").await, &["00000000000020eb"]);

    let listen = ExecRequest::new(["sh", "-c", "echo published | nc -N -l 7000"]);
    let _server = backend.exec(listen).await.expect("nc starts");
    let address = docker(&["port", &backend.facts().id, "7000/tcp"]).await;
    eventually("the published port answers", || async {
        let mut answer = String::new();
        let Ok(mut stream) = TcpStream::connect(&address).await else { return false };
        stream.read_to_string(&mut answer).await.is_ok() && answer == "published\n"
    })
    .await;
}

async fn what_the_engine_refuses_leaves_nothing() {
    for (flag, value, persistent, named) in [
        ("--runtime", "no-such-runtime", true, "no-such-runtime"),
        ("--network", "no-such-network", true, "no-such-network"),
        ("--gpus", "driver=no-such-driver", false, "no-such-driver"),
        ("--user", "no-such-user", true, "no-such-user"),
    ] {
        let sandbox = Sandbox::new("refused").with("docker_extra_args", json!([flag, value]));
        let error = sandbox.with("container_persistent", persistent).refusal().await;
        assert_says(&error, &[named, "terminal.docker_"]);
        sandbox.assert_nothing_is_left().await;
    }
}

/// The bytes 0 to 2 look like the engine's framing, and Ctrl-P Ctrl-Q is its key to detach.
async fn the_engines_terminal_passes_every_byte() {
    let backend = Sandbox::new("pty").with("docker_image", BUSYBOX_IMAGE).open().await;
    let mut request = ExecRequest::new(["sh", "-c", "stty raw -echo; printf '>'; exec cat"]);
    (request.pty, request.stdin) = (Some(PtySize { rows: 24, cols: 80 }), Stdin::Piped);
    let mut process = backend.exec(request).await.expect("a terminal");
    let mut keys = process.stdin.take().expect("a terminal has input");
    assert_eq!(process.stdout.read_u8().await.expect("the prompt"), b'>');
    for key in [0, 1, 2, 0x10, 0x11, b'x'] {
        keys.write_all(&[key]).await.expect("the key goes");
        keys.flush().await.expect("the key goes");
        assert_eq!(process.stdout.read_u8().await.expect("the key comes back"), key);
    }
}

async fn the_config_in_the_manual_is_valid() {
    let manual = fs::read_to_string("../../docs/backends/docker.md").expect("the manual");
    assert_says(&manual, &["```yaml\n"]);
    for block in manual.split("```yaml\n").skip(1) {
        let yaml = block.split("```").next().unwrap_or_default();
        let config: serde_json::Value = serde_saphyr::from_str(yaml).expect("YAML");
        let mut sandbox = Sandbox::new("manual");
        for (key, value) in config["terminal"].as_object().expect("a terminal section") {
            let mut known = errand_docker::DRIVER.keys.iter().chain(errand_core::keys::ALL);
            assert!(
                key == "backend" || known.any(|k| k.name == format!("terminal.{key}")),
                "{key}"
            );
            sandbox = sandbox.with(key, value.clone());
        }
        // The test image stands in for one that would need a registry.
        let sandbox = sandbox.with("docker_image", errand_fixtures::DEBIAN_IMAGE);
        assert_eq!(sh(&sandbox.open().await, "echo works").await, "works");
    }
}

async fn a_bad_setting_is_refused_by_name() {
    let offline = Sandbox::new("bad").with("docker_network", false);
    for (key, value, named) in [
        ("docker_extra_args", json!(["--privileged"]), "--privileged is not supported"),
        ("docker_extra_args", json!(["--network=host"]), "docker_network"),
        ("docker_extra_args", json!(["-p", "80"]), "publishes a port"),
        ("docker_volumes", json!(["data"]), "docker_volumes"),
        ("docker_image", json!("a b"), "docker_image"),
        ("docker_platform", json!("linux/a&b"), "OS/ARCHITECTURE"),
        ("docker_env", json!({"A=B": "c"}), "docker_env"),
        ("container_memory", json!(1), "container_memory"),
        ("container_memory", json!(1u64 << 50), "container_memory"),
        ("container_cpu", json!(1e-12), "container_cpu"),
    ] {
        let error = offline.with(key, value).build().err().expect("a refusal");
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_says(&error.to_string(), &[named]);
    }
}
