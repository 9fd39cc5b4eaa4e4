//! Makes the tools of MCP servers available to scripts. A server runs on the host, and starts at
//! its first use. Its tools are never listed to the model: a script looks them up.

mod connection;
mod definition;
mod listing;

use std::sync::Arc;

use errand_core::{Result, Settings};
use serde_json::{Map, Value, json};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use self::connection::Connection;
use self::definition::Definition;
use super::{Events, Session, Toolsets};
use crate::tool::{Object, stubs};
use crate::{Config, Tool, ToolError, ToolResult};

errand_core::define_keys! { KEYS:
    SERVERS = "mcp_servers", Tree, "",
        "MCP servers by name, each with a `command` or a `url`. None starts unless `code_execution.mcp_tools` admits it.";
    ADMITTED = "code_execution.mcp_tools", List, "",
        "Patterns such as `github.list_*` for the tools of `mcp_servers` that scripts may call.";
}

/// An entry of `mcp_servers`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct McpServer {
    /// The server's name in the config. `mcp-NAME` turns it on or off, like the name of a toolset.
    pub name: String,
    /// Why scripts cannot use it, if they cannot.
    pub why_off: Option<String>,
}

impl Session {
    /// The MCP servers that the config names, in the order of their names. None is started.
    pub fn mcp_servers(&self) -> Vec<McpServer> {
        let Servers { servers, left_out, .. } = &self.shared.servers;
        let names = servers.iter().map(|server| &server.definition.name);
        let usable = names.map(|name| (name, self.shared.toolsets.why_server_off(name)));
        let all = usable.chain(left_out.iter().map(|(name, why)| (name, Some(why.clone()))));
        let mut all: Vec<_> =
            all.map(|(name, why_off)| McpServer { name: name.clone(), why_off }).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }
}

/// The servers that scripts may use.
#[derive(Clone)]
pub(super) struct Servers {
    servers: Vec<Arc<Server>>,
    /// The config's other servers, each with the reason.
    left_out: Vec<(String, String)>,
    /// The Python name of the function that searches the servers' tools.
    finder: String,
    toolsets: Arc<Toolsets>,
}

struct Server {
    definition: Definition,
    python_name: String,
    connection: Mutex<Option<Arc<Connection>>>,
    /// For the proxy variables.
    settings: Arc<Settings>,
    events: Events,
}

impl Servers {
    /// A server that cannot work is left out, with a warning.
    pub(super) fn new(
        config: &Config,
        settings: &Settings,
        tools: &[Tool],
        toolsets: &Arc<Toolsets>,
        events: &Events,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut taken = tools.iter().map(|tool| stubs::global_name(&tool.spec.name)).collect();
        let finder = listing::unique(stubs::global_name("find_tools"), &mut taken);
        let mut left_out = Vec::new();
        let mut definitions = Vec::new();
        for (name, entry) in definition::entries(config, settings, warnings)? {
            match entry {
                Ok(definition) => definitions.push(definition),
                Err(why) => left_out.push((name, why)),
            }
        }
        let settings = Arc::new(settings.clone());
        let servers = definitions.into_iter().map(|definition| {
            let python_name = stubs::global_name(
                definition.name.trim_start_matches(|c: char| !c.is_ascii_alphanumeric()),
            );
            let python_name = listing::unique(python_name, &mut taken);
            let (connection, settings, events) =
                (Mutex::default(), settings.clone(), events.clone());
            Arc::new(Server { definition, python_name, connection, settings, events })
        });
        Ok(Self { servers: servers.collect(), left_out, finder, toolsets: toolsets.clone() })
    }

    fn offered(&self) -> impl Iterator<Item = &Arc<Server>> {
        self.servers.iter().filter(|server| self.check_on(server).is_ok())
    }

    fn check_on(&self, server: &Server) -> Result<(), ToolError> {
        let name = &server.definition.name;
        self.toolsets.why_server_off(name).map_or(Ok(()), |why| {
            Err(ToolError::new("tool_disabled", format!("`{name}` is not available: {why}.")))
        })
    }

    pub(super) fn stubs(&self) -> String {
        let names = self
            .offered()
            .map(|server| (server.python_name.clone(), json!(server.definition.name)));
        let names: Map<_, _> = names.collect();
        if names.is_empty() {
            return String::new();
        }
        // Run the source in its own scope, where a tool's name cannot shadow a builtin.
        let source = stubs::literal(&include_str!("mcp_servers/servers.py").into());
        let arguments =
            format!("_call.__globals__, {}, \"{}\"", stubs::literal(&names.into()), self.finder);
        format!(
            "\n_servers = {{}}\n__import__(\"builtins\").exec({source}, _servers)\n_servers[\"install\"]({arguments})\n"
        )
    }

    pub(super) fn describe(&self) -> String {
        let names: Vec<_> = self.offered().map(|server| server.python_name.as_str()).collect();
        let (Some(first), finder) = (names.first(), &self.finder) else { return String::new() };
        format!(
            "\n\nMCP servers, to import from hermes_tools: {}. `{finder}(\"word\")` returns the \
             signatures of their tools that match; `help({first})` lists one server's, and \
             `help({first}.TOOL)` explains one. Call as `{first}.TOOL(name=value)`. A result has \
             `text`, `data` (its JSON, or None) and `attachments` for show_image, or else `error`.",
            names.join(", ")
        )
    }

    /// The tools of one server, as `servers.py` wants them.
    pub(super) async fn list(&self, name: &str, stop: &CancellationToken) -> ToolResult {
        let listing = async {
            let found = self.servers.iter().find(|server| server.definition.name == name);
            let server = found.ok_or_else(|| not_admitted(name))?;
            self.check_on(server)?;
            let tools = server.connect().await?.tools(&server.definition).await?;
            Ok(Object::from_iter([(
                "tools".into(),
                listing::describe(&server.python_name, &tools),
            )]))
        };
        let listed = stop.run_until_cancelled(listing).await;
        let listed = listed.unwrap_or_else(|| Err(ToolError::interrupted()));
        ToolResult::new(listed.unwrap_or_else(|why| why.into_object(Value::Null)), Vec::new())
    }

    /// The tool that `server.tool` names. It starts no server, so the policy can refuse first.
    pub(super) fn tool(&self, name: &str) -> Result<Tool, ToolError> {
        let split = |server: &Arc<Server>| {
            let tool = name.strip_prefix(&server.definition.name)?.strip_prefix('.')?;
            Some((server.clone(), tool.to_owned()))
        };
        let found = self.servers.iter().filter_map(split).min_by_key(|(_, tool)| tool.len());
        let found = found.filter(|(server, tool)| server.definition.admits(tool));
        let (server, remote) = found.ok_or_else(|| not_admitted(name))?;
        self.check_on(&server)?;
        let mut tool = Tool::new(name, "", move |arguments: Object, _| {
            let (server, remote) = (server.clone(), remote.clone());
            async move { server.connect().await?.call(&server.definition, remote, arguments).await }
        });
        tool.any_arguments = true;
        Ok(tool)
    }

    pub(super) async fn close(&self) {
        let closing = self.servers.iter().map(|server| async {
            if let Some(connection) = server.connection.lock().await.take() {
                connection.close().await;
            }
        });
        futures::future::join_all(closing).await;
    }
}

fn not_admitted(name: &str) -> ToolError {
    let why = format!("`{name:.100}` is not an MCP tool that {} admits.", ADMITTED.name);
    ToolError::new("unknown_tool", why)
}

impl Server {
    /// Returns the connection. Concurrent calls share it, and a lost one is reopened.
    async fn connect(&self) -> Result<Arc<Connection>, ToolError> {
        let mut slot = self.connection.lock().await;
        if let Some(connection) = slot.as_ref().filter(|connection| !connection.is_lost()) {
            return Ok(connection.clone());
        }
        if let Some(lost) = slot.take() {
            lost.close().await;
            self.events.notice(format!(
                "The MCP server {} had stopped and is started again; what it held in memory is gone.",
                self.definition.name
            ));
        }
        Ok(slot.insert(Arc::new(Connection::open(&self.definition, &self.settings).await?)).clone())
    }
}
