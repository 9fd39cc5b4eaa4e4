//! Explains well-known exit codes. The explanation is added to the result, and does not affect how
//! the command runs. A wrong explanation would mislead, so none is given when in doubt.

/// The characters that separate the programs in a shell command.
const SEPARATORS: [char; 4] = [';', '|', '&', '\n'];

pub(super) fn meaning(command: &str, exit_code: i32, output: &str) -> Option<&'static str> {
    let last = last_program(command).filter(|_| exit_code > 0)?;
    let mut words = last.split_whitespace().skip_while(|word| word.contains('='));
    let program = words.next()?.rsplit('/').next()?;
    let words: Vec<_> = words.collect();
    let has = |word| words.contains(&word);
    // A redirection or a `cd` that fails also gives 1.
    let shell_failed =
        output.lines().any(|line| line.starts_with("bash: ") || line.starts_with("sh: "));
    let git_command = words.iter().enumerate().find_map(|(at, word)| {
        let is_value = at > 0 && matches!(words[at - 1], "-C" | "-c");
        (!is_value && !word.starts_with('-')).then_some(*word)
    });
    let git_compares = match git_command {
        Some("grep") => true,
        Some("diff" | "diff-index" | "diff-files" | "diff-tree") => {
            (has("--exit-code") || has("--quiet") || has("--no-index"))
                && !output.starts_with("error: ")
        }
        _ => false,
    };
    Some(match (program, exit_code) {
        _ if shell_failed => return None,
        ("grep" | "egrep" | "fgrep" | "rg", 1) => "No line matched; this is not a failure.",
        ("diff", 1) => "The files differ; this is not a failure.",
        ("find", 1) if output.contains("Permission denied") => {
            "Some paths could not be read; the rest of the output holds."
        }
        ("test" | "[", 1) => "The condition is false; this is not a failure.",
        ("git", 1) if git_compares => {
            "git also exits with 1 when it finds differences or no match."
        }
        ("curl", 6) => "The host name did not resolve.",
        ("curl", 7) => "The connection failed.",
        ("curl", 22) => "The server answered with an HTTP error.",
        ("curl", 28) => "The transfer timed out.",
        _ => return None,
    })
}

/// The part of `command` that produced the exit code, if that can be told for certain.
fn last_program(command: &str) -> Option<&str> {
    // The command may be megabytes long, so look only at its end. If the cut falls inside a part,
    // skip the rest of that part.
    let start = command.ceil_char_boundary(command.len().saturating_sub(64 << 10));
    let end = if start == 0 { command } else { command[start..].split_once(SEPARATORS)?.1 };
    let last = end
        .rsplit(SEPARATORS)
        .find(|part| part.trim().parse::<u8>().is_err() && !part.trim().is_empty())?;
    let before = &end[..end.rfind(last)?];
    let is_quoted = ['\'', '"'].iter().any(|mark| last.matches(*mark).count() % 2 == 1);
    // In `a && b`, the code may come from `a`. `cd` is exempt, since its failure shows in the
    // output.
    let list = before.trim_end().rsplit([';', '\n']).next()?;
    let may_be_skipped = list.rsplit("&&").skip(1).any(|part| !part.trim().starts_with("cd "));
    let may_have_ended = before.split(SEPARATORS).any(|part| {
        let part = part.trim();
        part.starts_with("exit") || part.starts_with("set -e")
    });
    (!is_quoted && !may_be_skipped && !may_have_ended).then_some(last)
}

#[cfg(test)]
mod tests {
    use super::meaning;

    #[test]
    fn only_the_last_program_gives_a_code_its_meaning() {
        assert!(
            meaning("cat a | LC_ALL=C /bin/grep b 2>&1\n", 1, "").unwrap().starts_with("No line")
        );
        assert_eq!(meaning("grep b a; false", 1, ""), None);
        assert_eq!(meaning("grep b a", 2, ""), None);
        assert!(meaning(&format!("echo {}; grep b a", "é".repeat(99_999)), 1, "").is_some());
        assert_eq!(meaning(&format!("echo{}grep", " ".repeat(99_999)), 1, ""), None);
    }

    #[test]
    fn a_code_that_may_have_another_cause_gets_no_meaning() {
        for (command, output) in [
            ("git commit -m diff", "Aborting commit"),
            ("git push", ""),
            ("git diff --no-index a b", "error: Could not access 'a'"),
            ("make && grep a b", ""),
            ("make && cat b | grep a", ""),
            ("cd none && grep a b", "bash: line 1: cd: none: No such file or directory"),
            ("grep a <none", "sh: can't open none"),
            ("find . -nmae a", "find: unknown predicate"),
            ("python -c 'exit(1); test a'", ""),
            ("set -e; false; diff a b", ""),
        ] {
            assert_eq!(meaning(command, 1, output), None, "{command}");
        }
        for command in ["git -C a diff --quiet", "cd a && git grep b", "make; [ -e a ]"] {
            assert!(meaning(command, 1, "").is_some(), "{command}");
        }
    }
}
