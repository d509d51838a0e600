//! The results of one measure, as a Markdown table and as a chart.

use anyhow::{Context, Result};

use crate::stack::{Kind, Stack};
use crate::summary::{Median, interleave};
use crate::targets::{Outcome, Target};

#[derive(Clone, Copy, PartialEq)]
pub enum Better {
    More,
    Less,
}

pub struct Table<T> {
    stacks: Vec<Stack>,
    /// For each stack, one result a round.
    runs: Vec<Vec<T>>,
    /// Each has a heading, and a cell for each stack.
    columns: Vec<(String, Vec<String>)>,
}

impl<T> Table<T> {
    pub fn measure(
        stacks: Vec<Stack>,
        rounds: u16,
        mut run: impl FnMut(Stack) -> Result<T>,
    ) -> Result<Self> {
        let runs = interleave(&stacks, rounds, |&stack| run(stack).context(stack))?;
        Ok(Self {
            stacks,
            runs,
            columns: Vec::new(),
        })
    }

    /// Adds a column of medians. Runs without a value leave a cell empty.
    pub fn median<V: Into<Option<f64>>>(
        &mut self,
        heading: &str,
        digits: usize,
        value: impl Fn(&T) -> V,
    ) -> &mut Self {
        let cells = self.runs.iter().map(|runs| {
            let values: Option<Vec<_>> = runs.iter().map(|run| value(run).into()).collect();
            values.map_or(String::new(), |values| {
                format!("{:.digits$}", Median::of(values).value)
            })
        });
        self.columns.push((heading.into(), cells.collect()));
        self
    }

    /// Adds a column of medians with their intervals, and one that says how many times better
    /// each is than the best rival.
    pub fn compare(
        &mut self,
        heading: &str,
        digits: usize,
        better: Better,
        value: impl Fn(&T) -> f64,
    ) -> &mut Self {
        let medians = self.medians(&value);
        let cells = medians.iter().map(|(_, each)| format!("{each:.digits$}"));
        self.columns.push((heading.into(), cells.collect()));

        let rivals = (self.stacks.iter()).filter(|stack| stack.kind() == Kind::Rival);
        if let Some(rival) = self.best(rivals, better, &value) {
            let ratio = |&stack| self.ratio(stack, rival, better, &value).to_string();
            let cells = self.stacks.iter().map(ratio).collect();
            self.columns.push((format!("× {rival}"), cells));
        }
        self
    }

    /// Adds a column of medians with their intervals, and no comparison.
    pub fn quotient(&mut self, heading: &str, value: impl Fn(&T) -> f64) -> &mut Self {
        let medians = self.medians(value);
        let cells = medians.iter().map(|(_, each)| each.to_string());
        self.columns.push((heading.into(), cells.collect()));
        self
    }

    /// How each target fared. One that lacks any of its stacks is not judged.
    pub fn judge(
        &self,
        measure: &str,
        targets: &'static [Target],
        better: Better,
        value: impl Fn(&T) -> f64,
    ) -> Vec<Outcome> {
        let judge = |target: &'static Target| {
            let mut needed = target.rivals.iter().chain([&target.ours]);
            let reached = (needed.all(|stack| self.stacks.contains(stack)))
                .then(|| self.best(target.rivals.iter(), better, &value))
                .flatten()
                .map(|rival| (rival, self.ratio(target.ours, rival, better, &value)));
            Outcome {
                measure: measure.into(),
                target,
                reached,
            }
        };
        targets.iter().map(judge).collect()
    }

    pub fn medians(&self, value: impl Fn(&T) -> f64) -> Vec<(Stack, Median)> {
        let medians = (self.runs.iter()).map(|runs| Median::of(runs.iter().map(&value)));
        self.stacks.iter().copied().zip(medians).collect()
    }

    /// For each stack, the medians of `count` values.
    pub fn series(&self, count: usize, value: impl Fn(&T, usize) -> f64) -> Vec<(Stack, Vec<f64>)> {
        let series = self.runs.iter().map(|runs| {
            let median = |index| Median::of(runs.iter().map(|run| value(run, index))).value;
            (0..count).map(median).collect()
        });
        self.stacks.iter().copied().zip(series).collect()
    }

    fn best<'a>(
        &self,
        among: impl Iterator<Item = &'a Stack>,
        better: Better,
        value: impl Fn(&T) -> f64,
    ) -> Option<Stack> {
        let merit = |stack| Median::of(self.merits(stack, better, &value)).value;
        (among.copied()).max_by(|a, b| merit(*a).total_cmp(&merit(*b)))
    }

    /// How many times better `ours` is than `theirs`.
    fn ratio(
        &self,
        ours: Stack,
        theirs: Stack,
        better: Better,
        value: impl Fn(&T) -> f64,
    ) -> Median {
        let merits = |stack| self.merits(stack, better, &value);
        Median::of_ratios(&merits(ours), &merits(theirs))
    }

    /// A value for each round, turned so that more is better.
    fn merits(&self, stack: Stack, better: Better, value: impl Fn(&T) -> f64) -> Vec<f64> {
        let rows = self.stacks.iter().zip(&self.runs);
        let runs = rows
            .filter(|(each, _)| **each == stack)
            .flat_map(|(_, runs)| runs);
        let merit = |run| match better {
            Better::More => value(run),
            Better::Less => value(run).recip(),
        };
        runs.map(merit).collect()
    }

    /// Prints the columns so far, and clears them.
    pub fn print(&mut self, title: &str) {
        let (headings, cells): (Vec<_>, Vec<_>) = self.columns.drain(..).unzip();
        println!("### {title}\n\n| Stack | {} |", headings.join(" | "));
        println!("|---|{}", "--:|".repeat(headings.len()));
        for (index, stack) in self.stacks.iter().enumerate() {
            let row: Vec<_> = cells.iter().map(|column| &*column[index]).collect();
            println!("| {stack} | {} |", row.join(" | "));
        }
        println!();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_to_the_best_rival_and_above_one_when_better() {
        let stacks = vec![Stack::V1, Stack::Quinn, Stack::QuinnRing, Stack::RawUdp];
        let value = |stack| match stack {
            Stack::V1 => Ok(2.0),
            Stack::Quinn => Ok(8.0),
            Stack::QuinnRing => Ok(4.0),
            _ => Ok(1.0),
        };
        let mut table = Table::measure(stacks, 1, value).unwrap();
        for (better, heading, ours) in [
            (Better::Less, "× quinn, ring", "2.00 (2.00–2.00)"),
            (Better::More, "× quinn", "0.25 (0.25–0.25)"),
        ] {
            table.compare("", 0, better, |value| *value);
            let column = table.columns.pop().unwrap();
            assert_eq!((&*column.0, &*column.1[0]), (heading, ours));
        }
    }

    #[test]
    fn a_target_is_judged_only_against_all_of_its_rivals() {
        const TARGETS: &[Target] = &[
            Target::new(Stack::V1, 1.5, &[Stack::Quinn]),
            Target::new(Stack::V1, 1.5, &[Stack::Quinn, Stack::Quiche]),
        ];
        let value = |stack| Ok(if stack == Stack::V1 { 1.0 } else { 2.0 });
        let table = Table::measure(vec![Stack::V1, Stack::Quinn], 1, value).unwrap();
        let outcomes = table.judge("Time", TARGETS, Better::Less, |value| *value);
        assert_eq!(
            outcomes.iter().map(Outcome::to_string).collect::<Vec<_>>(),
            [
                "| Time | Ebbtide v1 | quinn | 1.50 | 2.00 (2.00–2.00) | Met |",
                "| Time | Ebbtide v1 | quinn; quiche | 1.50 | | Not measured |"
            ]
        );
    }
}
