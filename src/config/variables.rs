//! Variables: the `.env` file, `${VAR}` in values, and the names that stand for settings.

/// What a `.env` file holds.
#[derive(Default)]
pub(super) struct DotEnv {
    /// Line, name and value.
    pub variables: Vec<(usize, String, String)>,
    /// The numbers of the lines that are not assignments.
    pub skipped: Vec<usize>,
}

impl DotEnv {
    /// Reads the dialect of python-dotenv, which wrote many of these files: spaces and a lone `$`
    /// are text, and only `${NAME}` expands.
    pub fn parse(text: &str, outer: impl Fn(&str) -> Option<String>) -> Self {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let (mut file, mut rest, mut line) = (Self::default(), text.as_str(), 1);
        while !rest.is_empty() {
            let (first, mut after) = rest.split_once('\n').unwrap_or((rest, ""));
            if let Some((name, value, remainder)) = assignment(rest, first) {
                let earlier = |name: &str| file.variables.iter().rfind(|known| known.1 == name);
                let lookup =
                    |name: &str| earlier(name).map(|v| v.2.clone()).or_else(|| outer(name));
                let value = match value {
                    Written::Literal(value) => value,
                    Written::Expanding(value) => expand(&value, lookup).unwrap_or(value),
                };
                file.variables.push((line, name.to_owned(), value));
                after = remainder.split_once('\n').map_or("", |(_, after)| after);
            } else if !first.trim().is_empty() && !first.trim_start().starts_with('#') {
                file.skipped.push(line);
            }
            line += rest[..rest.len() - after.len()].matches('\n').count();
            rest = after;
        }
        file
    }
}

enum Written {
    Literal(String),
    Expanding(String),
}

/// Parses the assignment that starts on `first`, the first line of `text`. Returns the name, the
/// value and the text after the value.
fn assignment<'a>(text: &'a str, first: &'a str) -> Option<(&'a str, Written, &'a str)> {
    let (left, right) = first.split_once('=')?;
    let name = left.trim().strip_prefix("export ").unwrap_or(left).trim();
    if !is_name(name) {
        return None;
    }
    let start = &text[first.len() - right.trim_start().len()..];
    let Some(quote) = start.chars().next().filter(|c| ['"', '\''].contains(c)) else {
        let comment = [" #", "\t#"].iter().filter_map(|mark| right.find(mark)).min();
        let value = right[..comment.unwrap_or(right.len())].trim();
        return Some((name, Written::Expanding(value.to_owned()), &text[first.len()..]));
    };
    let (mut value, mut chars) = (String::new(), start[1..].chars());
    loop {
        match chars.next()? {
            c if c == quote => break,
            '\\' => match chars.next()? {
                c if c == quote || c == '\\' => value.push(c),
                'n' if quote == '"' => value.push('\n'),
                't' if quote == '"' => value.push('\t'),
                c => value.extend(['\\', c]),
            },
            c => value.push(c),
        }
    }
    let tail = chars.as_str().split('\n').next().unwrap_or_default().trim();
    let value = if quote == '"' { Written::Expanding(value) } else { Written::Literal(value) };
    (tail.is_empty() || tail.starts_with('#')).then_some((name, value, chars.as_str()))
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The most that a value may grow to, so that variables made of variables cannot fill the memory.
const MAX_EXPANDED: usize = 128 << 10;

/// Replaces `${NAME}`, `${env:NAME}` and `${NAME:-default}`; `$${` is a plain `${`.
pub(super) fn expand(
    text: &str,
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<String, String> {
    let (mut done, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        done.push_str(before);
        rest = after;
        if before.ends_with('$') {
            done.push('{');
            continue;
        }
        let (inside, after) = after.split_once('}').unwrap_or_default();
        let inside = inside.strip_prefix("env:").unwrap_or(inside);
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(n, d)| (n, Some(d)));
        if !is_name(name) {
            done.push_str("${");
            continue;
        }
        let Some(value) = lookup(name).or(default.map(str::to_owned)) else {
            return Err(format!(
                "the variable {name} is not set; export it, put it in the .env beside the config, \
                 or write ${{{name}:-default}}"
            ));
        };
        done.push_str(&value);
        if done.len() > MAX_EXPANDED {
            return Err(format!("with {name} written out, it is over 128 KB"));
        }
        rest = after;
    }
    Ok(done + rest)
}

/// The setting that a variable stands for.
pub(super) fn setting_of(variable: &str) -> Option<String> {
    match variable {
        "TERMINAL_ENV" | "TERMINAL_ENV_TYPE" => Some(super::BACKEND.into()),
        "SUDO_PASSWORD" => Some("terminal.sudo_password".into()),
        "HERMES_ALLOW_PRIVATE_URLS" => Some("security.allow_private_urls".into()),
        _ => Some(format!("terminal.{}", variable.strip_prefix("TERMINAL_")?.to_ascii_lowercase())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outer(name: &str) -> Option<String> {
        (name == "OUT").then(|| "outer".to_owned())
    }

    #[test]
    fn a_dotenv_keeps_its_values_as_written() {
        let text = "# keys\r\nexport A = two words # why\r\nB=pa$$w#rd\r\nC='${OUT} \\d'\n\
                    D=\"one\ntwo\\n${OUT}\" # why\nnot a line\nE=${A}!\nF=\nG=\"open\nH=\"last\"";
        let file = DotEnv::parse(text, outer);
        let found: Vec<_> = file.variables.iter().map(|(l, n, v)| (*l, &**n, &**v)).collect();
        let wanted = [
            (2, "A", "two words"),
            (3, "B", "pa$$w#rd"),
            (4, "C", "${OUT} \\d"),
            (5, "D", "one\ntwo\nouter"),
            (8, "E", "two words!"),
            (9, "F", ""),
            (11, "H", "last"),
        ];
        assert_eq!(found, wanted);
        assert_eq!(file.skipped, [7, 10]);
    }

    #[test]
    fn only_references_expand() {
        let expanded = expand("${OUT}/${env:OUT} ${NO:-x y} $${OUT} $OUT ${1} ${", outer);
        assert_eq!(expanded.unwrap(), "outer/outer x y ${OUT} $OUT ${1} ${");
        assert!(expand("${NO}", outer).unwrap_err().contains("NO is not set"));
    }
}
