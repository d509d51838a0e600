//! Moves a connection to the server's PSP port, and back if that goes silent.

use std::net::SocketAddr;
use std::time::Instant;

use super::Connection;
use crate::limits::{PSP_PROBES, PSP_SETUP_TIME};
use crate::path::route::Route;
use crate::psp::Unavailable;
use crate::quic::psp::Course;
use crate::{Addresses, Event, Side};

/// Probe timeouts of silence after which a client suspects PSP.
const SILENT_PROBES: u32 = 4;

impl Connection {
    /// Has a client probe the server's PSP port once both ends have keys, and either end give up.
    pub(super) fn approach_psp(&mut self, now: Instant) {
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
            self.cancel_psp_probe();
            self.notify(Event::PspChanged);
        } else if may_probe && psp.send.is_ready() && psp.receive.is_acknowledged() {
            let own_port = psp.own_port.unwrap_or(current.local.port());
            if self.probe_and_move(now, with_ports(current, own_port, port)) {
                let course = &mut self.psp().course;
                course.ordinary = Some(current);
                (course.probing, course.probes) = (true, course.probes + 1);
            }
        }
    }

    /// Has a client fall back on the ordinary port. That also rescues a connection whose keys were
    /// evicted at both ends, so that neither could send the other more.
    pub(super) fn watch_psp(&mut self, now: Instant) {
        let (silence, current) = (self.path.pto_count, self.addresses());
        let owes_ack = self.path.space.received.ack_deadline().is_some();
        let patience = SILENT_PROBES * self.longest_probe_timeout();
        let may_probe = self.may_probe_for_psp();
        let Some(psp) = &mut self.psp else { return };
        let course = &mut psp.course;
        let Some(ordinary) = course.ordinary else {
            return;
        };
        // A client that only receives has no probe timeouts, so it asks once when the data stops.
        if owes_ack {
            course.ping_at = Some(now + patience);
        }
        self.pending.ping |= course.ping_at.take_if(|at| *at <= now).is_some();

        if silence == 0 {
            course.tried_until = 0;
            self.cancel_psp_probe();
        } else if may_probe && silence >= SILENT_PROBES && silence > course.tried_until {
            course.probing = true;
            let local = match psp.own_port == Some(current.local.port()) {
                true => ordinary.local,
                false => current.local,
            };
            self.retreat(
                now,
                with_ports(current, local.port(), ordinary.remote.port()),
            );
        }
    }

    /// The connection ID stays, as the hosts do: a long outage would use up all the spare ones.
    fn retreat(&mut self, now: Instant, addresses: Addresses) {
        let ack_delay = self.peer_max_ack_delay();
        let path = &mut self.path;
        path.alternates.retain(|route| route.addresses != addresses);
        let mut route = Route::new(addresses, path.route.remote_id, true);
        route.wanted = true;
        let route = path.add(route);
        path.validate(route, now, &self.config, ack_delay);
    }

    fn may_probe_for_psp(&self) -> bool {
        self.side == Side::Client
            && self.handshake.confirmed
            && !self.path.alternates.iter().any(|route| route.wanted)
    }

    fn cancel_psp_probe(&mut self) {
        if std::mem::take(&mut self.psp().course.probing) {
            self.path.alternates.retain(|route| !route.wanted);
            self.path.settle_ids();
            self.offer_migration();
        }
    }

    /// After a route has failed validation. Returns whether it was PSP's affair alone.
    pub(in crate::quic::connection) fn on_psp_probe_failed(&mut self) -> bool {
        let course = self.psp.as_mut().map(|psp| &mut psp.course);
        let Some(course) = course.filter(|course| course.probing) else {
            return false;
        };
        // The pause until the next probe timeout lets the application migrate.
        (course.probing, course.tried_until) = (false, self.path.pto_count);
        self.offer_migration();
        true
    }

    /// After a change of route. Returns whether it was into PSP or out of it.
    pub(in crate::quic::connection) fn on_psp_switch(&mut self) -> bool {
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

fn with_ports(addresses: Addresses, local: u16, remote: u16) -> Addresses {
    let at = |mut address: SocketAddr, port| {
        address.set_port(port);
        address
    };
    Addresses {
        local: at(addresses.local, local),
        remote: at(addresses.remote, remote),
    }
}
