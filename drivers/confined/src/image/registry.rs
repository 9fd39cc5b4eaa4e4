//! Pulls an image from a registry, with the user's `docker login`.

use std::net::IpAddr;
use std::time::Duration;

use errand_core::host::blocking;
use errand_core::streams::causes;
use errand_core::{Result, Settings};
use futures::{StreamExt, TryStreamExt};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::manifest::OciDescriptor;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::store::Image;
use super::unpack::Unpacker;
use crate::options::IMAGE;
use crate::preparation::unavailable;

/// How many layers are fetched and unpacked at once.
const PARALLEL: usize = 3;
/// How long a registry may be silent.
const TIMEOUT: Duration = Duration::from_secs(60);

pub async fn pull(unpacker: Unpacker, name: &str, settings: &Settings) -> Result<Image> {
    let reference: Reference = name.parse().map_err(|why| settings.invalid(&IMAGE, why))?;
    // A public image needs no login, so trouble with one matters only if the pull fails.
    let (login, trouble) = match errand_docker::images::login(settings, name).await {
        Ok(Some((user, password))) => (RegistryAuth::Basic(user, password), String::new()),
        Ok(None) => (RegistryAuth::Anonymous, String::new()),
        Err(why) => (RegistryAuth::Anonymous, format!(" (your login was not sent: {why})")),
    };
    let failed = |why: oci_client::errors::OciDistributionError| {
        unavailable(format!(
            "no local engine has the image {name}, and errand cannot pull it: {:.500}{trouble}; check \
             {}, and run `docker login` if the image is private",
            causes(&why),
            IMAGE.name
        ))
    };
    // This fails only if the embedding program already chose one, which is fine.
    #[allow(deprecated, reason = "ring is the one provider in the build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // As in Docker, only a registry on this machine may do without TLS.
    let host = reference.registry().rsplit_once(':').map_or(reference.registry(), |it| it.0);
    let is_here = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
    let ask = async |protocol| {
        let (read_timeout, connect_timeout) = (Some(TIMEOUT), Some(TIMEOUT));
        let client = Client::try_from(ClientConfig {
            protocol,
            read_timeout,
            connect_timeout,
            ..Default::default()
        })?;
        let (manifest, _, config) = client.pull_manifest_and_config(&reference, &login).await?;
        Ok((client, manifest, config))
    };
    let mut answer = ask(ClientProtocol::Https).await;
    if is_here && matches!(answer, Err(oci_client::errors::OciDistributionError::RequestError(_))) {
        answer = ask(ClientProtocol::Http).await;
    }
    let (client, manifest, config) = answer.map_err(failed)?;
    let description = unpacker.describe(config.as_bytes(), manifest.layers.len())?;
    let fetch = async |(layer, digest): (OciDescriptor, String)| {
        if unpacker.has(&digest) {
            return Ok(());
        }
        let bytes = client.pull_blob_stream(&reference, &layer).await.map_err(failed)?;
        let (archive, unpacker) = (SyncIoBridge::new(StreamReader::new(bytes)), unpacker.clone());
        blocking(move || unpacker.layer(archive, Some(&digest)).map(drop)).await
    };
    let layers =
        Vec::from_iter(manifest.layers.into_iter().zip(description.digests().to_vec()).map(fetch));
    futures::stream::iter(layers).buffer_unordered(PARALLEL).try_collect::<()>().await?;
    Ok(unpacker.finish(description.digests(), Some(&description)))
}
