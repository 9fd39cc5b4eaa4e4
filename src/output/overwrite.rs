//! The last rows of a terminal's output, which a program may still overwrite.
//!
//! Unlike a terminal emulator, this wraps no line and forgets none: it is for the log.

use std::collections::VecDeque;

use super::{TERMINAL, Token};

/// When a row is longer than this many characters, its start is treated as final.
const MAX_ROW: usize = 4096;

#[derive(Default)]
pub(crate) struct Rows {
    above: VecDeque<Vec<char>>,
    current: Vec<char>,
    /// The rows under the cursor, the nearest last.
    below: Vec<Vec<char>>,
    column: usize,
}

impl Rows {
    pub(super) fn feed(&mut self, token: Token<'_>, settled: &mut String) {
        match token {
            Token::Text(text) => text.chars().for_each(|next| self.put(next, settled)),
            Token::Escape(sequence) => self.apply_escape(sequence, settled),
        }
    }

    pub(super) fn text(&self) -> String {
        let rows = self.above.iter().chain([&self.current]).chain(self.below.iter().rev());
        rows.map(String::from_iter).collect::<Vec<_>>().join("\n")
    }

    fn put(&mut self, next: char, settled: &mut String) {
        match next {
            '\r' => self.column = 0,
            '\n' => {
                self.down(settled);
                self.column = 0;
            }
            '\x08' => self.column = self.column.saturating_sub(1),
            _ if next.is_control() && next != '\t' => {}
            _ => {
                if self.column >= MAX_ROW {
                    self.settle_above(0, settled);
                    settled.extend(self.current.drain(..));
                    self.column = 0;
                }
                if self.current.len() <= self.column {
                    self.current.resize(self.column + 1, ' ');
                }
                self.current[self.column] = next;
                self.column += 1;
            }
        }
    }

    fn apply_escape(&mut self, sequence: &str, settled: &mut String) {
        let Some(body) = sequence.strip_prefix("\x1b[") else { return };
        let Some((arguments, action)) = body.split_at_checked(body.len().saturating_sub(1)) else {
            return;
        };
        let mode: usize = arguments.parse().unwrap_or(0);
        let columns = mode.clamp(1, TERMINAL.cols.into());
        let rows = mode.clamp(1, TERMINAL.rows.into());
        match action {
            "A" | "F" => (0..rows).for_each(|_| self.up()),
            "B" | "E" => (0..rows).for_each(|_| self.down(settled)),
            "C" => self.column = (self.column + columns).min(MAX_ROW),
            "D" => self.column = self.column.saturating_sub(columns),
            "G" => self.column = columns - 1,
            "K" | "J" if mode == 0 => self.current.truncate(self.column),
            "K" if mode == 1 => {
                self.current.iter_mut().take(self.column + 1).for_each(|cell| *cell = ' ')
            }
            "K" => self.current.clear(),
            "P" if self.column < self.current.len() => {
                self.current.drain(self.column..self.current.len().min(self.column + columns));
            }
            // After a cursor jump, start a new line. `screen` shows the real layout.
            "H" | "f" | "d" => {
                (0..self.below.len()).for_each(|_| self.down(settled));
                if !self.current.is_empty() {
                    self.put('\n', settled);
                }
            }
            _ => {}
        }
        match action {
            "E" | "F" => self.column = 0,
            "J" if mode == 0 => self.below.clear(),
            _ => {}
        }
    }

    fn up(&mut self) {
        if let Some(row) = self.above.pop_back() {
            self.below.push(std::mem::replace(&mut self.current, row));
        }
    }

    fn down(&mut self, settled: &mut String) {
        let row = self.below.pop().unwrap_or_default();
        self.above.push_back(std::mem::replace(&mut self.current, row));
        self.settle_above(TERMINAL.rows.into(), settled);
    }

    fn settle_above(&mut self, keep: usize, settled: &mut String) {
        for row in self.above.drain(..self.above.len().saturating_sub(keep)) {
            settled.extend(row);
            settled.push('\n');
        }
    }
}
