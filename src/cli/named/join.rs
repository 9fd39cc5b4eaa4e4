//! Connects a program to a named session, which is started if need be, and relays frames between
//! the two.

use std::process::ExitCode;

use bytes::Bytes;
use futures::StreamExt;
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_util::codec::FramedRead;

use super::{Origin, reach};
use crate::cli::failure::{Failure, Outcome};
use crate::serve::named::Client;
use crate::serve::rpc::{Frame, Frames, Kind, Source};

/// The program's first request, which has its config.
#[derive(Deserialize)]
struct FirstRequest {
    open: Source,
}

pub async fn join(name: &str, program: UnixStream) -> Outcome {
    let (input, mut output) = program.into_split();
    let mut requests = FramedRead::new(input, Frames);
    let Some(first) = requests.next().await.transpose()? else { return Ok(ExitCode::SUCCESS) };
    let reaching = async {
        let FirstRequest { open } = serde_json::from_slice(&first.json).map_err(Failure::new)?;
        let origin = Origin::Library(open);
        reach(name, &origin, &origin.config()?).await
    };
    let Client { mut frames, peer, .. } = match reaching.await {
        Ok(client) => client,
        Err(why) => {
            let message = why.message.unwrap_or_default().replace("--set: ", "");
            let json =
                json!({"kind": "invalid_config", "message": message, "may_have_started": false});
            let (json, data) = (json.to_string().into(), Bytes::new());
            let refusal = Frame { kind: Kind::Failure, id: first.id, json, data };
            output.write_all_buf(&mut refusal.encode()).await?;
            return Ok(ExitCode::SUCCESS);
        }
    };
    peer.forward(first);
    let sending = async {
        while let Some(Ok(frame)) = requests.next().await {
            peer.forward(frame);
        }
    };
    let receiving = async {
        while let Some(Ok(frame)) = frames.next().await
            && output.write_all_buf(&mut frame.encode()).await.is_ok()
        {}
    };
    tokio::select! {
        () = sending => {}
        () = receiving => {}
    }
    Ok(ExitCode::SUCCESS)
}
