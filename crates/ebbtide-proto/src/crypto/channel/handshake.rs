//! rustls's part of a TLS connection over TCP, up to the moment at which we take its records over.
//!
//! It is given one record at a time, so that it never reads past the handshake, and so that early
//! data keeps its record boundaries. A client is unbuffered, the only kind that can still take
//! tickets afterwards. A server is buffered, the only kind that tells whether it took early data.

use std::io::{Read, Write};
use std::sync::Arc;

use rustls::client::{
    ClientConnectionData, Resumption, Tls13ClientSessionValue, UnbufferedClientConnection,
};
use rustls::kernel::KernelConnection;
use rustls::pki_types::ServerName;
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData};
use rustls::{AlertDescription, CommonState, Error, ServerConnection};

use crate::crypto::failure::OVERSIZED;
use crate::crypto::resumption::{Label, SessionCache, TicketExchange, label_tickets};
use crate::crypto::tls::Secrets;
use crate::limits::{EARLY_RECORD_BYTES, HANDSHAKE_RECORD_BYTES};

pub(super) enum Handshake {
    Client {
        tls: Box<UnbufferedClientConnection>,
        /// The records of a message that is not yet whole.
        unread: Vec<u8>,
        /// How many more bytes of records may be sent as early data.
        early_room: usize,
    },
    Server(Box<ServerConnection>),
}

/// What is left of a handshake.
pub(super) struct Takeover {
    pub(super) sent: u64,
    pub(super) received: u64,
    pub(super) tickets: Option<KernelConnection<ClientConnectionData>>,
}

impl Handshake {
    pub(super) fn client(
        mut config: rustls::ClientConfig,
        name: ServerName<'static>,
        cache: &Arc<SessionCache>,
        ticket: Option<Tls13ClientSessionValue>,
    ) -> Result<(Self, Arc<Secrets>, Arc<TicketExchange>), Error> {
        let allowed = ticket
            .as_ref()
            .map_or(0, |ticket| ticket.max_early_data_size());
        let secrets = Secrets::new(&config.key_log);
        let tickets = TicketExchange::new(cache, ticket);
        config.key_log = secrets.clone();
        config.resumption = Resumption::store(tickets.clone());
        (config.enable_secret_extraction, config.max_fragment_size) = (true, None);
        let handshake = Self::Client {
            tls: UnbufferedClientConnection::new(config.into(), name)?.into(),
            unread: Vec::new(),
            early_room: EARLY_RECORD_BYTES.min(allowed as usize),
        };
        Ok((handshake, secrets, tickets))
    }

    pub(super) fn server(
        mut config: rustls::ServerConfig,
        label: Label,
    ) -> Result<(Self, Arc<Secrets>), Error> {
        let secrets = Secrets::new(&config.key_log);
        config.key_log = secrets.clone();
        label_tickets(&mut config, label, label);
        (config.enable_secret_extraction, config.max_fragment_size) = (true, None);
        config.send_half_rtt_data = true;
        config.max_early_data_size = config.max_early_data_size.min(EARLY_RECORD_BYTES as u32);
        let mut tls = ServerConnection::new(config.into())?;
        tls.set_buffer_limit(None);
        Ok((Self::Server(tls.into()), secrets))
    }

    pub(super) fn common(&self) -> &CommonState {
        match self {
            Self::Client { tls, .. } => tls,
            Self::Server(tls) => tls,
        }
    }

    /// Takes one record, or none, and appends any answer or alert to `output`. Early data replaces
    /// the start of the record, and its length is returned.
    pub(super) fn advance(
        &mut self,
        record: &mut [u8],
        output: &mut Vec<u8>,
    ) -> Result<usize, Error> {
        match self {
            Self::Client {
                tls,
                unread,
                early_room,
            } => {
                if unread.len() > HANDSHAKE_RECORD_BYTES {
                    return Err(OVERSIZED);
                }
                unread.extend_from_slice(record);
                let early = advance_client(tls, unread, output);
                if !matches!(early, Ok(true)) {
                    *early_room = 0;
                }
                early.map(|_| 0)
            }
            Self::Server(tls) => {
                let read = advance_server(tls, record);
                flush(tls, output);
                read
            }
        }
    }

    /// Has rustls seal one record. A server that may not send yet holds it back until it may.
    pub(super) fn write(&mut self, plaintext: &[u8], output: &mut Vec<u8>) {
        match self {
            Self::Client {
                tls,
                unread,
                early_room,
            } => {
                let (at, len) = (output.len(), plaintext.len() + super::RECORD_OVERHEAD);
                *early_room = early_room.checked_sub(len).expect("room was checked");
                output.resize(at + len, 0);
                let written = match tls.process_tls_records(unread).state {
                    Ok(ConnectionState::TransmitTlsData(mut idle)) => idle
                        .may_encrypt_early_data()
                        .and_then(|mut early| early.encrypt(plaintext, &mut output[at..]).ok()),
                    _ => None,
                };
                assert_eq!(
                    written,
                    Some(len),
                    "there is room only while early data is allowed"
                );
            }
            Self::Server(tls) => {
                tls.writer()
                    .write_all(plaintext)
                    .expect("the buffer has no limit");
                flush(tls, output);
            }
        }
    }

    pub(super) fn finish(self) -> Result<Takeover, Error> {
        let (secrets, tickets) = match self {
            Self::Client { tls, .. } => {
                let (secrets, tickets) = tls.dangerous_into_kernel_connection()?;
                (secrets, Some(tickets))
            }
            Self::Server(tls) => (tls.dangerous_extract_secrets()?, None),
        };
        Ok(Takeover {
            sent: secrets.tx.0,
            received: secrets.rx.0,
            tickets,
        })
    }
}

/// Returns whether early data may be sent.
fn advance_client(
    tls: &mut UnbufferedClientConnection,
    unread: &mut Vec<u8>,
    output: &mut Vec<u8>,
) -> Result<bool, Error> {
    let mut failure = None;
    // After a failure, only its alert is left to collect.
    while failure.is_none() || tls.wants_write() {
        let status = tls.process_tls_records(unread);
        let discard = status.discard;
        let mut early = None;
        match status.state {
            Ok(ConnectionState::EncodeTlsData(record)) => encode(record, output),
            // Never marked as done, since only this state gives the means to send early data.
            Ok(ConnectionState::TransmitTlsData(mut idle)) => {
                early = Some(idle.may_encrypt_early_data().is_some());
            }
            Ok(_) => return Err(Error::AlertReceived(AlertDescription::CloseNotify)),
            Err(error) => failure = Some(error),
        }
        unread.drain(..discard);
        if let Some(early) = early {
            return Ok(early);
        }
    }
    failure.map_or(Ok(false), Err)
}

fn encode(mut record: EncodeTlsData<'_, ClientConnectionData>, output: &mut Vec<u8>) {
    if let Err(EncodeError::InsufficientSize(needed)) = record.encode(&mut []) {
        let at = output.len();
        output.resize(at + needed.required_size, 0);
        record.encode(&mut output[at..]).expect("room was made");
    }
}

fn advance_server(tls: &mut ServerConnection, record: &mut [u8]) -> Result<usize, Error> {
    let mut rest = &*record;
    while !rest.is_empty() {
        let read = tls.read_tls(&mut rest).map_err(|_| OVERSIZED)?;
        if tls.process_new_packets()?.peer_has_closed() || read == 0 {
            return Err(Error::AlertReceived(AlertDescription::CloseNotify));
        }
    }
    let early = tls.early_data().and_then(|mut data| data.read(record).ok());
    Ok(early.unwrap_or(0))
}

fn flush(tls: &mut ServerConnection, output: &mut Vec<u8>) {
    while tls.wants_write() {
        tls.write_tls(output).expect("a vector takes everything");
    }
}
