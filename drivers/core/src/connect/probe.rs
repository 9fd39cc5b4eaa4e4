//! The first program on a target. One shell reports the facts and then runs the guest, so that a
//! connection costs one round trip.

use std::io;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use crate::contract::cleaner::DRAFTS;
use crate::internal::Mode;
use crate::resident::sources;
use crate::{Facts, OpenRequest, quote, random_hex};

const SCRIPT: &str = include_str!("probe.sh");

/// Reads stdin up to a line with a single dot, and runs it. It uses `read`, the only command that
/// never reads ahead in a pipe, and takes its newline from `$IFS`.
const READER: &str = r#"errand_s=; while read -r errand_l && [ "${errand_l#.}" ]; do errand_s="$errand_s$errand_l$IFS"; done; eval "$errand_s""#;

/// The most bytes of a report, with the noise before it.
const MAX_REPORT: u64 = 4 << 20;

/// What the probe's shell adds to the environment that it was given.
const BOOKKEEPING: &[&[u8]] = &[b"_", b"SHLVL", b"PWD", b"OLDPWD"];

/// One run of the probe.
pub(crate) struct Probe {
    marker: String,
    /// What to write to its stdin.
    pub input: String,
}

/// What the probe said.
pub(crate) struct Report {
    /// `scratch_dir` is the empty string if no directory could be made.
    pub facts: Facts,
    /// The environment as raw bytes, since not every value is UTF-8.
    pub environment: Vec<u8>,
    /// The shell's pid.
    pub pid: u32,
}

impl Probe {
    pub fn new(request: &OpenRequest) -> Self {
        let marker = format!("errand{}", random_hex(16));
        let dir = quote(&format!("errand-{}-{}", request.owner, random_hex(8)));
        let boot: Vec<_> = sources::BOOT.lines().filter(|line| !line.is_empty()).collect();
        let boot = quote(&if request.resident { boot.join("; ") } else { String::new() });
        let lease = request.lease.as_secs_f64();
        let start = if request.mode == Mode::Image { "here" } else { "home" };
        let mut input = format!("set -- {marker} {dir} {boot} {lease} {start}\n");
        let lines = DRAFTS.lines().chain(SCRIPT.lines()).map(str::trim_start);
        for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            input.extend([line, "\n"]);
        }
        input += ".\n";
        if request.resident {
            input += &sources::bundle();
        }
        Self { marker, input }
    }

    pub fn argv() -> [String; 3] {
        ["sh", "-c", READER].map(String::from)
    }

    /// Reads the report. What came before it is left in `noise`.
    pub async fn read(
        &self,
        output: impl AsyncBufRead + Unpin,
        noise: &mut Vec<u8>,
    ) -> io::Result<Report> {
        let mut output = output.take(MAX_REPORT);
        let start = [self.marker.as_bytes(), b"\0"].concat();
        while !noise.ends_with(&start) {
            if output.read_until(0, noise).await? == 0 {
                return Err(cut_short(output.limit()));
            }
        }
        noise.truncate(noise.len() - start.len());

        let mut fields = Vec::new();
        loop {
            match field(&mut output).await? {
                field if field == self.marker.as_bytes() => break,
                field if fields.len() < 7 || !field.is_empty() => fields.push(field),
                _ => {}
            }
        }
        let [scratch_dir, os, home, cwd, python, bash, pid, variables @ ..] = &fields[..] else {
            return Err(io::Error::other("its report is incomplete"));
        };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let program = |bytes| Some(text(bytes).trim_end().to_owned()).filter(|p| !p.is_empty());
        let mut facts = Facts {
            scratch_dir: text(scratch_dir),
            os: text(os),
            home: text(home),
            cwd: text(cwd),
            python: program(python),
            bash: program(bash),
            ..Facts::default()
        };
        let mut environment = Vec::new();
        for variable in variables {
            let Some(at) = memchr::memchr(b'=', variable) else { continue };
            if at > 0 && !BOOKKEEPING.contains(&&variable[..at]) {
                facts.env.insert(text(&variable[..at]), text(&variable[at + 1..]));
                environment.extend(variable.iter().chain(b"\0"));
            }
        }
        Ok(Report { facts, environment, pid: text(pid).parse().map_err(io::Error::other)? })
    }

    /// Reads what follows the report: whether the guest now speaks on the stream. If not, the shell
    /// waits for EOF.
    pub async fn read_greeting(output: impl AsyncBufRead + Unpin) -> io::Result<bool> {
        // A launcher of Python may print before the guest does.
        Ok(field(&mut output.take(MAX_REPORT)).await?.ends_with(b"guest"))
    }
}

async fn field(output: &mut tokio::io::Take<impl AsyncBufRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut field = Vec::new();
    output.read_until(0, &mut field).await?;
    if field.pop() == Some(0) { Ok(field) } else { Err(cut_short(output.limit())) }
}

fn cut_short(room: u64) -> io::Error {
    io::Error::other(if room == 0 { "it printed over 4 MiB" } else { "it ended without an answer" })
}
