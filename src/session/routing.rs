//! Which targets a call acts on, and how a model is told to choose them.

use std::sync::Arc;

use serde_json::{Value, json};

use super::targets::{self, Configured, SCRIPT_TARGETS};
use crate::config::targets::{DEFAULT, reword};
use crate::targets::jobs::target_in;
use crate::tool::{Routing, coerce};
use crate::{Origin, Tool, ToolError};

const ON: &str = "on";
const SOURCE_ON: &str = "source_on";
const DESTINATION_ON: &str = "destination_on";

pub(super) struct Route {
    /// The target that the call may change.
    pub to: Arc<Configured>,
    /// The targets that the call only reads.
    pub others: Vec<Arc<Configured>>,
}

impl Route {
    pub(super) fn to(target: &Arc<Configured>) -> Self {
        Self { to: target.clone(), others: Vec::new() }
    }

    /// Finds the targets of a call. `own` is used if the call names none. For a script's call, it
    /// is the target on which the script runs.
    pub(super) fn find(
        all: &[Arc<Configured>],
        own: &Arc<Configured>,
        routing: Routing,
        arguments: &Value,
    ) -> Result<Self, ToolError> {
        let named = |name: &str| targets::find(all, name).cloned().map_err(ToolError::from);
        let given = |key: &str| match &arguments[key] {
            Value::Null => Ok(None),
            value => match coerce(value.clone(), &json!({"type": "string"})) {
                Ok(Value::String(name)) if name.is_empty() => Ok(None),
                Ok(Value::String(name)) => named(&name).map(Some),
                _ => Err(ToolError::invalid(format!("`{key}` must be the name of one target."))),
            },
        };
        let chosen = |key: &str| given(key).map(|found| found.unwrap_or_else(|| own.clone()));
        let of_job = arguments["session_id"].as_str().filter(|_| all.len() > 1);
        Ok(match routing {
            Routing::Nowhere => Self::to(own),
            Routing::Between if !arguments[ON].is_null() => {
                let why =
                    format!("Name the two targets with `{SOURCE_ON}` and `{DESTINATION_ON}`.");
                return Err(ToolError::invalid(why));
            }
            Routing::Between => {
                Self { to: chosen(DESTINATION_ON)?, others: vec![chosen(SOURCE_ON)?] }
            }
            Routing::Jobs if arguments["action"] == "list" && given(ON)?.is_none() => {
                let is_in_use = |it: &&Arc<Configured>| it.target.is_in_use();
                let others = all.iter().filter(|it| it.name() != own.name()).filter(is_in_use);
                Self { to: own.clone(), others: others.cloned().collect() }
            }
            Routing::Jobs => match of_job.filter(|_| arguments["action"] != "list") {
                Some(id) => given(ON).and(named(target_in(id))).map(|it| Self::to(&it))?,
                None => Self::to(&chosen(ON)?),
            },
            Routing::One => Self::to(&chosen(ON)?),
        })
    }

    /// All the targets involved, without listing `to` twice.
    pub(super) fn all(&self) -> Vec<&Arc<Configured>> {
        self.others.iter().filter(|it| it.name() != self.to.name()).chain([&self.to]).collect()
    }

    pub(super) fn check(&self, own: &Configured, origin: Origin) -> Result<(), ToolError> {
        let is_closed = |it: &&Arc<Configured>| !own.lets_scripts_reach(it);
        let Some(other) =
            self.all().into_iter().find(is_closed).filter(|_| origin == Origin::Script)
        else {
            return Ok(());
        };
        let key = match own.name() {
            DEFAULT => SCRIPT_TARGETS.name.into(),
            name => reword(name, SCRIPT_TARGETS.name),
        };
        let why = format!(
            "A script on `{}` may not act on `{}`. Make that call directly, or ask the owner to add it to {key}.",
            own.name(),
            other.name()
        );
        Err(ToolError::new("refused", why))
    }
}

/// Gives `tool` the arguments that choose among `all`.
pub(super) fn offer_choice(tool: &mut Tool, all: &[Arc<Configured>]) {
    let names = Vec::from_iter(all.iter().map(|it| it.name()));
    let listed = Vec::from_iter(all.iter().map(|it| format!("{} ({})", it.name(), it.driver)));
    let choice = format!("{}. By default `{DEFAULT}`; in a script, its own.", listed.join(", "));
    let arguments = match tool.routing {
        Routing::Nowhere => vec![],
        Routing::One if tool.spec.programmatic => {
            vec![(
                ON,
                format!("The target that runs the script: {}.{}", listed.join(", "), reach(all)),
            )]
        }
        Routing::One => vec![(ON, format!("The target, for this call alone: {choice}"))],
        Routing::Jobs => {
            vec![(ON, "For `list`: only this target. A job's id finds its own.".into())]
        }
        Routing::Between => vec![
            (SOURCE_ON, format!("The target that has `source`: {choice}")),
            (DESTINATION_ON, "The target that gets the copy, chosen in the same way.".into()),
        ],
    };
    for (name, help) in arguments {
        tool.add_argument(name, json!({"type": "string", "enum": names, "description": help}));
    }
}

/// Sentences for the tool's description that say which targets' scripts may act on which others.
fn reach(all: &[Arc<Configured>]) -> String {
    let sentence = |own: &Arc<Configured>| {
        let others = all.iter().filter(|it| it.name() != own.name() && own.lets_scripts_reach(it));
        let others = Vec::from_iter(others.map(|it| it.name())).join(", ");
        (!others.is_empty())
            .then(|| format!(" A script on {} may also give `on`: {others}.", own.name()))
    };
    format!(" Its calls act there.{}", String::from_iter(all.iter().filter_map(sentence)))
}
