//! Certificate compression (RFC 8879): rustls's codecs, kept away from short chains, and with a
//! bound on the memory that a peer can have them take.

use std::fmt::Debug;

use rustls::CertificateCompressionAlgorithm as Algorithm;
use rustls::compress::{
    self, CertCompressor, CertDecompressor, CompressionFailed, CompressionLevel,
    DecompressionFailed,
};

use crate::limits::{BROTLI_WINDOW_BITS, TLS_MESSAGE_BYTES};
use crate::tuning::MIN_COMPRESSED_CHAIN;

/// The algorithm and two lengths (RFC 8879 §4).
const COMPRESSED_FIELDS: usize = 2 + 3 + 3;

/// zlib comes first, since it costs the peer less to undo. Browsers have only Brotli.
static COMPRESSORS: [&dyn CertCompressor; 2] = [
    &Frugal(compress::ZLIB_COMPRESSOR),
    &Frugal(compress::BROTLI_COMPRESSOR),
];
static DECOMPRESSORS: [&dyn CertDecompressor; 2] = [compress::ZLIB_DECOMPRESSOR, &NarrowBrotli];

/// Replaces rustls's default lists, and leaves any that the user chose.
pub(crate) fn tune(
    compressors: &mut Vec<&'static dyn CertCompressor>,
    decompressors: &mut Vec<&'static dyn CertDecompressor>,
) {
    fn replace<T: Debug + Clone>(list: &mut Vec<T>, default: &[T], ours: &[T]) {
        // The codecs have no size, and so no address to tell them by.
        if format!("{list:?}") == format!("{default:?}") {
            *list = ours.to_vec();
        }
    }
    let default = compress::default_cert_compressors();
    replace(compressors, default, &COMPRESSORS);
    let default = compress::default_cert_decompressors();
    replace(decompressors, default, &DECOMPRESSORS);
}

#[derive(Debug)]
struct Frugal(&'static dyn CertCompressor);

impl CertCompressor for Frugal {
    fn compress(&self, input: Vec<u8>, _: CompressionLevel) -> Result<Vec<u8>, CompressionFailed> {
        if input.len() < MIN_COMPRESSED_CHAIN {
            // rustls then sends the chain as it is.
            return Err(CompressionFailed);
        }
        // rustls caches four results. With more chains than that, clients could make a server run
        // the slow level for each handshake.
        let output = self.0.compress(input, CompressionLevel::Interactive)?;
        // Keys and signatures may grow by a few bytes. That is sent all the same, if it fits, since
        // rustls caches no refusal and would have us try again at each handshake.
        let fits = COMPRESSED_FIELDS + output.len() <= TLS_MESSAGE_BYTES;
        fits.then_some(output).ok_or(CompressionFailed)
    }

    fn algorithm(&self) -> Algorithm {
        self.0.algorithm()
    }
}

/// Brotli's decoder fills the window that the stream names, up to 16 MiB, before it notices that the
/// output is too long. Any window larger than the output decodes the same, so we name a smaller one.
#[derive(Debug)]
struct NarrowBrotli;

impl CertDecompressor for NarrowBrotli {
    fn decompress(&self, input: &[u8], output: &mut [u8]) -> Result<(), DecompressionFailed> {
        let mut input = input.to_vec();
        if let Some(first) = input.first_mut() {
            *first = narrow(*first);
        }
        compress::BROTLI_DECOMPRESSOR.decompress(&input, output)
    }

    fn algorithm(&self) -> Algorithm {
        Algorithm::Brotli
    }
}

/// Windows of 18 to 24 bits are a 1 and then three bits of the excess over 17 (RFC 7932 §9.1).
fn narrow(first: u8) -> u8 {
    const EXCESS: u8 = 0b1110;
    match first & 1 == 1 && first & EXCESS != 0 {
        true => (first & !EXCESS) | ((BROTLI_WINDOW_BITS - 17) << 1),
        false => first,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Words of Brotli's dictionary, whose distances depend on the window, amid noise.
    fn text(len: usize) -> Vec<u8> {
        let mut rng = fastrand::Rng::with_seed(1);
        let words = ["certificate ", "government ", "international ", "http://"];
        let mut text = Vec::new();
        for word in words.iter().cycle().take(16) {
            text.extend((0..len / 16).map(|_| rng.alphanumeric() as u8));
            text.extend(word.bytes());
        }
        text.split_off(text.len() - len)
    }

    #[test]
    fn a_narrower_window_decodes_the_longest_chain_the_same() {
        let text = text(1 << 16);
        let packed =
            compress::BROTLI_COMPRESSOR.compress(text.clone(), CompressionLevel::Amortized);
        let packed = packed.unwrap();
        assert_eq!((packed[0] & 0xf, narrow(packed[0]) & 0xf), (0b1011, 0b0011));
        let mut output = vec![0; text.len()];
        NarrowBrotli.decompress(&packed, &mut output).unwrap();
        assert!(output == text);
    }

    #[test]
    fn more_data_than_was_announced_is_refused() {
        for (compressor, decompressor) in COMPRESSORS.iter().zip(DECOMPRESSORS) {
            let bomb = compressor.compress(vec![0; 1 << 20], CompressionLevel::Interactive);
            let mut output = vec![0; 1 << 16];
            assert!(
                decompressor
                    .decompress(&bomb.unwrap(), &mut output)
                    .is_err()
            );
            assert!(decompressor.decompress(&[], &mut output).is_err());
        }
    }

    #[test]
    fn only_the_default_lists_are_replaced() {
        let mut compressors = compress::default_cert_compressors().to_vec();
        let mut decompressors = vec![compress::BROTLI_DECOMPRESSOR];
        tune(&mut compressors, &mut decompressors);
        assert_eq!(decompressors.len(), 1);
        for compressor in compressors {
            let packs = |len| compressor.compress(text(len), CompressionLevel::Amortized);
            assert!(packs(MIN_COMPRESSED_CHAIN - 1).is_err());
            assert!(packs(MIN_COMPRESSED_CHAIN).is_ok());
        }
    }
}
