//! Images that are built as real ones are, from `tests/images`.

use std::path::Path;
use std::time::Duration;

use errand::Session;
use errand::backend::random_hex;
use errand_fixtures::{Config, Namespace, Suite, Target, cache_dir, sandbox_name, scratch_dir};
use futures::future::join_all;
use serde_json::json;
use tokio::process::Command;

use crate::harness::{Extra, Place, Sleeper, assert_has, config_of, on, text};

const IMAGES: [&str; 3] = ["testbed", "dev", "service"];
const CONTAINERS: [Target; 3] = [Target::Docker, Target::Kubernetes, Target::Singularity];

pub fn add(suite: &mut Suite) {
    for image in IMAGES {
        for target in CONTAINERS {
            let name = |test: &str| format!("images::{test}::{image}::{}", target.name());
            let missing = || missing(target, image);
            let test = move || a_bug_is_fixed(target, image);
            suite.test_if(missing(), &name("a_bug_is_fixed"), test);
            let test = move || it_is_as_docker_run_shows_it(target, image);
            suite.test_if(missing(), &name("it_is_as_docker_run_shows_it"), test);
        }
    }
    let no_docker = || missing(Target::Docker, "testbed");
    suite.allowing(Duration::from_secs(300), |suite| {
        suite.test_if(no_docker(), "images::twenty_bugs_are_fixed_at_once", twenty_at_once);
    });
    suite.test_if(no_docker(), "images::an_old_home_stays_where_it_was", an_old_home_stays);
    on!(suite, &[Target::Docker], git_works_in_a_mounted_project);
    let with_users = [Target::Docker, Target::DockerBare, Target::Kubernetes];
    on!(suite, &with_users, a_timeout_ends_a_child_of_another_user);
}

pub fn missing(target: Target, image: &str) -> Option<String> {
    let kind = if target == Target::Singularity { "sif" } else { "image" };
    let is_built = cache_dir().join(format!("{image}.{kind}.recipe")).exists();
    let unbuilt = || (!is_built).then(|| "the built images: run scripts/test --all".into());
    target.missing().or_else(unbuilt).map(|why| format!("{}: {why}", target.name()))
}

/// What a user would set: the image, and a sandbox of the test's own on the test's engine or cluster.
pub async fn config(target: Target, image: &str) -> Config {
    let (mut config, key, name) = match target {
        Target::Kubernetes => {
            let config = Namespace::shared().await.config();
            (config, "kubernetes_image", format!("localhost/errand-test:{image}"))
        }
        Target::Singularity => {
            let file = cache_dir().join(format!("{image}.sif"));
            (target.config().await, "singularity_image", file.to_string_lossy().into())
        }
        _ => {
            let config = vec![("terminal.backend".into(), json!("docker"))];
            (config, "docker_image", format!("errand-test:{image}"))
        }
    };
    config.push((format!("terminal.{key}"), name.into()));
    config.push(("terminal.sandbox_dir".into(), json!(scratch_dir("state"))));
    config.push(("terminal.sandbox".into(), sandbox_name(&random_hex(8)).into()));
    config
}

pub fn open(mut entries: Config, extra: Extra<'_>) -> Place {
    entries.extend(extra.iter().map(|(name, value)| (format!("terminal.{name}"), value.clone())));
    let session = Session::new(config_of(&entries)).expect("a session");
    Place { session, dir: "/".into(), entries }
}

/// Closes the session, and removes its sandbox, which would stay for minutes.
async fn remove(place: Place) {
    place.close().await.expect("it closes");
    let name = place.entries.iter().rfind(|(key, _)| key == "terminal.sandbox").expect("a name");
    let provider = place.provider();
    for sandbox in provider.list().await.expect("a list").iter().filter(|it| it.name == name.1) {
        let _ = provider.destroy(sandbox, errand::backend::Removal::WithData).await;
    }
}

async fn host(dir: &Path, program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).current_dir(dir).output().await;
    let output = output.expect("it runs");
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

/// Does what an agent does in an evaluation, and checks its diff on the host's copy of the project.
async fn fix_the_bug(place: &Place, image: &str) {
    let tests = if image == "testbed" { "python -m pytest -q" } else { "python3 -m unittest" };
    let failed = place.ok("terminal", json!({"command": tests})).await;
    assert_eq!(failed["exit_code"], 1, "{failed}");
    assert_has(&failed["output"], "5 != 6");

    let found = place.ok("search_files", json!({"pattern": "def total"})).await;
    let path = text(&found["matches"][0]["path"]);
    assert_has(&place.ok("read_file", json!({"path": path})).await["content"], "prices[1:]");
    let script =
        format!("import hermes_tools as t\nprint(t.patch({path:?}, '[1:]', '')['success'])");
    assert_eq!(place.py(&script).await, "True\n");
    place.sh(tests).await;

    let copy = scratch_dir(&format!("project-{}", random_hex(8)));
    std::fs::write(copy.join("fix.diff"), place.sh("git diff").await + "\n").expect("a file");
    let project = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/images/project");
    let check = r#"cp "$0"/*.py .; git apply fix.diff; python3 -m unittest"#;
    host(&copy, "sh", &["-ec", check, project]).await;
}

async fn a_bug_is_fixed(target: Target, image: &str) {
    let place = open(config(target, image).await, &[("container_mode", json!("image"))]);
    fix_the_bug(&place, image).await;
    remove(place).await;
}

async fn twenty_at_once() {
    for image in IMAGES {
        let one = async |_| {
            // Twenty activations of conda take most of the default on two idle cores.
            let extra = [("container_mode", json!("image")), ("login_timeout", json!(200))];
            let place = open(config(Target::Docker, image).await, &extra);
            fix_the_bug(&place, image).await;
            place
        };
        join_all(join_all((0..20).map(one)).await.into_iter().map(remove)).await;
    }
}

async fn it_is_as_docker_run_shows_it(target: Target, image: &str) {
    let mut look =
        "echo $HOME ${APP_MODE-} ${CONDA_DEFAULT_ENV-} ${VIRTUAL_ENV-}; command -v python3
        ls -A ~ /home/*/ /workspace 2>/dev/null | grep -v ':$' | sort -u | xargs
        cat /workspace/note /home/shared/note ~/note 2>/dev/null; :"
            .to_owned();
    if target != Target::Singularity {
        look += "; id -un; stat -c %U ~/.bashrc";
    }
    let as_built = format!("{look}; pwd; cat /tmp/note 2>/dev/null; ls; echo $PATH | cut -d: -f1");
    let docker_run = async |script: &str| {
        let image = format!("errand-test:{image}");
        let words = ["run", "--rm", "--network=none", "--entrypoint=bash", &image, "-ic", script];
        host("/".as_ref(), "docker", &words).await
    };

    let place = open(config(target, image).await, &[("container_mode", json!("image"))]);
    assert_eq!(place.sh(&as_built).await, docker_run(&as_built).await);
    remove(place).await;

    let wanted = docker_run(&format!("{look}; echo $HOME")).await;
    for persistent in [true, false] {
        let place =
            open(config(target, image).await, &[("container_persistent", json!(persistent))]);
        assert_eq!(place.sh(&format!("{look}; pwd")).await, wanted, "persistent: {persistent}");
        place.sh("echo >>~/.bashrc && touch ~/new /workspace/new").await;
        remove(place).await;
    }
}

/// The first release gave every user the volume `home`, at `/root`.
async fn an_old_home_stays() {
    let entries = config(Target::Docker, "dev").await;
    let name = text(&entries.last().expect("the sandbox").1).to_owned();
    let docker = async |words: String, last: &[&str]| {
        host("/".as_ref(), "docker", &[&Vec::from_iter(words.split(' ')), last].concat()).await
    };
    let labels = format!("--label errand.format=1 --label errand.sandbox={name}");
    docker(format!("volume create {labels} errand-{name}-home"), &[]).await;
    let run =
        format!("run --rm --network none -u 0 -v errand-{name}-home:/root errand-test:dev sh -c");
    docker(run, &["chown dev /root; echo old >/root/file"]).await;

    let place = open(entries.clone(), &[]);
    let result = place.ok("terminal", json!({"command": "echo new >~/file; cat /root/file"})).await;
    assert_eq!(result["output"], "old");
    assert_has(&result["notice"], "The home is /home/dev");
    let changed = open(entries, &[("container_memory", json!(512))]);
    let result = changed.ok("terminal", json!({"command": "cat ~/file; ls ~/project"})).await;
    assert_eq!(
        *result,
        json!({"output": "new\nstock.py\ntest_stock.py", "exit_code": 0, "error": null})
    );
}

async fn git_works_in_a_mounted_project(target: Target) {
    let dir = scratch_dir("mounted-project");
    host(&dir, "sh", &["-ec", "git init -q; [ $(id -u) != 0 ] || chown -R 4321 ."]).await;
    let mut entries = target.config().await;
    entries.push(("terminal.sandbox".into(), sandbox_name("mounted").into()));
    let place =
        open(entries, &[("docker_volumes", json!([format!("{}:/project", dir.display())]))]);
    assert_eq!(place.sh("cd /project; touch new; git status --short").await, "?? new");
    let doctor = place.errand().arg("doctor").output().await.expect("it runs");
    let said = String::from_utf8_lossy(&doctor.stdout);
    assert!(said.contains("terminal.docker_run_as_host_user"), "{said}");
}

async fn a_timeout_ends_a_child_of_another_user(target: Target) {
    let (place, sleep) = (Place::new(target).await, Sleeper::new());
    let command = format!("su -s /bin/sh nobody -c 'trap \"\" TERM HUP; {sleep}'");
    let call = place.call("terminal", json!({"command": command, "timeout": 10}));
    let (result, ()) = tokio::join!(call.into_future(), sleep.started(&place));
    assert_eq!(result["exit_code"], 124, "{result}");
    assert!(!sleep.runs(&place).await);
}
