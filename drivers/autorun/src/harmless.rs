//! The git settings and hooks that a sandbox may write, because they make git run nothing. Anything
//! else counts as a command, so a setting that git adds later is refused until it is listed here.

use crate::git_config::{Name, is_in};

/// The git settings that are harmless with any value.
const SETTINGS: &str = "\
    core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase \
    core.precomposeunicode core.symlinks core.autocrlf core.eol core.safecrlf core.quotepath \
    core.abbrev core.sparsecheckout core.sparsecheckoutcone core.untrackedcache core.longpaths \
    core.whitespace core.commentchar core.compression core.preloadindex core.splitindex \
    core.commitgraph core.sharedrepository core.checkstat core.trustctime \
    extensions.objectformat extensions.worktreeconfig extensions.partialclone \
    extensions.relativeworktrees user.name user.email author.name author.email committer.name \
    committer.email init.defaultbranch commit.cleanup blame.ignorerevsfile pull.rebase pull.ff \
    push.default push.recursesubmodules merge.ff merge.conflictstyle merge.renamelimit \
    diff.algorithm diff.renames diff.renamelimit color.ui checkout.defaultremote \
    maintenance.strategy status.showuntrackedfiles log.date branch.sort tag.sort branch.*.merge branch.*.rebase branch.*.description \
    branch.*.vscode-merge-base branch.*.gh-merge-base remote.*.fetch remote.*.push remote.*.tagopt \
    remote.*.prune remote.*.mirror remote.*.promisor remote.*.partialclonefilter \
    remote.*.gh-resolved submodule.active submodule.*.active submodule.*.branch submodule.*.shallow \
    lfs.repositoryformatversion lfs.*.access lfs.*.locksverify lfs.fetchinclude lfs.fetchexclude";

/// In these sections, any setting may be a boolean or a number.
const SWITCHES: &str = "advice am apply blame branch checkout clean color commit diff feature fetch \
    format gc grep index lfs log maintenance merge pack pull push rebase receive remote rerere stash \
    status submodule tag transfer user worktree";

/// The git settings that are harmless only with the listed values.
const CHOICES: &[(&str, &[&str])] = &[
    ("core.fsmonitor", &["true", "false"]),
    ("core.hookspath", &["/dev/null"]),
    ("extensions.refstorage", &["files", "reftable"]),
    ("receive.denycurrentbranch", &["ignore", "warn", "refuse"]),
    ("submodule.*.update", &["checkout", "rebase", "merge", "none"]),
    // What `git lfs install --local` writes.
    ("filter.*.required", &["true"]),
    ("filter.*.clean", &["git-lfs clean -- %f"]),
    ("filter.*.smudge", &["git-lfs smudge -- %f", "git-lfs smudge --skip -- %f"]),
    ("filter.*.process", &["git-lfs filter-process", "git-lfs filter-process --skip"]),
];

/// The git settings that name another repository, directly or through a remote.
const ADDRESSES: &str = "remote.*.url remote.*.pushurl submodule.*.url branch.*.remote \
    branch.*.pushremote remote.pushdefault";

/// What decides whether a setting is harmless.
pub enum Verdict<'a> {
    Harmless,
    Harmful,
    /// The setting names a repository at this path. A push there runs that repository's hooks.
    Repository(&'a [u8]),
    /// The setting names this path, in which a checkout writes.
    WorkTree(&'a [u8]),
}

pub fn judge<'a>(name: &Name, value: &'a [u8]) -> Verdict<'a> {
    let form = name.form();
    let text = String::from_utf8_lossy(value).to_lowercase();
    let is_switch = is_in("true false yes no on off", &text) || text.parse::<i64>().is_ok();
    let is_chosen =
        |it: &(&str, &[&str])| it.0 == form && it.1.iter().any(|it| it.as_bytes() == value);
    if value.iter().any(|byte| byte.is_ascii_control() && !b"\n\t".contains(byte)) {
        Verdict::Harmful
    } else if is_an_address(name) {
        address(value)
    } else if form == "core.worktree" {
        Verdict::WorkTree(value)
    } else if is_in(SETTINGS, &form)
        || CHOICES.iter().any(is_chosen)
        || is_switch
            && name.subsection.is_none()
            && is_in(SWITCHES, &name.section)
            && form != "diff.external"
    {
        Verdict::Harmless
    } else {
        Verdict::Harmful
    }
}

pub fn is_an_address(name: &Name) -> bool {
    is_in(ADDRESSES, &name.form())
}

/// Judges a remote's address. git starts a helper program for `NAME::ADDRESS`, and for any URL
/// scheme that it does not support itself.
fn address(value: &[u8]) -> Verdict<'_> {
    let start = value.split(|byte| *byte == b'/').next().unwrap_or_default();
    let has_scheme = start.ends_with(b":") && value[start.len()..].starts_with(b"//");
    match start {
        [b'-' | b'~', ..] => Verdict::Harmful,
        // git decodes a URL's path.
        b"file:" if value.starts_with(b"file:///") && !value.contains(&b'%') => {
            Verdict::Repository(&value[7..])
        }
        b"https:" | b"http:" | b"ssh:" | b"git:" => Verdict::Harmless,
        _ if has_scheme || start.windows(2).any(|it| it == b"::") => Verdict::Harmful,
        // `HOST:PATH`, for ssh.
        _ if start.contains(&b':') => Verdict::Harmless,
        _ => Verdict::Repository(value),
    }
}

/// Whether a line of a config could mean something else to git than to errand's parser.
pub fn is_ambiguous(line: &[u8]) -> bool {
    let line = line.trim_ascii_start();
    let is_more_than_a_header = line.starts_with(b"[")
        && line.iter().position(|byte| *byte == b']') != Some(line.len() - 1);
    is_more_than_a_header
        || line.iter().any(|it| *it == b'\\' || it.is_ascii_control() && *it != b'\t')
}

/// Whether this is a hook that Git LFS installs in each repository: a check that it is there, with
/// a message that differs between versions, and a call.
pub fn is_lfs_hook(content: &[u8]) -> bool {
    let text = String::from_utf8_lossy(content);
    let ["#!/bin/sh", check, call] = Vec::from_iter(text.trim_end().split('\n'))[..] else {
        return false;
    };
    let complaint = check.strip_prefix("command -v git-lfs >/dev/null 2>&1 || { ");
    let words = complaint.and_then(|it| it.strip_suffix("; exit 2; }")?.split_once(" >&2 "));
    let is_only_text = |words: &str| {
        !words.contains(['$', '`'])
            && !words.contains("\\\"")
            && words.matches('"').count().is_multiple_of(2)
            && words.split('"').step_by(2).all(|between| between.trim_matches(' ').is_empty())
    };
    let hooks = ["pre-push", "post-checkout", "post-commit", "post-merge"];
    matches!(words, Some(("echo" | "printf", words)) if is_only_text(words))
        && hooks.iter().any(|hook| call == format!("git lfs {hook} \"$@\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_text_may_differ_in_a_hook_of_git_lfs() {
        let hook = |words: &str| {
            let check =
                format!("command -v git-lfs >/dev/null 2>&1 || {{ echo >&2 {words}; exit 2; }}");
            is_lfs_hook(format!("#!/bin/sh\n{check}\ngit lfs pre-push \"$@\"\n").as_bytes())
        };
        assert!(hook(r#""\nIt is 'missing'; see (there).\n""#));
        for words in
            [r#""$(id)""#, r#""a"; }; id; { : "b""#, r#""a\" "; }; id; { : " \" b""#, "'\"'"]
        {
            assert!(!hook(words), "{words}");
        }
    }

    #[test]
    fn an_address_that_starts_a_program_is_harmful() {
        for url in
            ["ext::sh -c id", "mine://a/b", "-oProxyCommand=id:x", "file://host/a", "file:///%61"]
        {
            assert!(matches!(address(url.as_bytes()), Verdict::Harmful), "{url}");
        }
        for url in ["https://example.com/a::b", "git@example.com:a/b"] {
            assert!(matches!(address(url.as_bytes()), Verdict::Harmless), "{url}");
        }
    }
}
