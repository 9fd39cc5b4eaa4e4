//! Applies a patch to a notebook: to the text that `read_file` shows, or to the file's JSON. Either
//! way, the file stays a notebook.

use errand_core::{Error, ErrorKind};

use super::cells::{self, HIDDEN_LINE};
use super::{Notebook, json, shape};
use crate::tools::files::edit::{Edited, Refusal};

/// Which form of a notebook an edit is tried on first. If it finds no match there, it is tried on
/// the other form.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::tools::files) enum Form {
    Cells,
    /// Only the cells are tried. In the JSON, replacing every `df` would also change keys and
    /// pictures.
    OnlyCells,
    Json,
}

/// The edited file. If the diff should compare the rendered cells and not the file itself, their
/// text before and after the edit comes with it.
type Outcome = Result<(Edited, Option<[String; 2]>), Refusal>;

pub(in crate::tools::files) fn edit(
    file: &str,
    seen_as: Form,
    change: &dyn Fn(&str) -> Result<Edited, Refusal>,
) -> Outcome {
    // `read_file` shows a broken notebook as plain text, so it can be edited as plain text too.
    let Ok(notebook) = Notebook::parse(file) else { return Ok((change(file)?, None)) };
    let attempt = |form| match form {
        Form::Cells | Form::OnlyCells => edit_cells(&notebook, change),
        Form::Json => edit_json(file, change),
    };
    match attempt(seen_as) {
        Err(Refusal::NoMatch(why)) if seen_as != Form::OnlyCells => {
            let other = attempt(if seen_as == Form::Cells { Form::Json } else { Form::Cells });
            other.map_err(|refusal| {
                if matches!(refusal, Refusal::NoMatch(_)) { Refusal::NoMatch(why) } else { refusal }
            })
        }
        outcome => outcome,
    }
}

fn invalid(why: String) -> Refusal {
    Refusal::Other(Error::new(ErrorKind::Invalid, why))
}

fn edit_json(file: &str, change: &dyn Fn(&str) -> Result<Edited, Refusal>) -> Outcome {
    let edited = change(file)?;
    // Do not refuse the edit if the notebook already had the wrong shape.
    let has_its_shape = || {
        shape::check(&edited.text).or_else(|why| shape::check(file).map_or(Ok(()), |()| Err(why)))
    };
    if let Err(why) = Notebook::parse(&edited.text).and_then(|_| has_its_shape()) {
        return Err(invalid(format!(
            "the edit to the JSON would leave no valid notebook ({why}): read the file with no \
             `raw`, and edit the text of its cells"
        )));
    }
    Ok((edited, None))
}

fn edit_cells(notebook: &Notebook, change: &dyn Fn(&str) -> Result<Edited, Refusal>) -> Outcome {
    // A traceback repeats the source, so outputs are matched only if the edit needs them as
    // context. Placeholder lines keep an error's line numbers the same as `read_file`'s.
    let sources = notebook.text_with(|cell| HIDDEN_LINE.repeat(cell.outputs.lines().count()));
    let before = notebook.text();
    let mut edited = match change(&sources) {
        Err(Refusal::NoMatch(_)) => {
            let edited = change(&before)?;
            Edited {
                text: cells::without_outputs(notebook, &edited.text).map_err(invalid)?,
                ..edited
            }
        }
        edited => edited?,
    };
    edited.text =
        json::with_cells(notebook, &cells::read(notebook, &edited.text).map_err(invalid)?);
    let after = Notebook::parse(&edited.text).map_err(invalid)?.text();
    Ok((edited, Some([before, after])))
}
