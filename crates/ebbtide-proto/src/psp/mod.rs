//! PSP, Google's packet encryption for data centres, in software.
//!
//! A receiver [issues](Device::issue) an [`Association`] and passes it to the sender over some
//! secure channel. It need not keep the key, which it derives again from each packet's [`Spi`] and
//! one of its two [`MasterKeys`].
//!
//! ```
//! use std::{sync::Arc, time::Instant};
//! use ebbtide_proto::psp::{Device, MasterKeys, NextHeader, Receiver, ReplayWindow, Sender, Version};
//!
//! let theirs = Arc::new(MasterKeys::random());
//! let association = theirs.issue(Version::Aes128Gcm);
//!
//! let mut sender = Sender::new(&MasterKeys::random(), association);
//! let mut packet = [0; 1500];
//! let len = sender.seal(Instant::now(), NextHeader(253), b"hello", &mut packet)?;
//!
//! let (mut receiver, mut window) = (Receiver::new(theirs), ReplayWindow::default());
//! let opened = receiver.open(&mut packet[..len])?;
//! assert!(window.accept(opened.header.iv));
//! assert_eq!(opened.payload, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Receiver`] opens any packet under any key that its device has issued. The caller checks that
//! the SPI belongs to the peer in question, and keeps a [`ReplayWindow`] for it if need be.
//!
//! To carry QUIC inside PSP, give both ends a [`Config`] through
//! [`TransportConfig::psp`](crate::TransportConfig::psp), and the server a
//! [port for it](crate::Endpoint::add_psp_address).

mod association;
mod config;
mod counters;
mod device;
pub(crate) mod header;
mod ip;
mod master_keys;
mod receiver;
mod replay;
mod sender;

pub use self::association::Association;
pub use self::config::{Config, Status, Unavailable};
pub use self::counters::Counters;
pub use self::device::{Device, Epoch, Opener, Sealer};
pub use self::header::{Header, NextHeader, OVERHEAD, PORT, Spi, Version};
pub use self::ip::Mode;
pub use self::master_keys::MasterKeys;
pub use self::receiver::{Opened, Reason, Receiver, Rejected};
pub use self::replay::ReplayWindow;
pub use self::sender::{Sampling, SealError, Sender};
