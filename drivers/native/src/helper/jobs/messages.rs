//! What errand and the helper tell each other about a lasting job.

use errand_contract::PtySize;
use serde::{Deserialize, Serialize};

/// The most bytes that follow one [`Message::Output`].
pub const MAX_PIECE: usize = 32 << 10;

/// A job to start. It gets the helper's working directory and side channel.
#[derive(Deserialize, Serialize)]
pub struct Order {
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// Its whole environment.
    pub env: Vec<(String, String)>,
    /// The size of its terminal, if it is to have one.
    pub size: Option<PtySize>,
    /// The job's description, for the sessions that find it later.
    pub about: JobInfo,
}

/// What a session knows of a job when it starts it. It is a part of the stored record.
#[derive(Deserialize, Serialize)]
pub struct JobInfo {
    /// The command, as a list of jobs shows it.
    pub command: String,
    /// The directory in which it started.
    pub cwd: String,
    /// Whether it has a terminal.
    pub pty: bool,
    /// Whether its end is to be announced.
    pub notify_on_complete: bool,
}

/// A job that has a record.
#[derive(Deserialize, Serialize)]
pub struct Found {
    /// What the session that started it knew.
    pub about: JobInfo,
    /// Its process id.
    pub pid: u32,
    /// When it started, in seconds since 1970.
    pub started: f64,
    /// The seconds since its start, by the target's clock.
    pub age: f64,
    /// Whether it has ended.
    pub ended: bool,
}

/// How a job ended. It is a part of the stored record.
#[derive(Default, Deserialize, Serialize)]
pub struct End {
    /// Its exit code, or minus the signal that killed it. `None` if its keeper did not see the end.
    pub code: Option<i32>,
    /// Whether it was killed on request.
    pub killed: bool,
    /// How long it ran.
    pub seconds: f64,
    /// How many bytes it printed, or 0 if that is not known. A full disk makes the log shorter.
    #[serde(default)]
    pub printed: u64,
}

/// One line of the answer to `follow`.
#[derive(Deserialize, Serialize)]
pub enum Message {
    /// Where in the log the bytes after this line belong, and how many they are.
    Output(u64, usize),
    /// Everything that is in the log so far has been sent.
    Current,
    /// The job runs, but its keeper has been killed.
    Unkept,
    /// The job has ended.
    End(End),
}

/// The result of writing to a job's input.
#[derive(Deserialize, Serialize)]
pub enum Input {
    /// All the bytes were written.
    Written,
    /// The job took only this many, and then stopped reading.
    Full(usize),
    /// The input is closed. The number is how many bytes were written before that, if any.
    Closed(Option<usize>),
}
