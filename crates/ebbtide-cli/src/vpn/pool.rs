//! Decides which client has which address of one subnet.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use ipnet::IpNet;

use crate::limits;

/// Digests that tell clients apart.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Holder {
    /// Of its token and certificate, which several clients may share.
    pub(super) credential: [u8; 32],
    /// Of those and a secret that one run of one client has.
    pub(super) run: [u8; 32],
}

pub(super) struct Pool {
    /// With the server's own address.
    pub(super) subnet: IpNet,
    leases: BTreeMap<IpAddr, Lease>,
}

struct Lease {
    holder: Holder,
    /// From when others may have it. `None` while it is in use.
    free_at: Option<Instant>,
}

impl Pool {
    pub(super) fn new(subnet: IpNet) -> Self {
        Self {
            subnet,
            leases: BTreeMap::new(),
        }
    }

    /// The holder's own address if it has one, even in use; else `wish`, unless it is another's.
    pub(super) fn take(&mut self, holder: Holder, wish: IpAddr, now: Instant) -> Option<IpAddr> {
        let is_free = |lease: &Lease| lease.free_at.is_some_and(|at| at <= now);
        let has_room = self.leases.len() < limits::VPN_LEASES;
        let may_have = |address: &IpAddr| match self.leases.get(address) {
            Some(lease) => is_free(lease),
            None => has_room && self.is_for_clients(*address),
        };
        let longest_idle = |suits: &dyn Fn(&Lease) -> bool| {
            let suitable = self.leases.iter().filter(|(_, lease)| suits(lease));
            Some(*suitable.min_by_key(|(_, lease)| lease.free_at)?.0)
        };
        let unused = |address: &IpAddr| !self.leases.contains_key(address) && may_have(address);
        let address = longest_idle(&|lease| lease.holder == holder)
            .or(Some(wish).filter(may_have))
            .or_else(|| {
                longest_idle(&|lease| {
                    is_free(lease) && lease.holder.credential == holder.credential
                })
            })
            .or_else(|| hosts(self.subnet).take(limits::VPN_LEASES + 1).find(unused))
            .or_else(|| longest_idle(&is_free))
            // A client that crashes again and again must not fill the subnet with its own ghosts.
            .or_else(|| {
                longest_idle(&|lease| {
                    lease.free_at.is_some() && lease.holder.credential == holder.credential
                })
            })?;
        self.leases.insert(
            address,
            Lease {
                holder,
                free_at: None,
            },
        );
        Some(address)
    }

    pub(super) fn release(&mut self, address: IpAddr, free_at: Instant) {
        if let Some(lease) = self.leases.get_mut(&address) {
            lease.free_at = Some(free_at);
        }
    }

    fn is_for_clients(&self, address: IpAddr) -> bool {
        let subnet = self.subnet;
        let reserved = [subnet.network(), subnet.broadcast(), subnet.addr()];
        subnet.contains(&address) && !reserved.contains(&address)
    }
}

/// From the first after the network's own address.
pub(super) fn hosts(subnet: IpNet) -> impl Iterator<Item = IpAddr> {
    subnet
        .hosts()
        .filter(move |address| *address != subnet.network())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(last: u8) -> IpAddr {
        [10, 0, 0, last].into()
    }

    fn holder(credential: u8, run: u8) -> Holder {
        Holder {
            credential: [credential; 32],
            run: [run; 32],
        }
    }

    #[test]
    fn an_address_is_kept_for_its_holder_and_then_for_its_credential() {
        let (mut pool, now) = (Pool::new("10.0.0.1/24".parse().unwrap()), Instant::now());
        assert_eq!(pool.take(holder(1, 1), ip(0), now), Some(ip(2)));
        assert_eq!(pool.take(holder(1, 2), ip(2), now), Some(ip(3)));
        assert_eq!(pool.take(holder(1, 1), ip(9), now), Some(ip(2)));

        let later = now + limits::VPN_LEASE_HOLD;
        pool.release(ip(2), later);
        assert_eq!(pool.take(holder(1, 3), ip(2), now), Some(ip(4)));
        assert_eq!(pool.take(holder(2, 4), ip(0), later), Some(ip(5)));
        assert_eq!(pool.take(holder(1, 5), ip(0), later), Some(ip(2)));
        assert_eq!(pool.take(holder(1, 6), ip(77), later), Some(ip(77)));
    }

    #[test]
    fn a_full_subnet_gives_a_held_address_only_to_the_same_credential() {
        let (mut pool, now) = (Pool::new("10.0.0.1/30".parse().unwrap()), Instant::now());
        assert_eq!(pool.take(holder(1, 1), ip(1), now), Some(ip(2)));
        for wish in 0..5 {
            assert_eq!(pool.take(holder(2, 2), ip(wish), now), None);
        }
        pool.release(ip(2), now + limits::VPN_LEASE_HOLD);
        assert_eq!(pool.take(holder(2, 2), ip(0), now), None);
        assert_eq!(pool.take(holder(1, 3), ip(0), now), Some(ip(2)));
        pool.release(ip(2), now);
        assert_eq!(pool.take(holder(2, 2), ip(0), now), Some(ip(2)));
    }

    #[test]
    fn a_vast_subnet_has_a_bounded_number_of_leases() {
        let (mut pool, now) = (Pool::new("fd00::1/64".parse().unwrap()), Instant::now());
        for address in hosts(pool.subnet).skip(1).take(limits::VPN_LEASES) {
            let (holder, free_at) = (holder(1, 1), None);
            pool.leases.insert(address, Lease { holder, free_at });
        }
        assert_eq!(
            pool.take(holder(2, 2), "fd00::ffff:1".parse().unwrap(), now),
            None
        );
    }
}
