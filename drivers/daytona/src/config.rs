//! The driver's settings and credentials, checked once.

use std::net::IpAddr;

use errand_core::images::describe_sandbox;
use errand_core::{Error, ErrorKind, Key, Result, Settings, keys};
use reqwest::Url;
use serde::Serialize;

errand_core::define_keys! { KEYS:
    IMAGE = "terminal.daytona_image", Text, "nikolaik/python-nodejs:python3.11-nodejs20",
        "The image of a Daytona sandbox: a registry reference, or the `img_…` id of an image that \
     Daytona already has.";
}

const DEFAULT_URL: &str = "https://api.daytona.com";

/// The URL of the older API on Daytona's public service.
const OLDER_URL: &str = "https://app.daytona.io/api";

pub(crate) struct Config {
    pub url: Url,
    pub api_key: String,
    pub image: String,
    pub limits: Limits,
    /// How many seconds a sandbox keeps running after errand last renewed it.
    pub lifetime: u64,
    pub notices: Vec<String>,
    pub description: String,
}

/// A sandbox's limits, under the API's names. Daytona applies its own cap to any left out.
#[derive(Debug, Serialize)]
pub(crate) struct Limits {
    #[serde(skip_serializing_if = "Option::is_none")]
    cores_max: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_max_mib: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    disk_max_mib: Option<i32>,
}

impl Limits {
    /// The limits in a form for a label, with 0 for none.
    pub fn summary(&self) -> String {
        let cores = self.cores_max.unwrap_or_default();
        let [memory, disk] =
            [self.memory_max_mib, self.disk_max_mib].map(Option::unwrap_or_default);
        format!("cpu-{cores}.memory-{memory}.disk-{disk}")
    }
}

impl Config {
    pub fn read(settings: &Settings) -> Result<Self> {
        let image: String = settings.get(&IMAGE)?;
        if !image.chars().all(|c| c.is_ascii_graphic()) {
            return Err(settings.invalid(&IMAGE, "give one image reference, such as python:3.12"));
        }
        let cpu: f64 = settings.get(&keys::CPU)?;
        let cores = (cpu * 2.0).ceil() / 2.0;
        let description = describe_sandbox(settings, "a Daytona sandbox", &image, false)?;
        let mut notices = Vec::new();
        if cores > cpu {
            notices.push(format!("Daytona counts in half cores, so the CPU limit is {cores}"));
        }
        let megabytes = |key: &Key| match i32::try_from(settings.get::<u64>(key)?) {
            Ok(size) => Ok((size > 0).then_some(size)),
            Err(_) => Err(settings.invalid(key, format!("Daytona takes up to {} MB", i32::MAX))),
        };
        let limits = Limits {
            cores_max: (cores > 0.0).then_some(cores),
            memory_max_mib: megabytes(&keys::MEMORY)?,
            disk_max_mib: megabytes(&keys::DISK)?,
        };
        let lifetime = settings.seconds(&keys::LIFETIME)?.as_secs_f64().ceil().max(1.0) as u64;
        Ok(Self {
            url: url(settings)?,
            api_key: api_key(settings)?,
            image,
            limits,
            lifetime,
            notices,
            description,
        })
    }
}

fn api_key(settings: &Settings) -> Result<String> {
    let why = match settings.variable("DAYTONA_API_KEY") {
        Some(key) if key.chars().all(|c| c.is_ascii_graphic()) => return Ok(key),
        Some(_) => "DAYTONA_API_KEY holds a space or a character that no key has: copy it again",
        None => {
            "the daytona backend needs DAYTONA_API_KEY: set it in the environment, or in the .env \
             beside the config file. The driver is experimental: it has never run against the real \
             service"
        }
    };
    Err(Error::new(ErrorKind::Config, why))
}

fn url(settings: &Settings) -> Result<Url> {
    let given = settings.variable("DAYTONA_V2_API_URL");
    let older = settings.variable("DAYTONA_API_URL");
    // Falling back to the public service would send it the key of a private one.
    if given.is_none() && older.is_some_and(|url| url.trim_end_matches('/') != OLDER_URL) {
        let why = "DAYTONA_API_URL names a server for Daytona's older API, and errand speaks only \
                   v2: set DAYTONA_V2_API_URL, or unset DAYTONA_API_URL to use the public service";
        return Err(Error::new(ErrorKind::Config, why));
    }
    private_url(given.as_deref().unwrap_or(DEFAULT_URL)).ok_or_else(|| {
        let why = "DAYTONA_V2_API_URL must be an https URL (or http on loopback) with no user name";
        Error::new(ErrorKind::Config, why)
    })
}

/// Parses a URL that is safe to send a secret to: HTTPS or loopback, with no credentials.
pub(crate) fn private_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok()?;
    let hidden = url.scheme() == "https" || url.scheme() == "http" && is_loopback(&url);
    (hidden && url.username().is_empty() && url.password().is_none()).then_some(url)
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<Config> {
        let mut settings = Settings::default();
        let base = [("DAYTONA_API_KEY", "k"), ("DAYTONA_API_URL", ""), ("DAYTONA_V2_API_URL", "")];
        for (name, value) in base.iter().chain(variables) {
            settings.set_variable(name, value);
        }
        Config::read(&settings)
    }

    #[test]
    fn a_secret_goes_only_over_tls_or_loopback() {
        for good in
            ["https://a.example/x", "http://127.0.0.1:1", "http://[::1]", "http://localhost"]
        {
            assert!(private_url(good).is_some(), "{good}");
        }
        for bad in ["http://a.example", "http://localhost.example", "https://u:p@a.example", "a"] {
            assert!(private_url(bad).is_none(), "{bad}");
        }
    }

    #[test]
    fn the_key_of_a_private_server_is_not_sent_to_the_public_one() {
        let error = read(&[("DAYTONA_API_URL", "https://own.example/api")]).err().unwrap();
        assert!(error.to_string().contains("set DAYTONA_V2_API_URL"), "{error}");
        let config = read(&[("DAYTONA_API_URL", OLDER_URL)]).unwrap();
        assert_eq!(config.url.as_str(), "https://api.daytona.com/");
    }

    #[test]
    fn a_missing_or_mangled_key_is_named_but_not_shown() {
        for key in ["", "dtn_secret\n"] {
            let error = read(&[("DAYTONA_API_KEY", key)]).err().unwrap().to_string();
            assert!(error.contains("DAYTONA_API_KEY") && !error.contains("dtn_"), "{error}");
        }
    }
}
