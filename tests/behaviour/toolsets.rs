//! Which tools are offered, and which commands are forbidden.

use std::os::unix::fs::{PermissionsExt, symlink};

use errand::{Config, Session, SessionBuilder, Tool, ToolError};
use errand_fixtures::{Suite, Target, scratch_dir};
use serde_json::{Value, json};

use crate::config::saved;
use crate::harness::{Place, capable, errand, text};

pub fn add(suite: &mut Suite) {
    suite.test("toolsets::each_name_gives_its_tools", each_name_gives_its_tools);
    suite.test("toolsets::the_most_specific_list_applies", the_most_specific_list_applies);
    suite.test("toolsets::safe_only_reads", safe_only_reads);
    suite.test("toolsets::saving_changes_only_the_list", saving_changes_only_the_list);
    suite.test("toolsets::saving_keeps_the_file_itself", saving_keeps_the_file_itself);
    suite.test("toolsets::the_cli_lists_and_saves", the_cli_lists_and_saves);
    suite.on(capable(), "toolsets::a_switch_reaches_scripts", a_switch_reaches_scripts);
    suite.on(capable(), "toolsets::denied_commands_do_not_run", denied_commands_do_not_run);
}

const FILE: &str = "patch read_file search_files write_file";
const NINE: &str =
    "execute_code patch process read_file search_files terminal web_extract web_search write_file";

fn config(yaml: &str) -> Config {
    let config = Config::load(saved(yaml)).expect("it loads");
    config.set_variable("SEARXNG_URL", "http://127.0.0.1:9")
}

#[track_caller]
fn offered(builder: SessionBuilder) -> String {
    let session = builder.build().expect("a session");
    assert_eq!(session.warnings(), [""; 0]);
    let mut names: Vec<_> = session.tools().into_iter().map(|tool| tool.name).collect();
    names.sort();
    names.join(" ")
}

async fn each_name_gives_its_tools() {
    let custom =
        "custom_toolsets:\n  a: [b, read_file]\n  b: {tools: [terminal], includes: [a, search]}\n";
    let debugging = NINE.replace("execute_code ", "");
    for (names, tools) in [
        ("web", "web_extract web_search"),
        ("safe, hermes-webhook", "web_extract web_search"),
        ("browser", "web_search"),
        ("Terminal", "process terminal"),
        ("file", FILE),
        ("code_execution, search", "execute_code web_search"),
        ("debugging", &debugging),
        ("coding", NINE),
        ("hermes-telegram", NINE),
        ("'*'", NINE),
        ("memory, vision", ""),
        ("", ""),
        ("a", "read_file terminal web_search"),
    ] {
        let config = config(&format!("{custom}toolsets: [{names}]"));
        assert_eq!(offered(Session::builder(config)), tools, "{names}");
    }
}

async fn the_most_specific_list_applies() {
    let yaml = "toolsets: [search]\nplatform_toolsets:\n  cli: [file]\n  chat: [terminal]\n\
                agent:\n  disabled_toolsets: [process]\n";
    let builder = |config| Session::builder(config);
    assert_eq!(offered(builder(config(yaml))), FILE);
    assert_eq!(offered(builder(config(yaml)).platform("chat")), "terminal");
    assert_eq!(offered(builder(config(yaml)).platform("other")), "web_search");
    assert_eq!(
        offered(builder(config(yaml).set("toolsets", "search,terminal"))),
        "terminal web_search"
    );
    assert_eq!(offered(builder(config(yaml).set("toolsets", ""))), "");
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Nothing {}

async fn safe_only_reads() {
    let tool = |name| Tool::new(name, "", |_: Nothing, _| async { Ok::<_, ToolError>(1) });
    let builder = || {
        let builder = Session::builder(config("toolsets: safe")).tool(tool("deploy"));
        builder.tool(tool("pay").toolset("safe")).tool(tool("look").toolset("safe").read_only())
    };
    assert_eq!(offered(builder()), "look web_extract web_search");
    let session = builder().build().expect("a session");
    assert!(session.tools().iter().all(|tool| tool.read_only));
    for tool in ["terminal", "process", "execute_code", "write_file", "patch", "deploy", "pay"] {
        let result = session.call(tool, json!({})).await;
        assert_eq!(result["error_kind"], "tool_disabled", "{result}");
    }
    session.enable_toolset("custom").expect("a known set");
    assert_eq!(session.call("deploy", json!({})).await["result"], 1);
    let unknown = session.enable_toolset("fiel").expect_err("an unknown set");
    assert!(unknown.to_string().contains("did you mean `file`"), "{unknown}");
}

async fn a_switch_reaches_scripts(target: Target) {
    let place = Place::with(target, &[("toolsets", json!(["code_execution"]))]).await;
    let probe =
        "import hermes_tools as t\nprint(hasattr(t, 'write_file'), hasattr(t, 'read_file'))";
    let described = || {
        let tools = place.tools();
        let code = tools.iter().find(|tool| tool.name == "execute_code").expect("it is offered");
        code.description.contains("write_file")
    };
    assert_eq!((place.py(probe).await.as_str(), described()), ("False False\n", false));
    place.enable_toolset("file").expect("a known set");
    assert_eq!((place.py(probe).await.as_str(), described()), ("True True\n", true));

    let script = "import os, time\nfrom hermes_tools import write_file\nopen('ready', 'w').close()\n\
                  while not os.path.exists('go'): time.sleep(0.02)\n\
                  print(write_file('late', '')['error_kind'])";
    let switch = async {
        errand_fixtures::eventually("the script runs", || place.holds("test -e ready")).await;
        place.disable_toolset("write_file").expect("a known tool");
        place.raw("touch go", b"").await;
    };
    assert_eq!(tokio::join!(place.py(script), switch).0, "tool_disabled\n");
    assert!(!place.holds("test -e late").await);
    assert_eq!((place.py(probe).await.as_str(), described()), ("False True\n", false));
}

async fn denied_commands_do_not_run(target: Target) {
    let patterns = json!(["touch no*", "*{a,b}*", "*[open"]);
    let place = Place::with(target, &[("approvals.deny", patterns)]).await;
    for command in [
        "touch no",
        " TOUCH  no/x",
        "true && touch no",
        "true\ntouch no",
        "touch no{a,b}",
        "echo [open",
    ] {
        let result = place.call("terminal", json!({"command": command})).await;
        assert_eq!(
            (&result["error_kind"], &result["status"]),
            (&json!("denied"), &json!("blocked"))
        );
        assert!(text(&result["error"]).contains("approvals.deny"), "{result}");
    }
    let script = "from hermes_tools import terminal\nprint(terminal('touch no')['error_kind'])";
    assert_eq!(place.py(script).await, "denied\n");
    assert_eq!(place.sh("touch a; ls").await, "a");
}

async fn saving_changes_only_the_list() {
    let off = |list: &str| format!("agent:\n  disabled_toolsets:{list}\n");
    let cases: &[(&str, bool, &str)] = &[
        ("", false, &off(" [web]")),
        (
            "# mine\r\nmodel: x",
            false,
            "# mine\r\nmodel: x\r\nagent:\r\n  disabled_toolsets: [web]\r\n",
        ),
        ("agent: # é\nmodel: x\n", false, "agent: # é\n  disabled_toolsets: [web]\nmodel: x\n"),
        ("agent:\n    turns: 1\n", false, "agent:\n    disabled_toolsets: [web]\n    turns: 1\n"),
        (
            "{\"agent\": {\"a\": 1}}",
            false,
            "{\"agent\": {\"disabled_toolsets\": [\"web\"], \"a\": 1}}",
        ),
        (&off(" [] # none"), false, &off(" [web] # none")),
        (&off(" # none"), false, &off(" [web] # none")),
        (&off(" null"), false, &off(" [web]")),
        (&off(" file"), false, &off(" [file, web]")),
        (&off(" ['file' ] # x"), false, &off(" ['file', web ] # x")),
        (&off("\n  - file # x\n  # y"), false, &off("\n  - file # x\n  - web\n  # y")),
        (&off(" [Web]"), false, &off(" [Web]")),
        (&off(" [web, \"file\", web]"), true, &off(" [\"file\"]")),
        (&off(" [search, file]"), true, &off(" [file]")),
        (&off("\n  - web\n  - file # x"), true, &off("\n  - file # x")),
        (&off(" # x\n    - web"), true, &off(" [] # x")),
        ("toolsets: [hermes-cli]\n", true, "toolsets: [hermes-cli]\n"),
        ("toolsets:\n- file\nmodel: x\n", true, "toolsets:\n- file\n- web\nmodel: x\n"),
        (
            "toolsets: [all]\nplatform_toolsets: {cli: [file]}",
            true,
            "toolsets: [all]\nplatform_toolsets: {cli: [file, web]}",
        ),
    ];
    for (before, on, after) in cases {
        let path =
            config(before).save_toolset("web", *on).unwrap_or_else(|why| panic!("{before}: {why}"));
        assert_eq!(std::fs::read_to_string(path).expect("the file"), *after);
    }
    let shared = "mine: &mine [file]\nagent: {disabled_toolsets: *mine, b: 1}\nyours: *mine\ntoolsets: &t [file]\nx: *t";
    for (before, cause) in
        [(&*off(" [debugging]"), "enable `debugging` first"), (shared, "by hand")]
    {
        let config = config(before);
        let error = config.save_toolset("web", true).expect_err("a refusal");
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(
            std::fs::read_to_string(config.path().expect("a path")).expect("the file"),
            before
        );
    }
}

async fn saving_keeps_the_file_itself() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let added = "agent:\n  disabled_toolsets: [web]\n";
    for (before, added) in
        [(utf16("\u{feff}# é\n"), utf16(added)), (b"# \xe9\x80\n".into(), added.into())]
    {
        let real = saved(&before);
        std::fs::set_permissions(&real, PermissionsExt::from_mode(0o640)).expect("a mode");
        let link = real.with_file_name("link.yaml");
        symlink(&real, &link).expect("a link");
        Config::load(&link).and_then(|config| config.save_toolset("web", false)).expect("it saves");
        assert_eq!(std::fs::read(&real).expect("the file"), [before, added].concat());
        assert_eq!(real.metadata().expect("the file").permissions().mode() & 0o777, 0o640);
        assert!(link.is_symlink());
    }
}

async fn the_cli_lists_and_saves() {
    let home = scratch_dir("toolsets-home");
    let run = async |arguments: &[&str]| {
        let mut command = errand(&Vec::new());
        for variable in ["ERRAND_CONFIG", "XDG_CONFIG_HOME", "HERMES_HOME"] {
            command.env_remove(variable);
        }
        let output = command.env("HOME", &home).args(arguments).output().await.expect("it runs");
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).expect("text")
    };
    let row = |listing: &str, name: &str| {
        let line =
            listing.lines().find(|line| line.starts_with(&format!("{name} "))).expect("a row");
        line.split_whitespace().skip(1).collect::<Vec<_>>().join(" ")
    };
    run(&["tools", "disable", "file"]).await;
    assert!(home.join(".config/errand/config.yaml").is_file());
    let listing = run(&["tools"]).await;
    assert_eq!(row(&listing, "file"), "off read_file, write_file, patch, search_files");
    assert!(row(&listing, "coding").starts_with("partly "), "{listing}");
    assert_eq!(row(&listing, "patch"), "off `file` is in agent.disabled_toolsets");
    run(&["tools", "enable", "file"]).await;
    assert_eq!(row(&run(&["tools"]).await, "patch"), "on");

    let printed = run(&[
        "--toolsets",
        "file,terminal,code_execution,web_extract",
        "tools",
        "--format",
        "mcp",
    ])
    .await;
    let tools: Vec<Value> = serde_json::from_str(&printed).expect("JSON");
    let marked = tools.iter().filter(|tool| tool["annotations"]["readOnlyHint"] == true);
    let marked: Vec<_> = marked.map(|tool| text(&tool["name"])).collect();
    assert_eq!((tools.len(), marked), (8, vec!["read_file", "search_files"]));

    for (format, name, schema) in [
        ("mcp", "/0/name", "/0/inputSchema"),
        ("openai", "/0/function/name", "/0/function/parameters"),
        ("anthropic", "/0/name", "/0/input_schema"),
    ] {
        let printed = run(&["--toolsets", "read_file", "tools", "--format", format]).await;
        let tools: Value = serde_json::from_str(&printed).expect("JSON");
        assert_eq!(tools.as_array().map(Vec::len), Some(1), "{printed}");
        assert_eq!(tools.pointer(name), Some(&json!("read_file")));
        assert_eq!(tools.pointer(&format!("{schema}/required")), Some(&json!(["path"])));
    }
}
