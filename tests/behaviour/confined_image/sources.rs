//! Where an image comes from, and what a hostile or a damaged one can do.

use std::fs;
use std::path::PathBuf;

use errand::backend::random_hex;
use errand_fixtures::{Config, Suite, Target, cache_dir, scratch_dir};
use serde_json::json;
use tokio::process::Command;

use super::IMAGE;
use crate::harness::{errand, finish, on};
use crate::images::{self, open};

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        IMAGE,
        every_form_gives_the_same_files,
        a_bad_image_harms_nothing,
        starts_at_once_unpack_once
    );
    let name = "confined_image::sources::the_engines_image_is_as_docker_run_shows_it";
    suite.test_if(images::missing(Target::Docker, "dev"), name, as_docker_run_shows_it);
}

/// A directory of the images that `layers.py` writes. It also has `outside/victim`.
async fn written() -> PathBuf {
    let dir = scratch_dir(&format!("layers-{}", random_hex(8)));
    let script = r#"mkdir outside root && echo safe >outside/victim && python3 -c "$1" "$2" "$PWD/outside" &&
        gzip -1k good.tar && tar -C root -xf "$2" && gzip -1 <"$2" >root.tgz"#;
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script, "sh", include_str!("layers.py")])
        .arg(cache_dir().join("busybox.tar"));
    assert!(shell.current_dir(&dir).status().await.expect("sh runs").success());
    dir
}

fn config(dir: &std::path::Path, image: &str) -> Config {
    let settings = [
        ("backend", json!("confined")),
        ("confined_image", json!(dir.join(image))),
        ("sandbox_dir", json!(dir.join("state, with: marks"))),
        ("container_mode", json!("image")),
        ("container_persistent", json!(false)),
    ];
    settings.map(|(name, value)| (format!("terminal.{name}"), value)).into()
}

async fn run(config: &Config, script: &str) -> (i32, String, String) {
    finish(errand(config), &["exec", "--", "sh", "-c", script], "").await
}

async fn every_form_gives_the_same_files(_: Target) {
    let dir = written().await;
    for image in ["good.tar", "good.tar.gz", "layout"] {
        let look = "echo $PWD $COLOUR $(find . | sort) $(cat twin) $(stat -c '%h %Y' twin)";
        let (_, said, errors) = run(&config(&dir, image), look).await;
        assert_eq!(
            said, "/app red . ./kept ./old ./old/b ./turned ./twin 2 2 1000000000\n",
            "{image}: {errors}"
        );
    }
    for image in ["root", "root.tgz"] {
        let (_, said, errors) =
            run(&config(&dir, image), "rm /etc/group; echo $(ls /etc/passwd /etc/group)").await;
        assert_eq!(said, "/etc/passwd\n", "{image}: {errors}");
    }
    assert!(dir.join("root/etc/group").exists());

    let (config, layers) = (config(&dir, "layout"), dir.join("state, with: marks/images/layers"));
    // The forms share their layers: BusyBox, the empty one, two more, and the link to the directory.
    assert_eq!(fs::read_dir(&layers).expect("the store").count(), 5);
    assert_eq!(finish(errand(&config), &["sandbox", "prune"], "").await.0, 0);
    assert_eq!(fs::read_dir(&layers).expect("the store").count(), 0);
    assert!(dir.join("root/etc/group").exists());
}

async fn a_bad_image_harms_nothing(_: Target) {
    let dir = written().await;
    let (code, said, errors) =
        run(&config(&dir, "hostile.tar"), "echo x >>/etc/hosts; cat /way/through").await;
    assert_eq!((code, said.as_str()), (0, "x"), "{errors}");
    for (image, cause) in [
        ("linking.tar", "/stolen"),
        ("damaged.tar", "does not match its digest"),
        ("foreign.tar", "built for s390x"),
        ("text.tar", "no tar archive"),
        ("missing.tar", "No such file"),
    ] {
        let (code, _, errors) = run(&config(&dir, image), "true").await;
        assert!(code == 125 && errors.contains(cause), "{image}: {code} {errors}");
    }
    assert_eq!(fs::read_dir(dir.join("outside")).expect("it is there").count(), 1);
    assert_eq!(fs::read_to_string(dir.join("outside/victim")).expect("it is there"), "safe\n");
    assert_eq!(
        fs::read_dir(dir.join("state, with: marks/images/drafts")).expect("the store").count(),
        0
    );
}

async fn starts_at_once_unpack_once(_: Target) {
    let dir = written().await;
    let config = config(&dir, "good.tar");
    let start = async |_| {
        let session = open(config.clone(), &[]);
        let events = session.events();
        assert_eq!(session.sh("cat kept").await, "1");
        let reported =
            futures::StreamExt::any(events, async |it| matches!(it, errand::Event::Progress(_)));
        let has_unpacked =
            futures::FutureExt::now_or_never(tokio::task::unconstrained(reported)).is_some();
        session.close().await.expect("it closes");
        has_unpacked
    };
    let has_unpacked = futures::future::join_all((0..12).map(start)).await;
    assert_eq!(has_unpacked.into_iter().filter(|it| *it).count(), 1);
}

async fn as_docker_run_shows_it() {
    let look = "id; pwd; echo $HOME $PATH; find . /usr/local /etc/passwd -printf '%p %U:%G %m %T@ %l\n' | sort";
    let theirs = Command::new("docker")
        .args(["run", "--rm", "errand-test:dev", "sh", "-c", look])
        .output()
        .await;
    let mut config = config(&scratch_dir("engine-image"), "");
    config.push(("terminal.confined_image".into(), json!("errand-test:dev")));
    config.push(("terminal.auto_source_bashrc".into(), json!(false)));
    let (_, ours, errors) = run(&config, look).await;
    assert!(ours.starts_with("uid=1000(dev)"), "{ours}{errors}");
    assert_eq!(ours, String::from_utf8_lossy(&theirs.expect("docker runs").stdout));
}
