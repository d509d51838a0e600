//! Arithmetic over GF(256), with the polynomial of RFC 8681 §3.7: x⁸ + x⁴ + x³ + x² + 1.
//!
//! A product is the sum of those of a byte's two halves, so two tables of 16 do for each factor, and
//! a byte shuffle looks up a whole vector of them at once.

#![allow(unsafe_code, reason = "vector instructions")]

/// For each factor, its products with 0 to 15, and with sixteen times those.
static TABLES: [Halves; 256] = {
    let mut tables = [[[0; 16]; 2]; 256];
    let mut at = 0;
    while at < 256 * 16 {
        let (factor, half) = (at / 16, at % 16);
        tables[factor][0][half] = mul(factor as u8, half as u8);
        tables[factor][1][half] = mul(factor as u8, (half as u8) << 4);
        at += 1;
    }
    tables
};

type Halves = [[u8; 16]; 2];

const fn mul(mut a: u8, mut b: u8) -> u8 {
    let mut product = 0;
    while b > 0 {
        product ^= a * (b & 1);
        a = (a << 1) ^ ((a >> 7) * 0x1d);
        b >>= 1;
    }
    product
}

/// Adds `factor` times each byte of `from` to that of `to`, which is as long.
pub(super) fn mul_add(to: &mut [u8], from: &[u8], factor: u8) {
    if factor == 1 {
        return to.iter_mut().zip(from).for_each(|(to, from)| *to ^= from);
    }
    let halves @ [low, high] = &TABLES[usize::from(factor)];
    let done = vectors(to, from, halves);
    for (to, from) in to[done..].iter_mut().zip(&from[done..]) {
        *to ^= low[usize::from(from & 15)] ^ high[usize::from(from >> 4)];
    }
}

/// Does as many bytes as make whole vectors, and returns how many that is.
#[cfg(target_arch = "x86_64")]
fn vectors(to: &mut [u8], from: &[u8], halves: &Halves) -> usize {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx2")]
    fn avx2(to: &mut [u8], from: &[u8], halves: &Halves) -> usize {
        // SAFETY: each half is 16 readable bytes, and the load needs no alignment.
        let [low, high] = unsafe { [0, 1].map(|at| _mm_loadu_si128(halves[at].as_ptr().cast())) };
        let low = _mm256_broadcastsi128_si256(low);
        let high = _mm256_broadcastsi128_si256(high);
        let mask = _mm256_set1_epi8(15);
        let (to, from) = (to.as_chunks_mut::<32>().0, from.as_chunks::<32>().0);
        for (to, from) in to.iter_mut().zip(from) {
            // SAFETY: both arrays are 32 bytes long, and no access needs alignment.
            unsafe {
                let bytes = _mm256_loadu_si256(from.as_ptr().cast());
                let upper = _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), mask);
                let product = _mm256_xor_si256(
                    _mm256_shuffle_epi8(low, _mm256_and_si256(bytes, mask)),
                    _mm256_shuffle_epi8(high, upper),
                );
                let sum = _mm256_xor_si256(_mm256_loadu_si256(to.as_ptr().cast()), product);
                _mm256_storeu_si256(to.as_mut_ptr().cast(), sum);
            }
        }
        to.len() * 32
    }

    match is_x86_feature_detected!("avx2") {
        // SAFETY: the processor has just been found to have AVX2.
        true => unsafe { avx2(to, from, halves) },
        false => 0,
    }
}

#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
fn vectors(to: &mut [u8], from: &[u8], [low, high]: &Halves) -> usize {
    use std::arch::aarch64::*;

    let (to, from) = (to.as_chunks_mut::<16>().0, from.as_chunks::<16>().0);
    for (to, from) in to.iter_mut().zip(from) {
        // SAFETY: the target has NEON, and every array is 16 bytes long.
        unsafe {
            let bytes = vld1q_u8(from.as_ptr());
            let product = veorq_u8(
                vqtbl1q_u8(vld1q_u8(low.as_ptr()), vandq_u8(bytes, vdupq_n_u8(15))),
                vqtbl1q_u8(vld1q_u8(high.as_ptr()), vshrq_n_u8::<4>(bytes)),
            );
            vst1q_u8(to.as_mut_ptr(), veorq_u8(vld1q_u8(to.as_ptr()), product));
        }
    }
    to.len() * 16
}

#[cfg(not(any(
    target_arch = "x86_64",
    all(target_arch = "aarch64", target_feature = "neon")
)))]
fn vectors(_: &mut [u8], _: &[u8], _: &Halves) -> usize {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_powers_of_two_are_the_whole_field() {
        let mut powers: Vec<u8> = std::iter::successors(Some(1), |x| Some(mul(*x, 2)))
            .take(255)
            .collect();
        assert_eq!(powers[8..13], [29, 58, 116, 232, 205]);
        powers.sort_unstable();
        assert!(powers.into_iter().eq(1..=255));
    }

    #[test]
    fn vectors_and_their_remainder_agree_with_long_multiplication() {
        let from: Vec<u8> = (0..=255).chain(0..45).collect();
        for factor in 0..=255 {
            let mut to = vec![0x5a; from.len()];
            mul_add(&mut to, &from, factor);
            let expected = from.iter().map(|byte| 0x5a ^ mul(*byte, factor));
            assert!(to.into_iter().eq(expected), "{factor}");
        }
    }
}
