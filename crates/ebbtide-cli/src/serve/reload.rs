//! A server's certificate and tokens, which follow their files while it runs.
//!
//! QUIC and TCP ask the same resolver at each handshake, so a new certificate reaches both at once
//! and no connection is touched.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::signal::unix::Signal;

use crate::args::CommonArgs;
use crate::error::Result;
use crate::files::{Version, blocking};
use crate::tls::{Identity, Pin};
use crate::token::Tokens;
use crate::{console, signals, tuning};

pub(crate) struct Credentials {
    identity: RwLock<Identity>,
    tokens: Option<RwLock<Tokens>>,
}

impl Credentials {
    /// Admits everyone.
    pub(crate) fn fixed(identity: Identity) -> Arc<Self> {
        Arc::new(Self {
            identity: identity.into(),
            tokens: None,
        })
    }

    pub(super) fn load_and_watch(args: &CommonArgs) -> Result<Arc<Self>> {
        // Noted before reading, so that a change in between is not missed.
        let watcher = Watcher {
            identity: Watched::new([&args.cert, &args.key]),
            tokens: Watched::new([&args.token_file]),
            args: args.clone(),
        };
        let tokens = args.token_file.as_deref().map(Tokens::load).transpose()?;
        let identity = match &args.cert {
            Some(cert) => Identity::load(cert, args.key.as_deref())?,
            None => Identity::stored()?,
        };
        let credentials = Arc::new(Self {
            identity: identity.into(),
            tokens: tokens.map(RwLock::new),
        });
        if args.cert.is_some() || args.token_file.is_some() {
            tokio::spawn(watcher.run(credentials.clone(), signals::hangup()?));
        }
        Ok(credentials)
    }

    pub(crate) fn pin(&self) -> Pin {
        self.identity
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .pin
    }

    pub(super) fn derive(&self, purpose: &str) -> [u8; 32] {
        self.identity
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .derive(purpose)
    }

    pub(crate) fn needs_token(&self) -> bool {
        self.tokens.is_some()
    }

    pub(crate) fn admits(&self, token: Option<&[u8]>) -> bool {
        self.tokens.as_ref().is_none_or(|tokens| {
            let tokens = tokens.read().unwrap_or_else(PoisonError::into_inner);
            token.is_some_and(|token| tokens.contains(token))
        })
    }

    fn reload_identity(&self, cert: &Path, key: Option<&Path>) {
        match Identity::load(cert, key) {
            Ok(identity) => {
                let pin = identity.pin;
                *self
                    .identity
                    .write()
                    .unwrap_or_else(PoisonError::into_inner) = identity;
                console::note(format_args!("reloaded the certificate, whose pin is {pin}"));
            }
            // A renewal replaces its two files one after the other.
            Err(error) => console::warn(format_args!("keeping the old certificate: {error}")),
        }
    }

    /// Emptying or deleting the file is how one revokes the last token, so a failure admits nobody.
    fn reload_tokens(&self, path: &Path) {
        let Some(tokens) = &self.tokens else { return };
        let (loaded, failure) = match Tokens::load(path) {
            Ok(loaded) => (loaded, None),
            Err(error) => (Tokens::default(), Some(error)),
        };
        *tokens.write().unwrap_or_else(PoisonError::into_inner) = loaded;
        match failure {
            Some(error) => console::warn(format_args!("admitting nobody: {error}")),
            None => console::note("reloaded the tokens"),
        }
    }
}

impl ResolvesServerCert for Credentials {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(
            self.identity
                .read()
                .unwrap_or_else(PoisonError::into_inner)
                .key
                .clone(),
        )
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("pin", &self.pin())
            .finish_non_exhaustive()
    }
}

struct Watcher {
    args: CommonArgs,
    identity: Watched,
    tokens: Watched,
}

impl Watcher {
    async fn run(mut self, credentials: Arc<Credentials>, mut hangup: Signal) {
        loop {
            // SIGHUP only cuts the wait short.
            let _ = tokio::time::timeout(tuning::RELOAD_INTERVAL, hangup.recv()).await;
            let credentials = credentials.clone();
            self = blocking(move || {
                if let Some(cert) = self.args.cert.as_ref().filter(|_| self.identity.changed()) {
                    credentials.reload_identity(cert, self.args.key.as_deref());
                }
                if let Some(path) = self
                    .args
                    .token_file
                    .as_ref()
                    .filter(|_| self.tokens.changed())
                {
                    credentials.reload_tokens(path);
                }
                self
            })
            .await;
        }
    }
}

/// Files, and the versions in which they were last seen.
pub(super) struct Watched(Vec<(PathBuf, Option<Version>)>);

impl Watched {
    pub(super) fn new<const N: usize>(paths: [&Option<PathBuf>; N]) -> Self {
        Self(
            paths
                .into_iter()
                .flatten()
                .map(|path| (path.clone(), version(path)))
                .collect(),
        )
    }

    pub(super) fn changed(&mut self) -> bool {
        let mut changed = false;
        for (path, seen) in &mut self.0 {
            let now = version(path);
            changed |= std::mem::replace(seen, now) != now;
        }
        changed
    }
}

/// A pipe, such as a shell's `<(...)`, can be read only once and so never has a new version.
fn version(path: &Path) -> Option<Version> {
    fs::metadata(path)
        .ok()
        .filter(fs::Metadata::is_file)
        .map(|metadata| Version::of(&metadata))
}
