//! `errand serve`. With `--http` it runs the HTTP service. Its other form is internal: a library,
//! or a named session's first command, starts it with a socket as its stdin.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use super::args::Serve;
use super::failure::{Failure, Outcome};
use crate::serve::rpc::{PROTOCOL, serve};

pub async fn run(options: Serve) -> Outcome {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    if options.protocol != Some(PROTOCOL) || socket.peer_addr().is_err() {
        let why = match options.protocol {
            None if cfg!(feature = "http") => "say where to listen, such as --http 127.0.0.1:8700",
            None => "this errand cannot serve HTTP: build it with the feature `http`",
            Some(_) => {
                "`serve` is for the Python package of this same release: install both from one wheel"
            }
        };
        return Err(Failure::new(why).with_code(2));
    }
    tokio::spawn(super::keep_a_thread());
    if let Some(name) = options.name.as_ref().filter(|_| !options.join) {
        return super::named::serve(name, socket).await;
    }
    socket.set_nonblocking(true)?;
    let socket = tokio::net::UnixStream::from_std(socket)?;
    if let Some(name) = options.name {
        return super::named::join(&name, socket).await;
    }
    serve(socket, super::interruption()?).await;
    Ok(ExitCode::SUCCESS)
}

/// `errand serve --http`.
#[cfg(feature = "http")]
pub async fn http(config: errand::Config, options: crate::serve::http::Options) -> Outcome {
    use super::failure::print;
    tokio::spawn(super::keep_a_thread());
    let server = crate::serve::http::Server::start(config, options, super::warn).await?;
    if let Some(key) = &server.made_key {
        print(format!("ERRAND_API_KEY is not set, so this run has the key {key}"))?;
    }
    print(format!(
        "Serving E2B's API at http://{0}, and MCP at http://{0}/mcp/NAME",
        server.address
    ))?;
    server.serve(super::interruption()?).await;
    Ok(ExitCode::SUCCESS)
}
