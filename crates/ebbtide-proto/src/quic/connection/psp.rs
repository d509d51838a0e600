//! Agrees on PSP, and exchanges its keys.

use std::time::Instant;

use super::Connection;
use crate::error::{Code, TransportError};
use crate::psp::{Counters, Status, Unavailable, Version};
use crate::quic::builder::Builder;
use crate::quic::psp::Psp;
use crate::quic::run::MIN_PACKET;
use crate::recovery::sent::SentFrame;
use crate::tuning::MIN_SHORT_DATAGRAM;
use crate::wire::frame::Frame;
use crate::wire::header::Space;
use crate::wire::params::Params;
use crate::wire::psp::{Format, KeySet, MAX_HEADERS};
use crate::{Addresses, Cipher, Event, Side};

mod route;

impl Connection {
    /// Whether packets travel in [PSP](crate::psp). [`Event::PspChanged`] reports each change
    /// after the handshake.
    pub fn psp_status(&self) -> Status {
        match self.psp.as_ref().map(|psp| &psp.course) {
            Some(course) if course.active => Status::Active,
            Some(course) => course.failure.map_or(Status::Pending, Status::Unavailable),
            None if self.psp_declined => Status::Unavailable(Unavailable::NotOffered),
            None => Status::Unavailable(Unavailable::Disabled),
        }
    }

    pub(super) fn psp_counters(&self) -> Option<Counters> {
        let psp = self.psp.as_ref().filter(|psp| psp.server_port.is_some())?;
        Some(Counters {
            rotations: psp.device.generation(),
            ..psp.counters
        })
    }

    #[inline]
    pub(super) fn is_psp(&self, addresses: &Addresses) -> bool {
        self.psp.as_ref().is_some_and(|psp| psp.covers(addresses))
    }

    /// For code that only PSP's packets reach.
    #[inline]
    pub(super) fn psp(&mut self) -> &mut Psp {
        self.psp.as_mut().expect("PSP was agreed")
    }

    /// The least that the amplification limit must allow for a 1-RTT packet on any route.
    #[inline]
    pub(super) fn min_short_datagram(&self) -> u64 {
        MIN_SHORT_DATAGRAM + self.psp.as_ref().map_or(0, |_| MAX_HEADERS as u64)
    }

    /// The length of the headers inside PSP, or 0 if no packet will have them.
    pub(super) fn psp_headers(&self, id_len: usize) -> usize {
        let psp = self.psp.as_ref().filter(|psp| psp.course.failure.is_none());
        psp.map_or(0, |psp| {
            let clear = psp.clear || (psp.server_port.is_none() && psp.config.clear_header);
            Format { id_len, clear }.len()
        })
    }

    /// Takes the peer's offer, and strikes from its parameters what does not go with PSP.
    pub(super) fn agree_on_psp(&mut self, peer: &mut Params) -> Result<(), TransportError> {
        let Some(psp) = &mut self.psp else {
            return Ok(());
        };
        let Some(offer) = peer.psp else {
            // A connection without PSP pays nothing for it.
            if psp.config.required {
                psp.course.failure = Some(Unavailable::NotOffered);
            } else {
                (self.psp, self.psp_declined) = (None, true);
            }
            return Ok(());
        };
        psp.server_port = match self.side {
            Side::Client if [0, self.path.route.addresses.remote.port()].contains(&offer.port) => {
                return Err(Code::TRANSPORT_PARAMETER_ERROR.because("PSP needs a port of its own"));
            }
            Side::Client => Some(offer.port),
            Side::Server => psp.own_port,
        };
        psp.clear = psp.config.clear_header && offer.clear_header && self.version.is_reversed();
        (peer.max_path_id, peer.relaxed_reverso) = (None, true);
        Ok(())
    }

    pub(super) fn on_psp_keys(
        &mut self,
        sequence: u64,
        KeySet(body): KeySet<'_>,
    ) -> Result<(), TransportError> {
        match self.psp.as_mut().filter(|psp| psp.server_port.is_some()) {
            Some(psp) => psp.send.on_frame(&*psp.device, sequence, body),
            None => Err(Code::FRAME_ENCODING_ERROR.because("PSP keys that were not asked for")),
        }
    }

    /// Returns whether it added keys, which then have the packet to themselves. The peer decrypts
    /// one so short where it arrived, and wipes it there.
    #[inline]
    pub(super) fn push_psp_keys(&mut self, builder: &mut Builder<'_>) -> bool {
        if let Some(keys) = self.psp.as_mut().map(|psp| &mut psp.receive)
            && let Some(body) = keys.frame()
            // Beside an Initial packet it would be padded.
            && self.handshake.levels[Space::Initial as usize].is_none()
            && builder.push(&Frame::PspKeys(keys.issued, KeySet(body)))
        {
            keys.due = false;
            let sent = &mut self.path.space.sent;
            sent.record_frame(SentFrame::PspKeys(keys.issued));
            return true;
        }
        false
    }

    /// Whether a 1-RTT packet of `len` bytes may bring keys, and must be wiped once it is handled.
    #[inline]
    pub(super) fn may_hold_psp_keys(&self, len: usize) -> bool {
        self.psp.is_some() && len < MIN_PACKET
    }

    #[inline]
    pub(in crate::quic) fn has_psp(&self) -> bool {
        self.psp.is_some()
    }

    pub(in crate::quic) fn psp_state(&self) -> Option<&Psp> {
        self.psp.as_deref()
    }

    /// Does all that is due. Returns whether there are new SPIs for the endpoint to route,
    /// which is why this is part of [`Endpoint::maintain`](crate::Endpoint::maintain).
    pub(in crate::quic) fn maintain_psp(&mut self, now: Instant) -> bool {
        let is_running = self.lifecycle.is_open() && self.handshake.complete;
        let (Some(psp), Some(keys), true) = (&mut self.psp, &self.keys, is_running) else {
            return false;
        };
        if psp.course.active && std::mem::take(&mut self.pending.key_update) {
            psp.send.retire();
            (psp.receive.wanted, self.pending.ping) = (true, true);
        }
        let by_handshake = match keys.cipher() {
            Cipher::Aes128 => Some(Version::Aes128Gcm),
            Cipher::Aes256 | Cipher::ChaCha20 => Some(Version::Aes256Gcm),
            #[allow(
                unreachable_patterns,
                reason = "there are others only with some features"
            )]
            _ => None,
        };
        let renewed = match by_handshake.filter(|_| psp.server_port.is_some()) {
            Some(version) => {
                let version = *psp.config.version.get_or_insert(version);
                psp.receive.renew(now, &*psp.device, version)
            }
            None => {
                if psp.course.failure.is_none() {
                    psp.course.failure = Some(Unavailable::InsecureCipher);
                    self.events.push_back(Event::PspChanged);
                }
                false
            }
        };
        match psp.course.active {
            true => self.watch_psp(now),
            false => self.approach_psp(now),
        }
        // Before the handshake is confirmed, a close could not carry its reason to the peer.
        let confirmed = self.handshake.confirmed;
        let psp = self.psp();
        let failure = (psp.course.failure).filter(|_| psp.config.required && confirmed);
        let refusal = failure.map(|why| Code::NO_VIABLE_PATH.because(why.to_string()));
        if let Some(error) = refusal.or(psp.send.check_usage().err()) {
            self.fail(now, error);
        }
        renewed
    }
}
