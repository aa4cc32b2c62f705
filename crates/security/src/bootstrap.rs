//! The CA and host certificate that a collector makes for itself, so that a host with no credential can ask it for a
//! token over SSL.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use eyrie_config::{BadKnob, Config};
use openssl::asn1::Asn1Time;
use openssl::bn::{BigNum, MsbOption};
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::x509::extension::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAlternativeName, SubjectKeyIdentifier,
};
use openssl::x509::{X509, X509Builder, X509Name};

use crate::key_reader::{KeyReadError, KeyReader, OwnRightsReader};

const CA_DAYS: u32 = 3650;
const HOST_DAYS: u32 = 730;
/// X.509's limit on a common name.
const MAX_NAME: usize = 64;

/// Where the collector writes its own certificates, and the names that go into them.
pub(crate) struct CertificateBootstrap {
    ca: CertificateFiles,
    host: CertificateFiles,
    domain: String,
    alias: String,
}

struct CertificateFiles {
    certificate: PathBuf,
    key: PathBuf,
}

/// Why the host certificate could not be made.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BootstrapError {
    #[error(transparent)]
    Read(#[from] KeyReadError),
    #[error("{}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("TRUST_DOMAIN_CAKEY is not the key of TRUST_DOMAIN_CAFILE")]
    WrongCaKey,
    #[error(transparent)]
    OpenSsl(#[from] ErrorStack),
}

impl CertificateBootstrap {
    /// `None` if `COLLECTOR_BOOTSTRAP_SSL_CERTIFICATE` is off, or if the server would not use the certificate.
    pub(crate) fn read(config: &Config) -> Result<Option<Self>, BadKnob> {
        let pair = |certificate, key| {
            let paths = config.optional(certificate)?.zip(config.optional(key)?);
            Ok::<_, BadKnob>(paths.map(|(certificate, key)| CertificateFiles { certificate, key }))
        };
        let is_wanted = config.boolean("COLLECTOR_BOOTSTRAP_SSL_CERTIFICATE")?;
        let ca = pair("TRUST_DOMAIN_CAFILE", "TRUST_DOMAIN_CAKEY")?;
        let served = config.list("AUTH_SSL_SERVER_CERTFILE")?;
        let host = pair("AUTH_SSL_AUTOGENERATE_CERTFILE", "AUTH_SSL_AUTOGENERATE_KEYFILE")?
            .filter(|host| is_wanted && served.iter().any(|path| host.certificate == Path::new(path)));
        let domain = config.list("TRUST_DOMAIN")?.into_iter().next().unwrap_or_default();
        let alias = config.get("HOST_ALIAS")?.or(config.get("FULL_HOSTNAME")?).unwrap_or_default();
        Ok(ca.zip(host).map(|(ca, host)| Self { ca, host, domain, alias }))
    }

    /// Makes the host certificate if it is missing, and then gives a line for the log.
    pub(crate) fn create(&self) -> Option<String> {
        let path = self.host.certificate.display();
        if self.host.certificate.exists() {
            return None;
        }
        Some(match self.create_host() {
            Ok(()) => format!("made the host certificate {path}, signed by {}", self.ca.certificate.display()),
            Err(why) => format!(
                "cannot make the host certificate {path}: {why}; set AUTH_SSL_AUTOGENERATE_CERTFILE, or turn \
                 COLLECTOR_BOOTSTRAP_SSL_CERTIFICATE off"
            ),
        })
    }

    fn create_host(&self) -> Result<(), BootstrapError> {
        if !self.ca.certificate.exists() {
            let ca = ca_certificate(&self.domain, &read_or_create_key(&self.ca.key)?)?;
            write_new(&self.ca.certificate, 0o644, &ca.to_pem()?)?;
        }
        let ca = X509::from_pem(&OwnRightsReader.read(&self.ca.certificate, false)?)?;
        let ca_key = read_key(&self.ca.key)?;
        if !ca.public_key()?.public_eq(&ca_key) {
            return Err(BootstrapError::WrongCaKey);
        }
        let host = host_certificate(&self.alias, &read_or_create_key(&self.host.key)?, &ca, &ca_key)?;
        // With the CA in the chain, clients remember that, and so still know the host once it is renewed.
        write_new(&self.host.certificate, 0o644, &[host.to_pem()?, ca.to_pem()?].concat())
    }
}

fn ca_certificate(domain: &str, key: &PKey<Private>) -> Result<X509, ErrorStack> {
    let name = distinguished_name(&[("O", "condor"), ("CN", domain)])?;
    let mut certificate = unsigned_certificate(&name, key, CA_DAYS)?;
    certificate.set_issuer_name(&name)?;
    certificate.append_extension(BasicConstraints::new().critical().ca().build()?)?;
    certificate.append_extension(KeyUsage::new().critical().key_cert_sign().build()?)?;
    certificate.sign(key, MessageDigest::sha256())?;
    Ok(certificate.build())
}

fn host_certificate(alias: &str, key: &PKey<Private>, ca: &X509, ca_key: &PKey<Private>) -> Result<X509, ErrorStack> {
    let mut certificate = unsigned_certificate(&distinguished_name(&[("CN", alias)])?, key, HOST_DAYS)?;
    certificate.set_issuer_name(ca.subject_name())?;
    let context = certificate.x509v3_context(Some(ca), None);
    let extensions = [
        AuthorityKeyIdentifier::new().keyid(false).issuer(false).build(&context)?,
        SubjectAlternativeName::new().dns(alias).build(&context)?,
        BasicConstraints::new().critical().build()?,
        ExtendedKeyUsage::new().server_auth().build()?,
    ];
    for extension in extensions {
        certificate.append_extension(extension)?;
    }
    certificate.sign(ca_key, MessageDigest::sha256())?;
    Ok(certificate.build())
}

/// A certificate that still needs its issuer and its signature.
pub(crate) fn unsigned_certificate(
    subject: &X509Name,
    key: &PKey<Private>,
    days: u32,
) -> Result<X509Builder, ErrorStack> {
    let mut certificate = X509::builder()?;
    let mut serial = BigNum::new()?;
    serial.rand(64, MsbOption::ONE, false)?;
    certificate.set_version(2)?;
    certificate.set_serial_number(&*serial.to_asn1_integer()?)?;
    certificate.set_subject_name(subject)?;
    certificate.set_pubkey(key)?;
    certificate.set_not_before(&*Asn1Time::days_from_now(0)?)?;
    certificate.set_not_after(&*Asn1Time::days_from_now(days)?)?;
    let identifier = SubjectKeyIdentifier::new().build(&certificate.x509v3_context(None, None))?;
    certificate.append_extension(identifier)?;
    Ok(certificate)
}

pub(crate) fn distinguished_name(parts: &[(&str, &str)]) -> Result<X509Name, ErrorStack> {
    let mut name = X509Name::builder()?;
    for (field, value) in parts {
        name.append_entry_by_text(field, &value[..value.floor_char_boundary(MAX_NAME)])?;
    }
    Ok(name.build())
}

pub(crate) fn new_key() -> Result<PKey<Private>, ErrorStack> {
    PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?)?)
}

fn read_or_create_key(path: &Path) -> Result<PKey<Private>, BootstrapError> {
    if !path.exists() {
        write_new(path, 0o600, &new_key()?.private_key_to_pem_pkcs8()?)?;
    }
    read_key(path)
}

fn read_key(path: &Path) -> Result<PKey<Private>, BootstrapError> {
    // Without a passphrase, OpenSSL would ask the terminal for one.
    Ok(PKey::private_key_from_pem_passphrase(&OwnRightsReader.read(path, false)?, b"")?)
}

/// Writes a file that must not exist yet.
fn write_new(path: &Path, mode: u32, bytes: &[u8]) -> Result<(), BootstrapError> {
    let write = || -> io::Result<()> {
        if let Some(folder) = path.parent() {
            fs::DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        }
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
        // Half a file would pass for a whole one at the next start.
        file.write_all(bytes).inspect_err(|_| _ = fs::remove_file(path))
    };
    write().map_err(|cause| BootstrapError::Write { path: path.into(), cause })
}
