//! The run's certificate authority, whose private key exists only in memory. It also builds the TLS configs for both
//! sides of an intercepted connection.
#![expect(deprecated, reason = "ring has no post-quantum key exchange, but it is small and builds with any C compiler")]

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use policy::Host;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::ring::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

/// The cache of server configs needs a limit, because a wildcard rule lets a box name any number of hosts.
const MAX_CACHED_CONFIGS: usize = 256;

/// The names of the protocols in TLS's negotiation (ALPN).
pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";

/// The CA's private key, in PKCS #8. The launcher makes it, and sends it to the proxy and nowhere else.
#[derive(Serialize, Deserialize)]
pub struct CaKey(Vec<u8>);

impl CaKey {
    /// Generates a key. Also returns the CA's certificate in PEM, for the box to trust.
    pub fn generate() -> io::Result<(Self, String)> {
        let key = new_key()?;
        let certificate = ca_params()?.self_signed(&key).map_err(io::Error::other)?;
        Ok((Self(key.serialize_der()), certificate.pem()))
    }
}

pub struct Ca {
    issuer: Issuer<'static, KeyPair>,
    /// The root certificates, in PEM, against which the real servers are verified.
    roots: Vec<String>,
    client_config: OnceLock<Arc<ClientConfig>>,
    server_configs: Mutex<HashMap<(Host, bool), Arc<ServerConfig>>>,
}

impl Ca {
    pub fn new(key: &CaKey, roots: Vec<String>) -> io::Result<Self> {
        let issuer = Issuer::new(ca_params()?, KeyPair::try_from(key.0.as_slice()).map_err(io::Error::other)?);
        Ok(Self { issuer, roots, client_config: OnceLock::new(), server_configs: Mutex::default() })
    }

    /// A TLS server config with a leaf certificate for `host`.
    pub fn server_config(&self, host: &Host, is_http2: bool) -> io::Result<Arc<ServerConfig>> {
        let mut cache = self.server_configs.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(config) = cache.get(&(host.clone(), is_http2)) {
            return Ok(config.clone());
        }
        let mut params = params(
            "ralph-box",
            [tls_name(host)].into_iter().chain(host.is_loopback().then(|| "localhost".into())).collect(),
        )?;
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = new_key()?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(io::Error::other)?;
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())
            .map_err(io::Error::other)?;
        config.alpn_protocols = vec![if is_http2 { HTTP2 } else { HTTP1 }.into()];
        if cache.len() == MAX_CACHED_CONFIGS {
            cache.clear();
        }
        Ok(cache.entry((host.clone(), is_http2)).or_insert(Arc::new(config)).clone())
    }

    /// A TLS client config for the real servers. The run's own CA is not among their roots.
    pub fn client_config(&self) -> io::Result<Arc<ClientConfig>> {
        match self.client_config.get() {
            Some(config) => Ok(config.clone()),
            None => client_config(&self.roots).map(|config| self.client_config.get_or_init(|| config).clone()),
        }
    }
}

/// A TLS client config that trusts `roots`, which are in PEM.
pub fn client_config(roots: &[String]) -> io::Result<Arc<ClientConfig>> {
    let builder = ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let (files, mut store) =
        (roots.iter().map(|pem| CertificateDer::pem_slice_iter(pem.as_bytes())), RootCertStore::empty());
    store.add_parsable_certificates(files.flat_map(|file| file.map_while(Result::ok)));
    Ok(Arc::new(builder.map_err(io::Error::other)?.with_root_certificates(store).with_no_client_auth()))
}

/// The host as TLS writes it: an IPv6 address has no brackets.
pub fn tls_name(host: &Host) -> String {
    host.to_string().trim_matches(['[', ']']).to_owned()
}

/// A key on P-256 is made and used many times faster than one on P-384, which is rcgen's default.
fn new_key() -> io::Result<KeyPair> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(io::Error::other)
}

fn ca_params() -> io::Result<CertificateParams> {
    let mut params = params("ralph-box, for one run", Vec::new())?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(params)
}

fn params(name: &str, hosts: Vec<String>) -> io::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts).map_err(io::Error::other)?;
    params.distinguished_name.push(DnType::CommonName, name);
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - Duration::days(1), now + Duration::days(366));
    Ok(params)
}
