use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use crate::congestion::{Algorithm, Controller, Start};
#[cfg(feature = "extension")]
use crate::extension::{AttachError, Definition};
use crate::limits::{ACTIVE_CONNECTION_IDS, BASE_MTU, MAX_PATHS, MAX_UDP_PAYLOAD};
use crate::recovery::received::MIN_ACK_DELAY;
use crate::scheduler::{Policy, Scheduler};
use crate::wire::params::Params;
use crate::{ConnectionId, CryptoBackend, PathId, Side, psp, tcpls};

type ControllerFactory = dyn Fn(&Start) -> Box<dyn Controller> + Send + Sync;
type SchedulerFactory = dyn Fn() -> Box<dyn Scheduler> + Send + Sync;
type QlogFactory = dyn Fn(Side, &ConnectionId) -> Option<Box<dyn io::Write + Send>> + Send + Sync;

/// Sizes and times are capped at these, far beyond any use, so that sums of them cannot overflow.
const MAX_BYTES: u64 = 1 << 48;
const MAX_TIME: Duration = Duration::from_secs(1 << 30);

/// Settings for one connection. The defaults suit paths from loopback to a gigabit across an ocean.
///
/// ```
/// # use ebbtide_proto::{ClientConfig, TransportConfig, congestion::Algorithm};
/// # use std::{sync::Arc, time::Duration};
/// # fn example(client: &mut ClientConfig) {
/// let mut transport = TransportConfig::default();
/// transport
///     .keep_alive_interval(Some(Duration::from_secs(10)))
///     .max_concurrent_uni_streams(0)
///     .congestion(Algorithm::Bbr);
/// client.transport_config(Arc::new(transport));
/// # }
/// ```
#[derive(Clone)]
pub struct TransportConfig {
    pub(crate) max_bidi_streams: u32,
    pub(crate) max_uni_streams: u32,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) handshake_timeout: Option<Duration>,
    pub(crate) keep_alive: Option<Duration>,
    pub(crate) stream_window: u64,
    pub(crate) connection_window: u64,
    pub(crate) max_receive_window: u64,
    pub(crate) send_buffer: u64,
    pub(crate) max_contiguous_read: usize,
    pub(crate) max_udp_payload: u16,
    pub(crate) initial_rtt: Duration,
    pub(crate) congestion: Arc<ControllerFactory>,
    pub(crate) max_paths: u32,
    pub(crate) scheduler: Arc<SchedulerFactory>,
    pub(crate) backend: CryptoBackend,
    pub(crate) always_in_place: bool,
    pub(crate) key_update_interval: u64,
    pub(crate) datagram_receive_buffer: usize,
    pub(crate) datagram_send_buffer: usize,
    pub(crate) ecn: bool,
    pub(crate) spin_bit: bool,
    pub(crate) grease: bool,
    pub(crate) relaxed_reverso: bool,
    pub(crate) psp: Option<psp::Config>,
    pub(crate) tcpls: tcpls::Config,
    pub(crate) qlog: Option<Arc<QlogFactory>>,
    #[cfg(feature = "extension")]
    pub(crate) extensions: Vec<Definition>,
}

impl Default for TransportConfig {
    fn default() -> Self {
        Self {
            max_bidi_streams: 256,
            max_uni_streams: 256,
            idle_timeout: Some(Duration::from_secs(30)),
            handshake_timeout: Some(Duration::from_secs(10)),
            keep_alive: None,
            stream_window: 512 << 10,
            connection_window: 1 << 20,
            max_receive_window: 64 << 20,
            send_buffer: 64 << 20,
            max_contiguous_read: 16 << 20,
            max_udp_payload: MAX_UDP_PAYLOAD,
            initial_rtt: Duration::from_millis(100),
            congestion: Arc::new(|start| Algorithm::default().build(start)),
            max_paths: 8,
            scheduler: Arc::new(|| Policy::default().build()),
            backend: CryptoBackend::Auto,
            always_in_place: false,
            key_update_interval: u64::MAX,
            datagram_receive_buffer: 1 << 20,
            datagram_send_buffer: 1 << 20,
            ecn: true,
            spin_bit: true,
            grease: true,
            relaxed_reverso: true,
            psp: None,
            tcpls: tcpls::Config::default(),
            qlog: None,
            #[cfg(feature = "extension")]
            extensions: Vec::new(),
        }
    }
}

impl TransportConfig {
    /// How many bidirectional streams the peer may have open; 256 by default.
    pub fn max_concurrent_bidi_streams(&mut self, count: u32) -> &mut Self {
        self.max_bidi_streams = count;
        self
    }

    /// How many unidirectional streams the peer may have open; 256 by default.
    pub fn max_concurrent_uni_streams(&mut self, count: u32) -> &mut Self {
        self.max_uni_streams = count;
        self
    }

    /// How long silence may last; 30 s by default. The shorter of the two ends' values applies.
    pub fn max_idle_timeout(&mut self, timeout: Option<Duration>) -> &mut Self {
        self.idle_timeout = timeout.map(bounded_time);
        self
    }

    /// How long the handshake may take; 10 s by default. The idle timeout applies to it too.
    pub fn handshake_timeout(&mut self, timeout: Option<Duration>) -> &mut Self {
        self.handshake_timeout = timeout.map(bounded_time);
        self
    }

    /// Pings the peer after this much silence, or after half of the idle timeout if that is
    /// sooner. Off by default.
    pub fn keep_alive_interval(&mut self, interval: Option<Duration>) -> &mut Self {
        self.keep_alive = interval.map(bounded_time);
        self
    }

    /// The receive window that a stream starts with; 512 KiB by default. It grows by itself.
    pub fn initial_stream_window(&mut self, bytes: u64) -> &mut Self {
        self.stream_window = bytes.clamp(1, MAX_BYTES);
        self
    }

    /// The receive window that a connection starts with; 1 MiB by default. It grows by itself.
    pub fn initial_connection_window(&mut self, bytes: u64) -> &mut Self {
        self.connection_window = bytes.clamp(1, MAX_BYTES);
        self
    }

    /// How far the connection's receive window may grow; 64 MiB by default. One stream's window
    /// grows to at most two thirds of it.
    pub fn max_receive_window(&mut self, bytes: u64) -> &mut Self {
        self.max_receive_window = bytes.min(MAX_BYTES);
        self
    }

    /// The most written data that may await acknowledgement; 64 MiB by default. Writers usually
    /// wait much sooner, with about two congestion windows queued.
    pub fn send_buffer(&mut self, bytes: u64) -> &mut Self {
        self.send_buffer = bytes.clamp(1, MAX_BYTES);
        self
    }

    /// The longest message that `read_contiguous` sets memory aside for; 16 MiB by default.
    pub fn max_contiguous_read(&mut self, bytes: usize) -> &mut Self {
        self.max_contiguous_read = bytes.min(isize::MAX as usize / 2);
        self
    }

    /// The largest UDP payload to send or receive, from 1200 to the default of 65527. A path
    /// starts at 1200 and probes upward.
    pub fn max_udp_payload(&mut self, bytes: u16) -> &mut Self {
        self.max_udp_payload = bytes.clamp(BASE_MTU, MAX_UDP_PAYLOAD);
        self
    }

    /// The round-trip time to assume until one is measured; 100 ms by default.
    pub fn initial_rtt(&mut self, rtt: Duration) -> &mut Self {
        self.initial_rtt = bounded_time(rtt).min(Duration::from_secs(60));
        self
    }

    /// The congestion controller; CUBIC by default.
    pub fn congestion(&mut self, algorithm: Algorithm) -> &mut Self {
        self.custom_congestion(move |start| algorithm.build(start))
    }

    /// A congestion controller of your own, built for each new path.
    pub fn custom_congestion(
        &mut self,
        build: impl Fn(&Start) -> Box<dyn Controller> + Send + Sync + 'static,
    ) -> &mut Self {
        self.congestion = Arc::new(build);
        self
    }

    /// How many paths may be open at once, from 1 to 32; 8 by default. With 1, Multipath QUIC is
    /// not offered.
    pub fn max_paths(&mut self, count: u32) -> &mut Self {
        self.max_paths = count.clamp(1, MAX_PATHS);
        self
    }

    /// How this end shares its data among paths; by lowest round-trip time by default.
    pub fn scheduler(&mut self, policy: Policy) -> &mut Self {
        self.custom_scheduler(move || policy.build())
    }

    /// A scheduler of your own, built for each connection that uses multipath.
    pub fn custom_scheduler(
        &mut self,
        build: impl Fn() -> Box<dyn Scheduler> + Send + Sync + 'static,
    ) -> &mut Self {
        self.scheduler = Arc::new(build);
        self
    }

    /// The library that encrypts packets; by default the faster one for this processor.
    pub fn crypto_backend(&mut self, backend: CryptoBackend) -> &mut Self {
        self.backend = backend;
        self
    }

    /// Decrypts every packet where it arrived, and copies its data afterwards. Off by default.
    ///
    /// Otherwise an unauthenticated header picks the memory to decrypt into, and the time that
    /// takes could tell an observer something about stream IDs and offsets (RFC 9001 §9.5).
    pub fn always_decrypt_in_place(&mut self, enabled: bool) -> &mut Self {
        self.always_in_place = enabled;
        self
    }

    /// Updates keys after this many packets. By default that happens at half of the cipher's limit.
    pub fn key_update_interval(&mut self, packets: u64) -> &mut Self {
        self.key_update_interval = packets.max(1);
        self
    }

    /// Bytes of unread datagrams to keep, the newest first; 1 MiB by default. 0 refuses datagrams.
    pub fn datagram_receive_buffer(&mut self, bytes: usize) -> &mut Self {
        self.datagram_receive_buffer = bytes;
        self
    }

    /// Bytes of unsent datagrams to queue; 1 MiB by default.
    pub fn datagram_send_buffer(&mut self, bytes: usize) -> &mut Self {
        self.datagram_send_buffer = bytes;
        self
    }

    /// Whether to mark packets as ECN-capable after the handshake. On by default.
    pub fn ecn(&mut self, enabled: bool) -> &mut Self {
        self.ecn = enabled;
        self
    }

    /// Whether to show the round-trip time to the network through the spin bit. On by default,
    /// except for a random one in sixteen connections (RFC 9000 §17.4).
    pub fn spin_bit(&mut self, enabled: bool) -> &mut Self {
        self.spin_bit = enabled;
        self
    }

    /// Whether to vary the QUIC bit (RFC 9287) and send a reserved transport parameter, which
    /// keeps peers and networks from relying on them. On by default.
    pub fn grease(&mut self, enabled: bool) -> &mut Self {
        self.grease = enabled;
        self
    }

    /// Moves 1-RTT packets into [PSP](psp) if the peer offers that too. Off by default, because
    /// they then lack forward secrecy until both ends' master keys are evicted. Such a connection
    /// has one path, and a server needs a [PSP port](crate::Endpoint::add_psp_address).
    pub fn psp(&mut self, config: Option<psp::Config>) -> &mut Self {
        self.psp = config;
        self
    }

    /// The settings that only connections over TCP have.
    pub fn tcpls(&mut self, config: tcpls::Config) -> &mut Self {
        self.tcpls = config;
        self
    }

    /// Writes a qlog trace, in JSON-SEQ form, wherever `open` says. It is given the ID that the
    /// client first sent to, which both ends know. Writes block the connection: buffer them.
    pub fn qlog(
        &mut self,
        open: impl Fn(Side, &ConnectionId) -> Option<Box<dyn io::Write + Send>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.qlog = Some(Arc::new(open));
        self
    }

    /// Gives each QUIC connection an instance of this extension, beside those added before.
    /// Connections over TCP have none.
    #[cfg(feature = "extension")]
    pub fn extension(&mut self, definition: Definition) -> Result<&mut Self, AttachError> {
        definition.check(self.extensions.iter())?;
        self.extensions.push(definition);
        Ok(self)
    }

    /// The transport parameters that follow from these settings.
    pub(crate) fn params(&self) -> Params {
        Params {
            max_idle_timeout: self
                .idle_timeout
                .map_or(0, |timeout| timeout.as_millis() as u64),
            max_udp_payload: self.max_udp_payload.into(),
            max_data: self.connection_window,
            max_stream_data_bidi_local: self.stream_window,
            max_stream_data_bidi_remote: self.stream_window,
            max_stream_data_uni: self.stream_window,
            max_streams_bidi: self.max_bidi_streams.into(),
            max_streams_uni: self.max_uni_streams.into(),
            active_connection_ids: ACTIVE_CONNECTION_IDS,
            max_datagram_frame: self.max_datagram_frame() as u64,
            min_ack_delay: Some(MIN_ACK_DELAY.as_micros() as u64),
            grease_quic_bit: self.grease,
            relaxed_reverso: self.relaxed_reverso,
            max_path_id: (self.max_paths > 1).then(|| PathId(self.max_paths - 1)),
            ..Params::default()
        }
    }

    pub(crate) fn max_datagram_frame(&self) -> usize {
        self.datagram_receive_buffer.min(u16::MAX.into())
    }
}

fn bounded_time(time: Duration) -> Duration {
    time.clamp(Duration::from_millis(1), MAX_TIME)
}

impl fmt::Debug for TransportConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransportConfig")
            .field("params", &self.params())
            .finish_non_exhaustive()
    }
}
