//! Interleaved rounds, and what they add up to.

use std::fmt;

use anyhow::Result;

/// Runs every contender once a round, starting with a different one each time. Returns each
/// contender's results.
pub fn interleave<C, T>(
    contenders: &[C],
    rounds: u16,
    mut run: impl FnMut(&C) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut results: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
    for round in 0..usize::from(rounds) {
        for turn in 0..contenders.len() {
            let index = (round + turn) % contenders.len();
            results[index].push(run(&contenders[index])?);
        }
    }
    Ok(results)
}

/// A median, and an interval that holds the true one with at least 95% confidence. Fewer than six
/// samples allow no such interval, and give their whole range.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Median {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Median {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = samples.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        // The number of samples below the true median is binomial, whatever their distribution.
        let (mut outside, mut tail, mut term) = (0, 0.0, 0.5f64.powi(count as i32));
        while outside < count / 2 && tail + term <= 0.025 {
            tail += term;
            outside += 1;
            term *= (count + 1 - outside) as f64 / outside as f64;
        }
        let rank = outside.max(1) - 1;
        Self {
            value: sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
            low: sorted[rank],
            high: sorted[count - 1 - rank],
        }
    }

    /// Of the ratios between results of the same round.
    pub fn of_ratios(ours: &[f64], theirs: &[f64]) -> Self {
        Self::of(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs))
    }
}

impl fmt::Display for Median {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { value, low, high }, digits) = (self, f.precision().unwrap_or(2));
        write!(f, "{value:.digits$} ({low:.digits$}–{high:.digits$})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fifteen_samples_give_the_fourth_and_twelfth() {
        assert_eq!(
            Median::of((1..=15).rev().map(f64::from)),
            Median {
                value: 8.0,
                low: 4.0,
                high: 12.0
            }
        );
    }
}
