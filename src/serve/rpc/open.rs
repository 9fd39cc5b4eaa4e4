//! Makes a session from what a client asks for.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use errand::{CancellationToken, Config, Error, Session};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::callbacks::{Client, Definition};
use super::programs::Running;
use crate::serve::allow;

type Settings = Map<String, Value>;

#[derive(Deserialize)]
pub struct Options {
    #[serde(flatten)]
    source: Source,
    tools: Vec<Definition>,
    has_policy: bool,
    /// For a fork: the parent session's id, its target, and what of that target to start from.
    pub fork: Option<(u32, String, String)>,
}

/// The inputs from which a client's config is built.
#[derive(Deserialize, Serialize)]
pub struct Source {
    config: Option<Base>,
    defaults: Settings,
    overrides: Settings,
    #[serde(default)]
    variables: BTreeMap<String, String>,
}

#[derive(Deserialize, Serialize)]
#[serde(untagged)]
enum Base {
    File(PathBuf),
    Settings(Settings),
}

impl Source {
    /// Builds the config. For a fork, `inherited` is used if the client gives no config of its own.
    pub fn config(&self, inherited: Option<Config>) -> Result<Config, Error> {
        let (mut config, own) = match &self.config {
            None => (inherited.map_or_else(Config::discover, Ok)?, Settings::new()),
            Some(Base::File(path)) => (Config::load(path)?, Settings::new()),
            Some(Base::Settings(settings)) => (Config::default(), settings.clone()),
        };
        for (name, value) in by_name(own).chain(by_name(self.overrides.clone())) {
            config = config.set(&name, value);
        }
        for (name, value) in by_name(self.defaults.clone()) {
            config = config.set_default(&name, value);
        }
        Ok(self.variables.iter().fold(config, |config, it| config.set_variable(it.0, it.1)))
    }
}

/// What a new session is made of.
pub enum Start {
    /// The config that the client describes.
    Anew,
    Fork(Box<Config>),
    /// The named session that this errand holds.
    Join(Session),
}

#[derive(Clone)]
pub struct OpenSession {
    pub session: Session,
    pub running: Running,
    /// Set for a view of the named session. It fires when the client leaves the session.
    pub left: Option<CancellationToken>,
    _listening: Option<Arc<allow::Listening>>,
    /// `None` if the session has no policy. Otherwise, the tools for which the policy does not need
    /// the working directory.
    without_directory: Option<Vec<String>>,
}

impl OpenSession {
    pub fn new(options: Options, start: Start, client: &Client) -> Result<Self, Error> {
        let of = |config: Config| (Session::builder(config.clone()), Some(config));
        let (mut builder, config) = match start {
            Start::Anew => of(options.source.config(None)?),
            Start::Fork(config) => of(options.source.config(Some(*config))?),
            Start::Join(session) => (session.view(), None),
        };
        let mut on_the_host = vec!["web_search".to_owned(), "web_extract".to_owned()];
        for definition in options.tools {
            on_the_host.push(definition.name.clone());
            builder = match definition.replace {
                true => builder.replace_tool(client.tool(definition)?),
                false => builder.tool(client.tool(definition)?),
            };
        }
        if options.has_policy {
            let client = client.clone();
            builder = builder.policy(move |request| client.clone().decide(request));
        }
        let session = builder.build()?;
        Ok(Self {
            left: config.is_none().then(CancellationToken::new),
            _listening: config.and_then(|it| allow::listen(&session, &it)).map(Arc::new),
            session,
            running: Running::default(),
            without_directory: options.has_policy.then_some(on_the_host),
        })
    }

    /// Whether the backend must be open before a call of `tool`, so that the policy sees its directory.
    /// A call that is for another target must not wait for this one.
    pub fn needs_directory(&self, tool: &str, arguments: &[u8]) -> bool {
        let may_go_elsewhere = || {
            let given: Settings = serde_json::from_slice(arguments).unwrap_or_default();
            ["on", "destination_on", "session_id"]
                .iter()
                .any(|key| given.get(*key).is_some_and(Value::is_string))
        };
        self.without_directory.as_ref().is_some_and(|tools| tools.iter().all(|name| name != tool))
            && !(self.session.targets().len() > 1 && may_go_elsewhere())
    }
}

/// Flattens sections into dotted names, so that each key is checked and overrides only itself.
fn by_name(settings: Settings) -> impl Iterator<Item = (String, Value)> {
    settings.into_iter().flat_map(|(name, value)| match value {
        Value::Object(section)
            if !name.contains('.') && section.keys().all(|key| !key.contains('.')) =>
        {
            section.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()
        }
        value => vec![(name, value)],
    })
}
