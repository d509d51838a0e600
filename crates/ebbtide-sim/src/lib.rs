//! A seeded network simulator on a virtual clock, for testing `ebbtide-proto`.
//!
//! A [`Sim`] is a client host and a server host, joined by one [`Link`] in each direction. The same
//! seed gives the same run. Whatever goes wrong panics, since this is for tests.
//!
//! ```
//! use ebbtide_sim::{Conditions, Sim, Transfer};
//! use ebbtide_proto::Side;
//!
//! let mut sim = Sim::new(7, Conditions { loss: 0.05, ..Conditions::default() });
//! let pair = sim.connect();
//! Transfer::new(pair, Side::Server, &[100_000, 3]).run(&mut sim);
//! ```

mod experiment;
mod host;
mod identity;
mod link;
mod paths;
mod sim;
mod transfer;

pub use self::experiment::{Experiment, jain_index};
pub use self::host::{Admission, Host};
pub use self::identity::Identity;
pub use self::link::{Conditions, Datagram, EcnBehaviour, Link};
pub use self::paths::{Outage, Stalls, Start, Trial, addresses};
pub use self::sim::{CLIENT, Pair, SERVER, Sim};
pub use self::transfer::{Transfer, content};
