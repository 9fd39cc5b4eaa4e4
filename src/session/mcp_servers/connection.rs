//! A live MCP client, and the process behind it.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use errand_core::streams::{Tail, tail};
use errand_core::{
    Backend, Control, ExecRequest, Leftovers, OpenRequest, Reader, Settings, Stdin, Writer,
};
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use reqwest::header::HeaderMap;
use reqwest::redirect;
use rmcp::model::{
    CallToolRequestParams, ClientCapabilities, ClientConfig, Implementation, ProtocolVersion, Tool,
};
use rmcp::service::{
    ClientInitializeError, ClientLifecycleMode, ClientServiceExt, NotificationContext,
    RunningService,
};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{ClientHandler, Peer, RoleClient, ServiceError};
use serde_json::{Value, json};
use tokio::time::timeout;
use url::Url;

use super::definition::{Definition, Endpoint};
use crate::ToolError;
use crate::tool::Object;
use crate::tools::web;

const MAX_PAGES: usize = 100;
/// How much of the end of a server's stderr explains its failure.
const STDERR_TAIL: usize = 1_000;
/// How long a server has to end by itself.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    peer: Peer<RoleClient>,
    service: Mutex<Option<RunningService<RoleClient, Client>>>,
    child: Option<Child>,
    tools: Listed,
    lost: AtomicBool,
}

/// A cache of the admitted tools. It is cleared when the server says that its tools have changed.
type Listed = Arc<Mutex<Option<Arc<[Tool]>>>>;

struct Client(Listed);

impl ClientHandler for Client {
    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(
            ClientCapabilities::default(),
            Implementation::new("errand", env!("CARGO_PKG_VERSION")),
        )
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        *self.0.lock() = None;
    }
}

/// A server's process. It runs under the local driver, which ends its tree if errand dies.
struct Child {
    host: Arc<dyn Backend>,
    control: Arc<dyn Control>,
    stderr: Shared<BoxFuture<'static, String>>,
}

impl Child {
    async fn start(request: ExecRequest) -> errand_core::Result<(Self, (Reader, Writer))> {
        let settings = Settings::default();
        let provider = (errand_local::DRIVER.build)(&settings)?;
        let host = provider.open(&OpenRequest::new(&settings)?).await?;
        let process = host.exec(request).await?;
        let stderr = tokio::spawn(last_lines(process.stderr))
            .map(Result::unwrap_or_default)
            .boxed()
            .shared();
        let stdin = process.stdin.unwrap_or_else(|| Box::pin(tokio::io::sink()));
        Ok((Self { host, control: process.control, stderr }, (process.stdout, stdin)))
    }

    /// Stops the server, and returns the end of its stderr.
    async fn stop(&self) -> String {
        let _ = timeout(GRACE, self.control.wait()).await;
        self.control.kill_tree();
        self.control.wait().await;
        let _ = self.host.close().await;
        self.stderr.clone().await
    }
}

/// The last whole lines.
async fn last_lines(stderr: Reader) -> String {
    let Tail { text, is_cut, .. } = tail(stderr, STDERR_TAIL).await;
    // A cut line could hold part of a credential, which redaction would not recognise.
    text.lines().skip(is_cut.into()).collect::<Vec<_>>().join("\n")
}

fn remote(
    settings: &Settings,
    url: &Url,
    headers: &HeaderMap,
) -> Result<StreamableHttpClientTransport<reqwest::Client>, String> {
    // Follow same-origin redirects only (often an added slash), so that the headers do not leak.
    let within_origin = |attempt: redirect::Attempt| match attempt.previous() {
        [first] | [first, _] if first.origin() == attempt.url().origin() => attempt.follow(),
        _ => attempt.stop(),
    };
    let client = web::Http::dedicated(settings, url, |builder| {
        builder.default_headers(headers.clone()).redirect(redirect::Policy::custom(within_origin))
    })?;
    let config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
    Ok(StreamableHttpClientTransport::with_client(client, config))
}

impl Connection {
    /// Tries `initialize` first, since some older servers crash on a request that they do not know.
    /// Only if the server refuses `initialize` does this try the discovery handshake of protocol
    /// revision 2026-07-28.
    pub async fn open(server: &Definition, settings: &Settings) -> Result<Self, ToolError> {
        match Self::greet(server, settings, ClientLifecycleMode::Initialize).await? {
            Ok(connection) => Ok(connection),
            Err(refusal) => {
                let preferred_versions = vec![ProtocolVersion::V_2026_07_28];
                let discover = ClientLifecycleMode::Discover { preferred_versions };
                Self::greet(server, settings, discover).await?.map_err(|_| refusal)
            }
        }
    }

    /// Connects with one kind of handshake. The inner error means that the server refused the
    /// handshake, and the outer one is any other failure.
    async fn greet(
        server: &Definition,
        settings: &Settings,
        mode: ClientLifecycleMode,
    ) -> Result<Result<Self, ToolError>, ToolError> {
        let failed = |detail: &str| {
            let advice = format!("The owner should check mcp_servers.{}.", server.name);
            server.error("mcp_unavailable", "did not start", detail, &advice)
        };
        let (tools, limit) = (Listed::default(), server.connect_timeout);
        let client = Client(tools.clone());
        let (child, greeted) = match &server.place {
            Endpoint::Remote { url, headers } => {
                let transport = remote(settings, url, headers).map_err(|why| failed(&why))?;
                (None, timeout(limit, client.serve_with_lifecycle(transport, mode)).await)
            }
            Endpoint::Program { argv, env, cwd } => {
                let mut request = ExecRequest::new(argv);
                (request.env, request.clear_env) = (env.clone(), true);
                request.cwd = cwd
                    .as_ref()
                    .and_then(|cwd| Some(std::path::absolute(cwd).ok()?.to_str()?.into()));
                (request.stdin, request.leftovers) = (Stdin::Piped, Leftovers::End);
                let (child, pipes) =
                    Child::start(request).await.map_err(|why| failed(&why.to_string()))?;
                (Some(child), timeout(limit, client.serve_with_lifecycle(pipes, mode)).await)
            }
        };
        let is_refusal = match &greeted {
            Ok(Err(ClientInitializeError::JsonRpcError(_))) => true,
            // Over HTTP, a refusal may be only a status.
            Ok(Err(_)) => child.is_none(),
            _ => false,
        };
        let why = match greeted {
            Ok(Ok(service)) => {
                let (peer, service) = (service.peer().clone(), Mutex::new(Some(service)));
                return Ok(Ok(Self { peer, service, child, tools, lost: AtomicBool::new(false) }));
            }
            Ok(Err(why)) => web::innermost_causes(&why),
            Err(_) => format!("no answer in its connect_timeout of {limit:?}"),
        };
        let error = failed(&with_stderr(why, child.as_ref()).await);
        if is_refusal { Ok(Err(error)) } else { Err(error) }
    }

    pub fn is_lost(&self) -> bool {
        let exited = |child: &Child| child.control.wait().now_or_never().is_some();
        self.lost.load(Ordering::Relaxed)
            || self.peer.is_transport_closed()
            || self.child.as_ref().is_some_and(exited)
    }

    pub async fn tools(&self, server: &Definition) -> Result<Arc<[Tool]>, ToolError> {
        if let Some(tools) = self.tools.lock().clone() {
            return Ok(tools);
        }
        let listing = self.peer.list_all_tools_with_max_pages(MAX_PAGES);
        let listed = self.within(server, server.connect_timeout, listing).await?;
        let admitted = listed.items.into_iter().filter(|tool| server.admits(&tool.name)).collect();
        Ok(self.tools.lock().insert(admitted).clone())
    }

    /// Dropping the future tells the server to cancel.
    pub async fn call(
        &self,
        server: &Definition,
        tool: String,
        arguments: Object,
    ) -> Result<Value, ToolError> {
        let calling =
            self.peer.call_tool(CallToolRequestParams::new(tool).with_arguments(arguments));
        let result = self.within(server, server.timeout, calling).await?;
        let blocks = result.content.iter().filter_map(|block| serde_json::to_value(block).ok());
        let (texts, attachments): (Vec<_>, Vec<_>) =
            blocks.partition(|block| block["type"] == "text");
        let text =
            texts.iter().filter_map(|block| block["text"].as_str()).collect::<Vec<_>>().join("\n");
        if result.is_error == Some(true) {
            let said = Some(server.redact(&text)).filter(|text| !text.is_empty());
            return Err(ToolError::new(
                "mcp_error",
                said.unwrap_or("The tool failed, and gave no reason.".into()),
            ));
        }
        let parsed = || {
            serde_json::from_str(&text)
                .ok()
                .filter(|data: &Value| data.is_object() || data.is_array())
        };
        let data = result.structured_content.or_else(parsed);
        if data.as_ref().is_some_and(|data| may_be_rounded(data, &text)) {
            let why = "The tool ran, but its `data` is withheld, since it has a number past 64 \
                bits that may have been rounded. Use `text`.";
            return Err(ToolError::new("too_large", why)
                .with("text", text)
                .with("attachments", attachments));
        }
        Ok(json!({"text": text, "data": data, "attachments": attachments}))
    }

    async fn within<T>(
        &self,
        server: &Definition,
        limit: Duration,
        request: impl Future<Output = Result<T, ServiceError>>,
    ) -> Result<T, ToolError> {
        const IN_DOUBT: &str =
            "The call may have taken effect and was not repeated: check before you retry.";
        match timeout(limit, request).await {
            Ok(Ok(answer)) => Ok(answer),
            Err(_) => {
                Err(server.error("timeout", &format!("gave no answer in {limit:?}"), "", IN_DOUBT))
            }
            Ok(Err(ServiceError::McpError(refusal))) => Err(server.error(
                "mcp_error",
                "refused",
                &refusal.message,
                "See help() for the tool's arguments.",
            )),
            Ok(Err(ServiceError::ResponseTooLarge { max_line_length })) => {
                let what = format!("answered with over {} MiB", max_line_length >> 20);
                Err(server.error("too_large", &what, "", "The call ran; ask for less at once."))
            }
            Ok(Err(why))
                if self.is_lost()
                    || matches!(
                        why,
                        ServiceError::TransportClosed | ServiceError::TransportSend(_)
                    ) =>
            {
                self.lost.store(true, Ordering::Relaxed);
                let detail = with_stderr(web::innermost_causes(&why), self.child.as_ref()).await;
                Err(server.error("mcp_lost", "was lost", &detail, IN_DOUBT))
            }
            Ok(Err(why)) => {
                Err(server.error("mcp_error", "gave no usable answer", &why.to_string(), IN_DOUBT))
            }
        }
    }

    pub async fn close(&self) {
        let service = self.service.lock().take();
        if let Some(mut service) = service {
            let _ = service.close_with_timeout(GRACE).await;
        }
        if let Some(child) = &self.child {
            child.stop().await;
        }
    }
}

/// Whether `data` may hold a rounded integer. The MCP library has already parsed it, and has turned
/// any integer past 64 bits into a float. A float of that size is trusted only if the result's text
/// also writes it as a float.
fn may_be_rounded(data: &Value, text: &str) -> bool {
    fn large_floats(value: &Value, found: &mut HashSet<u64>) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| large_floats(item, found)),
            Value::Object(members) => members.values().for_each(|item| large_floats(item, found)),
            _ => {
                let is_large = |it: &f64| *it >= u64::MAX as f64 || *it <= i64::MIN as f64;
                let float = value.as_f64().filter(|it| value.is_f64() && is_large(it));
                found.extend(float.map(f64::to_bits));
            }
        }
    }
    let mut doubtful = HashSet::new();
    large_floats(data, &mut doubtful);
    if doubtful.is_empty() {
        return false;
    }
    for float in crate::json::numbers(text.as_bytes()).flat_map(str::parse::<f64>) {
        doubtful.remove(&float.to_bits());
    }
    !doubtful.is_empty() || crate::json::check_numbers(text.as_bytes()).is_err()
}

/// Stops a server that has failed, and appends the end of its stderr to `why`.
async fn with_stderr(why: String, child: Option<&Child>) -> String {
    let Some(child) = child else { return why };
    match child.stop().await.trim() {
        "" => why,
        stderr => format!("{why}; its stderr ends: {stderr}"),
    }
}
