//! A connection's state for QUIC inside PSP.
//!
//! PSP is one more route of the connection's path, told from the others by the server's port. It
//! shares their packet numbers, so moving there or back is an ordinary migration.

use std::sync::Arc;
use std::time::Instant;

use self::keys::{ReceiveKeys, SendKeys};
use crate::psp::{Config, Counters, Device, Unavailable};
use crate::wire::psp::Offer;
use crate::{Addresses, Side};

pub(crate) mod keys;
pub(crate) mod run;

pub(crate) struct Psp {
    pub(crate) config: Config,
    pub(crate) device: Arc<dyn Device>,
    side: Side,
    /// Our endpoint's PSP port. A client needs none.
    pub(crate) own_port: Option<u16>,
    /// The server's, once both ends have offered PSP.
    pub(crate) server_port: Option<u16>,
    /// Whether both asked for clear headers.
    pub(crate) clear: bool,
    pub(crate) receive: ReceiveKeys,
    pub(crate) send: SendKeys,
    pub(crate) counters: Counters,
    pub(crate) course: Course,
}

/// How the move to PSP, or back from it, stands.
#[derive(Default)]
pub(crate) struct Course {
    pub(crate) active: bool,
    pub(crate) failure: Option<Unavailable>,
    pub(crate) give_up_at: Option<Instant>,
    /// Whether the route that a client is validating was our idea, and not its application's.
    pub(crate) probing: bool,
    /// How often it has probed the PSP port.
    pub(crate) probes: u8,
    /// The count of probe timeouts at which the ordinary port last failed to answer.
    pub(crate) tried_until: u32,
    /// When a client checks that the server's silence is not PSP's.
    pub(crate) ping_at: Option<Instant>,
    /// Where a client was before it moved to PSP.
    pub(crate) ordinary: Option<Addresses>,
}

impl Psp {
    pub(crate) fn new(
        config: Config,
        device: Arc<dyn Device>,
        side: Side,
        own_port: Option<u16>,
    ) -> Box<Self> {
        Box::new(Self {
            config,
            device,
            side,
            own_port,
            server_port: None,
            clear: false,
            receive: ReceiveKeys::default(),
            send: SendKeys::default(),
            counters: Counters::default(),
            course: Course::default(),
        })
    }

    pub(crate) fn offer(&self) -> Offer {
        let port = self.own_port.filter(|_| self.side == Side::Server);
        Offer {
            clear_header: self.config.clear_header,
            port: port.unwrap_or(0),
        }
    }

    /// Whether the datagrams between these addresses are PSP.
    #[inline]
    pub(crate) fn covers(&self, addresses: &Addresses) -> bool {
        let server = match self.side {
            Side::Client => addresses.remote,
            Side::Server => addresses.local,
        };
        self.server_port == Some(server.port())
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.course.give_up_at,
            self.course.ping_at,
            self.receive.renew_at,
        ];
        deadlines.into_iter().flatten().min()
    }
}
