//! What a tool is. One definition gives its schema, its Python stub and its handler.

mod arguments;
mod call;
mod result;
pub(crate) mod schema;
mod seconds;
pub(crate) mod stubs;

use std::collections::HashSet;
use std::sync::Arc;

use errand_core::{Error, ErrorKind};
use futures::FutureExt;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub(crate) use self::arguments::{coerce, unquoted};
pub(crate) use self::call::Registry;
pub use self::call::{Call, Origin};
pub use self::result::{ToolError, ToolResult};
use self::schema::Parameter;
pub(crate) use self::seconds::Seconds;

pub(crate) type Object = Map<String, Value>;
type Describe = dyn Fn(&dyn Registry) -> String + Send + Sync;
type Handler = dyn Fn(Object, Call) -> BoxFuture<'static, Result<Object, ToolError>> + Send + Sync;

/// The definition of a tool that is shown to a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ToolSpec {
    /// The name to call it by.
    pub name: String,
    /// What it does, and when to use it.
    pub description: String,
    /// A flat JSON schema of its arguments.
    pub input_schema: Map<String, Value>,
    /// Whether it changes nothing.
    pub read_only: bool,
    /// Whether it sends its arguments out from the host, whatever network the sandbox has.
    #[serde(skip)]
    pub leaves_the_host: bool,
    /// Whether it only runs other tools, so that an agent loop may refund an iteration that
    /// called nothing else.
    pub programmatic: bool,
}

/// How a call of a tool chooses its targets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Routing {
    /// The call has no argument that chooses a target.
    Nowhere,
    /// The `on` argument names one target.
    One,
    /// A job's id or the `on` argument chooses the target.
    Jobs,
    /// The `source_on` and `destination_on` arguments each name a target.
    Between,
}

/// What a session needs to know about a tool's behaviour. A tool that replaces a built-in one
/// inherits this from it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Behaviour {
    /// The argument that a shell may run, and that `approvals.deny` therefore checks.
    pub command: Option<&'static str>,
    /// The argument that names the directory of one call.
    pub workdir: Option<&'static str>,
    /// Whether the tool is unusable while the backend cannot be opened.
    pub needs_backend: bool,
    /// Whether a call starts a program that the caller wrote.
    pub runs_code: bool,
    /// A sentence that is added to the session's instructions while the tool is offered.
    pub advice: Option<&'static str>,
}

/// A tool that models and scripts can call. Its handler runs in the host.
#[derive(Clone)]
pub struct Tool {
    pub(crate) spec: ToolSpec,
    /// The arguments, in the order of the argument struct's fields. The stub uses the same order.
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) handler: Arc<Handler>,
    /// Another name by which the tool can be called. It is not advertised.
    pub(crate) alias: Option<&'static str>,
    pub(crate) routing: Routing,
    pub(crate) behaviour: Behaviour,
    pub(crate) toolset: String,
    pub(crate) in_scripts: bool,
    pub(crate) stops_itself: bool,
    /// Whether the arguments are passed on unchecked, for another program to validate.
    pub(crate) any_arguments: bool,
    pub(crate) failure_keys: fn(&ToolError) -> Value,
    /// Whether a direct call with these arguments gets checkpoints, unless the tool is read-only.
    pub(crate) is_watched: fn(&Object) -> bool,
    /// Whether the tool [claims](Call::claim) each file that it changes. If so, changes to other
    /// files are not attributed to it.
    pub(crate) claims_its_files: bool,
    pub(crate) unavailable: Option<String>,
    /// Builds the description, if that depends on the session's other tools.
    pub(crate) describe: Option<Arc<Describe>>,
    /// The stub's docstring, if the usual description mentions features that scripts cannot use.
    pub(crate) script_description: Option<String>,
}

impl Tool {
    /// Defines a tool, in the toolset `custom`.
    ///
    /// `A` is a struct: its fields are the arguments, and their doc comments are what a model
    /// reads. A result that is not a JSON object is returned as `{"result": …}`. If the call is
    /// cancelled, the handler's future is dropped.
    pub fn new<A, R, F>(
        name: impl Into<String>,
        description: impl Into<String>,
        handler: impl Fn(A, Call) -> F + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + JsonSchema,
        R: Serialize,
        F: Future<Output = Result<R, ToolError>> + Send + 'static,
    {
        let (input_schema, parameters) = schema::of::<A>();
        let handler = move |arguments: Object, call: Call| {
            let parsed = serde_json::from_value(Value::Object(arguments));
            let running = parsed.map(|arguments| handler(arguments, call));
            async move {
                let running =
                    running.map_err(|why| ToolError::invalid(format!("Bad arguments: {why}.")))?;
                match serde_json::to_value(running.await?) {
                    Ok(Value::Object(object)) => Ok(object),
                    Ok(other) => Ok(Object::from_iter([("result".into(), other)])),
                    Err(why) => {
                        Err(ToolError::new("failed", format!("The result is not JSON: {why}.")))
                    }
                }
            }
            .boxed()
        };
        let (name, description) = (name.into(), description.into());
        Self {
            spec: ToolSpec {
                name,
                description,
                input_schema,
                read_only: false,
                leaves_the_host: false,
                programmatic: false,
            },
            parameters,
            handler: Arc::new(handler),
            alias: None,
            routing: Routing::Nowhere,
            behaviour: Behaviour::default(),
            toolset: "custom".into(),
            in_scripts: true,
            stops_itself: false,
            any_arguments: false,
            failure_keys: |_| Value::Null,
            is_watched: |_| true,
            claims_its_files: false,
            unavailable: None,
            describe: None,
            script_description: None,
        }
    }

    /// Defines a tool whose arguments are known only at run time. `schema` is a JSON schema of an
    /// object. The handler gets the properties that were given, with the types that the schema names.
    pub fn with_schema<R, F>(
        name: impl Into<String>,
        description: impl Into<String>,
        schema: Value,
        handler: impl Fn(Map<String, Value>, Call) -> F + Send + Sync + 'static,
    ) -> errand_core::Result<Self>
    where
        R: Serialize,
        F: Future<Output = Result<R, ToolError>> + Send + 'static,
    {
        let mut tool = Self::new(name, description, handler);
        let is_object =
            schema["type"] == "object" && schema.get("properties").is_none_or(Value::is_object);
        (tool.spec.input_schema, tool.parameters) = schema::read(schema);
        let names: HashSet<_> =
            tool.parameters.iter().map(|it| stubs::identifier(&it.name)).collect();
        let why = if !is_object {
            r#"give a schema with "type": "object", and a map of `properties`"#
        } else if names.len() < tool.parameters.len() {
            "two of its arguments would have one name in Python, so rename one"
        } else {
            return Ok(tool);
        };
        Err(Error::new(
            ErrorKind::Invalid,
            format!("cannot define the tool {:?}: {why}", tool.spec.name),
        ))
    }

    /// Marks the tool as one that changes nothing.
    #[must_use]
    pub fn read_only(mut self) -> Self {
        self.spec.read_only = true;
        self
    }

    pub(crate) fn leaving_the_host(mut self) -> Self {
        self.spec.leaves_the_host = true;
        self
    }

    /// Puts it in a toolset, by which it is switched on and off.
    #[must_use]
    pub fn toolset(mut self, name: impl Into<String>) -> Self {
        self.toolset = name.into();
        self
    }

    /// Hides the tool from scripts, so that it can only be called directly.
    #[must_use]
    pub fn direct_only(mut self) -> Self {
        self.in_scripts = false;
        self
    }

    /// Lets the handler run on after a cancellation, to stop at a safe point of its own choice.
    /// It should watch [`Call::cancellation`].
    #[must_use]
    pub fn stops_itself(mut self) -> Self {
        self.stops_itself = true;
        self
    }

    /// Marks the tool as unusable while the backend cannot be opened.
    pub(crate) fn needs_backend(mut self) -> Self {
        self.behaviour.needs_backend = true;
        self
    }

    pub(crate) fn claims_its_files(mut self) -> Self {
        self.claims_its_files = true;
        self
    }

    /// Adds a sentence to the instructions of a session that offers it.
    pub(crate) fn advice(mut self, advice: &'static str) -> Self {
        self.behaviour.advice = Some(advice);
        self
    }

    /// Gives the keys that every failure has besides `error`, such as `{"success": false}`.
    pub(crate) fn failure_keys(mut self, keys: fn(&ToolError) -> Value) -> Self {
        self.failure_keys = keys;
        self
    }

    /// Adds an optional argument that the session reads, and the handler does not.
    pub(crate) fn add_argument(&mut self, name: &str, schema: Value) {
        let (advertised, parameters) =
            schema::read(serde_json::json!({"properties": {name: schema}}));
        self.spec.input_schema["properties"][name] = advertised["properties"][name].clone();
        self.parameters.extend(parameters);
    }

    /// Marks the tool as unavailable, so that it is not offered. `reason` says why it cannot work,
    /// and how to fix that.
    pub(crate) fn unavailable(mut self, reason: impl Into<String>) -> Self {
        self.unavailable = Some(reason.into());
        self
    }
}
