//! Bounds the open TCP connections, without letting clients that have no credentials use them up.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

pub(super) struct Places {
    free: Arc<Semaphore>,
    strangers: Mutex<Strangers>,
}

/// The connections that have yet to make an admitted request, oldest first.
#[derive(Default)]
struct Strangers {
    evictions: BTreeMap<u64, (SocketAddr, CancellationToken)>,
    next: u64,
}

pub(super) struct Place {
    places: Arc<Places>,
    number: u64,
    /// The connection must end when this is cancelled.
    pub(super) eviction: CancellationToken,
    _permit: OwnedSemaphorePermit,
}

impl Places {
    pub(super) fn new(count: usize) -> Arc<Self> {
        Arc::new(Self {
            free: Semaphore::new(count).into(),
            strangers: Mutex::default(),
        })
    }

    /// Waits for a place. If none is free, the oldest stranger loses its own.
    pub(super) async fn take(self: &Arc<Self>, peer: SocketAddr) -> Place {
        let permit = match self.free.clone().try_acquire_owned() {
            Ok(permit) => Ok(permit),
            Err(_) => {
                if let Some((_, (_, oldest))) = self.strangers().evictions.pop_first() {
                    oldest.cancel();
                }
                self.free.clone().acquire_owned().await
            }
        };
        let (mut strangers, eviction) = (self.strangers(), CancellationToken::new());
        let number = strangers.next;
        strangers.next += 1;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        strangers.evictions.insert(number, (peer, eviction.clone()));
        Place {
            places: self.clone(),
            number,
            eviction,
            _permit: permit.expect("the semaphore is never closed"),
        }
    }

    /// Ends the risk of eviction for the connection from `peer`. Returns whether there was any.
    pub(super) fn keep(&self, peer: SocketAddr) -> bool {
        let evictions = &mut self.strangers().evictions;
        let before = evictions.len();
        evictions.retain(|_, (other, _)| (other.ip(), other.port()) != (peer.ip(), peer.port()));
        evictions.len() < before
    }

    fn strangers(&self) -> MutexGuard<'_, Strangers> {
        (self.strangers.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

impl Place {
    /// Ends the risk of eviction.
    pub(super) fn keep(&self) {
        self.places.strangers().evictions.remove(&self.number);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.keep();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_newcomer_displaces_the_oldest_stranger_and_nobody_else() {
        let (places, peer) = (Places::new(3), |port| {
            SocketAddr::from(([192, 0, 2, 1], port))
        });
        let [known, old, young] =
            [1, 2, 3].map(|port| places.take(peer(port)).now_or_never().unwrap());
        assert!(places.keep(peer(1)) && !places.keep(peer(1)));

        let mut newcomer = pin!(places.take(peer(4)));
        assert!(newcomer.as_mut().now_or_never().is_none());
        let evicted = [&known, &old, &young].map(|place| place.eviction.is_cancelled());
        assert_eq!(evicted, [false, true, false]);
        drop(old);

        let all = [known, young, newcomer.await];
        all.iter().for_each(Place::keep);
        assert!(places.take(peer(5)).now_or_never().is_none());
        assert!(!all.iter().any(|place| place.eviction.is_cancelled()));
    }
}
