//! An old bash, and the login environments of a Mac and of zsh.

use std::path::PathBuf;

use errand_fixtures::{Suite, Target, cache_dir, scratch_dir};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{Place, assert_has, on};

pub fn add(suite: &mut Suite) {
    let named = std::env::var_os("ERRAND_TEST_BASH").map(PathBuf::from);
    let bash = named.unwrap_or_else(|| cache_dir().join("old-bash/bin/bash"));
    for group in ["shell", "login", "jobs"] {
        let missing = (!bash.exists()).then(|| "an old bash: run scripts/test".into());
        let (name, bash) = (format!("other_shells::another_bash_passes_{group}"), bash.clone());
        suite.test_if(missing, &name, move || another_bash_passes(bash, group));
    }
    let dirs = ["/bin".into(), "/usr/bin".into(), cache_dir().join("zsh/bin")];
    let zsh = dirs.into_iter().map(|dir: PathBuf| dir.join("zsh")).find(|zsh| zsh.exists());
    let missing = zsh.is_none().then(|| "zsh: run scripts/test".into());
    let test = move || zsh_gives_what_it_exports(zsh.unwrap_or_default());
    suite.test_if(missing, "other_shells::zsh_gives_what_it_exports", test);
    on!(suite, &[Target::Local], the_docks_path_gives_way_to_the_profiles);
}

/// Runs a group of this binary's tests again, on the local backend, with `bash` first on the PATH.
async fn another_bash_passes(bash: PathBuf, group: &str) {
    let dir = scratch_dir(&format!("bash-for-{group}"));
    std::os::unix::fs::symlink(&bash, dir.join("bash")).expect("a link");
    let path = format!("{}:{}", dir.display(), std::env::var("PATH").expect("a PATH"));
    let place = Place::new(Target::Local).await;
    let used = result(place.errand().env("PATH", &path), "echo $BASH").await;
    assert_eq!(used["output"], json!(dir.join("bash")));

    let mut again = Command::new(std::env::current_exe().expect("this binary"));
    again.arg(format!("{group}::")).env("PATH", path).env("ERRAND_TEST_QUICK", "1");
    let output = again.env_remove("ERRAND_TEST_NO_SKIPS").output().await.expect("it runs");
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && !said.contains("ok. 0 passed"), "{said}");
}

async fn result(errand: &mut Command, command: &str) -> Value {
    errand.args(["--set", "terminal.auto_source_bashrc=true", "call", "terminal"]);
    let output = errand.arg(json!({"command": command}).to_string()).output().await;
    serde_json::from_slice(&output.expect("it runs").stdout).expect("JSON")
}

async fn zsh_gives_what_it_exports(zsh: PathBuf) {
    let home = Place::new(Target::Local).await;
    let rc = r#"[[ -o interactive ]] || return
        print noise; path=($HOME/bin $path); export ODD=$'it\'s\n"$x"' ZSH_API_KEY=1; OWN=1
        (while [[ ! -e $HOME/stop ]]; do sleep 1; done) &!"#;
    let files =
        "cat >.zshrc; echo 'export FROM=profile' >.zprofile; mkdir bin; ln -s /bin/echo bin/tool";
    home.raw(files, rc.as_bytes()).await;
    let run = async |command: &str| {
        let mut errand = home.errand();
        result(errand.env("HOME", &home.dir).env("SHELL", &zsh).env_remove("ZDOTDIR"), command)
            .await
    };
    let seen = run(r#"touch stop; tool $FROM "$ODD" ${OWN-} ${ZSH_API_KEY-withheld}"#).await;
    assert_eq!(
        seen,
        json!({"output": "profile it's\n\"$x\" withheld", "exit_code": 0, "error": null})
    );

    home.raw("echo 'exec true' >.zshrc", b"").await;
    assert_has(&run("true").await["notice"], "zsh ended or replaced");
}

async fn the_docks_path_gives_way_to_the_profiles(target: Target) {
    let place = Place::new(target).await;
    let path_after = async |path: &str| {
        let seen = result(place.errand().env("PATH", path), "echo $PATH").await;
        seen["output"].as_str().expect("a PATH").to_owned()
    };
    let dock = "/usr/bin:/bin:/usr/sbin:/sbin";
    let script = format!("PATH={dock} /bin/bash -c '. /etc/profile >/dev/null; echo $PATH'");
    let of_profile = String::from_utf8(place.raw(&script, b"").await).expect("text");
    assert!(path_after(dock).await.starts_with(of_profile.trim()));
    assert!(path_after("/bin:/usr/bin").await.starts_with("/bin:/usr/bin"));
}
