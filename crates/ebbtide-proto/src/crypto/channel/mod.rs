//! TLS 1.3 over a byte stream. rustls runs the handshake; after it, we seal and open the records,
//! and see to alerts, key updates and tickets (RFC 8446 §4.6, §5, §6).

use std::sync::Arc;

use rustls::client::Tls13ClientSessionValue;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{AlertDescription as Alert, Error};

use self::handshake::Handshake;
use self::record::{ALERT, APPLICATION_DATA, CHANGE_CIPHER_SPEC, HANDSHAKE, Records, split_type};
use self::recut::Recut;
use self::secret::RecordKey;
use super::aead::CryptoBackend;
use super::exporter::Exporter;
use super::failure::{NOTHING_IN_COMMON, describe};
use super::resumption::{Label, SessionCache, TicketExchange};
use super::tls::Secrets;
use crate::error::Code;
use crate::limits::{TICKET_MESSAGE_BYTES, TICKETS_PER_SERVER};
use crate::wire::header::TAG_LEN;
use crate::{ConnectionError, HandshakeInfo, lock};

mod establish;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod handshake;
mod record;
mod recut;
mod secret;

pub(crate) use self::record::{
    MAX_PLAINTEXT, MAX_RECORD, RECORD_HEADER, RECORD_OVERHEAD, application_data, record_len,
};
pub(crate) use self::secret::sha256;

const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;

/// What a record held for the layer above.
pub(crate) enum Content<'a> {
    Nothing,
    Data(&'a [u8]),
    /// `close_notify`: the peer has sent all that it will.
    End,
}

/// One TLS connection.
pub(crate) struct Channel {
    state: State,
    backend: CryptoBackend,
    secrets: Arc<Secrets>,
    exchange: Option<Arc<TicketExchange>>,
    /// While a server may meet early data that it has refused: the key of the client's next real
    /// record, and how much more to skip.
    refused_early: Option<Box<(RecordKey, usize)>>,
    recut: Option<Box<Recut>>,
    /// Records that must leave before any other is sealed.
    pub(crate) output: Vec<u8>,
    /// Known to a server from its first flight, and to a client from the handshake's end.
    pub(crate) info: Option<HandshakeInfo>,
    pub(crate) certificates: Option<Vec<CertificateDer<'static>>>,
    /// Set when the handshake completes.
    pub(crate) exporter: Option<Arc<Exporter>>,
    pub(crate) tickets: Vec<Tls13ClientSessionValue>,
    pub(crate) key_updates: u64,
}

enum State {
    Handshaking(Handshake),
    Established(Box<Records>),
    Failed,
}

impl Channel {
    pub(crate) fn client(
        config: rustls::ClientConfig,
        name: ServerName<'static>,
        cache: &Arc<SessionCache>,
        ticket: Option<Tls13ClientSessionValue>,
        backend: CryptoBackend,
    ) -> Result<Self, Error> {
        let (mut handshake, secrets, exchange) = Handshake::client(config, name, cache, ticket)?;
        let mut output = Vec::new();
        handshake.advance(&mut [], &mut output)?;
        Ok(Self {
            output,
            exchange: Some(exchange),
            ..Self::new(handshake, secrets, backend)
        })
    }

    /// Tickets are good only where `label` is the same.
    pub(crate) fn server(
        config: rustls::ServerConfig,
        label: Label,
        backend: CryptoBackend,
    ) -> Result<Self, Error> {
        let (handshake, secrets) = Handshake::server(config, label)?;
        Ok(Self::new(handshake, secrets, backend))
    }

    fn new(handshake: Handshake, secrets: Arc<Secrets>, backend: CryptoBackend) -> Self {
        Self {
            state: State::Handshaking(handshake),
            backend,
            secrets,
            exchange: None,
            refused_early: None,
            recut: None,
            output: Vec::new(),
            info: None,
            certificates: None,
            exporter: None,
            tickets: Vec::new(),
            key_updates: 0,
        }
    }

    #[inline]
    pub(crate) fn is_established(&self) -> bool {
        self.exporter.is_some()
    }

    /// How many bytes of records may be sealed now.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        match &self.state {
            State::Established(records) if !records.ended => usize::MAX,
            State::Handshaking(Handshake::Client { early_room, .. }) => *early_room,
            State::Handshaking(_)
                if self
                    .info
                    .as_ref()
                    .is_some_and(|info| info.early_data_accepted) =>
            {
                usize::MAX
            }
            _ => 0,
        }
    }

    /// Splits the first record off `data`, if all of it is there.
    #[inline]
    pub(crate) fn next_record<'a>(
        &mut self,
        data: &mut &'a mut [u8],
    ) -> Result<Option<&'a mut [u8]>, ConnectionError> {
        let Some(len) = record_len(data) else {
            return Ok(None);
        };
        let lowest = if self.is_established() {
            APPLICATION_DATA
        } else {
            CHANGE_CIPHER_SPEC
        };
        if !(lowest..=APPLICATION_DATA).contains(&data[0]) {
            return Err(self.fail(Alert::UnexpectedMessage, "not a TLS 1.3 record"));
        }
        if len > MAX_RECORD {
            return Err(self.fail(Alert::RecordOverflow, "a record is too long"));
        }
        Ok(data.split_off_mut(..len))
    }

    /// Decrypts a record where it is, and acts on it.
    #[inline]
    pub(crate) fn read<'a>(
        &mut self,
        record: &'a mut [u8],
    ) -> Result<Content<'a>, ConnectionError> {
        let State::Established(records) = &mut self.state else {
            return self.read_handshake(record);
        };
        let (header, body) = record.split_at_mut(RECORD_HEADER);
        let sequence = records.receive.next_sequence();
        match body.len() > TAG_LEN && records.receive.aead.open_in_place(sequence, header, body) {
            true => self.interpret(&body[..body.len() - TAG_LEN]),
            false => Err(self.forged()),
        }
    }

    /// Whether [`open_to`](Self::open_to) works.
    #[inline]
    pub(crate) fn opens_out_of_place(&self) -> bool {
        matches!(&self.state, State::Established(records) if records.receive.aead.out_of_place().is_some())
    }

    /// Decrypts a record into `out`, which is as long as the record without its header and tag.
    /// A failure wipes `out`.
    #[inline]
    pub(crate) fn open_to(&mut self, record: &[u8], out: &mut [u8]) -> Result<(), ConnectionError> {
        if let State::Established(records) = &mut self.state {
            let (header, body) = record.split_at(RECORD_HEADER);
            let sequence = records.receive.next_sequence();
            let key = records.receive.aead.out_of_place();
            if key.is_some_and(|key| key.open(sequence, header, body, out)) {
                return Ok(());
            }
        }
        Err(self.forged())
    }

    /// Acts on a decrypted record.
    #[inline]
    pub(crate) fn interpret<'a>(
        &mut self,
        inner: &'a [u8],
    ) -> Result<Content<'a>, ConnectionError> {
        if inner.len() > MAX_PLAINTEXT + 1 {
            return Err(self.fail(Alert::RecordOverflow, "a record is too long"));
        }
        let mid_message =
            matches!(&self.state, State::Established(records) if !records.message.is_empty());
        match split_type(inner) {
            Some((HANDSHAKE, part @ [_, ..])) => match self.on_messages(part) {
                Ok(()) => Ok(Content::Nothing),
                Err(alert) => Err(self.fail(alert, "a bad message after the handshake")),
            },
            _ if mid_message => {
                Err(self.fail(Alert::UnexpectedMessage, "a message was interrupted"))
            }
            Some((APPLICATION_DATA, [])) => Ok(Content::Nothing),
            Some((APPLICATION_DATA, data)) => Ok(Content::Data(data)),
            Some((ALERT, &[_, alert])) => match Alert::from(alert) {
                Alert::CloseNotify => Ok(Content::End),
                Alert::UserCanceled => Ok(Content::Nothing),
                alert => {
                    self.state = State::Failed;
                    Err(failure(Error::AlertReceived(alert)))
                }
            },
            _ => Err(self.fail(Alert::UnexpectedMessage, "a record of an unknown type")),
        }
    }

    /// Turns `record`, which is plaintext between room for the header and for the rest of the
    /// overhead, into application data. There must be [`room`](Self::room), and no `output`.
    #[inline]
    pub(crate) fn seal(&mut self, record: &mut [u8]) {
        debug_assert!(self.output.is_empty());
        if let State::Established(records) = &mut self.state {
            return records.seal(APPLICATION_DATA, record);
        }
        self.write(&record[RECORD_HEADER..][..record.len() - RECORD_OVERHEAD]);
        record.copy_from_slice(&std::mem::take(&mut self.output));
    }

    /// The same for a plaintext that starts with `data`, of which only the rest is in `record` yet.
    #[inline]
    pub(crate) fn seal_from(&mut self, record: &mut [u8], data: &[u8]) {
        if let State::Established(records) = &mut self.state {
            let sequence = records.frame(APPLICATION_DATA, record).into();
            let aead = &records.send.aead;
            return aead.seal_from(sequence, record, RECORD_HEADER, data);
        }
        record[RECORD_HEADER..][..data.len()].copy_from_slice(data);
        self.seal(record);
    }

    /// Appends a record of application data to `output`. A client needs [`room`](Self::room).
    pub(crate) fn write(&mut self, plaintext: &[u8]) {
        match &mut self.state {
            State::Handshaking(handshake) => handshake.write(plaintext, &mut self.output),
            State::Established(records) => {
                records.append(APPLICATION_DATA, plaintext, &mut self.output)
            }
            State::Failed => {}
        }
    }

    /// Has both ends update their keys.
    pub(crate) fn request_key_update(&mut self) {
        if let State::Established(records) = &mut self.state {
            records.update = Some(true);
        }
    }

    /// Updates our key if that was asked for, or if it has sealed `interval` records or is worn.
    #[inline]
    pub(crate) fn maintain_key(&mut self, interval: u64) {
        let State::Established(records) = &mut self.state else {
            return;
        };
        let limit = interval.min(records.send.cipher.confidentiality_limit() / 2);
        let worn = (records.send.sequence >= limit).then_some(false);
        if let Some(request) = records.update.take().or(worn) {
            records.append(
                HANDSHAKE,
                &[KEY_UPDATE, 0, 0, 1, request.into()],
                &mut self.output,
            );
            records.send.update();
            self.key_updates += 1;
        }
    }

    /// Says that we have sent all that we will. Records can still be read.
    pub(crate) fn end(&mut self) {
        self.alert(Alert::CloseNotify);
    }

    /// Ends the connection with an alert.
    #[cold]
    pub(crate) fn fail(&mut self, alert: Alert, reason: &'static str) -> ConnectionError {
        self.alert(alert);
        self.state = State::Failed;
        ConnectionError::TransportError(Code::from_alert(alert).because(reason))
    }

    fn forged(&mut self) -> ConnectionError {
        self.fail(Alert::BadRecordMac, "a record failed authentication")
    }

    fn alert(&mut self, alert: Alert) {
        if let State::Established(records) = &mut self.state {
            let level = if alert == Alert::CloseNotify { 1 } else { 2 };
            records.append(ALERT, &[level, alert.into()], &mut self.output);
            records.ended = true;
        }
    }

    fn on_messages(&mut self, part: &[u8]) -> Result<(), Alert> {
        let State::Established(records) = &mut self.state else {
            return Err(Alert::UnexpectedMessage);
        };
        let mut messages = std::mem::take(&mut records.message);
        messages.extend_from_slice(part);
        let mut rest = &messages[..];
        while let Some((&[kind, a, b, c], after)) = rest.split_first_chunk() {
            let len = u32::from_be_bytes([0, a, b, c]) as usize;
            if len > TICKET_MESSAGE_BYTES {
                return Err(Alert::DecodeError);
            }
            let Some((body, after)) = after.split_at_checked(len) else {
                break;
            };
            match (kind, body, &mut records.tickets) {
                // A key change must end its record (RFC 8446 §5.1).
                (KEY_UPDATE, &[request @ (0 | 1)], _) if after.is_empty() => {
                    records.receive.update();
                    records.update = records.update.or((request == 1).then_some(false));
                    self.key_updates += 1;
                }
                (NEW_SESSION_TICKET, _, Some(tickets)) => {
                    tickets
                        .handle_new_session_ticket(body)
                        .map_err(|_| Alert::DecodeError)?;
                    let ticket = self
                        .exchange
                        .as_ref()
                        .and_then(|exchange| lock(&exchange.received).take());
                    self.tickets.extend(ticket);
                    self.tickets.truncate(TICKETS_PER_SERVER);
                }
                _ => return Err(Alert::UnexpectedMessage),
            }
            rest = after;
        }
        records.message = rest.to_vec();
        Ok(())
    }
}

pub(crate) fn failure(error: Error) -> ConnectionError {
    let alert = match &error {
        Error::AlertReceived(alert) => {
            let reason = match alert {
                Alert::HandshakeFailure => NOTHING_IN_COMMON,
                _ => "",
            };
            return ConnectionError::ConnectionClosed(Code::from_alert(*alert).because(reason));
        }
        Error::InvalidCertificate(cause) => cause.clone().into(),
        Error::NoApplicationProtocol => Alert::NoApplicationProtocol,
        Error::NoCertificatesPresented => Alert::CertificateRequired,
        Error::DecryptError => Alert::BadRecordMac,
        _ => Alert::HandshakeFailure,
    };
    ConnectionError::TransportError(
        Code::from_alert(alert)
            .because(describe(&error))
            .caused_by(error),
    )
}
