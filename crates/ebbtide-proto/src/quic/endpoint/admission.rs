//! Answers datagrams that belong to no connection, and admits new ones.

use std::net::SocketAddr;
use std::time::Instant;

use super::{ConnectionHandle, Endpoint, Routed};
use crate::crypto::keys::Keys;
use crate::crypto::token::{RetryIds, Token};
use crate::error::Code;
use crate::limits::{
    ADDRESS_TOKEN_LIFETIME, BASE_MTU, INCOMING_BYTES, RETRY_TOKEN_LIFETIME, SPENT_TOKENS,
    STATELESS_RESET_INTERVAL, TOTAL_INCOMING_BYTES,
};
use crate::load::Over;
use crate::quic::connection::{Accepted, Connection};
use crate::quic::incoming::{self, Incoming};
use crate::wire::header::{Invariants, LONG_FORM, LongHeader, LongPacket, PacketKind};
use crate::wire::params::PreferredAddress;
use crate::{Addresses, ConnectionId, Datagrams, Ecn, Reply, Side, Version};

/// What a client's token proves.
enum Proof {
    Nothing,
    Address,
    Retry(RetryIds),
}

impl Endpoint {
    pub(super) fn on_stranger(
        &mut self,
        now: Instant,
        id: Option<ConnectionId>,
        datagram: &Datagrams<'_>,
    ) -> Option<Routed<'static>> {
        let reply = |data| {
            Routed::Reply(Reply {
                addresses: datagram.addresses,
                data,
            })
        };
        let data = &*datagram.data;
        // No answer could reach these, and trying may upset the socket.
        if datagram.addresses.remote.port() == 0 || datagram.addresses.remote.ip().is_multicast() {
            return None;
        }
        if data[0] & LONG_FORM == 0 {
            return self.stateless_reset(now, &id?, data.len()).map(reply);
        }
        if id.is_some_and(|id| self.hold(&id, datagram)) || data.len() < BASE_MTU.into() {
            return None;
        }
        let invariants = Invariants::read(data).filter(|header| header.version != 0)?;
        let supported = self
            .server
            .as_ref()
            .map_or(&Version::ALL[..], |server| &server.versions);
        if !Version::from_number(invariants.version)
            .is_some_and(|version| supported.contains(&version))
        {
            return self
                .server
                .is_some()
                .then(|| reply(incoming::version_negotiation(&invariants, supported)));
        }
        let LongPacket::Protected { header, token } = LongPacket::read(data)? else {
            return None;
        };
        if header.kind != PacketKind::Initial || !is_authentic(&header, data) {
            return None;
        }
        let admitted = self.admit(now, header, token, datagram);
        Some(admitted.unwrap_or_else(|code| reply(self.refusal(&header, code))))
    }

    fn admit(
        &mut self,
        now: Instant,
        header: LongHeader,
        token: &[u8],
        datagram: &Datagrams<'_>,
    ) -> Result<Routed<'static>, Code> {
        let config = self.server.clone().ok_or(Code::CONNECTION_REFUSED)?;
        let proof = self.check_token(now, token, &header, datagram.addresses.remote)?;
        let retry = if let Proof::Retry(ids) = proof {
            Some(ids)
        } else {
            None
        };
        // RFC 9000 §7.2
        if retry.is_none() && header.destination.len() < 8 {
            return Err(Code::PROTOCOL_VIOLATION);
        }
        let validated = !matches!(proof, Proof::Nothing);
        if !validated && self.load.wants_retry(&config) {
            let retry = self.retry_reply(now, datagram.addresses, &header);
            return Ok(Routed::Reply(retry));
        }
        let seat = self.load.incoming(Over::Udp, &config);
        let mut seat = seat.ok_or(Code::CONNECTION_REFUSED)?;
        if self.waiting_bytes >= TOTAL_INCOMING_BYTES || !seat.admit(&config) {
            return Err(Code::CONNECTION_REFUSED);
        }
        self.waiting.insert(header.destination, Vec::new());
        self.hold(&header.destination, datagram);
        Ok(Routed::Incoming(Incoming {
            addresses: datagram.addresses,
            header,
            retry,
            validated,
            config,
            seat,
        }))
    }

    /// Keeps a datagram for an undecided attempt, as far as there is room. Returns whether `id`
    /// belongs to one.
    fn hold(&mut self, id: &ConnectionId, datagram: &Datagrams<'_>) -> bool {
        let Some(held) = self.waiting.get_mut(id) else {
            return false;
        };
        let bytes = held.iter().map(|(_, data)| cost(data)).sum::<usize>() + cost(&datagram.data);
        if held.is_empty() || (bytes <= INCOMING_BYTES && self.waiting_bytes < TOTAL_INCOMING_BYTES)
        {
            self.waiting_bytes += cost(&datagram.data);
            held.push((datagram.ecn, datagram.data.to_vec()));
        }
        true
    }

    fn release(&mut self, incoming: &Incoming) -> Vec<(Ecn, Vec<u8>)> {
        let held = self
            .waiting
            .remove(&incoming.header.destination)
            .unwrap_or_default();
        self.waiting_bytes -= held.iter().map(|(_, data)| cost(data)).sum::<usize>();
        held
    }

    /// RFC 9000 §8.1.3: a token that we cannot read may be another server's, and proves nothing.
    fn check_token(
        &mut self,
        now: Instant,
        token: &[u8],
        header: &LongHeader,
        remote: SocketAddr,
    ) -> Result<Proof, Code> {
        let Some((token, salt)) = Token::open(&self.config.token_keys, token) else {
            return Ok(Proof::Nothing);
        };
        let age = self.wall_clock(now).saturating_sub(token.issued);
        let same_host =
            token.version == header.version && token.client.ip() == remote.ip().to_canonical();
        if let Some(ids) = token.retry {
            let valid = same_host
                && token.client.port() == remote.port()
                && ids.retry_source == header.destination;
            return if valid && age <= RETRY_TOKEN_LIFETIME {
                Ok(Proof::Retry(ids))
            } else {
                Err(Code::INVALID_TOKEN)
            };
        }
        let (spent, order) = &mut self.spent_tokens;
        if !same_host || age > ADDRESS_TOKEN_LIFETIME || !spent.insert(salt) {
            return Ok(Proof::Nothing);
        }
        order.push_back(salt);
        if order.len() > SPENT_TOKENS {
            order.pop_front().map(|oldest| spent.remove(&oldest));
        }
        Ok(Proof::Address)
    }

    fn stateless_reset(
        &mut self,
        now: Instant,
        id: &ConnectionId,
        trigger_len: usize,
    ) -> Option<Vec<u8>> {
        if self
            .last_reset
            .is_some_and(|last| now < last + STATELESS_RESET_INTERVAL)
        {
            return None;
        }
        self.last_reset = Some(now);
        // A peer keeps sending, and so sooner or later meets the secret that its token is from.
        let token = (self.config.reset_keys).past_reset_token(id, self.rng.usize(..));
        incoming::stateless_reset(trigger_len, &token)
            .inspect(|_| self.load.count(|totals| &mut totals.stateless_resets))
    }

    /// Starts the handshake with a client.
    pub fn accept(&mut self, now: Instant, incoming: Incoming) -> (ConnectionHandle, Connection) {
        let held = self.release(&incoming);
        let Incoming {
            addresses,
            header,
            retry,
            validated,
            config,
            seat,
        } = incoming;
        let (handle, mut setup) = self.register(now, addresses, seat);
        setup.psp = self.start_psp(&config.transport, Side::Server, addresses);
        self.first_ids.insert(header.destination, handle);
        self.connections.entry(handle).or_default().first_id = Some(header.destination);
        let preferred_address = (config.preferred_v4.is_some() || config.preferred_v6.is_some())
            .then(|| {
                let (id, reset_token) = self.issue_id(handle);
                PreferredAddress {
                    v4: config.preferred_v4,
                    v6: config.preferred_v6,
                    id,
                    reset_token,
                }
            });
        let mut connection = Connection::server(
            setup,
            Accepted {
                config,
                first: header,
                retry,
                validated,
                preferred_address,
            },
        );
        for (ecn, mut data) in held {
            connection.receive(now, Datagrams::new(addresses, ecn, &mut data, usize::MAX));
        }
        (handle, connection)
    }

    /// Tells a client that it may not connect.
    pub fn refuse(&mut self, incoming: Incoming) -> Reply {
        self.release(&incoming);
        Reply {
            addresses: incoming.addresses,
            data: self.refusal(&incoming.header, Code::CONNECTION_REFUSED),
        }
    }

    fn refusal(&self, header: &LongHeader, code: Code) -> Vec<u8> {
        self.load.count(|totals| &mut totals.refused);
        incoming::refusal(header, code)
    }

    /// Has a client prove its address first, at the cost of a round trip. Gives the attempt back
    /// unless it [may be retried](Incoming::may_retry).
    pub fn retry(&mut self, now: Instant, incoming: Incoming) -> Result<Reply, Box<Incoming>> {
        if !incoming.may_retry() {
            return Err(Box::new(incoming));
        }
        self.release(&incoming);
        Ok(self.retry_reply(now, incoming.addresses, &incoming.header))
    }

    fn retry_reply(&self, now: Instant, addresses: Addresses, header: &LongHeader) -> Reply {
        self.load.count(|totals| &mut totals.retries);
        let retry_source = self.new_id();
        let retry = Some(RetryIds {
            original_destination: header.destination,
            retry_source,
        });
        let token = Token {
            version: header.version,
            client: addresses.remote,
            issued: self.wall_clock(now),
            retry,
        };
        Reply {
            addresses,
            data: incoming::retry(header, &retry_source, &token.seal(&self.config.token_keys)),
        }
    }

    /// Drops an attempt without an answer.
    pub fn ignore(&mut self, incoming: Incoming) {
        self.release(&incoming);
    }
}

/// Whether a first packet decrypts, so that damaged ones leave no state behind.
fn is_authentic(header: &LongHeader, datagram: &[u8]) -> bool {
    let keys = Keys::initial(header.version, &header.destination, Side::Client);
    keys.open(
        &mut datagram[..header.len].to_vec(),
        header.pn_offset,
        false,
        0,
    )
    .is_some()
}

/// Small datagrams count as larger, so that their number is bounded too.
fn cost(datagram: &[u8]) -> usize {
    datagram.len().max(BASE_MTU.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_counts_once_while_it_is_among_the_latest_spent() {
        let (now, client) = (Instant::now(), SocketAddr::from(([192, 0, 2, 1], 443)));
        let mut endpoint = Endpoint::new(Default::default(), None, now, std::time::UNIX_EPOCH);
        let (kind, version, id) = (PacketKind::Initial, Version::V1, ConnectionId::default());
        let header = LongHeader {
            kind,
            version,
            destination: id,
            source: id,
            pn_offset: 0,
            len: 0,
        };
        let token = Token {
            version,
            client,
            issued: Default::default(),
            retry: None,
        };
        let tokens =
            Vec::from_iter((0..=SPENT_TOKENS).map(|_| token.seal(&endpoint.config.token_keys)));
        let mut counts = |token: &Vec<u8>| {
            matches!(
                endpoint.check_token(now, token, &header, client),
                Ok(Proof::Address)
            )
        };
        assert!(tokens.iter().all(&mut counts));
        assert!(!counts(&tokens[1]) && counts(&tokens[0]));
    }
}
