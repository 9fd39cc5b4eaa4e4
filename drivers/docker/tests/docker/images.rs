//! Users, platforms, and what becomes of a sandbox's files when its image or its settings change.

use std::fs;

use errand_core::Removal;
use errand_fixtures::{BUSYBOX_IMAGE, Suite, cache_dir, scratch_dir};
use serde_json::json;

use crate::engines::engine_socket;
use crate::inventory::listed;
use crate::lifecycle::import;
use crate::sandbox::{Sandbox, assert_says, docker, no_engine, sh};
use crate::server;

pub fn add(suite: &mut Suite) {
    add!(suite, no_engine(), "images":
        a_user_that_is_only_a_number_gets_a_name,
        what_is_in_an_image_is_remembered_and_can_be_forgotten,
        a_second_image_is_told_whose_files_it_has,
        a_changed_setting_says_where_the_old_root_is,
        a_container_that_is_the_data_goes_only_with_it,
        what_the_image_mode_cannot_honour_is_refused,
        an_image_of_another_platform_is_not_used,
        the_clis_proxies_reach_commands_and_are_not_stored,
    );
}

async fn a_user_that_is_only_a_number_gets_a_name() {
    for (mode, user, group) in [("hardened", "4321", "root"), ("image", "4321:4322", "group4322")] {
        let sandbox = Sandbox::new(&format!("number-{mode}")).with("container_mode", mode);
        let sandbox = sandbox.with("docker_extra_args", json!(["--user", user]));
        for _ in 0..2 {
            let script = "touch ~/a; echo $(whoami) $(id -gn) $(grep -c :4321: /etc/passwd)
                python3 -c 'import getpass; print(getpass.getuser())'";
            assert_eq!(
                sh(&sandbox.open().await, script).await,
                format!("user4321 {group} 1\nuser4321")
            );
        }
    }
}

async fn what_is_in_an_image_is_remembered_and_can_be_forgotten() {
    let state = scratch_dir("surveys");
    let sandbox = Sandbox::new("surveys").with("sandbox_dir", state.to_string_lossy());
    let sandbox = sandbox.with("container_persistent", false);
    let home = async || {
        let (_errand, container) = sandbox.open_elsewhere().await;
        docker(&["exec", &container, "sh", "-c", "echo $HOME"]).await
    };
    assert_eq!(home().await, "/root");
    let mut files = fs::read_dir(state.join("docker/surveys")).expect("a directory");
    let file = files.next().expect("a survey").expect("an entry").path();
    let kept = fs::read_to_string(&file).expect("text");
    fs::write(&file, kept.replace("/root", "/opt")).expect("a file");
    assert_eq!(home().await, "/opt");
    fs::write(&file, &kept[..9]).expect("a file");
    assert_eq!(home().await, "/root");
    assert_eq!(fs::read_to_string(&file).expect("text"), kept);
}

async fn a_second_image_is_told_whose_files_it_has() {
    let first = Sandbox::new("second").with("docker_image", BUSYBOX_IMAGE);
    sh(&first.open().await, "echo kept >~/a").await;
    assert_eq!(first.with("container_memory", 512).open().await.facts().notices, [""; 0]);
    let second = Sandbox::new("second").open().await;
    let volumes = format!("errand-{}-*", first.name);
    assert_says(&second.facts().notices.concat(), &["another image", BUSYBOX_IMAGE, &volumes]);
    assert_eq!(sh(&second, "cat ~/a").await, "kept");

    let as_built = first.with("container_mode", "image").open().await;
    let home = format!("errand-{}-home", first.name);
    assert_says(&as_built.facts().notices.concat(), &["not mounted", &home]);
}

async fn a_changed_setting_says_where_the_old_root_is() {
    let sandbox = Sandbox::new("old-root").with("docker_read_only_root", false);
    let old = sandbox.open().await;
    let new = sandbox.with("container_memory", 512).open().await;
    assert_says(&new.facts().notices.concat(), &[&format!("docker cp {}:", old.facts().id)]);
}

async fn a_container_that_is_the_data_goes_only_with_it() {
    let sandbox = Sandbox::new("the-data").with("container_mode", "image");
    sh(&sandbox.open().await, "echo kept >/usr/a").await;
    let destroy = async |removal| {
        let [info] = listed(&sandbox).await.try_into().expect("one container");
        assert!(info.has_data);
        sandbox.provider().destroy(&info, removal).await.expect("it works");
    };
    destroy(Removal::KeepData).await;
    assert_eq!(listed(&sandbox).await[0].state, "data only");
    assert_eq!(sh(&sandbox.open().await, "cat /usr/a").await, "kept");
    destroy(Removal::WithData).await;
    sandbox.assert_nothing_is_left().await;
}

async fn what_the_image_mode_cannot_honour_is_refused() {
    let sandbox = Sandbox::new("clash").with("container_mode", "image");
    for (key, value) in
        [("docker_read_only_root", true), ("docker_persist_across_processes", false)]
    {
        let error = sandbox.with(key, value).build().err().expect("a refusal");
        assert_says(&error.to_string(), &[key, "container_mode"]);
    }
}

async fn an_image_of_another_platform_is_not_used() {
    // The name leads to a closed port, so the pull goes nowhere.
    let image = format!("127.0.0.1:{}/own", server::free_port());
    let imported = import(&cache_dir().join("busybox.tar"), "platform", &[]).await;
    crate::sandbox::docker(&["tag", &imported, &image]).await;
    let sandbox = Sandbox::new("platform").with("docker_image", image);
    let own = sandbox.with("docker_platform", std::env::consts::ARCH).open().await;
    assert_eq!(sh(&own, "uname -m").await, std::env::consts::ARCH);
    for key in ["docker_platform", "$DOCKER_DEFAULT_PLATFORM"] {
        assert_says(&sandbox.with(key, "linux/s390x").refusal().await, &["for linux/s390x"]);
    }
}

async fn the_clis_proxies_reach_commands_and_are_not_stored() {
    let (dir, engine) = (scratch_dir("proxies"), format!("unix://{}", engine_socket().await));
    let own = json!({"httpProxy": "http://me:hunter2@proxy.example", "noProxy": "a.example"});
    let config = json!({"proxies": {"default": {"ftpProxy": "other"}, &engine: own}});
    fs::write(dir.join("config.json"), config.to_string()).expect("a scratch file");
    let sandbox = Sandbox::new("proxies").with("$DOCKER_CONFIG", dir.to_string_lossy());
    let sandbox = sandbox.with("$DOCKER_HOST", engine).with("docker_env", json!({"NO_PROXY": "b"}));
    let backend = sandbox.open().await;
    assert_eq!(
        sh(&backend, "echo $http_proxy $HTTP_PROXY $no_proxy $NO_PROXY $ftp_proxy").await,
        "http://me:hunter2@proxy.example http://me:hunter2@proxy.example a.example b"
    );
    assert!(!crate::sandbox::docker(&["inspect", &backend.facts().id]).await.contains("hunter2"));
}
