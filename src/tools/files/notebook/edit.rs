//! Applies a patch to a notebook: to the text that `read_file` shows, or to the file's JSON. Either
//! way, the file stays a notebook.

use errand_core::{Error, ErrorKind};

use super::cells::{self, HIDDEN_LINE};
use super::{Notebook, json, shape};
use crate::tools::files::edit::{Edited, Refusal};

/// The form of a notebook that an edit is tried on first, and then on the other.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::tools::files) enum Form {
    Cells,
    /// The JSON is not tried. Replacing every `df` there would also reach into keys and pictures.
    OnlyCells,
    Json,
}

/// The edited file, and the texts from before and after that its diff is to compare, if those are
/// not the file's own.
type Outcome = Result<(Edited, Option<[String; 2]>), Refusal>;

pub(in crate::tools::files) fn edit(
    file: &str,
    seen_as: Form,
    change: &dyn Fn(&str) -> Result<Edited, Refusal>,
) -> Outcome {
    // One that is broken is read as its own text, and may be mended so.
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
    // What the file lacked before is not this edit's fault.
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
    // A traceback repeats the source, so outputs are matched only if the edit needs them as context.
    // Hidden lines keep the numbers in an error those of `read_file`.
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
