//! The first program on a target. One shell reports the facts and then runs the guest, so that a
//! connection costs one round trip.

use std::io;

use errand_guest::wire::VERSION;
use errand_native::UNDO_DRAFTS;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use super::no_guest::NoGuest;
use crate::images::Mode;
use crate::{Delivery, Facts, Guest, OpenRequest, quote, random_hex};

const SCRIPT: &str = include_str!("probe.sh");

/// The most bytes of a report, including any other output before it.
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
}

/// A message from the probe after its report.
pub(super) enum ProbeMessage {
    /// The probe asks the host to send this build of the guest.
    Send(&'static Guest),
    /// The guest now serves the stream. Other processes can start its program by this path.
    Guest(String),
    /// No guest runs, for this reason. The shell waits for EOF.
    Shell(NoGuest),
}

impl Probe {
    pub fn new(request: &OpenRequest, delivery: &Delivery) -> Self {
        let marker = format!("errand{}", random_hex(16));
        let dir = quote(&format!("errand-{}-{}", request.owner, random_hex(8)));
        let start = if request.mode == Mode::Image { "here" } else { "home" };
        let lease =
            u32::try_from(request.lease.as_secs()).map_or(1 << 50, |_| request.lease.as_millis());
        let (delivery, given) = match (&request.guest_path, delivery) {
            _ if !request.resident => ("none", ""),
            (Some(path), _) => ("named", &**path),
            (None, Delivery::Placed(path)) => ("placed", &**path),
            (None, Delivery::Cached) => ("cached", ""),
            (None, _) => ("sent", ""),
        };
        let given = quote(given);
        let mut input =
            format!("set -- {marker} {dir} {start} {VERSION} {lease} {delivery} {given}");
        for guest in Guest::all() {
            input += &format!(" {} {} {}", guest.machine(), guest.size(), guest.sha256());
        }
        // The braces make the shell read all of the script before it runs any, so that what the host
        // sends after the report is left for the guest.
        input += "\n{\n";
        let lines = UNDO_DRAFTS.lines().chain(SCRIPT.lines()).map(str::trim_start);
        for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            input.extend([line, "\n"]);
        }
        Self { marker, input: input + "}\n" }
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
                field if fields.len() < 6 || !field.is_empty() => fields.push(field),
                _ => {}
            }
        }
        let [scratch_dir, os, home, cwd, python, bash, variables @ ..] = &fields[..] else {
            return Err(io::Error::other("its report is incomplete"));
        };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let program = |bytes| Some(text(bytes).trim_end().to_owned()).filter(|p| !p.is_empty());
        let mut facts = Facts::default();
        (facts.scratch_dir, facts.os) = (text(scratch_dir), text(os));
        (facts.home, facts.cwd) = (text(home), text(cwd));
        (facts.python, facts.bash) = (program(python), program(bash));
        let mut environment = Vec::new();
        for variable in variables {
            let Some(at) = memchr::memchr(b'=', variable) else { continue };
            if at > 0 && !BOOKKEEPING.contains(&&variable[..at]) {
                facts.env.insert(text(&variable[..at]), text(&variable[at + 1..]));
                environment.extend(variable.iter().chain(b"\0"));
            }
        }
        Ok(Report { facts, environment })
    }

    pub(super) async fn read_word(output: impl AsyncBufRead + Unpin) -> io::Result<ProbeMessage> {
        let word = field(&mut output.take(MAX_REPORT)).await?;
        let word = String::from_utf8_lossy(&word);
        match word.split_once(' ').unwrap_or((&word, "")) {
            ("guest", path) => Ok(ProbeMessage::Guest(path.into())),
            ("shell", reason) => Ok(ProbeMessage::Shell(NoGuest::parse(reason))),
            ("send", machine) if let Some(guest) = Guest::for_machine(machine) => {
                Ok(ProbeMessage::Send(guest))
            }
            // The program that was started as the guest printed something other than its greeting.
            _ => Ok(ProbeMessage::Shell(NoGuest::GuestPathFails)),
        }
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
