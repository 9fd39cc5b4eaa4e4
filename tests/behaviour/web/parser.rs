//! The process in which pages are parsed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use errand_fixtures::{Suite, eventually};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use super::extract::serve;
use super::{Site, sealed};
use crate::harness::{assert_has, errand};

pub fn add(suite: &mut Suite) {
    let no_proc = (!cfg!(target_os = "linux")).then(|| "this needs Linux".to_owned());
    suite.test_if(no_proc.clone(), "web::a_parser_is_bounded_and_dies_with_errand", bounded);
    suite.test("web::a_parser_is_given_up_at_the_time_limit", given_up);
    let unbuilt = (!plugin().exists()).then(|| "the plug-in: run cargo build --examples".into());
    suite.test_if(no_proc.or(unbuilt), "web::a_shared_library_parses_too", in_a_shared_library);
}

fn plugin() -> PathBuf {
    Path::new(env!("CARGO_BIN_EXE_errand")).with_file_name("examples/libplugin.so")
}

/// Starts errand on a page that takes minutes to parse.
async fn parse_slowly(seconds: u64) -> (Child, Site) {
    let site = serve("text/html", "<div>".repeat(1_000_000)).await;
    let settings = [("security.allow_private_urls", json!(true)), ("web.timeout", json!(seconds))];
    let settings = sealed(&settings).into_iter().map(|(name, value)| (name.to_owned(), value));
    let arguments = json!({"urls": [site.url]}).to_string();
    let errand = errand(&settings.collect());
    let errand = errand.as_std();
    // errand gets a descriptor that is not closed at an exec.
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec "$@" 7</dev/zero"#, "sh"]).arg(errand.get_program());
    shell.envs(errand.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.args(["call", "web_extract", &arguments]).stdout(Stdio::piped()).kill_on_drop(true);
    let child = shell.spawn();
    (child.expect("errand starts"), site)
}

async fn bounded() {
    let (mut errand, _site) = parse_slowly(600).await;
    let pid = errand.id().expect("it runs");
    let read =
        |pid: &str, file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let is_child = |other: &String| read(other, "status").contains(&format!("PPid:\t{pid}\n"));
    let pids = || {
        fs::read_dir("/proc").expect("a list").flatten().flat_map(|it| it.file_name().into_string())
    };
    let child = || pids().find(is_child).unwrap_or_default();
    eventually("the parser works", async || read(&child(), "status").contains("Threads:\t2")).await;
    let parser = child();
    assert!(read(&parser, "cmdline").ends_with("--errand-parser\0"), "it is a mere fork");
    let number = |file, label| -> u64 {
        let text = read(&parser, file);
        let rest = text.lines().find_map(|line| line.strip_prefix(label)).expect(label);
        rest.split_whitespace().next().and_then(|word| word.parse().ok()).expect("a number")
    };
    assert!(
        number("limits", "Max address space") <= number("status", "VmSize:") * 1024 + (1 << 30)
    );
    assert_eq!(number("limits", "Max cpu time"), 602);
    let holds = |pid: &str| fs::read_link(format!("/proc/{pid}/fd/7")).is_ok();
    assert!(holds(&pid.to_string()) && !holds(&parser));
    errand.kill().await.expect("our own child");
    eventually("the parser ends", async || read(&parser, "cmdline").is_empty()).await;
}

async fn given_up() {
    let (errand, _site) = parse_slowly(10).await;
    let output = errand.wait_with_output().await.expect("errand ends");
    let result: Value = serde_json::from_slice(&output.stdout).expect("JSON");
    assert_has(&result["results"][0]["error"], "it took too long");
}

async fn in_a_shared_library() {
    let site = serve("text/html", "<h1>Tides</h1>").await;
    let mut python = Command::new("python3");
    python.args(["-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1]).extract()"]).arg(plugin());
    let output = python.env("URL", &site.url).env("no_proxy", "*").output().await.expect("it runs");
    let errors = String::from_utf8_lossy(&output.stderr);
    let result: Value = serde_json::from_slice(&output.stdout).expect(&errors);
    assert_eq!(result["results"][0]["content"], "# Tides", "{result}");
}
