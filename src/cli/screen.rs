//! Formats text for a terminal, and escapes text that an agent controls.

use std::io::IsTerminal;

/// A colour or a style. Each value is its code in an ANSI escape sequence.
#[derive(Clone, Copy)]
pub enum Colour {
    Plain = 0,
    Bold = 1,
    Faint = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

#[derive(Clone, Copy, serde::Deserialize, serde::Serialize)]
pub struct Screen {
    pub is_terminal: bool,
    has_colour: bool,
}

impl Screen {
    pub fn of_stdout() -> Self {
        let is_terminal = std::io::stdout().is_terminal();
        Self {
            is_terminal,
            has_colour: is_terminal && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty()),
        }
    }

    pub fn paint(self, colour: Colour, text: &str) -> String {
        if self.has_colour { format!("\x1b[{}m{text}\x1b[0m", colour as u8) } else { text.into() }
    }

    /// Escapes the characters that could move the cursor or reorder the line, and so hide part of
    /// it.
    pub fn line(text: &str) -> String {
        let is_odd = |c: char| {
            c.is_control() && c != '\t'
                || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        };
        text.chars()
            .map(|c| if is_odd(c) { c.escape_default().to_string() } else { c.into() })
            .collect()
    }
}

/// Rows with their columns lined up.
pub fn table<const N: usize>(rows: &[[impl AsRef<str>; N]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].as_ref().chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[_; N]| {
        let cells = row.iter().map(AsRef::<str>::as_ref).zip(widths);
        Vec::from_iter(cells.map(|(cell, width)| format!("{cell:width$}")))
            .join("  ")
            .trim_end()
            .to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}
