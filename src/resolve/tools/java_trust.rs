//! Adds the run's CA to Java's trust stores. A JVM reads no bundle of PEM certificates, only a key store.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use memchr::memmem;
use policy::Part;
use sha1::{Digest, Sha1};
use sys::disk;

use super::Variables;
use crate::resolve::builder::PolicyBuilder;
use crate::resolve::ca_bundles::Bundle;
use crate::resolve::host_command::find_program;

/// The magic number and the version with which a store in the JKS format starts. Every JVM reads that format.
const JKS_START: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
const PEM_START: &str = "-----BEGIN CERTIFICATE-----";
const CHECKSUM_SIZE: usize = 20;
const TRUSTED_CERTIFICATE: u32 = 2;
/// In PKCS #12, the object identifier that comes before each certificate, and the two bytes after that.
const X509_BAG: &[u8] = b"\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01\xa0\x82";
const MAX_STORE_SIZE: u64 = 8 << 20;

/// Returns the path and the new content of the store of the `java` on PATH, and then of the one in `JAVA_HOME`.
pub fn find(builder: &PolicyBuilder<'_>, env: &Variables, bundles: &[Bundle]) -> Vec<(PathBuf, Vec<Part>)> {
    let Some(bundle) = bundles.iter().find(|bundle| bundle.variables.iter().any(|name| name == "SSL_CERT_FILE")) else {
        return Vec::new();
    };
    let folders: Vec<PathBuf> = env.get(OsStr::new("PATH")).into_iter().flat_map(std::env::split_paths).collect();
    let on_path = find_program(&folders, "java".as_ref()).map(|java| disk::resolve(&java).real);
    let homes = on_path
        .iter()
        .filter_map(|java| java.parent()?.parent())
        .chain(env.get(OsStr::new("JAVA_HOME")).map(Path::new));
    let stores =
        homes.flat_map(|home| ["lib", "jre/lib"].map(|lib| disk::resolve(&home.join(lib).join("security/cacerts"))));
    let mut stores: Vec<PathBuf> = stores.filter(|store| store.kind.is_some()).map(|store| store.real).collect();
    stores.retain(|store| builder.files.readable(store) && !builder.files.writable(store));
    stores.dedup();
    let extend = |store: PathBuf| {
        let parts = with_certificates(&store, &bundle.pem)?;
        Some((store, parts))
    };
    stores.into_iter().filter_map(extend).collect()
}

/// Adds the last part of `bundle`, which is the run's certificate. A store in PKCS #12 is replaced by one that has its
/// certificates and all those of `bundle`.
fn with_certificates(store: &Path, bundle: &[Part]) -> Option<Vec<Part>> {
    let old = disk::read(store, MAX_STORE_SIZE).ok()?;
    let jks =
        old.strip_prefix(&JKS_START).and_then(|rest| rest.split_last_chunk::<CHECKSUM_SIZE>()?.0.split_first_chunk());
    let (count, entries) = jks.map_or((0, &[][..]), |(count, entries)| (u32::from_be_bytes(*count), entries));
    let mut pem = Vec::new();
    sandbox::write_parts(&mut pem, if jks.is_some() { bundle.last_chunk::<1>()? } else { bundle }).ok()?;
    let decode = |at: usize| {
        let block = &pem[at + PEM_START.len()..];
        let text = str::from_utf8(&block[..memmem::find(block, b"-----END")?]).ok()?;
        BASE64_STANDARD.decode(text.split_ascii_whitespace().collect::<String>()).ok()
    };
    let mut added: Vec<Vec<u8>> = memmem::rfind_iter(&pem, PEM_START).filter_map(decode).collect();
    if jks.is_none() {
        added.extend(pkcs12_certificates(&old));
    }

    let header = [&JKS_START[..], &count.saturating_add(added.len() as u32).to_be_bytes()].concat();
    let mut rest = Vec::new();
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    for (number, certificate) in added.iter().enumerate() {
        let (alias, date, length) = (text(&format!("ralph-box-{number}")), [0; 8], certificate.len() as u32);
        rest.extend(
            [&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &date, &text("X.509"), &length.to_be_bytes(), certificate]
                .concat(),
        );
    }
    // The format's checksum covers the store's password, which is always this one, and a fixed phrase.
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let covered = [&password[..], b"Mighty Aphrodite", &header, entries, &rest];
    let checksum = covered.iter().fold(Sha1::new(), Sha1::chain_update).finalize();
    rest.extend(checksum);
    let kept = header.len() as u64..(header.len() + entries.len()) as u64;
    Some(vec![Part::Bytes(header), Part::Copied(store.into(), kept), Part::Bytes(rest)])
}

/// A JVM's own store has no password, so each certificate lies there in the clear.
fn pkcs12_certificates(store: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    memmem::find_iter(store, X509_BAG).filter_map(|at| match store.get(at + X509_BAG.len()..)? {
        // The rest of a header in DER, and then that of an octet string.
        [_, _, 0x04, 0x82, high, low, rest @ ..] => {
            Some(rest.get(..u16::from_be_bytes([*high, *low]).into())?.to_vec())
        }
        _ => None,
    })
}
