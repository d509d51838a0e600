//! Sizes, times and rates as people write and read them.

use std::time::Duration;

/// Reads `500`, `10k`, `2MB` or `1.5GiB`. Units count in thousands, or with an `i` in 1024s.
pub(crate) fn parse_size(text: &str) -> Result<u64, &'static str> {
    const EXPECTED: &str = "expected a size such as 500, 10k, 2MB or 2GiB";
    let text = text.trim();
    let digits = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let unit = unit.trim_start().to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = match unit.strip_suffix('i') {
        Some(prefix) if !prefix.is_empty() => (prefix, 1024u128),
        _ => (unit, 1000),
    };
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|p| *p == prefix)
        .ok_or(EXPECTED)?;

    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scaled: u64 = format!("{whole}{fraction}").parse().map_err(|_| EXPECTED)?;
    let divisor = 10u128.checked_pow(fraction.len() as u32).ok_or(EXPECTED)?;
    if power == 0 && !fraction.is_empty() {
        return Err("expected a whole number of bytes");
    }
    u64::try_from(u128::from(scaled) * base.pow(power as u32) / divisor)
        .map_err(|_| "that is more than 16 EiB")
}

pub(crate) fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse::<f64>().ok();
    seconds
        // Anything longer would overflow a deadline.
        .filter(|seconds| *seconds <= f64::from(u32::MAX))
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a number of seconds, such as 10 or 0.5")
}

pub(crate) fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

pub(crate) fn rate(bits_per_second: f64) -> String {
    match bits_per_second {
        bits if bits >= 1e9 => format!("{:.2} Gbit/s", bits / 1e9),
        bits if bits >= 1e6 => format!("{:.1} Mbit/s", bits / 1e6),
        bits => format!("{:.1} kbit/s", bits / 1e3),
    }
}

/// `1 file` or `2 files`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes() {
        for (text, bytes) in [
            ("0", 0),
            ("500", 500),
            ("500B", 500),
            ("10k", 10_000),
            ("2MB", 2_000_000),
            ("2GiB", 2 << 30),
            ("1.5 kib", 1536),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in [
            "", "k", "-1", "1.500", "1,5k", "1.2.3k", "5x", "5ib", "99999PB", "1e3",
        ] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn seconds() {
        assert_eq!(parse_seconds("0.5"), Ok(Duration::from_millis(500)));
        assert_eq!(parse_seconds("3s"), Ok(Duration::from_secs(3)));
        for text in ["", "-1", "nan", "inf", "1e30", "5m"] {
            assert!(parse_seconds(text).is_err(), "{text}");
        }
    }
}
