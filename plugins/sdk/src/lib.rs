//! Write plugins for Ebbtide connections. This is version 1 of the plugin interface.
//!
//! A plugin is a type whose methods are its hooks, and a manifest that attaches them to protocol
//! operations. [`plugin!`] joins the two. Each connection has an instance of its own, and nothing
//! calls into it while one of its hooks runs.
//!
//! None of these functions returns an error: misuse closes the connection, and says why.

#![no_std]
#![warn(missing_docs)]

mod host {
    #[link(wasm_import_module = "ebbtide_1")]
    unsafe extern "C" {
        pub(crate) fn arguments(to: *mut u64, count: usize);
        pub(crate) fn input(offset: usize, to: *mut u8, capacity: usize) -> usize;
        pub(crate) fn reply(to: *mut u8, capacity: usize) -> usize;
        pub(crate) fn gf_mul_add(to: *mut u8, from: *const u8, len: usize, factor: u32);
        // These write to no memory, and the host checks what they read.
        pub(crate) safe fn output(from: *const u8, len: usize);
        pub(crate) safe fn get(field: u32, path: u64) -> u64;
        pub(crate) safe fn set(field: u32, path: u64, value: u64);
        pub(crate) safe fn reserve_frame(frame_type: u64, size: usize);
        pub(crate) safe fn message(from: *const u8, len: usize);
        pub(crate) safe fn call(
            name: *const u8,
            name_len: usize,
            from: *const u8,
            len: usize,
        ) -> u64;
        pub(crate) safe fn inject(path: u64, number: u64, from: *const u8, len: usize);
        pub(crate) safe fn recovered(path: u64, number: u64);
    }
}

/// Embeds the manifest, makes the instance, and exports its methods as hooks.
///
/// ```ignore
/// plugin!("../plugin.toml", Counter = Counter { packets: 0 }, [on_sent, on_closed]);
/// ```
///
/// Each hook takes `&mut self`, and returns nothing, a `bool` or a `u64`. An instance that starts
/// as all zeros takes no room in the file.
#[macro_export]
macro_rules! plugin {
    ($manifest:literal, $state:ty = $initial:expr, [$($hook:ident),* $(,)?] $(,)?) => {
        const _: () = {
            #[unsafe(link_section = "ebbtide-manifest")]
            static MANIFEST: [u8; include_bytes!($manifest).len()] = *include_bytes!($manifest);
            static mut STATE: $state = $initial;

            $(const _: () = {
                #[unsafe(export_name = stringify!($hook))]
                extern "C" fn hook() -> u64 {
                    let state = &raw mut STATE;
                    // SAFETY: there is one thread, and the host refuses to re-enter a plugin.
                    $crate::Outcome::into_result(<$state>::$hook(unsafe { &mut *state }))
                }
            };)*

            #[panic_handler]
            fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
                core::arch::wasm32::unreachable()
            }
        };
    };
}

/// What a hook can return.
pub trait Outcome {
    /// The operation's result.
    fn into_result(self) -> u64;
}

impl Outcome for () {
    fn into_result(self) -> u64 {
        0
    }
}

impl Outcome for bool {
    fn into_result(self) -> u64 {
        self.into()
    }
}

impl Outcome for u64 {
    fn into_result(self) -> u64 {
        self
    }
}

/// A number that describes the connection, a path, or the plugin itself. The manifest lists those
/// that it `reads` and `writes`, in snake case. Times are in microseconds.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field {
    /// The time since the connection was created.
    Now = 0,
    /// 0 for a client, 1 for a server.
    Side = 1,
    /// The QUIC version's number.
    Version = 2,
    /// Stream bytes sent, each counted once.
    StreamBytesSent = 3,
    /// Stream bytes sent again.
    StreamBytesResent = 4,
    /// Stream bytes received.
    StreamBytesReceived = 5,
    /// About how many stream bytes wait, and may be sent.
    UnsentBytes = 6,
    /// The largest frame body that is sure to fit.
    MaxFrameSize = 7,
    /// Writable: where MTU discovery stops.
    MaxPacketSize = 8,
    /// A path's smoothed round-trip time.
    Rtt = 9,
    /// The variation of that.
    RttVariation = 10,
    /// A path's least round-trip time.
    MinRtt = 11,
    /// A path's largest UDP payload.
    Mtu = 12,
    /// A path's bytes that are neither acknowledged nor declared lost.
    BytesInFlight = 13,
    /// The number of the oldest such packet.
    OldestInFlight = 14,
    /// Writable: a path's congestion window in bytes.
    CongestionWindow = 15,
    /// Writable: a path's pacing rate in bytes a second.
    PacingRate = 16,
    /// Writable: up to 4 packets that a path sends at once, whatever its window.
    Probes = 17,
    /// Writable by any hook: the time until `timer` runs; 0 for never.
    Timer = 18,
    /// Writable by any hook: up to 64 bytes that packets leave as padding.
    SpareRoom = 19,
    /// Writable by any hook: whether `payload_sent` hooks run.
    ShowPayloads = 20,
}

impl Field {
    /// Reads a field of the connection or the plugin.
    pub fn get(self) -> u64 {
        self.get_on(0)
    }

    /// Reads a field of a path. It is 0 if the path has gone.
    pub fn get_on(self, path: u64) -> u64 {
        host::get(self as u32, path)
    }

    /// Writes a field of the connection or the plugin.
    pub fn set(self, value: u64) {
        self.set_on(0, value);
    }

    /// Writes a field of a path.
    pub fn set_on(self, path: u64, value: u64) {
        host::set(self as u32, path, value);
    }
}

/// The operation's first arguments. Those of `init` are the settings.
pub fn arguments<const N: usize>() -> [u64; N] {
    let mut values = [0; N];
    // SAFETY: it writes `N` numbers.
    unsafe { host::arguments(values.as_mut_ptr(), N) };
    values
}

/// Copies as much of the operation's input as fits, from `offset` on. Returns how much there is
/// from there on.
pub fn input(offset: usize, to: &mut [u8]) -> usize {
    // SAFETY: it writes within the capacity.
    unsafe { host::input(offset, to.as_mut_ptr(), to.len()) }
}

/// Copies an input that consists of records of `N` numbers.
pub fn input_records<const N: usize>(to: &mut [[u64; N]]) {
    // SAFETY: it writes within the capacity, and any bytes are valid numbers.
    unsafe { host::input(0, to.as_mut_ptr().cast(), size_of_val(to)) };
}

/// Appends to the operation's output.
pub fn output(bytes: &[u8]) {
    host::output(bytes.as_ptr(), bytes.len());
}

/// Asks for one run of `write_frame`, with room for a body of `size`. At most 256 may wait.
pub fn reserve_frame(frame_type: u64, size: usize) {
    host::reserve_frame(frame_type, size);
}

/// Sends a message to the application.
pub fn message(bytes: &[u8]) {
    host::message(bytes.as_ptr(), bytes.len());
}

/// Sends the application a message of little-endian numbers.
pub fn message_of(numbers: &[u64]) {
    host::message(numbers.as_ptr().cast(), size_of_val(numbers));
}

/// Runs another plugin's operation, which the manifest lists under `calls`, and returns its result.
pub fn call(operation: &str, input: &[u8]) -> u64 {
    let name = operation.as_bytes();
    host::call(name.as_ptr(), name.len(), input.as_ptr(), input.len())
}

/// Copies as much as fits of the output of the last [`call`], and returns its whole length.
pub fn reply(to: &mut [u8]) -> usize {
    // SAFETY: it writes within the capacity.
    unsafe { host::reply(to.as_mut_ptr(), to.len()) }
}

/// Hands over the frames of a packet that never arrived. It needs `inject-payloads`.
pub fn inject(path: u64, number: u64, payload: &[u8]) {
    host::inject(path, number, payload.as_ptr(), payload.len());
}

/// Says that the peer has recovered one of our packets. It needs `inject-payloads`.
pub fn recovered(path: u64, number: u64) {
    host::recovered(path, number);
}

/// Adds `factor` times `from` to the start of `to`, in GF(256) modulo x⁸ + x⁴ + x³ + x² + 1.
/// It panics if `to` is shorter.
pub fn gf_mul_add(to: &mut [u8], from: &[u8], factor: u8) {
    let to = &mut to[..from.len()];
    // SAFETY: it writes within `to`.
    unsafe { host::gf_mul_add(to.as_mut_ptr(), from.as_ptr(), to.len(), factor.into()) };
}
