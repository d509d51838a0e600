//! The TCP options and figures that only Linux has. Elsewhere a session does without.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
pub(super) use self::linux::*;
#[cfg(not(target_os = "linux"))]
pub(super) use self::other::*;

#[cfg(target_os = "linux")]
mod linux {
    use std::io;
    use std::os::fd::AsRawFd;
    use std::time::Duration;

    use libc::c_int;
    use socket2::Socket;

    use crate::Side;
    use crate::tcpls::TcpInfo;

    /// Connections that a listener takes data from before their TCP handshake completes.
    const FAST_OPEN_QUEUE: c_int = 256;

    // The bits of `tcpi_options` in <linux/tcp.h>.
    const TIMESTAMPS: u8 = 1;
    const WINDOW_SCALE: u8 = 4;
    const SYN_DATA: u8 = 32;
    const MICROSECOND_TIMESTAMPS: u8 = 64;

    fn set(socket: &Socket, option: c_int, value: c_int) -> io::Result<()> {
        let (fd, len) = (socket.as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the pointer is to `len` bytes that outlive the call.
        match unsafe {
            libc::setsockopt(
                fd,
                libc::IPPROTO_TCP,
                option,
                (&raw const value).cast(),
                len,
            )
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// What the kernel does not fill in stays zero.
    fn get<const N: usize>(socket: &Socket, option: c_int) -> Option<[u8; N]> {
        let (fd, mut value, mut len) = (socket.as_raw_fd(), [0; N], N as libc::socklen_t);
        // SAFETY: the pointer is to `len` writable bytes that outlive the call, and any bytes will do.
        let status = unsafe {
            libc::getsockopt(
                fd,
                libc::IPPROTO_TCP,
                option,
                value.as_mut_ptr().cast(),
                &raw mut len,
            )
        };
        (status == 0).then_some(value)
    }

    pub(crate) fn prepare_listener(listener: &Socket, fast_open: bool) -> io::Result<()> {
        set(listener, libc::TCP_SAVE_SYN, 1)?;
        match fast_open {
            true => set(listener, libc::TCP_FASTOPEN, FAST_OPEN_QUEUE),
            false => Ok(()),
        }
    }

    /// With a cookie, connecting then completes at once, and the first write sends the SYN.
    pub(crate) fn ask_for_fast_open(socket: &Socket) -> io::Result<()> {
        set(socket, libc::TCP_FASTOPEN_CONNECT, 1)
    }

    pub(crate) fn limit_unsent(socket: &Socket, bytes: usize) -> io::Result<()> {
        set(socket, libc::TCP_NOTSENT_LOWAT, bytes as c_int)
    }

    pub(crate) fn set_congestion(socket: &Socket, name: &str) -> io::Result<()> {
        socket.set_tcp_congestion(name.as_bytes())
    }

    /// The client's timestamp clock. A server can ask only once.
    pub(crate) fn client_clock(socket: &Socket, side: Side) -> Option<u32> {
        match side {
            Side::Client => get(socket, libc::TCP_TIMESTAMP).map(u32::from_ne_bytes),
            Side::Server => timestamp_of(&get::<256>(socket, libc::TCP_SAVED_SYN)?),
        }
    }

    /// The TSval of a SYN, given with its IP header (RFC 7323 §3.2).
    fn timestamp_of(packet: &[u8]) -> Option<u32> {
        let segment = match (packet.first()? >> 4, packet.get(6)?) {
            (4, _) => packet.get(4 * usize::from(packet[0] & 15)..)?,
            (6, 6) => packet.get(40..)?,
            _ => return None,
        };
        let mut options = segment.get(20..4 * usize::from(segment.get(12)? >> 4))?;
        loop {
            options = match *options {
                [8, 10, a, b, c, d, ..] => return Some(u32::from_be_bytes([a, b, c, d])),
                [1, ..] => &options[1..],
                [2..=255, len @ 2..=255, ..] => options.get(len.into()..)?,
                _ => return None,
            };
        }
    }

    /// Reads `struct tcp_info` by its offsets, since C libraries declare too little of it.
    pub(crate) fn info(socket: &Socket, side: Side, client_clock: Option<u32>) -> TcpInfo {
        let mut info = TcpInfo::default();
        let Some(raw) = get::<168>(socket, libc::TCP_INFO) else {
            return info;
        };
        let word =
            |at: usize| u32::from_ne_bytes(*raw[at..].first_chunk().expect("within the structure"));
        let (options, mut scales) = (raw[5], [raw[6] >> 4, raw[6] & 15]);
        // Our own is the second bit field, and the client's goes first.
        if cfg!(target_endian = "big") != (side == Side::Server) {
            scales.reverse();
        }
        info.segment_size = word(16);
        info.rtt = Duration::from_micros(word(68).into());
        info.congestion_window = u64::from(word(80)) * u64::from(info.segment_size);
        info.retransmissions = word(100);
        info.min_rtt = Duration::from_micros(word(148).into()).min(info.rtt);
        info.delivery_rate = u64::from_ne_bytes(*raw.last_chunk().expect("within the structure"));
        info.window_scales = (options & WINDOW_SCALE != 0).then_some(scales);
        info.client_clock =
            client_clock.filter(|_| options & (TIMESTAMPS | MICROSECOND_TIMESTAMPS) == TIMESTAMPS);
        info.fast_open = options & SYN_DATA != 0;
        info
    }

    #[test]
    fn the_timestamp_is_found_among_a_syns_options_and_no_cut_packet_panics() {
        let options = [
            2, 4, 5, 180, 4, 2, 1, 1, 8, 10, 0, 0, 1, 2, 0, 0, 0, 0, 1, 1,
        ];
        let (mut v4, mut v6, mut tcp) = ([0; 20], [0; 40], [0; 20]);
        (v4[0], v6[0], v6[6], tcp[12]) = (0x45, 0x60, 6, 10 << 4);
        for ip in [&v4[..], &v6] {
            let packet = [ip, &tcp, &options].concat();
            assert_eq!(timestamp_of(&packet), Some(258));
            assert!((0..packet.len()).all(|len| timestamp_of(&packet[..len]).is_none()));
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod other {
    use std::io;

    use socket2::Socket;

    use crate::Side;
    use crate::tcpls::TcpInfo;

    pub(crate) fn prepare_listener(_: &Socket, _: bool) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn ask_for_fast_open(_: &Socket) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn limit_unsent(_: &Socket, _: usize) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn set_congestion(_: &Socket, _: &str) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn client_clock(_: &Socket, _: Side) -> Option<u32> {
        None
    }

    pub(crate) fn info(_: &Socket, _: Side, _: Option<u32>) -> TcpInfo {
        TcpInfo::default()
    }
}
