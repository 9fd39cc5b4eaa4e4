//! What confines a container, as seen from inside it.

use errand_fixtures::{Suite, eventually};

use crate::sandbox::{Sandbox, assert_says, docker, fails, no_engine, sh};

pub fn add(suite: &mut Suite) {
    add!(suite, no_engine(), "hardening":
        the_defaults_confine_the_container,
        pip_installs_under_a_read_only_root,
        the_limits_that_were_set_hold,
        the_root_can_be_writable,
    );
}

/// Prints the limits of pids, memory and CPU, under either version of cgroups.
const LIMITS: &str = "cd /sys/fs/cgroup
    if [ -e pids.max ]; then echo $(cat pids.max memory.max cpu.max)
    else echo $(cat pids/pids.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us)
    fi";

async fn the_defaults_confine_the_container() {
    for persistent in [true, false] {
        let backend =
            Sandbox::new("confined").with("container_persistent", persistent).open().await;
        let facts = backend.facts();
        assert_eq!((&*facts.home, &*facts.cwd, facts.notices.len()), ("/root", "/root", 0));
        assert_says(
            facts.read_only_hint.as_ref().expect("a hint"),
            &["docker_read_only_root: false"],
        );
        assert_says(&fails(&backend, "touch /usr/x").await, &["Read-only file system"]);

        // CHOWN, DAC_OVERRIDE, FOWNER, KILL, SETGID and SETUID.
        let status = sh(&backend, "cat /proc/self/status").await;
        assert_says(
            &status,
            &["CapEff:\t00000000000000eb", "CapBnd:\t00000000000000eb", "NoNewPrivs:\t1"],
        );
        assert_says(&sh(&backend, "cat /proc/1/comm").await, &["init"]);
        assert_eq!(sh(&backend, LIMITS).await, "2048 5368709120 100000 100000");

        sh(&backend, "for d in ~ /workspace /tmp; do cp /bin/true $d/t; $d/t; done").await;
        for dir in ["/var/tmp", "/run"] {
            sh(&backend, &format!("cp /bin/true {dir}/t")).await;
            assert_says(&fails(&backend, &format!("{dir}/t")).await, &["Permission denied"]);
        }
        assert_eq!(
            sh(&backend, "echo $(df -m --output=size /tmp /var/tmp /run | sed 1d)").await,
            "512 256 64"
        );
        assert_says(&sh(&backend, "grep ' /tmp ' /proc/mounts").await, &["tmpfs", "nosuid"]);
        backend.close().await.expect("it closes");
    }
}

async fn pip_installs_under_a_read_only_root() {
    let backend = Sandbox::new("pip").open().await;
    sh(&backend, include_str!("wheel.sh")).await;
    // Unlike Python's own images, Debian wants leave to install outside a virtual environment.
    sh(&backend, "pip install --no-index --break-system-packages greet-1-py3-none-any.whl").await;
    assert_eq!(sh(&backend, "cd /; greet").await, "hello");
}

async fn the_limits_that_were_set_hold() {
    let sandbox = Sandbox::new("limits").with("container_cpu", 1.5).with("container_memory", 96);
    let sandbox = sandbox.with("docker_pids_limit", 40).with("container_disk", 100);
    let backend = sandbox.with("lifetime_seconds", 4).open().await;
    assert_eq!(sh(&backend, LIMITS).await, "40 100663296 150000 100000");
    assert_says(&backend.facts().notices.join("\n"), &["container_disk is not applied"]);

    assert_says(&fails(&backend, "python3 -c 'b\"x\" * (200 << 20)' || exit 1").await, &["Killed"]);
    // The container's main process wakes each second, and must outlive a time when it cannot fork.
    let name = &backend.facts().id;
    let crowd = "(for i in $(seq 60); do sleep 3 & done; wait) || exit 1";
    assert_says(&fails(&backend, crowd).await, &["fork"]);
    let calm = || async { !docker(&["top", name]).await.contains("sleep 3") };
    eventually("the crowd is gone", calm).await;
    assert_eq!(sh(&backend, "echo alive").await, "alive");
}

async fn the_root_can_be_writable() {
    let sandbox = Sandbox::new("writable").with("docker_read_only_root", false);
    // More cores than the engine has is a limit that holds by itself.
    let sandbox = sandbox.with("container_cpu", 4096);
    let backend = sandbox.open().await;
    assert_eq!(backend.facts().read_only_hint, None);
    sh(&backend, "echo kept >/usr/x").await;
    docker(&["stop", &backend.facts().id]).await;

    // A container with other settings would reap it, if it held no files.
    sandbox.with("container_cpu", 1).open().await;
    assert_eq!(sh(&sandbox.open().await, "cat /usr/x").await, "kept");
}
