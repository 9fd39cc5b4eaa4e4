//! Chooses a script's Python, directory and environment, and starts it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use errand_core::{
    Backend, ErrorKind, ExecRequest, Leftovers, Process, RunDir, mailbox, random_hex,
};

use super::rpc::Inbox;
use super::{Mode, Options};
use crate::shell::Inheritance;
use crate::{Call, ToolError};

/// What a Python process is started for.
pub(super) enum Program<'a> {
    Script {
        code: &'a str,
        timeout: Duration,
        /// What an earlier script's Python made of errand's modules, or nothing.
        bytecode: Bytes,
    },
    Server,
}

pub(super) struct Launch {
    /// The interpreters to try, in order.
    pub pythons: Vec<String>,
    pub inherited: Inheritance,
}

impl Launch {
    pub(super) async fn plan(
        options: &Options,
        call: &Call,
        backend: &dyn Backend,
    ) -> Result<Self, ToolError> {
        let mut inherited = call.session.shell.inheritance(call, backend).await?;
        let environments = |env: &BTreeMap<String, String>| -> Vec<String> {
            let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"].iter().filter_map(|name| env.get(*name));
            prefixes
                .filter(|prefix| prefix.starts_with('/'))
                .map(|prefix| format!("{}/bin", prefix.trim_end_matches('/')))
                .collect()
        };
        let active = environments(&inherited.env);
        let mut pythons = Vec::new();
        if options.mode == Mode::Project {
            pythons.extend(active.iter().map(|bin| format!("{bin}/python")));
        } else {
            // Nothing that the session did may choose the code that confines it.
            let facts = backend.facts();
            let skipped = [environments(&facts.env), active].concat();
            let path = facts.env.get("PATH").map_or("/usr/local/bin:/usr/bin:/bin", String::as_str);
            let path: Vec<_> =
                path.split(':').filter(|dir| !skipped.iter().any(|bin| bin == dir)).collect();
            let steers = |name: &str| {
                ["VIRTUAL_ENV", "CONDA", "PYTHON", "LD_"]
                    .iter()
                    .any(|start| name.starts_with(start))
            };
            inherited.env.retain(|name, _| !steers(name));
            inherited.env.insert("PATH".into(), path.join(":"));
        }
        pythons.push(options.python.clone().unwrap_or_else(|| "python3".into()));
        Ok(Self { pythons, inherited })
    }

    pub(super) async fn start(
        &self,
        options: &Options,
        call: &Call,
        backend: &dyn Backend,
        stubs: &str,
        program: Program<'_>,
    ) -> Result<(Process, Inbox), ToolError> {
        let token = random_hex(32);
        for python in &self.pythons {
            let mut request = self.request(options, backend, &token, stubs, &program);
            request.argv.insert(0, python.clone());
            let started = call.cancel.run_until_cancelled(backend.exec(request)).await;
            match started.ok_or_else(ToolError::interrupted)? {
                Ok(mut process) => {
                    let no_mailbox = || {
                        ToolError::new(
                            ErrorKind::Unsupported.as_str(),
                            "This backend cannot carry a script's calls.",
                        )
                    };
                    let letters = process.letters.take().ok_or_else(no_mailbox)?;
                    return Ok((process, Inbox { letters, token, idle: None }));
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    if Some(python) != self.pythons.last() {
                        call.notice(format!("{python} does not exist, so the script did not run in that environment."));
                    }
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotDirectory | ErrorKind::Permission) =>
                {
                    return Err(call.session.shell.leave_lost_directory(backend, error).await);
                }
                Err(error) if error.kind() == ErrorKind::TooLarge => {
                    let message = format!(
                        "Nothing ran ({error}). Unset the session's largest exported variables."
                    );
                    return Err(ToolError::new(error.kind().as_str(), message));
                }
                Err(error) => return Err(error.into()),
            }
        }
        let message = match &options.python {
            Some(python) => format!("Python 3 is missing: the backend has no {python}. Correct code_execution.python."),
            None => "Python 3 is missing on the backend: there is no python3 on its PATH. Install it there, choose an \
                image that has it, or set code_execution.python. The other tools work without it."
                .into(),
        };
        Err(ToolError::new("python_missing", message))
    }

    fn request(
        &self,
        options: &Options,
        backend: &dyn Backend,
        token: &str,
        stubs: &str,
        program: &Program<'_>,
    ) -> ExecRequest {
        let facts = backend.facts();
        let mut dir = RunDir::new(&facts.scratch_dir);
        let mut place = |name: &str, content: Bytes| dir.files.push((name.to_owned(), content));
        place("hermes_tools.py", module(stubs).into());
        place("_errand_token", token.to_owned().into());
        place("_errand_mailbox.py", mailbox::CLIENT.into());
        place("_errand_run.py", include_str!("python/_errand_run.py").into());
        if options.mode == Mode::Confined {
            place("_errand_confine.py", include_str!("python/_errand_confine.py").into());
        }
        let mut request = ExecRequest::default();
        let main = match program {
            Program::Script { code, timeout, bytecode } => {
                place("script.py", Bytes::copy_from_slice(code.as_bytes()));
                request.timeout = Some(*timeout);
                if options.mode == Mode::Confined {
                    // No code that came from the target may run before the confinement.
                    request.side = Some(Bytes::new());
                    "_errand_run.py"
                } else {
                    request.side = Some(bytecode.clone());
                    place("_errand_start.py", include_str!("python/_errand_start.py").into());
                    "_errand_start.py"
                }
            }
            Program::Server => {
                place("_errand_serve.py", include_str!("python/_errand_serve.py").into());
                "_errand_serve.py"
            }
        };
        let Inheritance { cwd, mut env, umask } = self.inherited.clone();
        let umask = umask.map_or("-".into(), |umask| format!("{umask:o}"));
        request.argv = vec![format!("{}/{main}", dir.path), umask, options.mode.word().into()];
        if options.mode == Mode::Project {
            request.cwd = Some(cwd.clone());
            env.insert("PWD".into(), cwd);
        } else {
            request.cwd = Some(dir.path.clone());
            request
                .argv
                .extend([cwd, facts.home.clone()].into_iter().chain(env.get("HOME").cloned()));
            env.extend([
                ("TMPDIR".into(), dir.path.clone()),
                ("PYTHONNOUSERSITE".into(), "1".into()),
            ]);
        }
        let import_path = [dir.path.clone()]
            .into_iter()
            .chain(env.remove("PYTHONPATH"))
            .collect::<Vec<_>>()
            .join(":");
        env.insert("PYTHONPATH".into(), import_path);
        env.insert("PYTHONIOENCODING".into(), "utf-8".into());
        env.extend(
            ["PYTHONDONTWRITEBYTECODE", "PYTHONUTF8", "PYTHONUNBUFFERED"]
                .map(|name| (name.into(), "1".into())),
        );
        dir.mailbox = true;
        request.env = env.into_iter().collect();
        request.clear_env = true;
        request.run_dir = Some(dir);
        request.leftovers = Leftovers::End;
        request
    }
}

/// The source of `hermes_tools`.
pub(super) fn module(stubs: &str) -> String {
    format!("{}{stubs}", include_str!("python/hermes_tools.py"))
}
