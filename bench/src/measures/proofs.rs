//! How a plugin's proof grows with the number of plugins in a validator's tree.

use std::hint::black_box;
use std::time::{Instant, SystemTime};

use anyhow::{Result, ensure};
use ebbtide_plugin::internal::{Attestation, Root, SigningKey, Tree};
use ebbtide_plugin::trust::Binding;

use super::Plan;
use crate::summary::{Median, interleave};

const SIZES: [usize; 4] = [100, 1_000, 10_000, 100_000];
/// Names looked up in each tree, evenly spread; each round checks them all ten times.
const SAMPLES: usize = 100;

struct Sample {
    plugins: usize,
    depth: u8,
    proofs: Vec<(Binding, Attestation)>,
}

pub fn growth(plan: &Plan) -> Result<()> {
    let key = SigningKey::generate()?;
    let samples: Result<Vec<_>> = SIZES.iter().map(|size| sample(&key, *size)).collect();
    let samples = samples?;
    let times = interleave(&samples, plan.rounds, check)?;
    println!("| Plugins | Depth | Proof, bytes | Check, µs | × 100 plugins |");
    println!("|--:|--:|--:|--:|--:|");
    for (sample, own) in samples.iter().zip(&times) {
        let sizes = sample
            .proofs
            .iter()
            .map(|(_, proof)| proof.to_bytes().len());
        println!(
            "| {} | {} | {} | {} | {} |",
            sample.plugins,
            sample.depth,
            sizes.sum::<usize>() / SAMPLES,
            Median::of(own.iter().copied()),
            Median::of_ratios(own, &times[0]),
        );
    }
    Ok(())
}

fn sample(key: &SigningKey, plugins: usize) -> Result<Sample> {
    let binding = |n: usize| {
        Ok(Binding::new(
            format!("plugin-{n:06}").parse()?,
            &n.to_be_bytes(),
        ))
    };
    let bindings = (0..plugins).map(binding).collect::<Result<Vec<_>>>()?;
    let tree = Tree::new(key.public(), bindings.clone());
    let root = key.sign(Root::new(1, SystemTime::now(), &tree));
    let prove = |binding: &Binding| {
        (
            binding.clone(),
            Attestation::new(&binding.name, &root, &tree),
        )
    };
    Ok(Sample {
        plugins,
        depth: tree.head().depth,
        proofs: bindings
            .iter()
            .step_by(plugins / SAMPLES)
            .map(prove)
            .collect(),
    })
}

/// Microseconds for one path. The root's signature costs the same in any tree, and is left out.
fn check(sample: &Sample) -> Result<f64> {
    let (start, checks) = (Instant::now(), 10 * SAMPLES);
    for (binding, proof) in sample.proofs.iter().cycle().take(checks) {
        ensure!(
            black_box(proof).check()? == Some(binding.code),
            "a proof failed"
        );
    }
    Ok(start.elapsed().as_secs_f64() * 1e6 / checks as f64)
}
