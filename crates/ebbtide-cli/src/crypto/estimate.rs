//! Medians, and how far to trust them.

use serde::Serialize;

/// A median and its 95% interval. With fewer than nine samples, the interval is their whole range.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Estimate {
    pub(super) median: f64,
    pub(super) low: f64,
    pub(super) high: f64,
    pub(super) samples: usize,
}

impl Estimate {
    /// There must be from 1 to 1000 samples.
    pub(super) fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        // How many samples fall below the true median is binomial, whatever their distribution.
        let mut term = 0.5f64.powi(count as i32);
        let (mut tail, mut outside) = (term, 0);
        loop {
            term *= (count - outside) as f64 / (outside + 1) as f64;
            tail += term;
            if tail > 0.025 {
                break;
            }
            outside += 1;
        }
        Self {
            median: sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
            low: sorted[outside],
            high: sorted[count - 1 - outside],
            samples: count,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_has_the_ranks_of_the_sign_test() {
        for (count, expected) in [
            (1, (1.0, 1.0, 1.0)),
            (8, (1.0, 4.5, 8.0)),
            (9, (2.0, 5.0, 8.0)),
            (15, (4.0, 8.0, 12.0)),
            (100, (40.0, 50.5, 61.0)),
        ] {
            let estimate = Estimate::of((1..=count).rev().map(f64::from));
            assert_eq!((estimate.low, estimate.median, estimate.high), expected);
        }
    }
}
