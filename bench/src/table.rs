//! The results of one measure, as a Markdown table and as a chart.

use anyhow::{Context, Result};

use crate::stack::{Kind, Stack};
use crate::summary::{Median, interleave};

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

        let merit = |value: f64| match better {
            Better::More => value,
            Better::Less => value.recip(),
        };
        let best_rival = (medians.iter().enumerate())
            .filter(|(_, (stack, _))| stack.kind() == Kind::Rival)
            .max_by(|(_, (_, a)), (_, (_, b))| merit(a.value).total_cmp(&merit(b.value)));
        if let Some((index, (rival, _))) = best_rival {
            let merits = |runs: &[T]| runs.iter().map(&value).map(merit).collect::<Vec<_>>();
            let theirs = merits(&self.runs[index]);
            let ratio = |runs: &Vec<T>| Median::of_ratios(&merits(runs), &theirs).to_string();
            let cells = self.runs.iter().map(ratio).collect();
            self.columns.push((format!("× {rival}"), cells));
        }
        self
    }

    pub fn medians(&self, value: impl Fn(&T) -> f64) -> Vec<(Stack, Median)> {
        let medians = (self.runs.iter()).map(|runs| Median::of(runs.iter().map(&value)));
        self.stacks.iter().copied().zip(medians).collect()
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
}
