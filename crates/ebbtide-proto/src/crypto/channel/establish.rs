//! Passes a channel's records to rustls until the handshake is over, and then takes its keys.

use rustls::{AlertDescription as Alert, Error, HandshakeKind, ProtocolVersion};

use super::handshake::Handshake;
use super::record::{APPLICATION_DATA, RECORD_HEADER, Records};
use super::recut::Recut;
use super::secret::RecordKey;
use super::{Channel, Content, State, failure};
use crate::crypto::exporter::Exporter;
use crate::crypto::tls::{CLIENT_HANDSHAKE, CLIENT_TRAFFIC, EXPORTER, cipher_of};
use crate::limits::EARLY_RECORD_BYTES;
use crate::wire::header::TAG_LEN;
use crate::{ConnectionError, HandshakeInfo, Side};

impl Channel {
    pub(super) fn read_handshake<'a>(
        &mut self,
        record: &'a mut [u8],
    ) -> Result<Content<'a>, ConnectionError> {
        if self.is_refused_early_data(record) {
            return Ok(Content::Nothing);
        }
        let State::Handshaking(mut handshake) = std::mem::replace(&mut self.state, State::Failed)
        else {
            return Err(self.fail(Alert::UnexpectedMessage, "a record after a failure"));
        };
        let early = match self
            .recut
            .as_mut()
            .filter(|_| record[0] == APPLICATION_DATA)
        {
            Some(recut) => recut.take(record).and_then(|mut records| {
                handshake.advance(&mut records, &mut self.output).map(|_| 0)
            }),
            None => handshake.advance(record, &mut self.output),
        };
        let early = early.map_err(failure)?;
        if handshake
            .common()
            .protocol_version()
            .is_some_and(|version| version != ProtocolVersion::TLSv1_3)
        {
            self.output.clear();
            return Err(self.fail(Alert::ProtocolVersion, "the peer does not speak TLS 1.3"));
        }
        if self.info.is_none() && self.secrets.has(CLIENT_TRAFFIC) {
            self.info = info_of(&mut handshake);
            let refusing = self
                .info
                .as_ref()
                .filter(|info| self.exchange.is_none() && !info.early_data_accepted);
            self.refused_early =
                refusing
                    .zip(self.secrets.take(CLIENT_HANDSHAKE))
                    .map(|(info, secret)| {
                        Box::new((
                            RecordKey::new(info.cipher, self.backend, secret, 0),
                            EARLY_RECORD_BYTES,
                        ))
                    });
        }
        self.state = match handshake.common().is_handshaking() {
            true => State::Handshaking(handshake),
            false => State::Established(self.take_over(handshake).map_err(failure)?),
        };
        Ok(match early {
            0 => Content::Nothing,
            len => Content::Data(&record[..len]),
        })
    }

    /// RFC 8446 §4.2.10. rustls would skip such records too, but counts them against its limit
    /// again with each record that it is given afterwards.
    fn is_refused_early_data(&mut self, record: &[u8]) -> bool {
        let (header, body) = record.split_at(RECORD_HEADER);
        let Some((key, left)) = self
            .refused_early
            .as_deref_mut()
            .filter(|_| header[0] == APPLICATION_DATA)
        else {
            return false;
        };
        let is_early = (TAG_LEN..=*left).contains(&body.len())
            && !key.aead.open_in_place(0, header, &mut body.to_vec());
        match is_early {
            true => *left -= body.len(),
            false => {
                let refused = self.refused_early.take();
                self.recut = refused.and_then(|refused| Recut::if_needed(refused.0, record));
            }
        }
        is_early
    }

    fn take_over(&mut self, handshake: Handshake) -> Result<Box<Records>, Error> {
        if self.recut.take().is_some_and(|it| it.is_mid_message()) {
            return Err(rustls::PeerMisbehaved::KeyEpochWithPendingFragment.into());
        }
        let unsupported = || Error::General("unsupported cipher suite".into());
        let cipher = self.info.as_ref().ok_or_else(unsupported)?.cipher;
        self.certificates = handshake.common().peer_certificates().map(<[_]>::to_vec);
        let side = if self.exchange.is_some() {
            Side::Client
        } else {
            Side::Server
        };
        let takeover = handshake.finish()?;
        let secret = |index| self.secrets.take(index).ok_or_else(unsupported);
        let key = |side: Side, sequence| {
            secret(CLIENT_TRAFFIC + side as usize)
                .map(|secret| RecordKey::new(cipher, self.backend, secret, sequence))
        };
        let records = Records {
            send: key(side, takeover.sent)?,
            receive: key(!side, takeover.received)?,
            message: Vec::new(),
            update: None,
            ended: false,
            tickets: takeover.tickets,
        };
        self.exporter = Some(Exporter::new(cipher, secret(EXPORTER)?).into());
        self.secrets.forget();
        Ok(records.into())
    }
}

fn info_of(handshake: &mut Handshake) -> Option<HandshakeInfo> {
    let (server_name, early_data_accepted) = match handshake {
        Handshake::Server(tls) => (
            tls.server_name().map(str::to_owned),
            tls.early_data().is_some(),
        ),
        Handshake::Client { .. } => (None, false),
    };
    let common = handshake.common();
    Some(HandshakeInfo {
        alpn: common.alpn_protocol().map(<[u8]>::to_vec),
        server_name,
        cipher: cipher_of(common.negotiated_cipher_suite()?.suite())?,
        key_exchange: common
            .negotiated_key_exchange_group()
            .map(|group| group.name()),
        resumed: common.handshake_kind() == Some(HandshakeKind::Resumed),
        early_data_accepted,
        retried: false,
    })
}
