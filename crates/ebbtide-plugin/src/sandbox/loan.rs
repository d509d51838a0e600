//! Lends a hook's borrows to its store for the length of one call. wasmtime wants a store's data to
//! be `'static`, so their lifetimes have to be hidden from it.

#![expect(unsafe_code, reason = "a borrow passes through foreign code")]

use std::ptr::NonNull;

use ebbtide_proto::extension::{Call, Context};
use wasmtime::Store;

use super::Guest;

/// The call that is under way.
pub(super) struct Running<'a, 'b, 'c> {
    pub(super) context: &'a mut Context<'b>,
    pub(super) call: Call<'c>,
}

/// Points to a [`Running`], but only within [`lend`].
#[derive(Default)]
pub(super) struct Loan(Option<NonNull<()>>);

// SAFETY: it holds a pointer only while `lend` has the store borrowed, on one thread.
unsafe impl Send for Loan {}

pub(super) fn lend<T>(
    store: &mut Store<Guest>,
    running: &mut Running<'_, '_, '_>,
    act: impl FnOnce(&mut Store<Guest>) -> T,
) -> T {
    /// Ends the loan even if a host function panics.
    struct Lent<'a>(&'a mut Store<Guest>);

    impl Drop for Lent<'_> {
        fn drop(&mut self) {
            self.0.data_mut().loan.0 = None;
        }
    }

    store.data_mut().loan.0 = Some(NonNull::from(running).cast());
    let lent = Lent(store);
    act(&mut *lent.0)
}

impl Loan {
    /// # Panics
    ///
    /// Outside [`lend`]. No plugin code runs there, since start functions are refused.
    #[inline]
    pub(super) fn with<T>(&mut self, act: impl FnOnce(&mut Running<'_, '_, '_>) -> T) -> T {
        let running = self.0.expect("a call is under way");
        // SAFETY: `lend` holds the only other reference, and does not use it until it has cleared
        // the pointer. `&mut self` rules out a second borrow through it, and since `act` must take
        // any lifetimes, it can neither keep the borrows nor swap in shorter ones.
        act(unsafe { running.cast().as_mut() })
    }
}
