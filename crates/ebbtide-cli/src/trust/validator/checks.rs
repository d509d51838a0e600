//! What a plugin must pass to enter a validator's tree. None of it runs the plugin.

use std::fmt::Display;

use ebbtide_plugin::internal::{Outcome, examine};
use ebbtide_plugin::trust::Digest;

use super::rebuild::Builder;
use crate::error::Result;
use crate::trust::limits;
use crate::trust::source::Source;

/// An error is the validator's own failure, and says nothing of the plugin.
pub(super) fn run(code: &[u8], rebuild: Option<(&Builder, &[u8])>) -> Result<Outcome> {
    let mut outcome = examine(code);
    match (&mut outcome, rebuild) {
        (Outcome::Failed(reason), _) => return Ok(failed(reason)),
        (Outcome::Passed { rebuilt, .. }, Some((builder, source))) => {
            let built = match Source::read(source) {
                Ok(source) => builder.build(&source)?,
                Err(reason) => Err(reason),
            };
            match built.map(|built| Digest::of(&built)) {
                Ok(built) if built == Digest::of(code) => *rebuilt = true,
                Ok(other) => {
                    return Ok(failed(format!("its source builds other code, {other:.16}")));
                }
                Err(reason) => return Ok(failed(format!("its source does not build: {reason}"))),
            }
        }
        _ => {}
    }
    Ok(outcome)
}

pub(super) fn failed(reason: impl Display) -> Outcome {
    Outcome::Failed(
        reason
            .to_string()
            .chars()
            .take(limits::REASON_CHARS)
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_reason_is_cut_between_characters() {
        assert_eq!(failed("€".repeat(5000)), Outcome::Failed("€".repeat(1000)));
    }
}
