//! The client's own tools and policy, which run in its process.

use std::sync::Arc;

use errand::{Call, CallRequest, Decision, Origin, Tool, ToolError};
use serde::Deserialize;
use serde_json::{Value, json};

use super::peer::Peer;

#[derive(Deserialize)]
pub struct Definition {
    pub name: String,
    description: String,
    schema: Value,
    read_only: bool,
    pub replace: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    /// The result, and the length of each picture. The frame's data holds the pictures in order.
    Result(Value, Vec<usize>),
    /// A kind and a message.
    Error(String, String),
}

/// A handle for calling back into the client on behalf of one of its sessions.
#[derive(Clone)]
pub struct Client {
    pub peer: Arc<Peer>,
    pub session: u32,
}

impl Client {
    async fn ask(
        &self,
        mut question: Value,
        origin: Origin,
    ) -> Result<(Value, Vec<bytes::Bytes>), ToolError> {
        question["session"] = self.session.into();
        question["from_script"] = (origin == Origin::Script).into();
        let gone = || ToolError::new("failed", "The program that holds this tool is gone.");
        let mut frame = self.peer.ask(&question).await.ok_or_else(gone)?;
        errand::check_numbers(&frame.json).map_err(|why| {
            ToolError::new(
                "tool_failed",
                format!("The tool ran, but its result is withheld: {why}."),
            )
        })?;
        match serde_json::from_slice(&frame.json) {
            Ok(Answer::Result(value, sizes)) => {
                let pictures =
                    sizes.into_iter().map(|size| frame.data.split_to(size.min(frame.data.len())));
                Ok((value, pictures.collect()))
            }
            Ok(Answer::Error(kind, message)) => Err(ToolError::new(kind, message)),
            Err(why) => {
                Err(ToolError::new("tool_failed", format!("The result is not JSON: {why}.")))
            }
        }
    }

    pub fn tool(&self, definition: Definition) -> Result<Tool, errand::Error> {
        let Definition { name, description, schema, read_only, .. } = definition;
        let client = self.clone();
        let tool =
            Tool::with_schema(name.clone(), description, schema, move |arguments, call: Call| {
                let question = json!({"tool": name, "arguments": arguments, "id": call.id()});
                let client = client.clone();
                async move {
                    let (result, pictures) = client.ask(question, call.origin()).await?;
                    for picture in pictures {
                        // The tool has run, so its result must not be lost over a picture.
                        if let Err(why) = call.show_image(&picture).await {
                            call.notice(why.to_string());
                        }
                    }
                    Ok(result)
                }
            })?;
        Ok(if read_only { tool.read_only() } else { tool })
    }

    /// Asks the client's policy about a call. Any failure denies the call.
    pub async fn decide(self, request: CallRequest) -> Decision {
        let CallRequest { tool, arguments, origin, id, cwd, target, .. } = request;
        let question = json!({"policy": true, "tool": tool, "arguments": arguments, "id": id, "cwd": cwd, "target": target});
        self.ask(question, origin)
            .await
            .map_or_else(|why| Decision::Deny(why.to_string()), |_| Decision::Allow)
    }
}
