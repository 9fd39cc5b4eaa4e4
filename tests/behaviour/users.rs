//! The options of `errand exec`, and programs and copies as another user.

use errand::ErrorKind;
use errand::backend::{ExecRequest, random_hex};
use errand_fixtures::{Suite, Target, scratch_dir};
use serde_json::json;

use crate::harness::{EVERY_DRIVER, Place, Sleeper, on};
use crate::images;

pub fn add(suite: &mut Suite) {
    on!(
        suite,
        EVERY_DRIVER,
        exec_takes_variables_a_directory_and_a_timeout,
        the_own_user_is_always_allowed
    );
    let as_root = [Target::Docker, Target::DockerBare, Target::Kubernetes, Target::KubernetesBare];
    on!(suite, &as_root, another_user_runs_and_copies);
    on!(suite, &[Target::Local, Target::Ssh], a_user_that_cannot_be_had_is_refused);
    for target in [Target::Docker, Target::Kubernetes] {
        let name = format!("users::root_is_asked_of_a_plain_users_image::{}", target.name());
        suite.test_if(images::missing(target, "dev"), &name, move || root_is_asked(target));
    }
}

/// The exit code, and all that `errand` printed.
async fn errand(place: &Place, arguments: &[&str]) -> (i32, String) {
    let output = place.errand().env("COPIED", "c").args(arguments).output().await.expect("it runs");
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    // A sandbox of an image may say this at each start.
    let lines = said.lines().filter(|line| !line.contains("warning: The sandbox has one user"));
    let said = Vec::from_iter(lines).join("\n").trim().to_owned();
    (output.status.code().expect("an exit code"), said)
}

async fn exec_takes_variables_a_directory_and_a_timeout(target: Target) {
    let place = Place::new(target).await;
    place.sh("mkdir 'in here'").await;
    let script = r#"echo "$A|$COPIED|${PWD##*/}""#;
    let words = ["exec", "-e", "A=a=$b", "--env", "COPIED", "--cwd", "in here", "sh", "-c", script];
    assert_eq!(errand(&place, &words).await, (0, "a=$b|c|in here".into()));

    let sleep = Sleeper::new();
    let script = format!("setsid {sleep} & wait");
    let (code, said) = errand(&place, &["exec", "--timeout", "0.5", "sh", "-c", &script]).await;
    assert!(code == 124 && said.contains("--timeout") && !sleep.runs(&place).await, "{said}");
    for (flag, value, wanted) in [
        ("--timeout", "nan", 2),
        ("--env", "=a", 2),
        ("--env", "UNSET_1", 2),
        ("--cwd", "none", 125),
    ] {
        assert_eq!(
            errand(&place, &["exec", flag, value, "true"]).await.0,
            wanted,
            "{flag} {value}"
        );
    }
}

async fn the_own_user_is_always_allowed(target: Target) {
    let place = Place::new(target).await;
    let uid = place.sh("id -u").await;
    assert_eq!(errand(&place, &["exec", "--user", &uid, "id", "-u"]).await, (0, uid));
    for (user, cause) in
        [("no-such-user", "has no user"), ("a b", "is no user"), ("0:x", "UID:GID")]
    {
        let (code, said) = errand(&place, &["exec", "--user", user, "true"]).await;
        assert!(code == 125 && said.contains(cause), "{said}");
    }
}

async fn another_user_runs_and_copies(target: Target) {
    let place = Place::new(target).await;
    place.sh("chmod 777 .; mkdir -m 777 inner; echo secret >private; chmod 600 private").await;
    let script = "echo $(id -un) $(id -g) $HOME $(grep CapEff /proc/self/status); pwd";
    assert_eq!(
        errand(&place, &["exec", "-u", "www-data", "sh", "-c", script]).await,
        (0, format!("www-data 33 /var/www CapEff: 0000000000000000\n{}", place.dir))
    );
    assert_eq!(errand(&place, &["exec", "-u", "4321:7", "id", "-G"]).await, (0, "7".into()));

    let here = scratch_dir(&format!("as-user-{}", random_hex(8)));
    std::fs::write(here.join("file"), "text").expect("a file");
    let (other, file) = (place.as_user("www-data"), here.join("file"));
    other.upload(&file, "one").await.expect("a copy");
    place.sh("cd inner").await;
    other.upload(&here, "tree").await.expect("a copy");
    assert_eq!(errand(&place, &["cp", "-u", "4321", &file.to_string_lossy(), ":two"]).await.0, 0);
    assert_eq!(place.sh("stat -c %u ../one tree tree/file ../two | xargs").await, "33 33 33 4321");
    let refusal =
        other.download("../private", here.join("stolen")).await.expect_err("it is root's");
    assert_eq!(refusal.kind(), ErrorKind::Permission);

    let sleep = Sleeper::new();
    let request = ExecRequest::new(["sh", "-c", &sleep.to_string()]);
    let _running = other.exec(request).await.expect("it starts");
    let observer = Place::new(target).await;
    sleep.started(&observer).await;
    place.close().await.expect("it closes");
    sleep.gone(&observer).await;
}

async fn a_user_that_cannot_be_had_is_refused(target: Target) {
    let place = Place::new(target).await;
    let request = ExecRequest::new(["touch", "ran"]);
    let refusal = place.as_user("daemon").exec(request).await.err().expect("a refusal");
    assert_eq!(refusal.kind(), "unsupported", "{refusal}");
    let refusal = place.as_user("daemon").upload("Cargo.toml", "ran").await.expect_err("a refusal");
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    assert!(!place.holds("[ -e ran ]").await);
}

async fn root_is_asked(target: Target) {
    let extra = [("container_mode", json!("image")), ("container_persistent", json!(false))];
    let place = images::open(images::config(target, "dev").await, &extra);
    let script = "touch /etc/new; echo $(id -un) $HOME $PWD";
    let (code, said) = errand(&place, &["exec", "--user", "root", "sh", "-c", script]).await;
    if target == Target::Docker {
        assert_eq!((code, &*said), (0, "root /root /home/dev/project"));
    } else {
        assert!(code == 125 && said.contains("only root can change users"), "{said}");
    }
}
