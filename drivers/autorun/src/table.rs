//! The one table of what programs on the host act on by themselves, from their documentation. git's
//! own files are not here, since they are found by a repository's layout and config.
//!
//! A pattern starts at the top of a work tree, is in lower case, and stands for all under it too.
//!
//! Left out are files whose program asks again after each change, as direnv, Neovim, Emacs and
//! Overcommit do, and files that are the project's own code, such as `package.json`.

use std::path::Path;
use std::sync::LazyLock;

use globset::{GlobBuilder, GlobSet};

/// The kind of program on the host that reads a protected file and acts on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// A hook manager, which git starts in any work tree of a repository.
    HookManager,
    /// A program that the owner starts, or has open, in the project.
    Program,
}

const HOOK_MANAGERS: &[&str] = &[
    // pre-commit and prek.
    ".pre-commit-config.{yaml,yml}",
    "prek.toml",
    // Lefthook.
    "{,.,.config/}lefthook{,-local}.{yml,yaml,toml,json,jsonc}",
    "{.,.config/}lefthook{,-local}",
    // husky, and what its hooks usually start.
    ".husky",
    ".huskyrc*",
    "husky.config.*",
    ".commitlintrc*",
    "commitlint.config.*",
    "{,.}simple-git-hooks.{js,cjs,mjs,json}",
    // The hook managers of Rust and PHP projects, and hk.
    ".cargo-husky",
    "{,.}rusty-hook.toml",
    "captainhook{,.config}.json",
    "grumphp{,.dist}.{yml,yaml}{,.dist}",
    "{,.config/}hk{,.local}.{pkl,toml,yaml,yml,json}",
];

/// lint-staged takes the config that is nearest to each file, so these count in every directory.
const ANYWHERE: [&str; 2] = [".lintstagedrc", "lint-staged.config."];

const PROGRAMS: &[&str] = &[
    // Agent clients, for their hooks, plug-ins and MCP servers.
    ".mcp.json",
    ".{claude,codex,gemini,cursor,opencode,windsurf,devin,cline,roo,kilo,kilocode,continue,amp}",
    ".{kiro,amazonq,qwen,factory,junie,continuerc.json,aider.conf.yml}",
    "{opencode,kilo}.{json,jsonc}",
    "{,.}crush{rc,.json}",
    ".clinerules/hooks",
    ".hermes/plugins",
    ".github/{hooks,copilot,mcp.json}",
    // Editors, for their tasks and the paths of their language servers.
    ".{vscode,idea,run,zed,helix,neoconf.json}",
    "*.{code-workspace,sublime-project}",
    ".devcontainer.json",
    ".devcontainer/{,*/}devcontainer.json",
    // Vim with `exrc` on, which never asks.
    "{.,_}{vimrc,gvimrc,exrc}",
    // mise runs its hooks and templates at each prompt, and trusts a path whatever it holds.
    "{,.,.config/}mise{,.*}.toml",
    "{.,.config/}mise",
    "mise/{config*.toml,conf.d}",
    ".rtx{,.local}.toml",
    // Other version control systems, which prompts and editors ask for a status.
    ".hg/{hgrc,hgrc-not-shared,sharedpath}",
    ".sl/config",
    ".jj/{repo/config.toml,workspace-config.toml}",
];

/// The ancestor directories of the patterns above. A link there would bypass the protection.
const ON_THE_WAY: &[&str] = &[
    ".{config,clinerules,hermes,github,devcontainer,hg,sl,jj}",
    ".devcontainer/*",
    ".jj/repo",
    "mise",
];

/// The directories from which a running program reloads commands immediately, before the watch
/// could disarm them. Each comes with the paths under the home that show that the owner uses the
/// program.
pub const RELOADED: &[(&str, &[&str])] = &[
    (".claude", &[".claude"]),
    (".cursor", &[".cursor", ".cursor-server"]),
    (".vscode", &[".vscode", ".vscode-server", ".vscode-oss", ".vscode-insiders", ".cursor"]),
    (".zed", &[".config/zed", ".zed_server"]),
    (".kiro", &[".kiro"]),
    (".continue", &[".continue"]),
];

/// The most path components in a pattern.
pub const DEPTH: usize = 3;

/// What the table says of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    ReadBy(Reader),
    OnTheWay,
}

static ALL: LazyLock<GlobSet> = LazyLock::new(|| {
    let patterns = HOOK_MANAGERS.iter().chain(PROGRAMS).chain(ON_THE_WAY);
    let compile = |pattern: &&str| {
        GlobBuilder::new(pattern).literal_separator(true).empty_alternates(true).build()
    };
    let globs: Result<Vec<_>, _> = patterns.map(compile).collect();
    globs.and_then(GlobSet::new).expect("the table's patterns are valid")
});

/// Looks up a path that starts at the top of a work tree. Case is ignored, as some disks ignore it.
pub fn entry(path: &Path) -> Option<Entry> {
    Some(match *ALL.matches(path.as_os_str().to_ascii_lowercase()).first()? {
        index if index < HOOK_MANAGERS.len() => Entry::ReadBy(Reader::HookManager),
        index if index < HOOK_MANAGERS.len() + PROGRAMS.len() => Entry::ReadBy(Reader::Program),
        _ => Entry::OnTheWay,
    })
}

/// Whether a hook manager reads a file of this name in any directory.
pub fn counts_anywhere(name: &[u8]) -> bool {
    let starts = |it: &str| {
        name.get(..it.len()).is_some_and(|start| start.eq_ignore_ascii_case(it.as_bytes()))
    };
    ANYWHERE.into_iter().any(starts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_told_from_files_that_only_look_like_them() {
        for path in ["lefthook.yml", ".config/lefthook-local.toml", ".MCP.json", "mise.dev.toml"] {
            assert!(matches!(entry(path.as_ref()), Some(Entry::ReadBy(_))), "{path}");
        }
        for path in ["lefthook.md", "lefthook", "src/.vscode", ".github/workflows", "promise.toml"]
        {
            assert_eq!(entry(path.as_ref()), None, "{path}");
        }
    }
}
