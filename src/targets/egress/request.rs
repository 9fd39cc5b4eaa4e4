//! An HTTP/1 request to the proxy. Its target and fields are kept as bytes, so that anything a
//! server would accept passes through. The body's length is parsed strictly, because it decides
//! where the next request starts.

use std::io;

use bytes::Buf;
use hyper::http::uri::Authority;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::dial::{Protocol, ToProxy};
use super::peek::Peeked;
use crate::network::Destination;

/// The most bytes in the head of a request.
pub(super) const MAX_HEAD: usize = 128 << 10;

/// The fields that are for the proxy itself.
const OF_THE_PROXY: [&str; 3] = ["host", "proxy-authorization", "proxy-connection"];
/// The fields that are kept even if `Connection` lists them.
const OF_THE_BODY: [&str; 2] = ["content-length", "transfer-encoding"];
const OF_AN_UPGRADE: [&str; 2] = ["upgrade", "http2-settings"];

pub(super) struct Head {
    method: String,
    /// What follows the host in the URL.
    path: String,
    minor_version: u8,
    fields: Vec<(String, Vec<u8>)>,
    /// The size of the head as received, in bytes.
    pub size: usize,
    pub to: Destination,
    /// It is `Opaque` for `CONNECT`.
    pub protocol: Protocol,
    body: Body,
}

#[derive(Clone, Copy)]
enum Body {
    Sized(u64),
    Chunked,
}

/// The HTTP status for an invalid request, and the reason.
pub(super) type Invalid = (u16, String);

impl Head {
    /// Parses the next head without consuming it. `None` if the client has finished.
    pub async fn peek(
        client: &mut Peeked<impl AsyncRead + Unpin>,
    ) -> io::Result<Option<Result<Self, Invalid>>> {
        loop {
            if let Some(head) = Self::parse(&client.ahead).transpose() {
                return Ok(Some(head));
            } else if client.ahead.len() > MAX_HEAD {
                return Ok(Some(Err((431, "its head is over 128 KiB".into()))));
            } else if !client.peek_more().await? {
                return Ok(None);
            }
        }
    }

    fn parse(bytes: &[u8]) -> Result<Option<Self>, Invalid> {
        let invalid = |why: &str| (400, why.to_owned());
        let mut fields = vec![httparse::EMPTY_HEADER; memchr::memchr_iter(b'\n', bytes).count()];
        let mut request = httparse::Request::new(&mut fields);
        let parsed = request.parse(bytes).map_err(|why| invalid(&format!("it has an {why}")))?;
        let httparse::Status::Complete(size) = parsed else { return Ok(None) };
        let (method, target) = request.method.zip(request.path).unwrap_or_default();
        let (to, protocol, path) = route(method, target).ok_or_else(|| {
            invalid("it must ask for an http or https URL, or CONNECT to a host and port")
        })?;
        let fields = request.headers.iter().map(|field| (field.name.into(), field.value.into()));
        let mut head = Self {
            method: method.into(),
            path: path.into(),
            minor_version: request.version.unwrap_or(1),
            fields: fields.collect(),
            size,
            to,
            protocol,
            body: Body::Sized(0),
        };
        head.body =
            head.body_framing().ok_or_else(|| invalid("the length of its body is unclear"))?;
        // The proxy waits for the answer to an upgrade, so it cannot relay a reply that arrives
        // during an upload. Drop the upgrade here. Clients that offer HTTP/2 this way work just as
        // well without it.
        let has_a_body = !matches!(head.body, Body::Sized(0));
        if has_a_body
            && (head.field("upgrade").any(|it| it == b"h2c") || head.field("expect").count() > 0)
        {
            head.fields
                .retain(|(name, _)| !OF_AN_UPGRADE.iter().any(|it| it.eq_ignore_ascii_case(name)));
        }
        Ok(Some(head))
    }

    /// Works out from the headers how the body is delimited. Returns `None` if they are invalid.
    fn body_framing(&self) -> Option<Body> {
        let [lengths, codings] = OF_THE_BODY.map(|name| Vec::from_iter(self.field(name)));
        match (&lengths[..], &codings[..]) {
            ([], []) => Some(Body::Sized(0)),
            ([], [only]) if only.eq_ignore_ascii_case(b"chunked") && self.minor_version > 0 => {
                Some(Body::Chunked)
            }
            ([first, rest @ ..], []) if rest.iter().all(|other| other == first) => {
                let digits = str::from_utf8(first).ok().filter(|text| !text.starts_with('+'))?;
                digits.parse().ok().map(Body::Sized)
            }
            _ => None,
        }
    }

    pub fn field(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.fields.iter().filter(move |it| it.0.eq_ignore_ascii_case(name)).map(|it| &*it.1)
    }

    pub fn wants_an_upgrade(&self) -> bool {
        self.field("upgrade").next().is_some()
    }

    /// The head to send to the server. Its `Host` is rewritten from the destination.
    fn rewritten(&self, to_proxy: &ToProxy) -> Vec<u8> {
        let Self { method, path, minor_version, .. } = self;
        let host = host_field(&self.to, &self.protocol);
        let origin = if to_proxy.is_some() { format!("http://{host}") } else { String::new() };
        let slash = if path.starts_with('/') { "" } else { "/" };
        let start =
            format!("{method} {origin}{slash}{path} HTTP/1.{minor_version}\r\nHost: {host}\r\n");
        let named = self.field("connection").flat_map(|value| value.split(|byte| *byte == b','));
        let named = Vec::from_iter(named.map(<[u8]>::trim_ascii));
        let stays = |name: &str| {
            let is_in = |names: &[&str]| names.iter().any(|it| it.eq_ignore_ascii_case(name));
            let is_named = named.iter().any(|it| it.eq_ignore_ascii_case(name.as_bytes()));
            !is_in(&OF_THE_PROXY) && (!is_named || is_in(&OF_THE_BODY) || is_in(&OF_AN_UPGRADE))
        };
        let kept = self.fields.iter().filter(|it| stays(&it.0)).map(|it| (&*it.0, &*it.1));
        let credentials =
            to_proxy.iter().flatten().map(|it| ("Proxy-Authorization", it.as_bytes()));
        let mut bytes = start.into_bytes();
        for (name, value) in kept.chain(credentials) {
            bytes.extend([name.as_bytes(), b": ", value, b"\r\n"].concat());
        }
        bytes.extend(b"\r\n");
        bytes
    }

    /// Takes this request from the client, and passes it on.
    pub async fn send(
        &self,
        client: &mut Peeked<impl AsyncRead + Unpin>,
        server: &mut (impl AsyncWrite + Unpin),
        to_proxy: &ToProxy,
    ) -> io::Result<()> {
        client.ahead.advance(self.size);
        server.write_all(&self.rewritten(to_proxy)).await?;
        server.flush().await?;
        match self.body {
            Body::Sized(length) => copy_exact(client, server, length).await,
            Body::Chunked => pass_chunks(client, server).await,
        }
    }
}

/// What a request's `Host` says for a destination.
pub(super) fn host_field(to: &Destination, protocol: &Protocol) -> String {
    let usual_port = if matches!(protocol, Protocol::Https(_)) { 443 } else { 80 };
    if to.port == usual_port { to.host.to_string() } else { to.to_string() }
}

fn route<'a>(method: &str, target: &'a str) -> Option<(Destination, Protocol, &'a str)> {
    let (scheme, rest) = target.split_once("://").unwrap_or(("", target));
    let (usual_port, protocol) = match (method, &*scheme.to_ascii_lowercase()) {
        ("CONNECT", "") => (0, Protocol::Opaque),
        ("CONNECT", _) => return None,
        (_, "http" | "ws") => (80, Protocol::Http),
        (_, "https" | "wss") => (443, Protocol::Https(Vec::new())),
        _ => return None,
    };
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let authority = Authority::try_from(authority).ok()?;
    // An out-of-range port parses as no port, so check the text to tell the two apart.
    let has_port = !authority.as_str().ends_with(authority.host());
    let port = if has_port { authority.port_u16()? } else { usual_port };
    Some((Destination::new(authority.host(), port)?, protocol, path))
}

async fn copy_exact(
    client: &mut (impl AsyncRead + Unpin),
    server: &mut (impl AsyncWrite + Unpin),
    mut length: u64,
) -> io::Result<()> {
    let mut piece = Vec::with_capacity(length.min(64 << 10) as usize);
    while length > 0 {
        if (&mut *client).take(length).read_buf(&mut piece).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        server.write_all(&piece).await?;
        server.flush().await?;
        length -= piece.len() as u64;
        piece.clear();
    }
    Ok(())
}

/// Relays a chunked body. Chunk sizes are re-encoded, so that a server cannot parse them
/// differently from errand.
async fn pass_chunks(
    client: &mut Peeked<impl AsyncRead + Unpin>,
    server: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let garbled = || io::Error::from(io::ErrorKind::InvalidData);
    loop {
        let first = line(client).await?;
        let parsed = httparse::parse_chunk_size(&first).ok();
        let Some(httparse::Status::Complete((_, size))) = parsed else { return Err(garbled()) };
        server.write_all(format!("{size:x}\r\n").as_bytes()).await?;
        copy_exact(client, server, size).await?;
        // After the last chunk there may be trailers.
        loop {
            let line = line(client).await?;
            if line != b"\r\n" && (size > 0 || !line.contains(&b':')) {
                return Err(garbled());
            }
            server.write_all(&line).await?;
            if line == b"\r\n" {
                break;
            }
        }
        server.flush().await?;
        if size == 0 {
            return Ok(());
        }
    }
}

/// Reads a line that ends with CR LF. A CR or LF anywhere else is an error.
async fn line(client: &mut Peeked<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    loop {
        match memchr::memchr2(b'\r', b'\n', &client.ahead).filter(|at| at + 2 <= client.ahead.len())
        {
            Some(at) if client.ahead[at..].starts_with(b"\r\n") => {
                return Ok(client.ahead.split_to(at + 2).into());
            }
            None if client.ahead.len() <= MAX_HEAD && client.peek_more().await? => {}
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the server gets of a request, and what is left for the next one.
    async fn passed(request: &str) -> Option<(String, String)> {
        let (mut client, mut server) = (Peeked::new(request.as_bytes()), Vec::new());
        let head = Head::peek(&mut client).await.ok()??.ok()?;
        head.send(&mut client, &mut server, &None).await.ok()?;
        let mut rest = String::new();
        client.read_to_string(&mut rest).await.ok()?;
        Some((String::from_utf8(server).ok()?, rest))
    }

    #[tokio::test]
    async fn a_request_passes_with_only_the_proxys_fields_changed() {
        let sent = "PUT http://me@A.test:81?q=<\"> HTTP/1.1\r\nhost: b\r\nConnection: x, Transfer-Encoding\r\n\
            X: 1\r\nProxy-Connection: a\r\nTransfer-Encoding: chunked\r\n\r\n02;e\r\nab\r\n0\r\nT: 1\r\n\r\nnext";
        let got = "PUT /?q=<\"> HTTP/1.1\r\nHost: a.test:81\r\nConnection: x, Transfer-Encoding\r\n\
            Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\nT: 1\r\n\r\n";
        assert_eq!(passed(sent).await, Some((got.into(), "next".into())));
    }

    #[tokio::test]
    async fn a_body_that_two_readers_could_measure_differently_does_not_pass() {
        for rest in [
            "Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
            "Content-Length: +1\r\n\r\na",
            "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            "Transfer-Encoding: xchunked\r\n\r\n0\r\n\r\n",
            "Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n1\nab\r\n0\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n1\r\nab\r\n0\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n0\r\nA: 1\n\nGET\r\n\r\n",
        ] {
            assert_eq!(
                passed(&format!("PUT http://a.test/ HTTP/1.1\r\n{rest}")).await,
                None,
                "{rest}"
            );
        }
    }
}
