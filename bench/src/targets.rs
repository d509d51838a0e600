//! The ratios that Ebbtide aims for, beside those that a run reached.

use std::fmt;

use crate::stack::Stack;
use crate::summary::Median;

/// `ours` should be `goal` times as good as the best of `rivals`.
pub struct Target {
    pub ours: Stack,
    pub rivals: &'static [Stack],
    pub goal: f64,
}

impl Target {
    pub const fn new(ours: Stack, goal: f64, rivals: &'static [Stack]) -> Self {
        Self { ours, rivals, goal }
    }
}

/// One row of the closing table.
pub struct Outcome {
    pub measure: String,
    pub target: &'static Target,
    /// The best rival and the ratio to it, if every stack of the target ran.
    pub reached: Option<(Stack, Median)>,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Target { ours, rivals, goal } = self.target;
        write!(f, "| {} | {ours} | ", self.measure)?;
        let Some((rival, ratio)) = self.reached else {
            let rivals: Vec<_> = rivals.iter().map(Stack::to_string).collect();
            return write!(f, "{} | {goal:.2} | | Not measured |", rivals.join("; "));
        };
        let verdict = verdict(ratio, *goal);
        write!(f, "{rival} | {goal:.2} | {ratio} | {verdict} |")
    }
}

pub fn verdict(ratio: Median, goal: f64) -> &'static str {
    match (ratio.value >= goal, ratio.low < goal && goal <= ratio.high) {
        (true, false) => "Met",
        (true, true) => "Met, within the noise",
        (false, true) => "Missed, within the noise",
        (false, false) => "Missed",
    }
}

pub fn print(outcomes: &[Outcome]) {
    if outcomes.is_empty() {
        return;
    }
    println!("### Targets, as times better than the rival\n");
    println!("| Measure | Stack | Rival | Target | Reached | Verdict |");
    println!("|---|---|---|--:|--:|---|");
    outcomes.iter().for_each(|outcome| println!("{outcome}"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_says_when_the_interval_holds_the_goal() {
        let ratio = Median {
            value: 1.5,
            low: 1.4,
            high: 1.6,
        };
        assert_eq!(verdict(ratio, 1.4), "Met");
        assert_eq!(verdict(ratio, 1.5), "Met, within the noise");
        assert_eq!(verdict(ratio, 1.6), "Missed, within the noise");
        assert_eq!(verdict(ratio, 1.7), "Missed");
    }
}
