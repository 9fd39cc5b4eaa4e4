//! File operations as runs of `files.sh`.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use rustix::io::Errno;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio_util::io::StreamReader;

use super::Executor;
use super::replies::{MAX_LISTING, condition_word, garbled, parse_names, parse_stat, send};
use crate::{
    Condition, Control, Download, Error, ErrorKind, ExecRequest, Exit, LinePicker, LinesRequest,
    Links, Page, Pager, ReadRequest, Reader, Result, Stat, Stdin, WriteRequest, Writer, Written,
    random_hex, validate_file_path, validate_path,
};

const SCRIPT: &str = include_str!("files.sh");

/// The most bytes of a header, a short answer or a complaint.
const MAX_REPLY: u64 = 64 << 10;

/// How much of an overlong line is downloaded before it is cheaper to restart at the next line.
const LONG_LINE_SLACK: usize = 4 << 20;

/// Larger than any file's size or line count, yet small enough for every utility to parse.
const FAR: u64 = 1 << 53;

/// The C libraries' messages for the errors that map to an `ErrorKind`.
const CAUSES: &[(&str, Errno)] = &[
    ("No such file or directory", Errno::NOENT),
    ("Permission denied", Errno::ACCESS),
    ("Operation not permitted", Errno::PERM),
    ("Read-only file system", Errno::ROFS),
    ("Is a directory", Errno::ISDIR),
    ("Not a directory", Errno::NOTDIR),
    ("File exists", Errno::EXIST),
    ("Directory not empty", Errno::NOTEMPTY),
    ("No space left on device", Errno::NOSPC),
    ("uota exceeded", Errno::DQUOT),
    ("name too long", Errno::NAMETOOLONG),
    ("Too many levels of symbolic links", Errno::LOOP),
    ("Symbolic link loop", Errno::LOOP),
    ("File too large", Errno::FBIG),
];

/// One run of the script.
struct Run {
    /// The path that errors name.
    subject: String,
    stdin: Option<Writer>,
    stdout: BufReader<Reader>,
    stderr: Reader,
    control: Arc<dyn Control>,
}

impl Run {
    async fn start<B: Executor + ?Sized>(
        backend: &B,
        subject: &str,
        args: &[&str],
    ) -> Result<Self> {
        let mut request =
            ExecRequest::new(["/bin/sh", "-c", SCRIPT, "sh"].iter().chain(args).copied());
        request.cwd = Some("/".into());
        request.env =
            vec![("LC_ALL".into(), "C".into()), ("ERRAND_OS".into(), backend.facts().os.clone())];
        if args.first() == Some(&"write") {
            request.stdin = Stdin::Piped;
        }
        let process = backend.exec(request).await?;
        Ok(Self {
            subject: subject.to_owned(),
            stdin: process.stdin,
            stdout: BufReader::with_capacity(64 << 10, process.stdout),
            stderr: process.stderr,
            control: process.control,
        })
    }

    /// The first line of the output. If there is none, the script failed.
    async fn header(&mut self) -> Result<String> {
        let mut line = String::new();
        let _ = (&mut self.stdout).take(MAX_REPLY).read_line(&mut line).await;
        if !line.ends_with('\n') {
            self.finish(MAX_REPLY).await?;
            return Err(garbled(&self.subject));
        }
        Ok(line)
    }

    /// Returns the next bytes of the output, or `None` once the script has ended successfully.
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let read = self.stdout.fill_buf().await.map(Bytes::copy_from_slice);
        match read {
            Ok(bytes) if !bytes.is_empty() => {
                self.stdout.consume(bytes.len());
                Ok(Some(bytes))
            }
            _ => self.finish(MAX_REPLY).await.map(|_| None),
        }
    }

    /// Waits for the end, and gives the rest of the output, which must be under `limit` bytes.
    async fn finish(&mut self, limit: u64) -> Result<Vec<u8>> {
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        let subject = self.subject.as_str();
        let mut streams = ((&mut self.stdout).take(limit), (&mut self.stderr).take(MAX_REPLY));
        let fits = |read: io::Result<usize>, limit| match read {
            Ok(length) if length as u64 == limit => {
                Err(Error::new(ErrorKind::TooLarge, format!("{subject}: the answer is too long")))
            }
            read => Ok(read.is_ok()),
        };
        let (is_whole, _) = tokio::try_join!(
            async { fits(streams.0.read_to_end(&mut output).await, limit) },
            async { fits(streams.1.read_to_end(&mut errors).await, MAX_REPLY) },
        )?;
        match self.control.wait().await.exit {
            Exit::Code(0) if is_whole => Ok(output),
            Exit::Code(0) | Exit::Lost => {
                let why = format!("{subject}: the backend was lost");
                Err(Error::new(ErrorKind::Lost, why).after_start())
            }
            Exit::Code(_) => Err(failure(subject, &errors, &output)),
            Exit::Signal(signal) => {
                let why = format!("{subject}: the target's shell was killed by signal {signal}");
                Err(Error::new(ErrorKind::Other, why).after_start())
            }
        }
    }

    async fn written(&mut self) -> Result<Written> {
        let output = self.finish(MAX_REPLY).await?;
        let count = String::from_utf8_lossy(&output).trim().parse();
        count.map(Written::new).map_err(|_| garbled(&self.subject).after_start())
    }
}

pub(super) fn failure(path: &str, errors: &[u8], output: &[u8]) -> Error {
    let errors = String::from_utf8_lossy(errors);
    let errors = errors.trim_end();
    match errors.rsplit(": ").next().unwrap_or_default() {
        "not regular" => Error::not_regular(path),
        "changed" => Error::changed(path),
        "cut short" => Error::cut_short(path),
        "half written" => Error::half_written(path, &String::from_utf8_lossy(output)),
        "no tar" => {
            Error::new(ErrorKind::Unsupported, format!("{path}: the target has no tar: install it"))
        }
        "no sha256sum" => Error::new(
            ErrorKind::Unsupported,
            format!("{path}: the target has neither sha256sum nor shasum: install one"),
        ),
        cause => match CAUSES.iter().find(|(words, _)| cause.ends_with(words)) {
            Some(&(_, errno)) => Error::io(path, &errno.into()),
            None => Error::new(ErrorKind::Other, format!("{path}: {errors}")),
        },
    }
}

pub(crate) async fn stat<B: Executor + ?Sized>(
    backend: &B,
    path: &str,
    links: Links,
) -> Result<Stat> {
    validate_path(path)?;
    let args: &[&str] = match links {
        Links::Follow => &["stat", "-L", path],
        Links::Keep => &["stat", path],
    };
    let output = Run::start(backend, path, args).await?.finish(MAX_REPLY).await?;
    parse_stat(path, &String::from_utf8_lossy(&output))
}

pub(crate) async fn read<B: Executor + ?Sized>(
    backend: &B,
    request: ReadRequest,
) -> Result<Download> {
    let path = &request.path;
    validate_path(path)?;
    let offset = request.offset.min(FAR).to_string();
    let length = request.length.filter(|&length| length < FAR);
    let length = length.map(|length| length.to_string()).unwrap_or_default();
    let mut run = Run::start(backend, path, &["read", path, &offset, &length]).await?;
    let stat = parse_stat(path, &run.header().await?)?;
    let pieces = futures::stream::try_unfold(run, |mut run| async move {
        let piece = run.next().await.map_err(io::Error::other)?;
        io::Result::Ok(piece.map(|piece| (piece, run)))
    });
    Ok(Download::new(stat, Box::pin(StreamReader::new(futures::StreamExt::fuse(pieces)))))
}

/// Parses the file's totals and first bytes from the first line that `op_lines` prints.
fn parse_totals(line: &str) -> Option<Page> {
    let mut fields = line.split_whitespace();
    let mut number = || fields.next()?.parse::<u64>().ok();
    let (ends, size, last_is_end) = (number()?, number()?, number()?);
    let hex = fields.next().unwrap_or_default();
    let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
    let head = (0..hex.len()).step_by(2).map(byte).collect::<Option<Vec<u8>>>()?;
    let total_lines = ends.saturating_add(u64::from(size > 0 && last_is_end == 0));
    Some(Page::new(Vec::new(), total_lines, size, head.into()))
}

/// Long lines are truncated on the host, since BusyBox's `cut` buffers a whole line and splits it
/// at a NUL. The range is downloaded up to a byte budget, and then resumed at the next line.
pub(crate) async fn read_lines<B: Executor + ?Sized>(
    backend: &B,
    request: LinesRequest,
) -> Result<Page> {
    request.validate()?;
    let path = &request.path;
    let budget = request.page_bytes + request.line_bytes + LONG_LINE_SLACK;
    let start = async |operation: &'static str, done: usize| {
        let first = (request.skip.min(FAR) + 1 + done as u64).to_string();
        let count = (request.count - done).clamp(1, i32::MAX as usize).to_string();
        let (budget, head) = (budget.to_string(), Page::HEAD.to_string());
        Run::start(backend, path, &[operation, path, &first, &count, &budget, &head]).await
    };
    let mut run = start("lines", 0).await?;
    let mut page = parse_totals(&run.header().await?).ok_or_else(|| garbled(path))?;
    if Pager::is_utf16(&page.head) {
        run.finish(MAX_REPLY).await?;
        let mut run = Run::start(backend, path, &["read", path, "0"]).await?;
        run.header().await?;
        let mut pager = Pager::new(&request);
        while let Some(piece) = run.next().await? {
            pager.feed(&piece);
        }
        return Ok(pager.finish());
    }
    let mut from_here = request.clone();
    from_here.skip = 0;
    let mut lines = LinePicker::new(&from_here);
    loop {
        let mut received = 0;
        while let Some(piece) = run.next().await? {
            received += piece.len();
            if received > budget {
                return Err(garbled(path));
            }
            lines.feed(&piece);
        }
        let was_cut = received == budget;
        if was_cut {
            lines.drop_short_open_line();
        }
        lines.end_open_line();
        if !was_cut || lines.is_full() {
            page.lines = lines.kept;
            return Ok(page);
        }
        run = start("range", lines.kept.len()).await?;
    }
}

pub(crate) async fn write<B: Executor + ?Sized>(
    backend: &B,
    request: WriteRequest,
    data: Reader,
) -> Result<Written> {
    request.validate()?;
    let path = &request.path;
    if request.condition == Condition::Plain {
        check_plain(backend, path).await?;
    }
    let condition = condition_word(request.condition);
    let mode = request.mode.map(|mode| format!("{:o}", mode & 0o7777)).unwrap_or_default();
    let (length, name) = (request.length.to_string(), draft_name());
    let args = ["write", path, &length, &mode, &condition, &backend.facts().scratch_dir, &name];
    let mut run = Run::start(backend, path, &args).await?;
    let stdin = run.stdin.take().ok_or_else(|| garbled(path))?;
    send(data, request.length, stdin, run.written()).await
}

/// Checks `Condition::Plain` on the host, since no portable utility can validate UTF-8.
async fn check_plain<B: Executor + ?Sized>(backend: &B, path: &str) -> Result<()> {
    let length = Condition::PLAIN_BYTES as u64;
    let mut run = Run::start(backend, path, &["read", path, "0", &length.to_string()]).await?;
    match run.header().await {
        Ok(_) if Condition::is_plain(&run.finish(length + 1).await?) => Ok(()),
        Ok(_) => Err(Error::changed(path)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

pub(crate) async fn list<B: Executor + ?Sized>(backend: &B, path: &str) -> Result<Vec<String>> {
    validate_path(path)?;
    let mut run = Run::start(backend, path, &["list", path]).await?;
    parse_names(path, &run.finish(MAX_LISTING as u64).await?)
}

pub(crate) async fn remove<B: Executor + ?Sized>(backend: &B, path: &str) -> Result<()> {
    validate_path(path)?;
    Run::start(backend, path, &["remove", path]).await?.finish(MAX_REPLY).await.map(drop)
}

pub(crate) async fn rename<B: Executor + ?Sized>(
    backend: &B,
    from: &str,
    to: &str,
) -> Result<Written> {
    validate_path(from)?;
    validate_file_path(to)?;
    let args = ["rename", from, to, &backend.facts().scratch_dir, &draft_name()];
    Run::start(backend, &format!("{from} -> {to}"), &args).await?.written().await
}

fn draft_name() -> String {
    format!(".errand-{}.tmp", random_hex(12))
}
