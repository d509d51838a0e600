//! Agrees on PSP, exchanges its keys, and moves the connection there, or back if it goes silent.

use std::net::SocketAddr;
use std::time::Instant;

use super::Connection;
use crate::error::{Code, TransportError};
use crate::limits::{MIN_SHORT_DATAGRAM, PSP_PROBES, PSP_SETUP_TIME};
use crate::psp::{Counters, Status, Unavailable, Version};
use crate::quic::builder::Builder;
use crate::quic::psp::{Course, Psp};
use crate::recovery::sent::SentFrame;
use crate::wire::frame::Frame;
use crate::wire::params::Params;
use crate::wire::psp::{Format, MAX_HEADERS};
use crate::{Addresses, Cipher, Event, Side};

/// Probe timeouts in a row after which a client tries the ordinary port again.
const SILENT_PROBES: u32 = 4;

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

    pub(super) fn on_psp_keys(&mut self, sequence: u64, body: &[u8]) -> Result<(), TransportError> {
        match self.psp.as_mut().filter(|psp| psp.server_port.is_some()) {
            Some(psp) => psp.send.on_frame(&*psp.device, sequence, body),
            None => Err(Code::FRAME_ENCODING_ERROR.because("PSP keys that were not asked for")),
        }
    }

    pub(super) fn push_psp_keys(&mut self, builder: &mut Builder<'_>) {
        if let Some(keys) = self.psp.as_mut().map(|psp| &mut psp.receive)
            && let Some(body) = keys.frame()
            && builder.push(&Frame::PspKeys(keys.issued, body))
        {
            keys.due = false;
            let sent = &mut self.path.space.sent;
            sent.record_frame(SentFrame::PspKeys(keys.issued));
        }
    }

    #[inline]
    pub(in crate::quic) fn has_psp(&self) -> bool {
        self.psp.is_some()
    }

    /// The server's PSP port, once both ends have offered PSP.
    pub(in crate::quic) fn psp_port(&self) -> Option<u16> {
        self.psp.as_ref()?.server_port
    }

    /// Does all that is due. Returns the state if there are new SPIs for the endpoint to route,
    /// which is why this is part of [`Endpoint::maintain`](crate::Endpoint::maintain).
    pub(in crate::quic) fn maintain_psp(&mut self, now: Instant) -> Option<&Psp> {
        let is_running = self.lifecycle.is_open() && self.handshake.complete;
        let psp = self.psp.as_mut().filter(|_| is_running)?;
        if psp.course.active && std::mem::take(&mut self.pending.key_update) {
            psp.send.retire();
            (psp.receive.wanted, self.pending.ping) = (true, true);
        }
        let by_handshake = match self.keys.as_ref()?.cipher() {
            Cipher::Aes128 => Version::Aes128Gcm,
            _ => Version::Aes256Gcm,
        };
        let version = *psp.config.version.get_or_insert(by_handshake);
        let renewed = psp.server_port.is_some() && psp.receive.renew(now, &*psp.device, version);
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
        self.psp.as_deref().filter(|_| renewed)
    }

    /// Has a client probe the server's PSP port once both ends have keys, and either end give up.
    fn approach_psp(&mut self, now: Instant) {
        let (current, may_probe) = (self.addresses(), self.may_probe_for_psp());
        let psp = self.psp();
        let course = &mut psp.course;
        let Some(port) = psp.server_port.filter(|_| course.failure.is_none()) else {
            return;
        };
        let deadline = *course.give_up_at.get_or_insert(now + PSP_SETUP_TIME);
        if deadline <= now || (course.probes >= PSP_PROBES && !course.probing) {
            (course.failure, course.give_up_at) = (Some(Unavailable::Blocked(port)), None);
            tracing::info!(port, "PSP packets do not get through");
            self.notify(Event::PspChanged);
        } else if may_probe && psp.send.is_ready() && psp.receive.is_acknowledged() {
            course.ordinary = Some(current);
            let own_port = psp.own_port.unwrap_or(current.local.port());
            self.probe_for_psp(now, own_port, port);
        }
    }

    /// Has a client fall back on the ordinary port, once in each silence. That also rescues a
    /// connection whose keys were evicted at both ends, so that neither could send the other more.
    fn watch_psp(&mut self, now: Instant) {
        let (silence, local) = (self.path.pto_count, self.addresses().local.port());
        let may_probe = self.may_probe_for_psp();
        let Psp {
            course, own_port, ..
        } = self.psp();
        if silence == 0 {
            course.probes = 0;
            if std::mem::take(&mut course.probing) {
                self.path.alternates.retain(|route| !route.wanted);
                self.path.settle_ids();
                self.offer_migration();
            }
        } else if let Some(ordinary) = course.ordinary
            && (may_probe && silence >= SILENT_PROBES && course.probes == 0)
        {
            let local = match *own_port == Some(local) {
                true => ordinary.local.port(),
                false => local,
            };
            self.probe_for_psp(now, local, ordinary.remote.port());
        }
    }

    fn may_probe_for_psp(&self) -> bool {
        self.side == Side::Client
            && self.handshake.confirmed
            && !self.path.alternates.iter().any(|route| route.wanted)
    }

    fn probe_for_psp(&mut self, now: Instant, local_port: u16, remote_port: u16) {
        let at = |mut address: SocketAddr, port| {
            address.set_port(port);
            address
        };
        let Addresses { local, remote } = self.addresses();
        let (local, remote) = (at(local, local_port), at(remote, remote_port));
        if self.probe_and_move(now, Addresses { local, remote }) {
            let course = &mut self.psp().course;
            (course.probing, course.probes) = (true, course.probes + 1);
        }
    }

    /// After a route has failed validation. Returns whether it was PSP's affair alone.
    pub(super) fn on_psp_probe_failed(&mut self) -> bool {
        let ours = (self.psp.as_mut()).is_some_and(|psp| std::mem::take(&mut psp.course.probing));
        if ours {
            self.offer_migration();
        }
        ours
    }

    /// After a change of route. Returns whether it was into PSP or out of it.
    pub(super) fn on_psp_switch(&mut self) -> bool {
        let Some(psp) = &mut self.psp else {
            return false;
        };
        let active = psp.covers(&self.path.route.addresses);
        psp.course.probing = false;
        if active == psp.course.active {
            return false;
        }
        psp.course = Course {
            active,
            ordinary: psp.course.ordinary,
            ..Course::default()
        };
        self.notify(Event::PspChanged);
        self.offer_migration();
        true
    }
}
