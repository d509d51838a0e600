//! `--ticket-key`: the secrets that servers share, which follow their file while they run.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::hmac;
use ebbtide::SharedKeys;

use super::reload::{Credentials, Watched};
use crate::error::{Error, Kind, Result};
use crate::files::{blocking, text};
use crate::{console, limits, signals, token, tuning};

/// A shorter line could be guessed from any ticket.
const LEAST_KEY_LEN: usize = 32;

#[derive(Clone)]
pub(super) struct TicketKeys {
    pub(super) tickets: SharedKeys,
    /// For address tokens and stateless resets.
    pub(super) tokens: SharedKeys,
    path: PathBuf,
    /// Whom the server admits. A resumed client shows no certificate, so a ticket must open only
    /// where that is the same.
    audience: Arc<[u8]>,
    credentials: Arc<Credentials>,
}

impl TicketKeys {
    pub(super) fn load_and_watch(
        path: &Path,
        client_ca: Option<&Path>,
        credentials: Arc<Credentials>,
    ) -> Result<Self> {
        let audience = match client_ca {
            None => Vec::new(),
            Some(path) if path.is_file() => text::read(path)?,
            Some(_) => {
                let cause =
                    "--ticket-key reads --client-ca too, which a pipe does not allow; use a file";
                return Err(Error::usage(cause));
            }
        };
        let mut watched = Watched::new([&Some(path.to_owned())]);
        let keys = Self {
            tickets: SharedKeys::new(&[0; 32]),
            tokens: SharedKeys::new(&[0; 32]),
            path: path.to_owned(),
            audience: audience.into(),
            credentials,
        };
        keys.read()?;
        let (follower, mut hangup) = (keys.clone(), signals::hangup()?);
        tokio::spawn(async move {
            loop {
                // SIGHUP only cuts the wait short.
                let _ = tokio::time::timeout(tuning::RELOAD_INTERVAL, hangup.recv()).await;
                let keys = follower.clone();
                watched = blocking(move || {
                    match watched.changed().then(|| keys.read()) {
                        Some(Ok(())) => console::note("reloaded the ticket keys"),
                        Some(Err(error)) => {
                            console::warn(format_args!("keeping the old ticket keys: {error}"));
                        }
                        None => {}
                    }
                    watched
                })
                .await;
            }
        });
        Ok(keys)
    }

    fn read(&self) -> Result<()> {
        let path = self.path.display();
        let unusable = |what: &str| Error::new(Kind::Credentials, format!("{path} {what}"));
        let lines = token::parse(&text::decode(&text::read(&self.path)?)).unwrap_or_default();
        if lines.is_empty() || lines.iter().any(|line| line.len() < LEAST_KEY_LEN) {
            return Err(unusable(&format!(
                "is not a list of keys, one per line, of {LEAST_KEY_LEN} characters or more; make \
                 each with `ebbtide token FILE`"
            )));
        }
        if lines.len() > limits::TICKET_KEYS {
            let most = limits::TICKET_KEYS;
            return Err(unusable(&format!(
                "has over {most} keys; delete those that are retired"
            )));
        }
        let is_token = |line: &String| self.credentials.admits(Some(line.as_bytes()));
        if self.credentials.needs_token() && lines.iter().any(is_token) {
            return Err(unusable(
                "shares a line with --token-file, which clients know; use a key of its own",
            ));
        }
        // The labels hold the format's version.
        let for_tickets = [b"ebbtide tickets 1 ", &*self.audience].concat();
        for (keys, label) in [
            (&self.tickets, &*for_tickets),
            (&self.tokens, b"ebbtide tokens 1"),
        ] {
            let secrets: Vec<_> = lines.iter().map(|line| derive(line, label)).collect();
            keys.replace(&secrets[0], &secrets[1..]);
        }
        Ok(())
    }
}

fn derive(line: &str, label: &[u8]) -> [u8; 32] {
    let key = hmac::Key::new(hmac::HMAC_SHA256, line.as_bytes());
    let mut secret = [0; 32];
    secret.copy_from_slice(hmac::sign(&key, label).as_ref());
    secret
}
