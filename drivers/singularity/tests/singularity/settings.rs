//! What a container can see, and what the settings change.

use errand_core::ErrorKind;
use errand_fixtures::{Suite, apptainer, cache_dir};
use serde_json::{Value, json};

use crate::{Site, assert_says, sh, tests};

pub fn add(suite: &mut Suite) {
    tests!(suite:
        the_image_is_the_only_setting_needed,
        the_documented_configs_work,
        the_hosts_files_processes_and_variables_are_hidden,
        binds_show_host_paths,
        the_gpu_flag_reaches_apptainer,
        bad_settings_are_refused_by_name,
        a_start_that_fails_says_why_and_leaves_nothing,
    );
}

/// Only the image, with the program on the `PATH`.
async fn plain() -> Site {
    let mut site = Site::new().await;
    let keep = ["terminal.singularity_image", "terminal.scratch_dir"];
    site.config.retain(|(name, _)| keep.contains(&name.as_str()));
    let program = apptainer().expect("Apptainer");
    site.with("$PATH", format!("/usr/bin:/bin:{}", program.parent().expect("a dir").display()))
}

async fn the_image_is_the_only_setting_needed() {
    let backend = plain().await.open().await;
    assert!(backend.capabilities().resident);
    assert_eq!(sh(&*backend, "echo $HOME $PWD").await, "/root /root");
    assert_says(backend.facts().notices.join("\n"), "terminal.container_disk");
}

async fn the_documented_configs_work() {
    let page = include_str!("../../../../docs/backends/singularity.md");
    let blocks = page.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
    let mut sites = Vec::new();
    for block in blocks {
        let config: Value = serde_saphyr::from_str(block).expect("YAML");
        let site = plain().await;
        let terminal = config["terminal"].as_object().expect("a terminal section");
        let home = site.with("$HOME", site.dir.to_string_lossy());
        sites.push(terminal.iter().fold(home, |site, (key, value)| site.with(key, value.clone())));
    }
    let [first, gpu_job] = &sites[..] else { panic!("the page has two configs") };

    // The first names an image in a registry, which the tests cannot reach.
    let image = cache_dir().join("debian.dir");
    let backend = first.with("singularity_image", image.to_string_lossy()).open().await;
    assert_eq!(sh(&*backend, "python3 -c 'print(6 * 7)'").await, "42");

    let home = &gpu_job.dir;
    for dir in ["images", "project", "datasets"] {
        std::fs::create_dir(home.join(dir)).expect("room");
    }
    std::fs::copy(cache_dir().join("busybox.sif"), home.join("images/torch.sif")).expect("room");
    std::fs::write(home.join("datasets/rows"), "rows").expect("room");
    let script = "cp /data/rows /workspace; echo $https_proxy";
    assert_eq!(sh(&*gpu_job.open().await, script).await, "http://proxy.example:3128");
    assert!(home.join("project/rows").exists() && home.join("scratch/errand/sandboxes").exists());
}

async fn the_hosts_files_processes_and_variables_are_hidden() {
    let site = Site::new().await;
    let home = site.dir.join("home");
    std::fs::create_dir(&home).expect("room");
    std::fs::write(home.join("private"), "").expect("room");
    let backend = site.with("$HOME", home.to_string_lossy()).open().await;
    let here = std::env::current_dir().expect("a directory");
    for path in [home.join("private"), here.join("Cargo.toml"), cache_dir()] {
        assert!(path.exists());
        assert_says(sh(&*backend, &format!("ls '{}'", path.display())).await, "No such file");
    }
    assert!(std::env::var_os("CARGO_MANIFEST_DIR").is_some(), "cargo runs the tests");
    let seen = sh(&*backend, "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline").await;
    let this_binary = std::env::args().next().expect("a name");
    assert!(!seen.contains("CARGO_MANIFEST_DIR") && !seen.contains(&this_binary));
    assert_says(sh(&*backend, "touch /.errand/x").await, "Read-only file system");
}

async fn binds_show_host_paths() {
    let site = Site::new().await;
    let shared = site.dir.join("a dír's $(name)");
    std::fs::create_dir(&shared).expect("room");
    let binds = ["/data", "/view:ro"].map(|target| format!("{}:{target}", shared.display()));
    let backend = site.with("singularity_binds", json!(binds)).open().await;
    assert_eq!(sh(&*backend, "echo hi >/data/f; cat /view/f").await, "hi");
    assert_says(sh(&*backend, "rm /view/f").await, "Read-only file system");
    assert_eq!(std::fs::read(shared.join("f")).expect("the file"), b"hi\n");
}

async fn the_gpu_flag_reaches_apptainer() {
    let site = Site::new().await.with("$CUDA_VISIBLE_DEVICES", "2,3");
    let log = site.dir.join("arguments");
    let site = site.behind(&format!("printf '%s\\n' \"$@\" >'{}'", log.display()));
    for (gpu, devices) in [(false, ""), (true, "2,3")] {
        let site = site.with("singularity_gpu", gpu).with("container_persistent", false);
        let backend = site.open().await;
        assert_eq!(sh(&*backend, "echo $CUDA_VISIBLE_DEVICES").await, devices);
        assert_eq!(std::fs::read_to_string(&log).expect("a log").contains("\n--nv\n"), gpu);
        backend.close().await.expect("it closes");
    }
}

async fn bad_settings_are_refused_by_name() {
    let site = Site::new().await;
    for (name, value) in [
        ("singularity_image", json!("python:3.12")),
        ("singularity_image", json!("--help")),
        ("singularity_binary", json!("/none/apptainer")),
        ("singularity_binds", json!(["data:/data"])),
        ("singularity_binds", json!(["/a:/b,/etc:/c"])),
        ("singularity_binds", json!(["/a:/b:z"])),
        ("singularity_extra_args", json!(["other.sif"])),
        ("scratch_dir", json!("/tmp/a:b")),
        ("container_disk", json!(100)),
    ] {
        let error = site.with(name, value).refusal().await;
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        assert_says(error, &format!("terminal.{name}: "));
    }
    let without = site.with("singularity_binary", Value::Null).with("$PATH", "/none");
    assert_says(without.refusal().await, "neither apptainer nor singularity");
    assert!(site.is_empty());
}

async fn a_start_that_fails_says_why_and_leaves_nothing() {
    let site = Site::new().await;
    let junk = site.dir.join("junk.sif");
    std::fs::write(&junk, [7; 4096]).expect("room");
    let error = site.with("singularity_image", junk.to_string_lossy()).refusal().await;
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert_says(error, "format not recognized");
    let unknown = site.with("singularity_extra_args", vec!["--frobnicate"]);
    assert_says(unknown.with("container_persistent", false).refusal().await, "--frobnicate");
    assert!(site.is_empty());
}
