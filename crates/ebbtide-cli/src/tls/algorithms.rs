//! The ciphers, key exchanges and kinds of key that the command line can name, including those that
//! only a build with some feature has.

use std::ffi::OsStr;
use std::marker::PhantomData;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use ebbtide::Cipher;
use ebbtide::tls::{MLKEM512, SECP521R1};
use rcgen::RsaKeySize;
use rustls::NamedGroup;
use rustls::crypto::SupportedKxGroup;
use rustls::crypto::aws_lc_rs::kx_group;

/// A named algorithm: what implements it, or else the Cargo feature that would.
#[derive(Clone, Copy)]
pub(crate) struct Algorithm<T> {
    pub(crate) name: &'static str,
    /// NIST's security category; for a classical algorithm, that of like strength today.
    pub(crate) level: u8,
    pub(crate) built: Result<T, &'static str>,
}

pub(crate) trait Family: Copy + Send + Sync + 'static {
    fn all() -> Vec<Algorithm<Self>>;
}

pub(crate) type Group = &'static dyn SupportedKxGroup;

/// How to make a key.
#[derive(Clone, Copy)]
pub(crate) enum KeyKind {
    Standard(&'static rcgen::SignatureAlgorithm),
    Rsa(RsaKeySize),
    Experimental(&'static ebbtide_pq::Signature),
}

impl Default for KeyKind {
    fn default() -> Self {
        Self::Standard(&rcgen::PKCS_ECDSA_P256_SHA256)
    }
}

fn standard<T>((name, level, built): (&'static str, u8, T)) -> Algorithm<T> {
    Algorithm {
        name,
        level,
        built: Ok(built),
    }
}

/// All that this build has, the insecure ones included.
pub(crate) fn ciphers() -> Vec<Cipher> {
    let ciphers = Cipher::ALL.iter().copied();
    #[cfg(feature = "insecure-null-cipher")]
    let ciphers = ciphers.chain(
        ebbtide::tls::InsecureCipher::ALL
            .iter()
            .copied()
            .map(Cipher::Insecure),
    );
    ciphers.collect()
}

impl Family for Cipher {
    fn all() -> Vec<Algorithm<Self>> {
        let names = [
            "aes128",
            "aes256",
            "chacha20",
            "aes128-no-hp",
            "aes256-no-hp",
            "chacha20-no-hp",
            "null",
            "null-aes-hp",
            "null-chacha20-hp",
            "noenc",
        ];
        let named = |name| Algorithm {
            name,
            level: 0,
            built: ciphers()
                .into_iter()
                .find(|cipher| cipher.to_string() == name)
                .ok_or("insecure-null-cipher"),
        };
        names.map(named).into()
    }
}

impl Family for Group {
    fn all() -> Vec<Algorithm<Self>> {
        let groups = [
            ("X25519MLKEM768", 3, kx_group::X25519MLKEM768),
            ("secp256r1MLKEM768", 3, kx_group::SECP256R1MLKEM768),
            ("secp384r1MLKEM1024", 5, kx_group::SECP384R1MLKEM1024),
            ("MLKEM512", 1, MLKEM512),
            ("MLKEM768", 3, kx_group::MLKEM768),
            ("MLKEM1024", 5, kx_group::MLKEM1024),
            ("X25519", 1, kx_group::X25519),
            ("secp256r1", 1, kx_group::SECP256R1),
            ("secp384r1", 3, kx_group::SECP384R1),
            ("secp521r1", 5, SECP521R1),
        ];
        let experimental = ebbtide_pq::KEY_EXCHANGES.iter().map(|it| Algorithm {
            name: it.name(),
            level: it.level(),
            built: it.group().ok_or(it.feature()),
        });
        let groups = groups.into_iter().map(standard);
        groups.chain(experimental).collect()
    }
}

impl Family for KeyKind {
    fn all() -> Vec<Algorithm<Self>> {
        use KeyKind::{Experimental, Rsa, Standard};
        let kinds = [
            ("ecdsa-p256", 1, Standard(&rcgen::PKCS_ECDSA_P256_SHA256)),
            ("ecdsa-p384", 3, Standard(&rcgen::PKCS_ECDSA_P384_SHA384)),
            ("ecdsa-p521", 5, Standard(&rcgen::PKCS_ECDSA_P521_SHA512)),
            ("ed25519", 1, Standard(&rcgen::PKCS_ED25519)),
            ("rsa-2048", 1, Rsa(RsaKeySize::_2048)),
            ("rsa-3072", 1, Rsa(RsaKeySize::_3072)),
            ("rsa-4096", 1, Rsa(RsaKeySize::_4096)),
            ("ml-dsa-44", 2, Standard(&rcgen::PKCS_ML_DSA_44)),
            ("ml-dsa-65", 3, Standard(&rcgen::PKCS_ML_DSA_65)),
            ("ml-dsa-87", 5, Standard(&rcgen::PKCS_ML_DSA_87)),
        ];
        let experimental = ebbtide_pq::SIGNATURES.iter().map(|it| Algorithm {
            name: it.name(),
            level: it.level(),
            built: (it.is_available().then_some(Experimental(it))).ok_or(it.feature()),
        });
        let kinds = kinds.into_iter().map(standard);
        kinds.chain(experimental).collect()
    }
}

pub(crate) fn key_exchange_name(code: NamedGroup) -> String {
    let is_it = |it: &Algorithm<Group>| it.built.is_ok_and(|group| group.name() == code);
    match Group::all().into_iter().find(is_it) {
        Some(known) => known.name.to_owned(),
        None => format!("{code:?}"),
    }
}

/// Drops what differs between the spellings of NIST, IANA and OpenSSL.
pub(crate) fn simplify(name: &str) -> String {
    let mut name = name.to_ascii_lowercase();
    name.retain(|c| !matches!(c, '-' | '_' | '+' | ' '));
    for (long, short) in [
        ("prime256v1", "p256"),
        ("secp256r1", "p256"),
        ("secp384r1", "p384"),
        ("secp521r1", "p521"),
    ] {
        name = name.replace(long, short);
    }
    name
}

/// An algorithm that this build has.
#[derive(Clone, Copy)]
pub(crate) struct Choice<T> {
    pub(crate) name: &'static str,
    pub(crate) value: T,
}

impl<T: Family> Choice<T> {
    pub(crate) fn parser() -> impl TypedValueParser<Value = Self> {
        Parser(PhantomData)
    }

    fn parse(text: String) -> Result<Self, String> {
        let simple = simplify(&text);
        let wanted = match &*simple {
            "ecdsa" => "ecdsap256",
            "rsa" => "rsa2048",
            other => other,
        };
        let is_named = |it: &Algorithm<T>| {
            let name = simplify(it.name);
            name == wanted || name.strip_prefix("ecdsa") == Some(wanted)
        };
        let Some(Algorithm { name, built, .. }) = T::all().into_iter().find(is_named) else {
            let names = available::<T>().collect::<Vec<_>>().join(", ");
            let weak = match wanted {
                "rsa512" | "rsa1024" => "RSA under 2048 bits is too weak; ",
                _ => "",
            };
            return Err(format!("{weak}possible values: {names}"));
        };
        let value =
            built.map_err(|feature| format!("this needs a build with --features {feature}"))?;
        Ok(Self { name, value })
    }
}

fn available<T: Family>() -> impl Iterator<Item = &'static str> {
    let built = T::all().into_iter().filter(|it| it.built.is_ok());
    built.map(|it| it.name)
}

/// Shows the names in help and completions, and takes any spelling of them.
#[derive(Clone)]
struct Parser<T>(PhantomData<T>);

impl<T: Family> TypedValueParser for Parser<T> {
    type Value = Choice<T>;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Choice<T>, clap::Error> {
        let parser = StringValueParser::new().try_map(Choice::<T>::parse);
        parser.parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(available::<T>().map(PossibleValue::new)))
    }
}
