//! Checks that a notebook has the members that Jupyter needs to open it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

type Members<'a> = BTreeMap<String, &'a RawValue>;

/// The error is a clause that says what is wrong.
pub(super) fn check(file: &str) -> Result<(), String> {
    let notebook: Members = parse(file.trim_start_matches(super::BOM))?;
    need(&notebook, "cells metadata nbformat nbformat_minor")?;
    let cells: Vec<&RawValue> = parse(notebook["cells"].get())?;
    let numbered =
        |(number, cell)| check_cell(cell).map_err(|why| format!("in cell {number}, {why}"));
    (1..).zip(cells).try_for_each(numbered)
}

fn check_cell(cell: &RawValue) -> Result<(), String> {
    let cell: Members = parse(cell.get())?;
    need(&cell, "cell_type metadata source")?;
    let source = cell["source"].get();
    let lines = parse::<Vec<&RawValue>>(source).unwrap_or_else(|_| vec![cell["source"]]);
    if !lines.iter().all(|line| line.get().starts_with('"')) {
        return Err("the source is not text".into());
    }
    match &*parse::<String>(cell["cell_type"].get())? {
        "code" => need(&cell, "execution_count outputs")?,
        "markdown" | "raw" if cell.contains_key("outputs") => {
            return Err("only code can have `outputs`".into());
        }
        "markdown" | "raw" => return Ok(()),
        _ => return Err("`cell_type` is not code, markdown or raw".into()),
    }
    parse::<Vec<&RawValue>>(cell["outputs"].get())?.into_iter().try_for_each(check_output)
}

fn check_output(output: &RawValue) -> Result<(), String> {
    let output: Members = parse(output.get())?;
    need(&output, "output_type")?;
    match &*parse::<String>(output["output_type"].get())? {
        "stream" => need(&output, "name text"),
        "display_data" => need(&output, "data metadata"),
        "execute_result" => need(&output, "data metadata execution_count"),
        "error" => need(&output, "ename evalue traceback"),
        _ => Err("an `output_type` is unknown".into()),
    }
}

fn need(members: &Members, names: &str) -> Result<(), String> {
    let missing = names.split(' ').find(|name| !members.contains_key(*name));
    missing.map_or(Ok(()), |name| Err(format!("`{name}` is missing")))
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|why| format!("{:.200}", why.to_string()))
}
