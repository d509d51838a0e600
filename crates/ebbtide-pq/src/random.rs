//! aws-lc's random number generator, as the libraries want it.

pub(crate) struct SystemRng;

fn fill<B: AsMut<[u8]>>(mut bytes: B) -> B {
    aws_lc_rs::rand::fill(bytes.as_mut()).expect("the system's random number generator works");
    bytes
}

#[cfg(any(feature = "hqc", feature = "slh-dsa"))]
mod current {
    use std::convert::Infallible;

    use rand_core::{TryCryptoRng, TryRng};

    use super::{SystemRng, fill};

    impl TryRng for SystemRng {
        type Error = Infallible;

        fn try_next_u32(&mut self) -> Result<u32, Infallible> {
            Ok(u32::from_ne_bytes(fill([0; 4])))
        }

        fn try_next_u64(&mut self) -> Result<u64, Infallible> {
            Ok(u64::from_ne_bytes(fill([0; 8])))
        }

        fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
            fill(bytes);
            Ok(())
        }
    }

    impl TryCryptoRng for SystemRng {}
}

/// fn-dsa is on an older rand_core.
#[cfg(feature = "fn-dsa")]
mod older {
    use fn_dsa::{CryptoRng, RngCore, RngError};

    use super::{SystemRng, fill};

    impl RngCore for SystemRng {
        fn next_u32(&mut self) -> u32 {
            u32::from_ne_bytes(fill([0; 4]))
        }

        fn next_u64(&mut self) -> u64 {
            u64::from_ne_bytes(fill([0; 8]))
        }

        fn fill_bytes(&mut self, bytes: &mut [u8]) {
            fill(bytes);
        }

        fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), RngError> {
            fill(bytes);
            Ok(())
        }
    }

    impl CryptoRng for SystemRng {}
}
