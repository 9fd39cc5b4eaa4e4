//! Plans a sandbox, starts it, and says what to do if that fails.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use errand_autorun::Watch;
use errand_core::host::blocking;
use errand_core::keys::{BUILD, PERSISTENT, SNAPSHOT};
use errand_core::{
    Backend, Error, OpenRequest, Provider, Removal, Result, SandboxInfo, Settings, connect,
};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::cgroup::{self, Groups, Limit};
use crate::covers::Covers;
use crate::kernel::{self, Mounts};
use crate::layout::{Layout, real};
use crate::options::{IMAGE, Options};
use crate::preparation::{Prepared, bubblewrap, prepare, unavailable};
use crate::sandbox::{Sandbox, Start};
use crate::{hints, image, store, system};

struct Confined {
    options: Arc<Options>,
    limits: Vec<Limit>,
}

pub fn build(settings: &Settings) -> Result<Arc<dyn Provider>> {
    if [&IMAGE, &BUILD, &SNAPSHOT].iter().any(|key| settings.is_set(key)) {
        return image::provider(settings);
    }
    Ok(Arc::new(Confined {
        options: Arc::new(Options::new(settings)?),
        limits: cgroup::limits(settings)?,
    }))
}

/// Puts bubblewrap's own complaint first, with its remedy.
fn explain(error: Error, program: &Path) -> Error {
    let text = error.to_string();
    let Some(said) = text.find("bwrap: ").and_then(|at| text[at..].lines().next()) else {
        return error;
    };
    let is_forbidden =
        ["namespace", "uid map", "RTM_NEW", "Operation not permitted", "make / slave"]
            .iter()
            .any(|sign| said.contains(sign));
    if !is_forbidden {
        return unavailable(format!("{said}. Check the paths in the terminal.confined_* settings"));
    }
    let program = real(program);
    unavailable(format!(
        "this system forbids bubblewrap its namespaces, so nothing ran ({said}).\n\
         On Ubuntu 24.04 and 24.10, save this AppArmor profile as /etc/apparmor.d/bwrap, and run \
         `sudo apparmor_parser -r /etc/apparmor.d/bwrap`:\n  \
         abi <abi/4.0>,\n  profile bwrap {} flags=(unconfined) {{\n    userns,\n  }}\n\
         Later releases have a stricter one for /usr/bin/bwrap, so use the system's bubblewrap there. \
         Elsewhere, raise the sysctl user.max_user_namespaces. Inside a container, use another backend",
        program.display()
    ))
}

impl Confined {
    /// Checks a sandbox that has started, and gives it the rest of its mounts. No command has run
    /// yet.
    async fn complete(
        &self,
        backend: &dyn Backend,
        sandbox: &Sandbox,
        covers: impl FnOnce(i32, Mounts) -> Covers,
    ) -> Result<()> {
        if !backend.capabilities().resident {
            let why = backend.facts().notices.last().cloned().unwrap_or_default();
            return Err(unavailable(format!("the confined backend needs errand's guest. {why}")));
        }
        let failed = |why| {
            unavailable(format!(
                "cannot complete the sandbox's mounts, which takes Linux 5.12: {why}"
            ))
        };
        let pid = sandbox.first_process().map_err(failed)?;
        cgroup::check(&self.limits, &sandbox.groups.applied(pid), &self.options.settings)?;
        let (covers, has_egress) =
            (Arc::new(covers(pid, Mounts::of(pid).map_err(failed)?)), sandbox.has_egress);
        let own = covers.clone();
        blocking(move || {
            if has_egress {
                // If this fails, the DNS server fails too, and that failure is reported to the
                // session.
                let _ = kernel::open_low_ports(pid);
            }
            own.complete().map_err(failed)
        })
        .await?;
        sandbox.watch.attach(covers).await
    }
}

#[async_trait]
impl Provider for Confined {
    async fn open(&self, request: &OpenRequest) -> Result<Arc<dyn Backend>> {
        let (options, limits, own) = (self.options.clone(), self.limits.clone(), request.clone());
        let (prepared, groups) = blocking(move || {
            let prepared = prepare(&options, &own, &limits)?;
            Ok((prepared, Groups::new(&limits)))
        })
        .await?;
        let Prepared { program, directory, arguments, mut layout, plan, store } = prepared;
        let staged = Vec::from_iter(plan.stages().map(|it| it.0.to_owned()));
        let lasting = request.persistent.then(|| store.dir.clone());
        let sandbox = Arc::new(Sandbox {
            program,
            directory,
            groups,
            watch: Watch::start(plan, request.notices.clone())?,
            refusals: hints::refusals(&layout, &self.options),
            has_egress: self.options.settings.boundary.egress.is_some(),
            project: layout.project.clone(),
            base: real(&self.options.base),
            notices: std::mem::take(&mut layout.notices),
            java_stores: std::mem::take(&mut layout.java_stores),
            start: Mutex::new(Some(Start { arguments, store })),
            stop: CancellationToken::new(),
            ended: CancellationToken::new(),
        });
        let backend =
            connect(sandbox.clone(), request).await.map_err(|it| explain(it, &sandbox.program))?;
        let covers = |first_process, mounts| Covers {
            first_process,
            mounts,
            all: Mutex::new(layout.covers.clone()),
            layout,
            patterns: self.options.hidden_patterns.clone(),
            staged,
            store: lasting,
            stop: sandbox.stop.clone(),
        };
        match self.complete(&*backend, &sandbox, covers).await {
            Ok(()) => Ok(backend),
            Err(why) => backend.close().await.and(Err(why)),
        }
    }

    fn description(&self) -> Option<String> {
        let Options { project, writable, settings, .. } = &*self.options;
        let more = if writable.is_empty() { "" } else { " and paths that the user listed" };
        let network = if settings.boundary.egress.is_some() {
            ""
        } else {
            " It has no network but its own localhost."
        };
        let fate = if settings.get(&PERSISTENT).ok()? { "$HOME lasts" } else { "thrown away" };
        let less = if settings.boundary.has_a_copy {
            ""
        } else {
            ", less hooks and the settings of editors and agents"
        };
        Some(format!(
            "Commands run in a sandbox on the user's Linux machine. They can change only the project, \
             {:.100}{more}{less}. The system is read-only, so apt \
             fails. $HOME and /tmp are private ({fate}); the user's other files are absent.{network}",
            project.to_string_lossy()
        ))
    }

    fn caveat(&self) -> Option<String> {
        cgroup::caveat(&self.limits)
    }

    async fn endpoint(&self) -> Result<String> {
        let layout = Layout::new(&self.options, Path::new(""), Path::new(""))?;
        Ok(bubblewrap(&self.options, &layout)?.display().to_string())
    }

    fn can_close_network(&self) -> bool {
        true
    }

    fn shows_copies(&self) -> bool {
        true
    }

    fn hidden_paths(&self) -> Vec<PathBuf> {
        let matched = self.options.hidden_patterns.iter().flat_map(|it| it.find());
        let own = system::errands_directories(&self.options).into_iter().flatten();
        self.options.hidden.iter().cloned().chain(matched).chain(own).map(|it| real(&it)).collect()
    }

    async fn remove_snapshot(&self, id: &str) -> Result<()> {
        image::Store::new(&self.options.settings)?.remove_snapshot(id).await
    }

    async fn list(&self) -> Result<Vec<SandboxInfo>> {
        let options = self.options.clone();
        blocking(move || store::list(&options.settings, &options.project)).await
    }

    /// A sandbox ends with its session, so all that there is to remove is its home.
    async fn destroy(&self, sandbox: &SandboxInfo, removal: Removal) -> Result<()> {
        match removal {
            Removal::WithData => store::remove(&self.options.settings, &sandbox.id).await,
            Removal::KeepData if sandbox.in_use => Err(Error::new(
                errand_core::ErrorKind::Unsupported,
                "a confined sandbox ends only with its session",
            )),
            Removal::KeepData => Ok(()),
        }
    }
}
