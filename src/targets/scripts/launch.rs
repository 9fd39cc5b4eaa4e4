//! Chooses a script's Python, directory and environment, and starts it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use errand_core::images::lent;
use errand_core::{
    Backend, ErrorKind, ExecRequest, Leftovers, Links, Process, RunDir, mailbox, random_hex,
};

use super::rpc::Inbox;
use super::{Mode, Options, Script};
use crate::targets::shell::{ExportScope, Inheritance};
use crate::targets::{Context, Failure, Target};

/// What a Python process is started for.
#[derive(Clone, Copy)]
pub(super) enum Program {
    Script,
    PersistentInterpreter,
}

pub(super) struct Launch {
    /// The interpreters to try, in order.
    pub pythons: Vec<String>,
    pub inherited: Inheritance,
    pub backend: Arc<dyn Backend>,
    /// The command of errand's helper, if that is to confine the script.
    helper: Option<Vec<String>>,
}

impl Launch {
    pub(super) async fn plan(
        target: &Target,
        context: &Context,
        options: &Options,
    ) -> Result<Self, Failure> {
        let backend = target.backend(context).await?;
        let share =
            if options.mode == Mode::Project { ExportScope::All } else { ExportScope::Narrow };
        let mut inherited = target.shell.inheritance(context, &backend, share).await?;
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
            // Commands must not be able to choose the Python that confines a script.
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
            // The target's own Python may need this to start.
            let libraries = facts.env.get_key_value("LD_LIBRARY_PATH");
            inherited.env.extend(libraries.map(|(name, value)| (name.clone(), value.clone())));
        }
        let facts = backend.facts();
        match &options.python {
            Some(python) => pythons.push(python.clone()),
            None if facts.python.as_deref() == Some(lent::PROGRAM) => {
                pythons.push(lent::PROGRAM.into());
            }
            // On macOS, running the stub `/usr/bin/python3` would open a dialog.
            None if facts.os == "Darwin" && facts.python.is_none() => {
                let dirs = inherited.env.get("PATH").into_iter().flat_map(|path| path.split(':'));
                for dir in dirs.filter(|dir| dir.starts_with('/') && *dir != "/usr/bin") {
                    let python = format!("{dir}/python3");
                    if backend.stat(&python, Links::Follow).await.is_ok() {
                        pythons.push(python);
                        break;
                    }
                }
            }
            None => pythons.push("python3".into()),
        }
        let helper = match options.mode {
            // If the target cannot confine a script, it runs unconfined, and its result says so.
            Mode::Confined => match context.unless_cancelled(backend.helper()).await? {
                Err(why) if why.kind() == ErrorKind::Unsupported => None,
                found => Some(found?),
            },
            Mode::Project | Mode::Strict => None,
        };
        Ok(Self { pythons, inherited, backend, helper })
    }

    /// Starts Python. Returns the process, its mailbox, and the path of its run directory.
    pub(super) async fn start(
        &self,
        target: &Target,
        context: &Context,
        script: &Script<'_>,
        program: Program,
    ) -> Result<(Process, Inbox, String), Failure> {
        let (backend, token) = (&*self.backend, random_hex(32));
        for python in &self.pythons {
            let dir = RunDir::new(&backend.facts().scratch_dir);
            let path = dir.path.clone();
            let mut request = self.request(script, dir, &token, program);
            request.argv.insert(0, python.clone());
            match context.unless_cancelled(backend.exec(request)).await? {
                Ok(mut process) => {
                    let letters = process.letters.take().ok_or(Failure::NoMailbox)?;
                    return Ok((process, Inbox { letters, token, idle: None }, path));
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    if Some(python) != self.pythons.last() {
                        context.notice(format!("{python} does not exist, so the script did not run in that environment."));
                    }
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotDirectory | ErrorKind::Permission) =>
                {
                    return Err(target.shell.leave_lost_directory(backend, error).await);
                }
                Err(error) if error.kind() == ErrorKind::TooLarge => {
                    return Err(Failure::EnvironmentTooLarge(error));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Err(Failure::NoPython(script.options.python.clone()))
    }

    fn request(
        &self,
        script: &Script<'_>,
        mut dir: RunDir,
        token: &str,
        program: Program,
    ) -> ExecRequest {
        let (Script { code, options, module, .. }, facts) = (script, self.backend.facts());
        let mut place = |name: &str, content: Bytes| dir.files.push((name.to_owned(), content));
        place("hermes_tools.py", module.clone().into());
        place("_errand_token", token.to_owned().into());
        place("_errand_mailbox.py", mailbox::CLIENT.into());
        place("_errand_start.py", include_str!("python/_errand_start.py").into());
        place("_errand_run.py", include_str!("python/_errand_run.py").into());
        place("_errand_show.py", include_str!("python/_errand_show.py").into());
        place("_errand_await.py", include_str!("python/_errand_await.py").into());
        if self.helper.is_some() {
            place("_errand_confine.py", include_str!("python/_errand_confine.py").into());
        }
        let mut request = ExecRequest::default();
        let main = match program {
            Program::Script => {
                place("script.py", Bytes::copy_from_slice(code.as_bytes()));
                if !script.argv.is_empty() {
                    place("_errand_argv", script.argv.join("\0").into());
                }
                request.timeout = Some(script.timeout);
                request.side = (options.mode == Mode::Confined).then(Bytes::new);
                "_errand_run"
            }
            Program::PersistentInterpreter => {
                place("_errand_imports.py", include_str!("python/_errand_imports.py").into());
                place("_errand_cell.py", include_str!("python/_errand_cell.py").into());
                place("_errand_serve.py", include_str!("python/_errand_serve.py").into());
                "_errand_serve"
            }
        };
        let Inheritance { cwd, mut env, umask } = self.inherited.clone();
        let umask = umask.map_or("-".into(), |umask| format!("{umask:o}"));
        request.argv = vec![
            format!("{}/_errand_start.py", dir.path),
            main.into(),
            umask,
            options.mode.word().into(),
        ];
        if options.mode == Mode::Project {
            request.cwd = Some(cwd.clone());
            env.insert("PWD".into(), cwd);
        } else {
            request.cwd = Some(dir.path.clone());
            if let Some(helper) = &self.helper {
                let hidden = [cwd, facts.home.clone()].into_iter().chain(env.get("HOME").cloned());
                let hidden = Vec::from_iter(hidden.filter(|dir| dir.starts_with('/')));
                let (module, end) = (["_errand_confine".to_owned()], ["--".to_owned()]);
                request.argv.splice(1..1, [&module[..], helper, &end, &hidden, &end].concat());
            }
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
