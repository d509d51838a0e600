//! What is measured, and how each result is shown.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use crate::chart;
use crate::stack::Stack;
use crate::summary::Median;

mod cipher;
pub mod connections;
pub mod files;
pub mod loopback;
pub mod memory;
pub mod page;
#[cfg(feature = "plugins")]
pub mod plugins;
#[cfg(feature = "plugins")]
pub mod proofs;
pub mod psp;
pub mod soak;

#[derive(Args)]
pub struct Plan {
    /// Each round runs every contender once, in an order that rotates.
    #[arg(long, global = true, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// What one run moves; each measure has its own default.
    #[arg(long, global = true, value_parser = clap::value_parser!(u32).range(1..))]
    mebibytes: Option<u32>,
    /// Measure only these.
    #[arg(long, global = true, value_enum, value_delimiter = ',')]
    stacks: Vec<Stack>,
    /// Draw SVG charts into this directory.
    #[arg(long, global = true)]
    charts: Option<PathBuf>,
}

impl Plan {
    fn bytes(&self, default_mebibytes: u32) -> u64 {
        u64::from(self.mebibytes.unwrap_or(default_mebibytes)) << 20
    }

    /// Those of `able` that were asked for.
    fn stacks(&self, able: &[Stack]) -> Result<Vec<Stack>> {
        if let Some(stack) = self.stacks.iter().find(|stack| !stack.is_built()) {
            bail!("{stack} is not in this build: use bench/run");
        }
        let is_wanted = |stack: &Stack| self.stacks.is_empty() || self.stacks.contains(stack);
        let built = able.iter().copied().filter(|stack| stack.is_built());
        let chosen: Vec<_> = built.filter(is_wanted).collect();
        ensure!(!chosen.is_empty(), "none of those stacks has this measure");
        Ok(chosen)
    }

    /// Charts show Ebbtide only as it comes.
    fn draw_bars(&self, name: &str, title: &str, mut rows: Vec<(Stack, Median)>) -> Result<()> {
        rows.retain(|(stack, _)| !stack.is_variant());
        self.save(name, &chart::bars(title, &rows))
    }

    fn draw_lines(
        &self,
        name: &str,
        title: &str,
        (axis, steps): (&str, &[String]),
        mut rows: Vec<(Stack, Vec<f64>)>,
    ) -> Result<()> {
        rows.retain(|(stack, _)| !stack.is_variant());
        self.save(name, &chart::lines(title, axis, steps, &rows))
    }

    fn save(&self, name: &str, svg: &str) -> Result<()> {
        let Some(directory) = &self.charts else {
            return Ok(());
        };
        let path = directory.join(name).with_extension("svg");
        std::fs::create_dir_all(directory)
            .and_then(|()| std::fs::write(&path, svg))
            .with_context(|| format!("writing {}", path.display()))
    }
}
