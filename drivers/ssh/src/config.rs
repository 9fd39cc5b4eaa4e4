//! Reads `ssh_config` files as OpenSSH does: the first value of an option wins.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io};

use errand_core::{Error, ErrorKind, Result};

use crate::destination::{Address, Destination};
use crate::keys::USE_SYSTEM;
use crate::pattern::matches_list;

const MAX_INCLUDE_DEPTH: usize = 16;
const MAX_INCLUDED_FILES: usize = 4096;
const MATCH_EXEC_TIMEOUT: Duration = Duration::from_secs(10);

/// One line of a config file.
#[derive(Clone, Debug)]
pub(crate) struct Line {
    /// Never empty.
    pub words: Vec<String>,
    /// The raw text after the keyword, for options whose value is a command.
    pub text: String,
    origin: String,
}

impl Line {
    pub fn word(&self) -> &str {
        &self.words[0]
    }

    pub fn invalid(&self, why: impl Display) -> Error {
        invalid(&self.origin, why)
    }
}

fn invalid(origin: &str, why: impl Display) -> Error {
    Error::new(ErrorKind::Config, format!("{origin}: {why}"))
}

/// The options that apply to one host.
pub(crate) struct Options<'a> {
    destination: &'a Destination,
    address: &'a Address,
    /// By lower-case keyword, in the order read.
    lines: HashMap<String, Vec<Line>>,
    /// The real host name, once the pass that `Match final` asks for has begun.
    final_name: Option<String>,
    wants_final: bool,
    files_read: usize,
}

impl<'a> Options<'a> {
    pub fn read(destination: &'a Destination, address: &'a Address) -> Result<Self> {
        let lines = HashMap::new();
        let mut options = Self {
            destination,
            address,
            lines,
            final_name: None,
            wants_final: false,
            files_read: 0,
        };
        options.read_all()?;
        if options.wants_final || options.turned_on("canonicalizehostname").is_some() {
            options.final_name = Some(options.host());
            options.read_all()?;
        }
        Ok(options)
    }

    pub fn all(&self, keyword: &str) -> &[Line] {
        self.lines.get(keyword).map_or(&[], Vec::as_slice)
    }

    pub fn first(&self, keyword: &str) -> Option<&Line> {
        self.all(keyword).first()
    }

    /// Whether the option is one of `words`, in any case.
    pub fn is(&self, keyword: &str, words: &[&str]) -> bool {
        self.first(keyword).is_some_and(|line| words.contains(&&*line.word().to_lowercase()))
    }

    /// The option's line, unless it says `no` or `none`.
    pub fn turned_on(&self, keyword: &str) -> Option<&Line> {
        self.first(keyword).filter(|_| !self.is(keyword, &["no", "false", "none"]))
    }

    pub fn host(&self) -> String {
        let alias = &self.address.host;
        let named = || Some(self.first("hostname")?.word().replace("%h", alias).replace("%%", "%"));
        let name = self.final_name.clone().or_else(named).unwrap_or_else(|| alias.clone());
        // The zone of an IPv6 address names an interface, whose case matters.
        if name.contains(':') { name } else { name.to_lowercase() }
    }

    pub fn user(&self) -> String {
        // OpenSSH before 10 expands nothing here, so a name that does not expand is plain text.
        let named = || {
            let line = self.first("user")?;
            let expanded = (!line.word().contains("%r")).then(|| self.expand(line, line.word()));
            Some(expanded.and_then(Result::ok).unwrap_or_else(|| line.word().to_owned()))
        };
        self.address.user.clone().or_else(named).unwrap_or_else(|| self.destination.local_user())
    }

    pub fn port(&self) -> Result<u16> {
        match (self.address.port, self.first("port")) {
            (Some(port), _) => Ok(port),
            (None, None) => Ok(22),
            (None, Some(line)) => {
                let port = line.word().parse().ok().filter(|&port| port > 0);
                port.ok_or_else(|| line.invalid("give a Port from 1 to 65535"))
            }
        }
    }

    /// Replaces the `%` tokens of `text`, which is from `line`.
    pub fn tokens(&self, line: &Line, text: &str) -> Result<String> {
        let local_host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let mut out = String::new();
        let mut chars = text.chars();
        while let Some(c) = chars.next() {
            if c != '%' {
                out.push(c);
                continue;
            }
            out += &match chars.next() {
                Some('%') => "%".to_owned(),
                Some('d') => self.destination.home.to_string_lossy().into_owned(),
                Some('h') => self.host(),
                Some('i') => rustix::process::getuid().as_raw().to_string(),
                Some('k') => {
                    self.first("hostkeyalias").map_or(&*self.address.host, Line::word).to_owned()
                }
                Some('L') => local_host().split('.').next().unwrap_or_default().to_owned(),
                Some('l') => local_host(),
                Some('n') => self.address.host.clone(),
                Some('p') => self.port()?.to_string(),
                Some('r') => self.user(),
                Some('u') => self.destination.local_user(),
                other => {
                    let token = other.map(String::from).unwrap_or_default();
                    return Err(line.invalid(format!(
                        "errand cannot expand %{token}: spell it out, or {USE_SYSTEM}"
                    )));
                }
            };
        }
        Ok(out)
    }

    /// Replaces `~`, `%` tokens and `${VARIABLE}`s in a word of `line`.
    pub fn path(&self, line: &Line, word: &str) -> Result<PathBuf> {
        Ok(match word.strip_prefix("~/") {
            Some(rest) => {
                format!("{}/{}", self.destination.home.display(), self.expand(line, rest)?).into()
            }
            None => self.expand(line, word)?.into(),
        })
    }

    /// Replaces `%` tokens and `${VARIABLE}`s.
    fn expand(&self, line: &Line, mut rest: &str) -> Result<String> {
        let mut out = String::new();
        while let Some((before, after)) = rest.split_once("${") {
            let (name, after) =
                after.split_once('}').ok_or_else(|| line.invalid("close the ${ with a }"))?;
            let value = self.destination.settings.variable(name);
            out += &self.tokens(line, before)?;
            out += &value.ok_or_else(|| line.invalid(format!("{name} is not set: set it")))?;
            rest = after;
        }
        Ok(out + &self.tokens(line, rest)?)
    }

    fn read_all(&mut self) -> Result<()> {
        let own = self.destination.home.join(".ssh");
        if let Some(file) = &self.destination.config {
            return self.read_file(file, &own, 0);
        }
        self.read_file(&own.join("config"), &own, 0)?;
        self.read_file(Path::new("/etc/ssh/ssh_config"), Path::new("/etc/ssh"), 0)
    }

    /// `base` is where a relative `Include` starts.
    fn read_file(&mut self, path: &Path, base: &Path, depth: usize) -> Result<()> {
        let bytes = match fs::read(path) {
            Ok(bytes) => bytes,
            Err(why) if is_absent(&why) => return Ok(()),
            Err(why) => return Err(invalid(&path.display().to_string(), why)),
        };
        self.files_read += 1;
        let mut active = true;
        for (index, text) in String::from_utf8_lossy(&bytes).lines().enumerate() {
            let origin = format!("{}:{}", path.display(), index + 1);
            let Some((keyword, line)) = parse_line(text, origin)? else { continue };
            match keyword.as_str() {
                "host" => {
                    let name = self.final_name.as_ref().unwrap_or(&self.address.host);
                    active = matches_list(line.words.iter().map(String::as_str), name);
                }
                "match" => active = self.criteria_hold(&line)?,
                _ if !active => {}
                "include" => self.include(&line, base, depth)?,
                // The two exclude each other, so the first of either wins.
                "proxyjump" if self.lines.contains_key("proxycommand") => {}
                "proxycommand" if self.lines.contains_key("proxyjump") => {}
                _ => self.lines.entry(keyword).or_default().push(line),
            }
        }
        Ok(())
    }

    fn include(&mut self, line: &Line, base: &Path, depth: usize) -> Result<()> {
        if depth >= MAX_INCLUDE_DEPTH || self.files_read >= MAX_INCLUDED_FILES {
            return Err(line.invalid("Include goes too deep: see whether a file includes itself"));
        }
        for word in &line.words {
            for file in glob(&base.join(self.path(line, word)?)) {
                self.read_file(&file, base, depth + 1)?;
            }
        }
        Ok(())
    }

    fn criteria_hold(&mut self, line: &Line) -> Result<bool> {
        let mut words = line.words.iter();
        let mut all_hold = true;
        while let Some(word) = words.next() {
            let (name, attached) =
                word.split_once('=').map_or((&**word, None), |(a, b)| (a, Some(b)));
            let negated = name.starts_with('!');
            let name = name.trim_start_matches('!').to_lowercase();
            let mut argument = || {
                let next = attached.or_else(|| words.next().map(String::as_str));
                next.ok_or_else(|| line.invalid(format!("Match {name} needs an argument")))
            };
            let holds = match name.as_str() {
                "all" => true,
                "final" | "canonical" => {
                    self.wants_final |= name == "final";
                    self.final_name.is_some()
                }
                "host" => matches_list(argument()?.to_lowercase().split(','), &self.host()),
                "originalhost" => {
                    let alias = self.address.host.to_lowercase();
                    matches_list(argument()?.to_lowercase().split(','), &alias)
                }
                "user" => matches_list(argument()?.split(','), &self.user()),
                "localuser" => matches_list(argument()?.split(','), &self.destination.local_user()),
                "tagged" => {
                    matches_list(argument()?.split(','), self.first("tag").map_or("", Line::word))
                }
                "sessiontype" => matches_list(argument()?.split(','), "exec"),
                "exec" => {
                    let command = argument()?;
                    all_hold
                        && succeeds(&self.tokens(line, command)?).map_err(|e| line.invalid(e))?
                }
                // Fail rather than guess, which might pick a different machine than `ssh` would.
                _ if all_hold => {
                    return Err(line.invalid(format!(
                        "errand cannot evaluate Match {name}: set terminal.ssh_config to a file without it, or {USE_SYSTEM}"
                    )));
                }
                _ => return Ok(false),
            };
            all_hold &= holds != negated;
        }
        Ok(all_hold)
    }
}

/// Whether a failure to open a file means only that there is none.
pub(crate) fn is_absent(error: &io::Error) -> bool {
    use io::ErrorKind::{IsADirectory, NotADirectory, NotFound};
    matches!(error.kind(), NotFound | NotADirectory | IsADirectory)
}

fn parse_line(text: &str, origin: String) -> Result<Option<(String, Line)>> {
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.is_empty() || text.starts_with('#') {
        return Ok(None);
    }
    let (keyword, rest) = text.split_at(text.find([' ', '\t', '=']).unwrap_or(text.len()));
    let rest = rest.trim_start();
    let rest = rest.strip_prefix('=').unwrap_or(rest).trim_start();
    let words = split(rest).ok_or_else(|| invalid(&origin, "a quote is not closed: close it"))?;
    if words.is_empty() {
        return Err(invalid(&origin, format!("{keyword} has no value: give it one")));
    }
    Ok(Some((keyword.to_lowercase(), Line { words, text: rest.to_owned(), origin })))
}

/// Splits at blanks, with quotes and backslashes, up to a comment. `None` if a quote stays open.
fn split(text: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('#', None) if word.is_none() => break,
            (' ' | '\t', None) => words.extend(word.take()),
            ('"' | '\'', None) => {
                quote = Some(c);
                word.get_or_insert_default();
            }
            (_, Some(open)) if c == open => quote = None,
            ('\\', _) => {
                let escaped =
                    chars.next_if(|&n| "\"'\\".contains(n) || n == ' ' && quote.is_none());
                word.get_or_insert_default().push(escaped.unwrap_or(c));
            }
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

/// The paths that a shell would expand `pattern` to, in order.
fn glob(pattern: &Path) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::new()];
    for part in pattern {
        let text = part.to_string_lossy();
        let wild = text.contains(['*', '?', '[']).then(|| globset::Glob::new(&text).ok()).flatten();
        let Some(matcher) = wild.map(|glob| glob.compile_matcher()) else {
            paths.iter_mut().for_each(|path| path.push(part));
            continue;
        };
        let entries = paths.iter().filter_map(|dir| fs::read_dir(dir).ok()).flatten().flatten();
        let wanted = |entry: &fs::DirEntry| {
            let hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            matcher.is_match(entry.file_name()) && (!hidden || text.starts_with('.'))
        };
        paths = entries.filter(wanted).map(|entry| entry.path()).collect();
        paths.sort();
    }
    paths
}

fn succeeds(command: &str) -> io::Result<bool> {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", command]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = shell.spawn()?;
    let started = Instant::now();
    while started.elapsed() < MATCH_EXEC_TIMEOUT {
        if let Some(status) = child.try_wait()? {
            return Ok(status.success());
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    child.kill()?;
    child.wait()?;
    Err(io::Error::other("the command of Match exec did not end in 10 s: make it quicker"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_may_have_an_equals_sign_quotes_and_a_comment() {
        let text = "\tIdentityFile = \"a b\" c\\ d 'e\"#' f#g # rest\r";
        let (keyword, line) = parse_line(text, String::new()).unwrap().unwrap();
        assert_eq!(keyword, "identityfile");
        assert_eq!(line.words, ["a b", "c d", "e\"#", "f#g"]);
    }

    #[test]
    fn a_broken_line_is_named() {
        for text in ["User \"me", "User", "User # none"] {
            let error = parse_line(text, "config:3".into()).unwrap_err();
            assert!(error.to_string().starts_with("config:3: "), "{error}");
        }
    }
}
