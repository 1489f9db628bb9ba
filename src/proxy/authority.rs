//! The run's certificate authority, which lives only in memory, and the proxy's two sides of TLS.
#![expect(deprecated, reason = "ring has no post-quantum key exchange, but it is small and builds with any C compiler")]

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::ring::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use time::{Duration, OffsetDateTime};

use crate::disk;
use crate::policy::Host;

/// A wildcard lets a box name any number of hosts.
const MOST_KEPT: usize = 256;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub pem: String,
    /// The files and folders that say which real servers to trust.
    roots: Vec<PathBuf>,
    outward: OnceLock<Arc<ClientConfig>>,
    inward: Mutex<HashMap<Host, Arc<ServerConfig>>>,
}

impl Authority {
    pub fn new(roots: Vec<PathBuf>) -> io::Result<Self> {
        let mut params = params("ralph-box, for one run", Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let pem = params.self_signed(&key).map_err(io::Error::other)?.pem();
        Ok(Self { issuer: Issuer::new(params, key), pem, roots, outward: OnceLock::new(), inward: Mutex::default() })
    }

    /// For passing as `host` to the box.
    pub fn inward(&self, host: &Host) -> io::Result<Arc<ServerConfig>> {
        let mut made = self.inward.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(config) = made.get(host) {
            return Ok(config.clone());
        }
        let mut params = params(
            "ralph-box",
            [bare(host)].into_iter().chain(host.is_loopback().then(|| "localhost".into())).collect(),
        )?;
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let certificate = params.signed_by(&key, &self.issuer).map_err(io::Error::other)?;
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.der().clone()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())
            .map_err(io::Error::other)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        if made.len() == MOST_KEPT {
            made.clear();
        }
        Ok(made.entry(host.clone()).or_insert(Arc::new(config)).clone())
    }

    /// For reaching the real servers. The run's own CA is not among their roots.
    pub fn outward(&self) -> io::Result<Arc<ClientConfig>> {
        let builder =
            ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
        let builder = builder.map_err(io::Error::other)?;
        let make = || {
            let in_folder = |folder: &PathBuf| {
                disk::list(folder)
                    .unwrap_or_default()
                    .into_iter()
                    .map(|(name, _)| folder.join(name))
                    .collect::<Vec<_>>()
            };
            let files = self.roots.iter().cloned().chain(self.roots.iter().flat_map(in_folder));
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                files.flat_map(CertificateDer::pem_file_iter).flat_map(|file| file.map_while(Result::ok)),
            );
            Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
        };
        Ok(self.outward.get_or_init(make).clone())
    }
}

/// Without an address's brackets.
pub fn bare(host: &Host) -> String {
    host.to_string().trim_matches(['[', ']']).to_owned()
}

fn params(name: &str, hosts: Vec<String>) -> io::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts).map_err(io::Error::other)?;
    params.distinguished_name.push(DnType::CommonName, name);
    let now = OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - Duration::days(1), now + Duration::days(366));
    Ok(params)
}
