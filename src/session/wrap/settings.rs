//! Copies the user's settings for an agent into a sandbox's home, with the credentials removed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use errand_autorun::files::{digest, read_through_links};
use errand_core::{
    Backend, Error, ErrorKind, ExecRequest, Exit, ReadRequest, Result, TreeRequest, is_secret,
};
use regex::{Captures, Regex, bytes};
use serde_json::Value;
use tokio::io::AsyncReadExt;

const MAX_FILE: u64 = 4 << 20;
const MAX_FILES: usize = 5_000;
const MAX_BYTES: usize = 64 << 20;

/// A file's path relative to the home, whether it is executable, and its content.
pub(super) type File = (PathBuf, bool, Vec<u8>);

/// Reads the settings. Each source is a path on the host, paired with its path in the sandbox's
/// home. A file that contains one of `secrets` is skipped. This function blocks.
pub(super) fn read(sources: &[(PathBuf, String)], secrets: &[String]) -> Result<Vec<File>> {
    let (mut files, mut bytes) = (Vec::new(), 0);
    for (source, place) in sources.iter().filter(|it| it.0.exists()) {
        // Settings are often links into a repository of dotfiles.
        let mut walk = ignore::WalkBuilder::new(source);
        walk.standard_filters(false).follow_links(true).sort_by_file_name(Ord::cmp);
        walk.filter_entry(|it| {
            it.depth() == 0
                || !(it.file_name().as_encoded_bytes().starts_with(b".env")
                    || [".git", "node_modules", ".venv"].iter().any(|name| it.file_name() == *name))
        });
        for entry in walk.build().flatten() {
            let Some(mut content) = read_through_links(entry.path(), MAX_FILE) else { continue };
            let path: PathBuf = Path::new(place)
                .components()
                .chain(entry.path().strip_prefix(source).into_iter().flat_map(Path::components))
                .collect();
            if entry.depth() == 0 && path.extension().is_none_or(|it| it != "md") {
                content = without_credentials(&String::from_utf8_lossy(&content)).into();
            }
            content = without_plain_credentials(content);
            if secrets.iter().any(|it| {
                it.len() >= 8
                    && looks_random(it, 8)
                    && memchr::memmem::find(&content, it.as_bytes()).is_some()
            }) {
                continue;
            }
            bytes += content.len();
            files.push((
                path,
                entry.metadata().is_ok_and(|it| it.permissions().mode() & 0o100 != 0),
                content,
            ));
            if files.len() > MAX_FILES || bytes > MAX_BYTES {
                let why = format!(
                    "the settings in {} come to over {MAX_FILES} files or 64 MiB: list fewer in wrap.profiles.NAME.settings",
                    source.display()
                );
                return Err(Error::new(ErrorKind::TooLarge, why));
            }
        }
    }
    Ok(files)
}

/// Whether `text` has a run of `least` or more letters and digits that mixes both. If `least` is
/// under 20, any text that mixes them counts.
fn looks_random(text: &str, least: usize) -> bool {
    let is_mixed = |run: &str| {
        run.contains(|c: char| c.is_ascii_digit())
            && run.contains(|c: char| c.is_ascii_alphabetic())
    };
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(|run| run.len() >= least && is_mixed(run))
        || least < 20 && is_mixed(text)
}

/// Whether a setting holds a credential. Settings such as `env_key` and `authType` are named like
/// secrets, but hold only a variable's name or a keyword, so they do not count.
fn is_a_credential(name: &str, value: &str) -> bool {
    let is_a_name =
        value.chars().all(|c| c.is_ascii_uppercase() || c == '_') || value.contains(['$', '{']);
    let is_a_choice = ["type", "method", "mode", "store", "helper", "key_env"]
        .iter()
        .any(|it| name.to_ascii_lowercase().ends_with(it));
    is_secret(name)
        && value.len() >= 8
        && !is_a_name
        && !is_a_choice
        && !name.eq_ignore_ascii_case("key")
}

/// Removes credentials: values whose name suggests a secret, long random words, and passwords in
/// URLs.
fn without_credentials(text: &str) -> String {
    static PAIR: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"([\w-]+)(["']?[ \t]*[:=][ \t]*)("[^"\n]*"|'[^'\n]*'|[^\s"'\[{#,}]+)"#)
            .expect("a valid pattern")
    });
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(://)[^/\s@:]*:[^/\s@]+@|[\w-]{20,}").expect("a valid pattern")
    });
    let text = match serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}')) {
        // Remove the entries instead of blanking them. An empty value would override the variable
        // that holds the key's placeholder.
        Ok(mut json) => {
            remove_from(&mut json);
            format!("{json:#}\n")
        }
        Err(_) => PAIR
            .replace_all(text, |it: &Captures| {
                match is_a_credential(&it[1], it[3].trim_matches(['"', '\''])) {
                    true => format!("{}{}\"\"", &it[1], &it[2]),
                    false => it[0].into(),
                }
            })
            .into(),
    };
    let blank = |it: &Captures| match it.get(1) {
        Some(_) => "://".to_owned(),
        None => if looks_random(&it[0], 20) { "withheld" } else { &it[0] }.into(),
    };
    WORD.replace_all(&text, blank).into()
}

/// Replaces what is plainly a credential: a private key, a token with a vendor's prefix, a password
/// in a URL, and a random value with a secret's name. Unlike [`without_credentials`], this is safe
/// for prose and code, where a long random word may be a commit's hash.
fn without_plain_credentials(mut content: Vec<u8>) -> Vec<u8> {
    type IsCredential = fn(&str, &str) -> bool;
    // Each pattern has two groups: the text before the credential, and the credential.
    static KINDS: LazyLock<[(bytes::Regex, IsCredential); 4]> = LazyLock::new(|| {
        let kinds: [(&str, IsCredential); 4] = [
            (r"(PRIVATE KEY-----)([\w\s+/=\\]{64,})", |_, _| true),
            (
                r"\b(sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|pypi-|AIza|A[KS]IA|Bearer )([\w.-]+)",
                |_, value| looks_random(value, 16) && value.split('-').any(|it| it.len() >= 16),
            ),
            (r"(://[^/\s@:]*:)([^/\s@$<{]+@)", |_, _| true),
            (r#"([\w-]+["'`*]*[ \t]*[:=][ \t*]*["'`]?)([\w+/=-]{20,}\(?)"#, |before, value| {
                let name = before.split(['"', '\'', '`', '*', ' ', '\t', ':', '=']).next();
                is_a_credential(name.unwrap_or_default(), value)
                    && looks_random(value, 20)
                    && !value.ends_with('(')
            }),
        ];
        kinds.map(|(pattern, is_credential)| {
            (bytes::Regex::new(&format!("(?-u){pattern}")).expect("a valid pattern"), is_credential)
        })
    });
    for (pattern, is_credential) in &*KINDS {
        let withhold = |it: &bytes::Captures| {
            let [before, value] = [1, 2].map(|group| String::from_utf8_lossy(&it[group]));
            let end = if value.ends_with('@') { "@" } else { "" };
            match is_credential(&before, &value) {
                true => [&it[1], b"withheld", end.as_bytes()].concat(),
                false => it[0].into(),
            }
        };
        content = pattern.replace_all(&content, withhold).into();
    }
    content
}

fn remove_from(json: &mut Value) {
    match json {
        Value::Object(map) => {
            map.retain(|name, value| !value.as_str().is_some_and(|it| is_a_credential(name, it)));
            map.values_mut().for_each(remove_from);
        }
        Value::Array(all) => all.iter_mut().for_each(remove_from),
        _ => {}
    }
}

/// Installs the files in the sandbox's home. Nothing is sent if the same files were installed last
/// time.
pub(super) async fn give(backend: &dyn Backend, files: Vec<File>) -> Result<()> {
    let home = &backend.facts().home;
    let given = format!("{home}/.errand-settings");
    let all = files.iter().flat_map(|(path, _, content)| {
        [digest(path.as_os_str().as_encoded_bytes()), digest(content)]
    });
    let (wanted, mut found) = (digest(String::from_iter(all).as_bytes()), String::new());
    if let Ok(file) = backend.read(ReadRequest::new(format!("{given}/digest"))).await {
        let _ = file.data.take(64).read_to_string(&mut found).await;
    }
    if found == wanted {
        return Ok(());
    }
    let stage = errand_core::host::blocking(move || {
        let write = || {
            let stage = tempfile::tempdir()?;
            for (path, is_executable, content) in files {
                let path = stage.path().join(path);
                fs::create_dir_all(path.with_file_name(""))
                    .and_then(|()| fs::write(&path, content))?;
                fs::set_permissions(
                    path,
                    fs::Permissions::from_mode(if is_executable { 0o700 } else { 0o600 }),
                )?;
            }
            Ok(stage)
        };
        write().map_err(|why| Error::io("the agent's settings", &why))
    })
    .await?;
    let sh = async |words: &[&str]| {
        let output = backend
            .exec(ExecRequest::new(["/bin/sh", "-c"].iter().chain(words).copied()))
            .await?
            .output()
            .await?;
        let why = format!("{:.300}", String::from_utf8_lossy(&output.stderr).trim());
        if output.exit == Exit::Code(0) { Ok(()) } else { Err(Error::new(ErrorKind::Other, why)) }
    };
    sh(&[r#"rm -rf "$0/new" && mkdir -p "$0""#, &given]).await?;
    backend.upload_tree(TreeRequest::new(stage.path(), format!("{given}/new"))).await?;
    sh(&[include_str!("give.sh"), "sh", home, &given, &wanted]).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prose_and_scripts_lose_their_credentials_and_nothing_else() {
        let random = "a1b2c3d4e5f6a1b2c3d4e5f6";
        let harmless = format!(
            "Base on {random}. See sk-learn-for-python-3 and postgres://me:$PW@db.\n\
             token = decodeBase64UrlEncodedText(raw)\n"
        );
        let text = |secret: &str| {
            format!(
                "{harmless}Use `ghp_{secret}`, or https://me:{secret}@a.test.\n\
                 - **API_KEY**: `{secret}`\ncurl -H 'Authorization: Bearer {secret}'\n"
            )
        };
        let dir = tempfile::tempdir().unwrap();
        let key = |body: &str| format!("-----BEGIN PRIVATE KEY-----{body}-----END");
        for (name, content) in [
            ("NOTES.md", text(random)),
            (".env.local", "A=b".into()),
            ("key", key(&format!("\n{random}\n").repeat(3))),
        ] {
            fs::write(dir.path().join(name), content).unwrap();
        }
        let sources =
            [(dir.path().join("NOTES.md"), "one.md".into()), (dir.path().into(), "all".into())];
        let given =
            read(&sources, &[]).unwrap().into_iter().map(|it| String::from_utf8(it.2).unwrap());
        assert_eq!(Vec::from_iter(given), [text("withheld"), text("withheld"), key("withheld")]);
    }

    #[test]
    fn credentials_go_and_other_settings_stay() {
        let json = r#"{"env": {"ANTHROPIC_API_KEY": "hunter-two", "A": "b"}, "model": "claude-sonnet-4-5-20250929",
            "selectedAuthType": "gemini-api-key", "args": ["--token", "ghp_a1b2c3d4e5f6a1b2c3d4e5f6"]}"#;
        let expected = serde_json::json!({"env": {"A": "b"}, "model": "claude-sonnet-4-5-20250929",
            "selectedAuthType": "gemini-api-key", "args": ["--token", "withheld"]});
        assert_eq!(serde_json::from_str::<Value>(&without_credentials(json)).unwrap(), expected);
        let toml = "env_key = \"MY_KEY_NAME\"\nmax_tokens = 4096\nenv = { DB_PASSWORD = 'open sesame' }\n\
            url = \"https://me:pw@a.test/x\"\nopenai-api-key: sk-plain-words\n";
        let expected = "env_key = \"MY_KEY_NAME\"\nmax_tokens = 4096\nenv = { DB_PASSWORD = \"\" }\n\
            url = \"https://a.test/x\"\nopenai-api-key: \"\"\n";
        assert_eq!(without_credentials(toml), expected);
    }
}
