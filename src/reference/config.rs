//! Generates the configuration reference and the JSON schema from the keys, and fails on drift.

use errand_core::{Key, KeyKind, Settings};
use serde_json::{Map, Value, json};

use super::doc;
use crate::config::{check::SHARED_SECTION, hermes};
use crate::session::{all_keys, toolsets};
use crate::targets::drivers::BUILT_IN;

const MARK: &str = "<!-- The rest is generated: UPDATE_EXPECT=1 cargo test --lib reference -->\n";

fn keys() -> Vec<&'static Key> {
    let mut seen = std::collections::HashSet::new();
    all_keys(BUILT_IN).into_iter().filter(|key| seen.insert(key.name)).collect()
}

fn heading(key: &Key) -> String {
    let lists = |keys: &[&Key]| keys.iter().any(|listed| listed.name == key.name);
    let driver = BUILT_IN.iter().find(|driver| lists(driver.keys));
    match (driver, key.name.split_once('.')) {
        (Some(driver), _) if !lists(&all_keys(&[])) => format!("The `{}` backend", driver.name),
        _ if lists(toolsets::KEYS) || key.name == "approvals.deny" => "Toolsets".into(),
        (_, Some((section, _))) => format!("`{section}`"),
        (_, None) => "Other keys".into(),
    }
}

fn row(key: &Key) -> String {
    let kind = match key.kind {
        KeyKind::Choice(words) => format!("`{}`", words.join("`, `")),
        KeyKind::Tree => "map".into(),
        other => format!("{other:?}").to_lowercase(),
    };
    let default = if key.default.is_empty() { String::new() } else { format!("`{}`", key.default) };
    format!("| `{}` | {kind} | {default} | {} |\n", key.name, key.help.replace('|', "\\|"))
}

fn reference() -> String {
    let mut tables: Vec<(String, String)> = Vec::new();
    for key in keys() {
        match tables.iter_mut().find(|(title, _)| *title == heading(key)) {
            Some((_, rows)) => rows.push_str(&row(key)),
            None => tables.push((heading(key), row(key))),
        }
    }
    let mut page = String::from("\n## Reference\n");
    for (title, rows) in tables {
        page += &format!(
            "\n### {title}\n\n| Key | Type | Default | Meaning |\n|---|---|---|---|\n{rows}"
        );
    }
    page += "\n## Keys that have no effect\n\n`errand doctor` names these when they are set.\n\n";
    page += "| Key | Instead |\n|---|---|\n";
    for (name, instead) in hermes::LEFT_OUT {
        page += &format!("| `{name}` | {instead} |\n");
    }
    page + &format!("\nThese are accepted in silence: `{}`.\n", hermes::IGNORED.join("`, `"))
}

fn property(key: &Key) -> Value {
    let scalar = json!({"type": ["string", "number", "boolean"]});
    let variable = json!({"type": "string", "pattern": "\\$\\{"});
    let quoted = json!({"type": "string", "pattern": "^\\s*[0-9.]*\\s*$|\\$\\{"});
    let mut options = match key.kind {
        KeyKind::Integer => vec![json!({"type": "integer", "minimum": 0}), quoted],
        KeyKind::Number => vec![json!({"type": "number", "minimum": 0}), quoted],
        KeyKind::Flag => {
            let words = json!({"enum": ["true", "false", "yes", "no", "on", "off", 0, 1]});
            vec![json!({"type": "boolean"}), words, variable]
        }
        KeyKind::Choice(words) => vec![json!({"enum": words}), variable],
        KeyKind::List => vec![json!({"type": "array", "items": scalar}), json!({"type": "string"})],
        KeyKind::Map => vec![json!({"type": "object", "additionalProperties": scalar}), variable],
        KeyKind::Tree => vec![json!({"type": "object"}), variable],
        _ => vec![json!({"type": ["string", "number"]})],
    };
    options.push(json!({"type": "null"}));
    let mut property = json!({"description": key.help, "anyOf": options});
    if !key.default.is_empty() && key.kind != KeyKind::Path {
        property["default"] = Settings::default().get(key).expect("a default has its key's type");
    }
    property
}

fn schema() -> String {
    let mut root = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "errand configuration",
        "type": ["object", "null"],
        "properties": {},
    });
    let unused =
        hermes::names().map(|name| (name, json!({"description": "Accepted for Hermes Agent."})));
    for (name, property) in keys().into_iter().map(|key| (key.name, property(key))).chain(unused) {
        let Some((section, leaf)) = name.split_once('.') else {
            root["properties"][name] = property;
            continue;
        };
        let open = section == SHARED_SECTION;
        let slot = &mut root["properties"][section];
        if slot.is_null() {
            *slot = json!({"type": ["object", "null"], "additionalProperties": open, "properties": Map::new()});
        }
        slot["properties"][leaf] = property;
    }
    format!("{root:#}\n")
}

#[test]
#[cfg_attr(not(feature = "default"), ignore = "the docs describe every driver")]
fn the_docs_hold_every_key() {
    doc("config.schema.json").assert_eq(&schema());
    let page = doc("configuration.md");
    let saved = page.data();
    page.assert_eq(&format!(
        "{}{MARK}{}",
        saved.split_once(MARK).expect("the mark").0,
        reference()
    ));
}

#[test]
fn a_name_has_one_definition() {
    for key in all_keys(BUILT_IN) {
        let first = keys().into_iter().find(|first| first.name == key.name).unwrap();
        assert_eq!((first.kind, first.default), (key.kind, key.default), "{}", key.name);
        assert!(hermes::names().all(|unused| unused != key.name), "{} is in use", key.name);
    }
}

#[test]
#[cfg_attr(not(feature = "default"), ignore = "a release has every driver")]
fn released_keys_stay() {
    let mut lines: Vec<_> = hermes::names().map(|name| format!("{name} is accepted")).collect();
    for Key { name, kind, default, .. } in keys() {
        lines.extend([format!("{name} is accepted"), format!("{name} defaults to {default:?}")]);
        match kind {
            KeyKind::Choice(words) => {
                lines.extend(words.iter().map(|w| format!("{name} takes {w}")))
            }
            kind => lines.push(format!("{name} takes {kind:?}")),
        }
    }
    lines.extend(BUILT_IN.iter().map(|driver| format!("terminal.backend takes {}", driver.name)));
    errand_fixtures::assert_released("config", lines);
}
