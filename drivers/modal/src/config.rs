//! The driver's settings and credentials, checked once.

use std::path::PathBuf;

use errand_core::images::describe_sandbox;
use errand_core::{Result, Settings, keys};
use serde::Serialize;

errand_core::define_keys! { KEYS:
    IMAGE = "terminal.modal_image", Text, "nikolaik/python-nodejs:python3.11-nodejs20",
        "The image of a Modal sandbox: a registry reference, or the `im-…` id of an image that Modal \
     already has.";
    PYTHON = "terminal.modal_python", Path, "python3",
        "The Python on the host that has Modal's SDK. A bare name is looked up in `PATH`.";
    SNAPSHOT = "terminal.modal_snapshot_seconds", Number, "900",
        "How often a session saves the files of a persistent Modal sandbox. It also does as it ends.";
    MODE = "terminal.modal_mode", Choice(&["auto", "direct", "managed"]), "auto",
        "`auto` and `direct` both use your own Modal account. `managed` is not offered.";
}

/// The variables by which the SDK finds its account. They may also come from the `.env` file.
const ACCOUNT: [&str; 7] = [
    "HOME",
    "MODAL_CONFIG_PATH",
    "MODAL_ENVIRONMENT",
    "MODAL_PROFILE",
    "MODAL_SERVER_URL",
    "MODAL_TOKEN_ID",
    "MODAL_TOKEN_SECRET",
];

/// Modal ends every sandbox within a day.
const MAX_LIFETIME: f64 = 86_400.0;

pub(crate) struct Config {
    pub python: PathBuf,
    pub account: Vec<(&'static str, Option<String>)>,
    pub plan: Plan,
    pub notices: Vec<String>,
    pub description: String,
}

/// The settings that are sent to the bridge. This mirrors `Plan` in `sandboxes.py`.
#[derive(Serialize)]
pub(crate) struct Plan {
    pub image: String,
    cpu: f64,
    memory: u32,
    lifetime: u64,
    snapshot_seconds: f64,
    state_dir: String,
}

impl Config {
    pub fn read(settings: &Settings) -> Result<Self> {
        // Falling back to `direct` would bill an account that the owner did not choose.
        if settings.get::<String>(&MODE)? == "managed" {
            let why = "errand has no managed Modal: choose direct, to use your own Modal account";
            return Err(settings.invalid(&MODE, why));
        }
        let image: String = settings.get(&IMAGE)?;
        // Validate the name, since the SDK puts it into a Dockerfile.
        if !image.chars().all(|c| c.is_ascii_graphic()) || image.starts_with('-') {
            return Err(settings.invalid(&IMAGE, "give one image reference, such as python:3.12"));
        }
        let description = describe_sandbox(settings, "a Modal sandbox", &image, false)?;
        let mut notices = Vec::new();
        if settings.is_set(&keys::DISK) && settings.get::<u64>(&keys::DISK)? > 0 {
            notices
                .push("Modal has no disk limit, so terminal.container_disk is not applied".into());
        }
        let lifetime = settings.seconds(&keys::LIFETIME)?.as_secs_f64();
        if lifetime > MAX_LIFETIME {
            notices.push("Modal ends a sandbox after a day, whatever its lifetime".into());
        }
        // The working directory may have changed by the time that a bridge starts.
        let state_dir = std::path::absolute(settings.state_dir()?.join("modal")).ok();
        let state_dir = state_dir.and_then(|dir| dir.into_os_string().into_string().ok());
        let why = "give an absolute path in UTF-8";
        let plan = Plan {
            image,
            cpu: settings.get(&keys::CPU)?,
            memory: settings.get(&keys::MEMORY)?,
            lifetime: lifetime.ceil().clamp(1.0, MAX_LIFETIME) as u64,
            snapshot_seconds: settings.seconds(&SNAPSHOT)?.as_secs_f64(),
            state_dir: state_dir.ok_or_else(|| settings.invalid(&keys::SANDBOX_DIR, why))?,
        };
        let account = ACCOUNT.map(|name| (name, settings.variable(name))).into();
        Ok(Self { python: settings.get(&PYTHON)?, account, plan, notices, description })
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.account.iter().find(|(known, _)| *known == name)?.1.as_deref()
    }
}
