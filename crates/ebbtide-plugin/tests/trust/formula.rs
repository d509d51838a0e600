//! The formula, and the policy file around it.

use ebbtide_plugin::trust::{Formula, TrustPolicy};
use proptest::prelude::*;

use crate::support::*;

const NAMES: [&str; 4] = ["a", "b2", "c.org", "d-e"];

/// Text, and its value for each of the 16 sets of validators, one to a bit.
fn formulas() -> impl Strategy<Value = (String, u16)> {
    let name = (0..4usize).prop_map(|n| {
        let sets = (0..16).filter(|set| (set >> n) & 1 == 1);
        (
            NAMES[n].to_owned(),
            sets.map(|set| 1u16 << set).sum::<u16>(),
        )
    });
    name.prop_recursive(5, 24, 2, |part| {
        (part.clone(), any::<bool>(), part, "[ \t\n]{0,2}").prop_map(|(a, and, b, gap)| match and {
            true => (format!("{}{gap}&{}", a.0, b.0), a.1 & b.1),
            false => (format!("({gap}{}|{gap}{})", a.0, b.0), a.1 | b.1),
        })
    })
}

fn truth_table(formula: &Formula) -> u16 {
    let holds = |set: &usize| {
        formula.is_met(|name| {
            (set >> NAMES.iter().position(|n| *n == name.as_str()).unwrap()) & 1 == 1
        })
    };
    (0..16).filter(holds).map(|set| 1u16 << set).sum()
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn a_formula_means_what_it_says_and_survives_printing((text, table) in formulas()) {
        let formula: Formula = text.parse().unwrap();
        prop_assert_eq!(truth_table(&formula), table);
        prop_assert_eq!(formula.to_string().parse(), Ok(formula));
    }

    #[test]
    fn no_text_panics_or_is_met_without_a_proof(text in "[ab()&| é!]{0,10}") {
        if let Ok(formula) = text.parse::<Formula>() {
            prop_assert!(!formula.is_met(|_| false) && formula.is_met(|_| true));
            prop_assert_eq!(text.matches('(').count(), text.matches(')').count());
        }
    }
}

#[test]
fn mistakes_are_located() {
    let deep = format!("{}a{}", "(".repeat(17), ")".repeat(17));
    for (text, expected) in [
        ("", "a validator's name in lower case, or ( at character 1"),
        ("a && b", "at character 4"),
        ("a b", "& or | at character 3"),
        ("a & (b | c", "&, | or ) at character 11"),
        ("!a", "at character 1"),
        (&deep, "fewer parentheses"),
        (&["a"; 600].join("|"), "a shorter formula"),
    ] {
        assert_has(text.parse::<Formula>().unwrap_err(), expected);
    }
    assert!(deep[1..deep.len() - 1].parse::<Formula>().is_ok());
}

#[test]
fn a_policy_that_could_mislead_is_refused() {
    let a = format!("validators.a.key = '{}'", key().public());
    let many: String = (0..17)
        .map(|n| format!("validators.v{n}.key = '{}'\n", key().public()))
        .collect();
    for (text, expected) in [
        (format!("require = 'a & b'\n{a}"), "no [validators.b]"),
        (
            format!("{a}\n{}", a.replace(".a.", ".b.")),
            "a and b have the same key",
        ),
        (
            format!("{a}\nrequires = 'a'"),
            "line 2: unknown field `requires`",
        ),
        (
            format!("{a}\n\nrequire = 'a &'"),
            "line 3: expected a validator's name",
        ),
        ("validators.a.key = '12'".into(), "64 hex digits"),
        ("version = 2\nnovelty = 1".into(), "version 2"),
        ("epoch_seconds = 0".into(), "epoch_seconds must be"),
        ("max_root_age_seconds = 60".into(), "must be from 3600"),
        (
            "max_plugin_bytes = 2000000".into(),
            "max_plugin_bytes must be",
        ),
        (many, "number of validators"),
    ] {
        assert_has(text.parse::<TrustPolicy>().unwrap_err(), expected);
    }
    assert!(!a.parse::<TrustPolicy>().unwrap().accepts(&name("p")));
}
