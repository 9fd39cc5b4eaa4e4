//! Generates the tool reference from the tools' definitions, and fails on drift.

use super::doc;
use crate::tool::schema::Parameter;
use crate::tool::stubs::{annotation, literal, outline};
use crate::{Config, Session, Tool, ToolSpec};

const HEAD: &str = "\
<!-- Generated: UPDATE_EXPECT=1 cargo test --lib reference -->

# Tool reference

Each tool's arguments, and the description that a model reads, with the default settings and with
[checkpoints](../checkpoints.md) on. `errand tools --format mcp` prints the same as JSON schemas, with your
settings. Only a session with [several targets](../targets.md) has `copy_files`, here with one named
`other`. Its other tools then take `on` too.

A result is one JSON object. A failure has `error`, which says what to do next, and `error_kind`, a
stable word. Strings are read as numbers, booleans and lists where the schema wants those. An unknown
argument is named in a `notice`.
";

const WIDTH: usize = 100;
/// The indent of the rest of a line that is itself indented.
const HANGING: usize = 6;

fn wrapped(line: &str) -> String {
    let (mut text, mut column) = (String::new(), 0);
    for word in line.split_inclusive(' ') {
        if column > 0 && column + word.trim_end().chars().count() > WIDTH {
            text.truncate(text.trim_end().len());
            column = if line.starts_with(' ') { HANGING } else { 0 };
            text += &format!("\n{:column$}", "");
        }
        text += word;
        column += word.chars().count();
    }
    text + "\n"
}

fn row(parameter: &Parameter) -> String {
    let Parameter { name, schema, required, direct_only, .. } = parameter;
    let kind = match schema["enum"].as_array() {
        Some(words) => words.iter().map(literal).collect::<Vec<_>>().join("`, `"),
        None => annotation(schema),
    };
    let default = match &schema["default"] {
        _ if *required => "required".into(),
        default => format!("`{}`", literal(default)),
    };
    let help =
        schema["description"].as_str().unwrap_or_else(|| panic!("{name} has no doc comment"));
    let remarks = [(*direct_only, " Not in scripts."), (parameter.hidden, " Not advertised.")];
    let limit: String = remarks.iter().filter(|(applies, _)| *applies).map(|(_, it)| *it).collect();
    format!("| `{name}` | `{kind}` | {default} | {}{limit} |\n", help.replace('|', "\\|"))
}

fn section(tool: &Tool, spec: &ToolSpec) -> String {
    let description: String = spec.description.lines().map(wrapped).collect();
    let mut text = format!("\n## {}\n\n````text\n{description}````\n\n", spec.name);
    if tool.in_scripts {
        text += &format!("In a script: `{}`\n\n", outline(tool));
    }
    text += "| Argument | Type | Default | Meaning |\n|---|---|---|---|\n";
    text + &tool.parameters.iter().map(row).collect::<String>()
}

#[test]
fn the_docs_hold_every_tool() {
    // With a provider, web_search is offered too.
    let config = Config::default()
        .set_variable("SEARXNG_URL", "http://127.0.0.1")
        .set("checkpoints.enabled", true);
    let session = Session::new(config).unwrap();
    let (mut tools, mut specs) = (Vec::from_iter(&session.shared.tools), session.tools());
    let with_targets =
        Session::new(Config::default().set("targets.other.backend", "local")).unwrap();
    tools.extend(with_targets.shared.tools.iter().filter(|it| it.spec.name == "copy_files"));
    specs.extend(with_targets.tools().into_iter().filter(|it| it.name == "copy_files"));
    assert_eq!(tools.len(), specs.len());
    let mut page =
        format!("{HEAD}\n| Tool | Toolset | Read-only | In scripts |\n|---|---|---|---|\n");
    let word = |yes| if yes { "yes" } else { "no" };
    for Tool { spec, toolset, in_scripts, .. } in &tools {
        let (name, read_only, in_scripts) = (&spec.name, word(spec.read_only), word(*in_scripts));
        page += &format!("| [`{name}`](#{name}) | `{toolset}` | {read_only} | {in_scripts} |\n");
    }
    page.extend(tools.iter().zip(&specs).map(|(tool, spec)| section(tool, spec)));
    doc("tools/reference.md").assert_eq(&page);
}
