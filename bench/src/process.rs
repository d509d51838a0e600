//! Runs the two ends of a measurement as processes, each on a core of its own.

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[derive(Clone, Copy)]
pub enum Cpu {
    Server,
    Client,
}

/// A child that ends when this is dropped.
pub struct Process {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

/// Runs `action` with this thread, and so any child that it starts, held to one core.
pub fn pinned<T>(cpu: Cpu, action: impl FnOnce() -> std::io::Result<T>) -> Result<T> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu));
    let mut one = CpuSet::new();
    one.set(
        cores
            .nth(cpu as usize)
            .context("the benchmark needs two cores")?,
    );
    sched_setaffinity(None, &one)?;
    let result = action();
    sched_setaffinity(None, &allowed)?;
    Ok(result?)
}

/// Says something that the parent will [`Process::read`].
pub fn tell_parent(message: &impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(message)?);
    Ok(())
}

impl Process {
    /// Starts this program again, with one of its hidden commands.
    pub fn of_our_own(cpu: Cpu, command: &str, input: &impl Serialize) -> Result<Self> {
        Self::of_build(&std::env::current_exe()?, cpu, command, input)
    }

    /// The same, with any build of this program.
    pub fn of_build(path: &Path, cpu: Cpu, command: &str, input: &impl Serialize) -> Result<Self> {
        let mut program = Command::new(path);
        Self::start(cpu, program.arg(command).arg(serde_json::to_string(input)?))
    }

    /// Starts a build of this program with a command that takes what is [sent](Self::send) to it.
    #[cfg(feature = "plugins")]
    pub fn listening(path: &Path, cpu: Cpu, command: &str) -> Result<Self> {
        Self::start(cpu, Command::new(path).arg(command).stdin(Stdio::piped()))
    }

    #[cfg(feature = "plugins")]
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        use std::io::Write;
        let input = self.child.stdin.as_mut().context("no input")?;
        Ok(writeln!(input, "{}", serde_json::to_string(message)?)?)
    }

    pub fn start(cpu: Cpu, command: &mut Command) -> Result<Self> {
        let mut child = pinned(cpu, || command.stdout(Stdio::piped()).spawn())
            .with_context(|| format!("starting {command:?}"))?;
        let lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        Ok(Self { child, lines })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The next line of its output, as JSON.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = self
            .lines
            .next()
            .context("an end of the benchmark failed")??;
        serde_json::from_str(&line).with_context(|| format!("unexpected output: {line}"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
