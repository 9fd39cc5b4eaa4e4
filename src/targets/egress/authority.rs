//! The session's certificate authority. Its private key exists only in memory.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use tokio_rustls::TlsAcceptor;

use super::dial::{Fault, crypto};

pub(super) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
    der: Vec<u8>,
}

impl Authority {
    pub(super) fn new() -> Result<Self, rcgen::Error> {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate()?);
        let name = format!("errand session {}", errand_core::random_hex(12));
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let own = params.self_signed(&key)?;
        Ok(Self { issuer: Issuer::new(params, key), pem: own.pem(), der: own.der().to_vec() })
    }

    pub(super) fn pem(&self) -> &str {
        &self.pem
    }

    pub(super) fn der(&self) -> &[u8] {
        &self.der
    }

    /// An acceptor that terminates TLS with a certificate for `host`. It negotiates `protocol` by
    /// ALPN, if one is given.
    pub(super) fn acceptor(
        &self,
        host: String,
        protocol: Option<Vec<u8>>,
    ) -> Result<TlsAcceptor, Fault> {
        let (mut params, key) = (CertificateParams::new([host])?, KeyPair::generate()?);
        params.distinguished_name.push(DnType::CommonName, "errand egress proxy");
        // Python 3.13 refuses a certificate without these.
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let builder =
            ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_single_cert(chain, key.into())?;
        config.alpn_protocols = Vec::from_iter(protocol);
        Ok(Arc::new(config).into())
    }
}
