//! Messages about a session as a whole. Each arrives once and in order, whichever connections
//! carry it and however often.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use super::OptionId;
use super::frame::{read_address, read_path, read_status, write_address, write_path_status};
use super::token::Token;
use crate::error::{Code, TransportError};
use crate::limits::{MESSAGE_BYTES, MESSAGE_WINDOW};
use crate::wire::cursor::{Forward, Reader, Sink};
use crate::{PathId, PathStatus};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Message<'a> {
    /// The means to join one connection, and the number that it will have.
    Token(u64, Token),
    /// All of the server's addresses; any other is withdrawn.
    Addresses(Vec<SocketAddr>),
    /// The sender has given up a connection, having taken this many records from it.
    Abandon {
        connection: u64,
        records: u64,
    },
    Status(PathId, PathStatus),
    Failover(bool),
    UserTimeout(OptionId, Duration),
    Congestion(OptionId, &'a str),
    /// More of the program that the next [`Program`](Self::Program) message names.
    Code(&'a [u8]),
    Program(OptionId),
    /// Why an option was declined, unless it was applied.
    Answer(OptionId, Option<&'a str>),
    /// Closes a path that has no connection to drain.
    ClosePath(PathId),
}

impl<'a> Message<'a> {
    pub(super) fn read(body: &'a [u8]) -> Option<Self> {
        let from: &mut Forward<'a> = &mut Reader(body);
        let message = match from.byte()? {
            1 => Self::Token(from.varint()?, Token(from.array()?)),
            2 => {
                let count = from.byte()?;
                Self::Addresses(
                    (0..count)
                        .map(|_| read_address(from))
                        .collect::<Option<_>>()?,
                )
            }
            3 => Self::Abandon {
                connection: from.varint()?,
                records: from.varint()?,
            },
            4 => Self::Status(read_path(from)?, read_status(from)?),
            5 => Self::Failover(from.byte()? != 0),
            6 => Self::UserTimeout(
                OptionId(from.varint()?),
                Duration::from_millis(from.varint()?),
            ),
            7 => Self::Congestion(OptionId(from.varint()?), str::from_utf8(from.rest()).ok()?),
            8 => Self::Code(from.rest()),
            9 => Self::Program(OptionId(from.varint()?)),
            10 => Self::Answer(OptionId(from.varint()?), None),
            11 => Self::Answer(
                OptionId(from.varint()?),
                Some(str::from_utf8(from.rest()).ok()?),
            ),
            12 => Self::ClosePath(read_path(from)?),
            _ => return None,
        };
        from.is_empty().then_some(message)
    }

    fn to_bytes(&self) -> Vec<u8> {
        let start = |kind: u8, fields: &[u64], rest: &[u8]| {
            let mut out = vec![kind];
            fields.iter().for_each(|field| out.varint(*field));
            out.bytes(rest);
            out
        };
        match *self {
            Self::Token(number, token) => start(1, &[number], &token.0),
            Self::Addresses(ref addresses) => {
                let mut out = vec![2, addresses.len() as u8];
                addresses
                    .iter()
                    .for_each(|address| write_address(&mut out, *address));
                out
            }
            Self::Abandon {
                connection,
                records,
            } => start(3, &[connection, records], &[]),
            Self::Status(path, status) => {
                let mut out = vec![4];
                write_path_status(&mut out, path, status);
                out
            }
            Self::Failover(enabled) => vec![5, enabled.into()],
            Self::UserTimeout(id, timeout) => start(6, &[id.0, timeout.as_millis() as u64], &[]),
            Self::Congestion(id, name) => start(7, &[id.0], name.as_bytes()),
            Self::Code(part) => start(8, &[], part),
            Self::Program(id) => start(9, &[id.0], &[]),
            Self::Answer(id, None) => start(10, &[id.0], &[]),
            Self::Answer(id, Some(reason)) => start(11, &[id.0], reason.as_bytes()),
            Self::ClosePath(path) => start(12, &[path.into()], &[]),
        }
    }
}

/// The messages that are under way, in both directions.
#[derive(Debug, Default)]
pub(super) struct Mailbox {
    /// From the oldest unacknowledged one on. An acknowledged one is `None`.
    outgoing: VecDeque<Option<Vec<u8>>>,
    first_outgoing: u64,
    unsent: u64,
    lost: VecDeque<u64>,
    incoming: BTreeMap<u64, Vec<u8>>,
    next_incoming: u64,
}

impl Mailbox {
    pub(super) fn post(&mut self, message: &Message<'_>) {
        self.outgoing.push_back(Some(message.to_bytes()));
    }

    pub(super) fn backlog(&self) -> usize {
        self.outgoing.len()
    }

    /// The message to send next. It stays so until [`on_sent`](Self::on_sent).
    #[inline]
    pub(super) fn next_outgoing(&self) -> Option<(u64, &[u8])> {
        let sequence = self.lost.front().copied().unwrap_or(self.unsent);
        let place = Some(sequence - self.first_outgoing).filter(|place| *place < MESSAGE_WINDOW)?;
        Some((sequence, self.outgoing.get(place as usize)?.as_deref()?))
    }

    pub(super) fn on_sent(&mut self) {
        self.unsent += u64::from(self.lost.pop_front().is_none());
    }

    /// A message is on one connection at a time, so it is either acknowledged or lost, once.
    pub(super) fn on_acked(&mut self, sequence: u64) {
        self.outgoing[(sequence - self.first_outgoing) as usize] = None;
        while self.outgoing.pop_front_if(|body| body.is_none()).is_some() {
            self.first_outgoing += 1;
        }
    }

    pub(super) fn on_lost(&mut self, sequence: u64) {
        self.lost.push_back(sequence);
    }

    pub(super) fn insert(&mut self, sequence: u64, body: &[u8]) -> Result<(), TransportError> {
        if sequence >= self.next_incoming + MESSAGE_WINDOW || body.len() > MESSAGE_BYTES {
            return Err(Code::PROTOCOL_VIOLATION.because("a message is too long, or too far ahead"));
        }
        if sequence >= self.next_incoming {
            self.incoming.insert(sequence, body.to_vec());
        }
        Ok(())
    }

    pub(super) fn next_incoming(&mut self) -> Option<Vec<u8>> {
        let body = self.incoming.remove(&self.next_incoming)?;
        self.next_incoming += 1;
        Some(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_message_reads_back() {
        let id = OptionId(77);
        for message in [
            Message::Token(5, Token([9; 32])),
            Message::Addresses(vec![
                "192.0.2.1:1".parse().unwrap(),
                "[::1]:2".parse().unwrap(),
            ]),
            Message::Abandon {
                connection: 1,
                records: 1 << 40,
            },
            Message::Status(3.into(), PathStatus::Backup),
            Message::Failover(true),
            Message::UserTimeout(id, Duration::from_millis(250)),
            Message::Congestion(id, "bbr"),
            Message::Code(b"\x7fELF"),
            Message::Program(id),
            Message::Answer(id, None),
            Message::Answer(id, Some("no")),
            Message::ClosePath(9.into()),
        ] {
            assert_eq!(Message::read(&message.to_bytes()), Some(message));
        }
    }

    #[test]
    fn messages_arrive_once_and_in_order_however_they_are_lost() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut sender, mut receiver) = (Mailbox::default(), Mailbox::default());
        (0..2000).for_each(|id| sender.post(&Message::Program(OptionId(id))));
        let (mut flying, mut expected) = (Vec::new(), 0);
        while sender.backlog() > 0 {
            while let Some((sequence, body)) = sender.next_outgoing() {
                flying.push((sequence, body.to_vec()));
                sender.on_sent();
            }
            let (sequence, body) = flying.swap_remove(rng.usize(..flying.len()));
            let arrives = rng.bool();
            if arrives {
                receiver.insert(sequence, &body).unwrap();
            }
            while let Some(body) = receiver.next_incoming() {
                assert_eq!(
                    Message::read(&body),
                    Some(Message::Program(OptionId(expected)))
                );
                expected += 1;
            }
            match arrives && rng.bool() {
                true => sender.on_acked(sequence),
                false => sender.on_lost(sequence),
            }
        }
        assert_eq!(expected, 2000);
    }

    #[test]
    fn a_peer_cannot_make_us_hold_more_than_the_window() {
        let mut mailbox = Mailbox::default();
        assert!(
            mailbox
                .insert(MESSAGE_WINDOW - 1, &[0; MESSAGE_BYTES])
                .is_ok()
        );
        assert!(mailbox.insert(MESSAGE_WINDOW, &[0]).is_err());
        assert!(mailbox.insert(1, &[0; MESSAGE_BYTES + 1]).is_err());
    }
}
