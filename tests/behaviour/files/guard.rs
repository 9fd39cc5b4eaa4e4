//! The places that the file tools keep away from. The home here is a directory of the test's.

use errand::{Config, Session};
use errand_fixtures::{Suite, Target, scratch_dir};
use serde_json::{Value, json};

use super::{refused, run};
use crate::harness::{Place, config_file};

const KIND: &str = "protected_path";

pub fn add(suite: &mut Suite) {
    suite.test("files::credentials_are_refused_through_links_too", credentials);
    suite.test("files::the_lists_and_the_safe_root_are_settings", settings);
    suite.test("files::the_config_in_use_is_not_changed", own_config);
    suite.on(&[Target::Docker], "files::a_sandbox_has_no_protected_paths", |target| async move {
        let place = Place::new(target).await;
        place.ok("write_file", write(".env")).await;
        place.ok("read_file", json!({"path": ".env"})).await;
    });
}

fn write(path: &str) -> Value {
    json!({"path": path, "content": "new"})
}

async fn credentials() {
    let home = scratch_dir("guarded-home");
    let extra = [("$HOME", json!(home)), ("$HERMES_HOME", json!(home.join("hermes")))];
    let place = &Place::with(Target::Local, &extra).await;
    let probe = place.call("write_file", write("~/")).await;
    assert_eq!(probe["resolved_path"], json!(home), "the test must stay out of the user's home");
    let setup =
        "echo secret >.env; ln -s .env alias; echo ok >.env.example; mkdir kept \"$h/hermes\"
        ln -s \"$PWD/kept\" \"$h/.aws\"; ln -s \"$h/.ssh/new\" broken; : >\"$h/hermes/auth.json\"";
    run(place, &format!("h={}; {setup}", errand::backend::quote(&home.to_string_lossy()))).await;
    run(place, ": >.env.prod; : >.env.test.local; ln -s .env .env.sample").await;
    let variants =
        [".env.prod", ".env.test.local", ".env.sample", "~/.ssh/id_rsa", "kept/credentials"];
    for path in [".env", "alias", "kept/../.env", "~/hermes/auth.json"].iter().chain(&variants) {
        refused(place, "read_file", json!({"path": path}), KIND, "security.unreadable_paths").await;
    }
    for path in ["~/.ssh/config", "broken", "kept/credentials", "~/x/../.netrc", "~/hermes/.env"] {
        refused(place, "write_file", write(path), KIND, "security.unwritable_paths").await;
    }
    for patch in [
        "*** Update File: alias\n-secrte\n+x",
        "*** Move File: .env -> plain",
        "*** Move File: .env.example -> ~/.npmrc",
    ] {
        refused(place, "patch", json!({"mode": "patch", "patch": patch}), KIND, "").await;
    }
    assert_eq!(run(place, "ls -A kept; cat .env").await, "secret\n");
    assert_eq!(std::fs::read_dir(&home).expect("the home").count(), 2);
    place.ok("read_file", json!({"path": ".env.example"})).await;
    refused(place, "read_file", json!({"path": "~/.ssh/id_rsa.pub"}), "not_found", "").await;
    place.ok("write_file", write("~/.sshx")).await;
}

async fn settings() {
    let root = scratch_dir("safe-root");
    let extra =
        [("security.unreadable_paths", json!(["*.pem"])), ("$HERMES_WRITE_SAFE_ROOT", json!(root))];
    let place = &Place::with(Target::Local, &extra).await;
    run(place, ": >.env; : >a.pem").await;
    place.ok("read_file", json!({"path": ".env"})).await;
    refused(place, "read_file", json!({"path": "a.pem"}), KIND, "a.pem").await;
    std::os::unix::fs::symlink(&place.dir, root.join("out")).expect("a link");
    let inside = |name| write(&root.join(name).to_string_lossy());
    place.ok("write_file", inside("d/f")).await;
    for arguments in [write("f"), inside("out/f")] {
        refused(place, "write_file", arguments, KIND, "is outside").await;
    }
}

async fn own_config() {
    let file = config_file(&Target::Local.config().await);
    let session = Session::new(Config::load(&file).expect("a config")).expect("a session");
    for path in [file.with_file_name(".env"), file.clone()] {
        let result = session.call("write_file", write(&path.to_string_lossy())).await;
        assert_eq!(result["error_kind"], KIND, "{result}");
    }
    assert!(!session.call("read_file", json!({"path": file})).await.is_error());
}
