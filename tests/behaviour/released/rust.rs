//! The public items of every published crate, from the JSON that `scripts/rustdoc-json` writes.

use std::path::{Path, PathBuf};

use errand_fixtures::{Suite, assert_released};
use regex::Regex;
use serde_json::Value;

const UNPROMISED: &[&str] = &[
    // The compiler's own, which no program can name.
    "Freeze|UnsafeUnpin|Structural|TrivialClone|assert_fields_are_eq",
    // These say nothing, or repeat the line of a trait's `impl`.
    r"^impl !|^impl \S+$|::(fmt|clone|eq)\(&self",
    // Each of these stands again under its own path in `errand-contract`.
    r"^pub (use|mod) errand_core::<<",
];

pub fn add(suite: &mut Suite) {
    let dir = std::env::var_os("ERRAND_TEST_RUSTDOC").map(PathBuf::from);
    let missing = dir.is_none().then(|| "public Rust items: run scripts/test --all".to_owned());
    suite.test_if(missing, "released::rust_items_stay", async move || {
        let files = std::fs::read_dir(dir.expect("a directory")).expect("rustdoc's output");
        let files = files.map(|file| file.expect("a file").path());
        let unpromised = Regex::new(&UNPROMISED.join("|")).expect("a pattern");
        let lines = files.flat_map(|file| {
            let sets = closed_sets(&file).into_iter().filter(|line| !unpromised.is_match(line));
            signatures(&file, &unpromised).into_iter().chain(sets)
        });
        assert_released("rust", lines);
    });
}

fn signatures(file: &Path, unpromised: &Regex) -> Vec<String> {
    let api = public_api::Builder::from_rustdoc_json(file).omit_blanket_impls(true);
    let api = api.include_function_parameter_names(false).build().expect("rustdoc's JSON");
    // A type is named by the module that defines it, which may be private and is free to move.
    let private = Regex::new(r"\b(\w+)::(?:[a-z_0-9]+::)+([A-Z])").expect("a pattern");
    // Programs reach the contract through `errand-core`, which re-exports all of it.
    let lines = api.items().map(|item| item.to_string().replace("errand_contract", "errand_core"));
    let lines = lines.filter(|line| !unpromised.is_match(line));
    // An item's own path comes first, and is the public one.
    let own = Regex::new(r"^(?:#\[\S+\] )?pub (?:\w+ )*[\w:]+").expect("a pattern");
    let shorten = |line: String| {
        let (own, rest) = line.split_at(own.find(&line).map_or(0, |found| found.end()));
        // No program can tell how many private fields a struct has.
        let rest = if rest == "(_, _)" { "(_)" } else { rest };
        format!("{own}{}", private.replace_all(rest, "$1::$2"))
    };
    lines.map(shorten).collect()
}

/// The lists that break a program by growing: the methods that a trait requires, and the members
/// of a type that can be matched or built whole.
fn closed_sets(file: &Path) -> Vec<String> {
    let doc: Value = serde_json::from_slice(&std::fs::read(file).expect("a file")).expect("JSON");
    let items = doc["index"].as_object().expect("an index");
    let mut lines = Vec::new();
    for item in items.values().filter(|item| item["crate_id"] == 0) {
        let inner = &item["inner"];
        let kinds = [&inner["struct"]["kind"]["plain"], &inner["variant"]["kind"]["struct"]];
        let fields = kinds.into_iter().find(|kind| kind.is_object()).unwrap_or(&Value::Null);
        let is_open = item["attrs"].to_string().contains("non_exhaustive")
            || fields["has_stripped_fields"] == true;
        let lists = [&inner["trait"]["items"], &inner["enum"]["variants"], &fields["fields"]];
        if let Some(ids) = lists.into_iter().find_map(Value::as_array).filter(|_| !is_open) {
            let members = ids.iter().map(|id| &items[&id.to_string()]);
            let needed = members.filter(|member| member["inner"]["function"]["has_body"] != true);
            let mut names: Vec<_> = needed.filter_map(|member| member["name"].as_str()).collect();
            names.sort_unstable();
            lines.push(format!("{} needs exactly: {}", item["name"], names.join(", ")));
        }
    }
    lines
}
