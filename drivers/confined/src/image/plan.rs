//! Describes the sandbox that the settings ask for.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use errand_core::images::{Mode, plain_user};
use errand_core::keys::{DISK, LIFETIME};
use errand_core::network::{HOSTS, RESOLV_CONF};
use errand_core::{DEFAULT_PATH, OpenRequest, Result, Settings, random_hex};
use errand_guest::sandbox::{Launch, OWN, Plan};

use super::store::{Image, SandboxRecord, Store, digest};
use crate::cgroup::{self, Groups, Limit};
use crate::kernel;
use crate::options::ENV;

pub const ONE_USER: &str = "The sandbox has one user, root, so a change of owner does nothing and no \
    program can become another user. For more, the user needs newuidmap, and 65536 ids in /etc/subuid \
    and /etc/subgid.";
/// What an entrypoint is given to run.
const COMMAND: [&str; 4] =
    ["/bin/sh", "-c", "while command -v sleep >/dev/null; do sleep 86400; done", "errand-keeper"];

static FILTERS: LazyLock<[Option<Vec<u8>>; 2]> =
    LazyLock::new(|| [kernel::filter(), kernel::ignoring_owners()]);

pub struct PlannedSandbox {
    pub id: String,
    pub directory: PathBuf,
    pub is_persistent: bool,
    pub fingerprint: String,
    pub has_egress: bool,
    pub notices: Vec<String>,
    /// With the image's user, unless the sandbox has only root.
    pub entrypoint: Launch,
    env: BTreeMap<String, String>,
    about: SandboxRecord,
    mode: Mode,
    is_run: bool,
    lifetime: u64,
}

impl PlannedSandbox {
    pub fn new(
        settings: &Settings,
        request: &OpenRequest,
        store: &Store,
        image: Image,
    ) -> Result<Self> {
        let (is_run, mut notices) = (Mode::is_run(settings)?, Vec::new());
        let mut user = image.config.user.clone().unwrap_or_default();
        if !store.tools.ids.are_several() {
            if let Some(name) = plain_user(&user).filter(|_| is_run) {
                let why =
                    format!("the image runs as {name}, which this sandbox cannot. {ONE_USER}");
                return Err(settings.invalid(&errand_core::keys::MODE, why));
            }
            user.clear();
            notices.push(ONE_USER.into());
        }
        if FILTERS[0].is_none() {
            notices.push("errand has no filter of system calls for this processor.".into());
        }
        if settings.is_set(&DISK) && settings.get::<u64>(&DISK)? > 0 {
            notices.push(format!(
                "{} is not applied: the sandbox writes to this machine's own disk.",
                DISK.name
            ));
        }
        let words = image.config.entrypoint.clone().filter(|it| is_run && it.concat() != "");
        let argv = words
            .map(|words| [words, COMMAND.map(String::from).into()].concat())
            .unwrap_or_default();
        // The id includes the image's layers, since a writable layer is valid only over its own
        // image.
        let id = match request.persistent {
            true => format!("{}-{:.12}", request.sandbox, digest(&image.layers)),
            false => format!("{}+{}", request.sandbox, random_hex(12)),
        };
        store.about(&id)?;
        let limits =
            Vec::from_iter(cgroup::limits(settings)?.iter().map(|it| (it.key.name, it.amount)));
        let config = serde_json::to_string(&image.config).unwrap_or_default();
        let env: BTreeMap<String, String> = settings.get(&ENV)?;
        if env.iter().any(|(name, value)| {
            name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
        }) {
            return Err(settings
                .invalid(&ENV, "a name is empty or holds '=', or a name or a value holds a NUL"));
        }
        Ok(Self {
            fingerprint: digest((&store.tools.guest, request.mode, is_run, limits, config, &env)),
            env,
            directory: store.sandbox(&id),
            id,
            is_persistent: request.persistent,
            has_egress: settings.boundary.egress.is_some(),
            notices,
            entrypoint: Launch { user, argv },
            about: SandboxRecord {
                name: request.sandbox.clone(),
                is_persistent: request.persistent,
                image,
            },
            mode: request.mode,
            is_run,
            lifetime: settings.seconds(&LIFETIME)?.as_millis() as u64,
        })
    }

    pub fn has_entrypoint(&self) -> bool {
        !self.entrypoint.argv.is_empty()
    }

    pub fn plan(&self, store: &Store, groups: &Groups, limits: &[Limit]) -> Plan {
        let (image, has_one_user) = (&self.about.image, !store.tools.ids.are_several());
        let mut env = vec![format!("PATH={DEFAULT_PATH}"), "HOSTNAME=sandbox".into()];
        let mut files = vec![
            ("hosts".into(), format!("{HOSTS}127.0.0.1 sandbox\n"), true),
            ("resolv.conf".into(), RESOLV_CONF.into(), true),
            ("hostname".into(), "sandbox\n".into(), true),
        ];
        if has_one_user {
            // apt would become another user to download.
            files.push(("apt.conf".into(), "APT::Sandbox::User \"root\";\n".into(), false));
            env.push(format!("APT_CONFIG={OWN}/apt.conf"));
        }
        env.extend(image.config.env.iter().flatten().cloned());
        env.extend(self.env.iter().map(|(name, value)| format!("{name}={value}")));
        Plan {
            directory: self.directory.clone(),
            about: serde_json::to_string(&self.about).unwrap_or_default(),
            store: store.layers(),
            layers: image.layers.iter().rev().cloned().collect(),
            lifetime: self.is_persistent.then_some(self.lifetime),
            fingerprint: self.fingerprint.clone(),
            groups: groups.entries.clone(),
            filters: FILTERS[..if has_one_user { 2 } else { 1 }]
                .iter()
                .flatten()
                .cloned()
                .collect(),
            may_gain_privileges: self.is_run,
            // Files in `/dev/shm` use memory and outlive their writers, so they get only half of
            // it.
            shared_memory: cgroup::most_memory(limits) / 2,
            files,
            env,
            cwd: format!(
                "/{}",
                image.config.working_dir.as_deref().unwrap_or_default().trim_start_matches('/')
            ),
            own_directories: Vec::from_iter(
                (self.mode == Mode::Hardened).then(|| "/workspace".into()),
            ),
            entrypoint: self.entrypoint.clone(),
        }
    }
}
