//! What is measured, and how each result is shown.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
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
        let is_wanted = |stack: &Stack| self.stacks.is_empty() || self.stacks.contains(stack);
        let chosen: Vec<_> = (able.iter().copied()).filter(is_wanted).collect();
        ensure!(!chosen.is_empty(), "none of those stacks has this measure");
        Ok(chosen)
    }

    fn draw(&self, name: &str, title: &str, rows: &[(Stack, Median)]) -> Result<()> {
        let Some(directory) = &self.charts else {
            return Ok(());
        };
        let path = directory.join(name).with_extension("svg");
        std::fs::create_dir_all(directory)
            .and_then(|()| std::fs::write(&path, chart::bars(title, rows)))
            .with_context(|| format!("writing {}", path.display()))
    }
}
