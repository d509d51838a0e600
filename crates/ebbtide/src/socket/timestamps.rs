//! Switches off the arrival times that quinn-udp asks the kernel for.
//!
//! It reads control messages into 96 bytes. A time, a GRO segment size and the destination address
//! fill those, and the kernel then leaves out the ECN mark of every batch.
#![allow(unsafe_code)]

use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

pub(super) fn switch_off(socket: &UdpSocket) -> io::Result<()> {
    let off: libc::c_int = 0;
    // SAFETY: the pointer is to as many bytes as we say, and they outlive the call.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_TIMESTAMPNS,
            (&raw const off).cast(),
            size_of_val(&off) as libc::socklen_t,
        )
    };
    match status {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
