//! How a command ends, and what it says. Only data goes to stdout.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

pub type Outcome = Result<ExitCode, Failure>;

/// Why a command could not do its work.
#[derive(serde::Deserialize, serde::Serialize)]
pub struct Failure {
    pub message: Option<String>,
    code: u8,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self { message: Some(message.to_string()), code: 1 }
    }

    pub fn with_code(self, code: u8) -> Self {
        Self { code, ..self }
    }

    pub fn report(self) -> ExitCode {
        if let Some(message) = self.message {
            let _ = writeln!(io::stderr(), "errand: {message}");
        }
        self.code.into()
    }
}

impl From<errand::Error> for Failure {
    fn from(error: errand::Error) -> Self {
        let code = if error.kind() == errand::ErrorKind::Config { 2 } else { 1 };
        Self::new(error).with_code(code)
    }
}

impl From<errand::ToolError> for Failure {
    fn from(error: errand::ToolError) -> Self {
        Self::new(error)
    }
}

impl From<io::Error> for Failure {
    /// A closed pipe is a quiet exit, with the code that SIGPIPE would give.
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Self { message: None, code: 141 }
        } else {
            Self::new(error)
        }
    }
}

/// Writes a line of data.
pub fn print(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

/// Converts a result's exit code to a shell's. A signal becomes 128 plus its number.
pub fn exit_code(code: i64) -> ExitCode {
    u8::try_from(if code < 0 { 128i64.saturating_sub(code) } else { code }).unwrap_or(1).into()
}
