//! The termination prover, and a validator's other checks.

use ebbtide_plugin::internal::{Outcome, Termination, examine, prove_termination};
use ebbtide_plugin::shipped;
use proptest::prelude::*;

use crate::support::*;

/// Of a function with the parameters `$n` and `$p`, and the locals `$i` and `$j`.
fn verdict(body: &str) -> Termination {
    let text = format!(
        r#"(module (import "h" "f" (func $host (result i32))) (memory 1) (table 1 funcref)
             (func $spin (loop br 0)) (func $ping call $pong) (func $pong call $ping) (func $leaf)
             (func (export "f") (param $n i32) (param $p i32) (local $i i32) (local $j i32) {body}))"#
    );
    prove_termination(&wat::parse_str(text).unwrap()).unwrap()["f"]
}

fn add(local: &str, step: i32) -> String {
    format!("(local.tee {local} (i32.add (local.get {local}) (i32.const {step})))")
}

#[test]
fn bounded_loops_are_proved() {
    let (up, stride, down) = (add("$i", 1), add("$p", 24), add("$n", -32));
    let slice_end =
        "(local.set $j (i32.add (local.get $p) (i32.mul (local.get $n) (i32.const 24))))";
    let inner = format!(
        "(loop (br_if 0 (i32.lt_s {} (local.get $i))))",
        add("$j", 1)
    );
    for body in [
        "call $leaf call $host drop".into(),
        "(loop nop)".into(),
        format!("(loop (br_if 0 (i32.lt_u {up} (local.get $n))))"),
        format!("(block (loop (br_if 1 (i32.ge_s {up} (local.get $n))) call $leaf br 0))"),
        format!("(loop (if (i32.ne {up} (i32.const 32)) (then br 1)))"),
        format!("(loop (br_if 0 {}))", add("$n", -1)),
        format!("{slice_end} (loop (br_if 0 (i32.ne {stride} (local.get $j))))"),
        format!("(loop (br_if 0 (i32.gt_u {down} (i32.const 31))))"),
        format!("(local.set $n (i32.and (local.get $n) (i32.const -32))) (loop (br_if 0 {down}))"),
        format!("(loop (br_if 0 (i32.and (call $host) (i32.lt_u {up} (i32.const 9)))))"),
        format!("(loop {inner} (br_if 0 (i32.ne {up} (local.get $n))))"),
        "(loop (br_if 0 (local.tee $n (i32.shr_u (local.get $n) (i32.const 7)))))".into(),
    ] {
        assert_eq!(verdict(&body), Termination::Proved, "{body}");
    }
}

#[test]
fn loops_that_some_input_keeps_going_stay_unproved() {
    let (up, two) = (add("$i", 1), add("$i", 2));
    let test = format!("(br_if 0 (i32.lt_u {up} (i32.const 9)))");
    for body in [
        "(loop br 0)".into(),
        "call $spin".into(),
        "(loop (br_if 0 (call $host)))".into(),
        "(loop (br_if 0 (local.get $n)))".into(),
        "(loop (br_if 0 (local.tee $p (i32.load (local.get $p)))))".into(),
        "(loop (br_table 0 1 (local.get $n)))".into(),
        // The counter can step over the bound, or wrap around below it.
        format!("(loop (br_if 0 (i32.ne {two} (local.get $n))))"),
        format!("(loop (br_if 0 (i32.lt_u {two} (local.get $n))))"),
        format!("(loop (br_if 0 (i32.le_u {up} (local.get $n))))"),
        format!(
            "(loop (br_if 0 (i32.gt_u {} (i32.const 30))))",
            add("$n", -32)
        ),
        // The bound moves too.
        format!("(loop (br_if 0 (i32.ne {up} {})))", add("$n", 1)),
        format!("(loop (br_if 0 (i32.ne {up} (i32.load (local.get $p)))))"),
        // One path avoids the test or the step, or undoes the step.
        format!("(loop {test} (br_if 0 (local.get $n)))"),
        format!("(loop (br_if 0 (local.get $n)) {test})"),
        format!("(loop (if (local.get $n) (then (local.set $i (i32.const 0)))) {test})"),
        format!(
            "(loop (if (local.get $n) (then) (else {} drop)) {test})",
            add("$i", -1)
        ),
        format!("(loop (loop (local.set $i (i32.const 0))) {test})"),
        format!("(loop (br_if 0 (i32.or (local.get $n) (i32.lt_u {up} (i32.const 9)))))"),
        format!("(loop (loop (br_if 1 (local.get $n))) {test})"),
        // Zero goes round as well, or the shift is none.
        "(loop (br_if 0 (i32.eqz (local.tee $n (i32.shr_u (local.get $n) (i32.const 1))))))".into(),
        "(loop (br_if 0 (local.tee $n (i32.shr_u (local.get $n) (i32.const 32)))))".into(),
        "(loop (br_if 0 (local.tee $n (i32.shr_s (local.get $n) (i32.const 1)))))".into(),
        "(local.get $n) (loop (param i32) (local.tee $i) (br_if 0 (local.get $i)) drop)".into(),
    ] {
        assert!(matches!(verdict(&body), Termination::Loop(_)), "{body}");
    }
    assert_eq!(verdict("call $ping"), Termination::Recursion);
    assert_eq!(
        verdict("(call_indirect (local.get $n))"),
        Termination::IndirectCall
    );
}

#[test]
fn a_module_made_to_be_slow_is_given_up_on() {
    let body = format!(
        "(local {}) (block {})",
        "i32 ".repeat(5000),
        "(br_if 0 (local.get $n))".repeat(1000)
    );
    assert_eq!(verdict(&body), Termination::TooComplex);
}

type Test = (&'static str, fn(i32, i32) -> bool);

const TESTS: [Test; 10] = [
    ("eq", |a, b| a == b),
    ("ne", |a, b| a != b),
    ("lt_s", |a, b| a < b),
    ("le_s", |a, b| a <= b),
    ("gt_s", |a, b| a > b),
    ("ge_s", |a, b| a >= b),
    ("lt_u", |a, b| (a as u32) < b as u32),
    ("le_u", |a, b| a as u32 <= b as u32),
    ("gt_u", |a, b| a as u32 > b as u32),
    ("ge_u", |a, b| a as u32 >= b as u32),
];

/// Near the multiples of 2^28, where a counter with such steps can just miss its bound.
fn edges() -> impl Strategy<Value = i32> {
    (-8..8, -1..=1).prop_map(|(high, low): (i32, i32)| (high << 28).wrapping_add(low))
}

proptest! {
    #![proptest_config(seeded(2000))]

    /// Such steps come full circle in 16 rounds, so running the loop settles whether it ends.
    #[test]
    fn a_proved_loop_ends_when_it_is_run(
        start in edges(), bound in edges(), steps in (-8..8i32, -1..=1i32), test in 0..10usize,
        negated: bool, hidden: bool,
    ) {
        let ((operator, holds), step, drift) = (TESTS[test], steps.0 << 28, steps.1 << 28);
        let known = if hidden { String::new() } else { format!("(local.set $p (i32.const {start}))") };
        let condition = format!("(i32.{operator} {} {})", add("$p", step), add("$n", drift));
        let negation = if negated { "i32.eqz" } else { "" };
        let body = format!("{known} (local.set $n (i32.const {bound})) (loop {condition} {negation} br_if 0)");
        let at = |from: i32, step: i32, round| from.wrapping_add(step.wrapping_mul(round));
        let ends = (1..=16).any(|n| holds(at(start, step, n), at(bound, drift, n)) == negated);
        prop_assert!(ends || verdict(&body) != Termination::Proved, "{}", body);
    }
}

fn entry_points(plugin: &[u8]) -> Vec<Termination> {
    match examine(plugin) {
        Outcome::Passed { entry_points, .. } => entry_points.into_values().collect(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn every_shipped_plugin_passes_with_the_proofs_that_the_manual_lists() {
    let proofs = shipped::ALL.iter().map(|(name, plugin)| {
        let all = entry_points(plugin);
        let proved = all.iter().filter(|one| **one == Termination::Proved);
        (*name, proved.count(), all.len())
    });
    let listed = [
        ("monitor", 7, 7),
        ("datagram", 4, 4),
        ("scheduler", 2, 2),
        ("congestion", 1, 1),
        ("fec", 5, 12),
    ];
    assert_eq!(Vec::from_iter(proofs), listed);
}

#[test]
fn an_endless_plugin_passes_with_its_fuel_as_the_only_bound() {
    let endless = plugin(
        "fuel = 777",
        r#"(func (export "run") (result i64) (loop br 0) i64.const 0)"#,
    );
    assert!(matches!(entry_points(&endless)[..], [Termination::Loop(_)]));
    assert!(matches!(
        examine(&endless),
        Outcome::Passed { fuel: 777, .. }
    ));
}

#[test]
fn undeclared_fields_and_imports_fail() {
    let reader = r#"(import "ebbtide_1" "get" (func $get (param i32 i64) (result i64)))
        (func (export "run") (result i64) (loop (br_if 0 (i32.load (i32.const 0))))
          (call $get (i32.const 1) (i64.const 0)))"#;
    assert_eq!(entry_points(&plugin("reads = ['side']", reader)).len(), 1);
    for (plugin, expected) in [
        (
            plugin("reads = ['now']", reader),
            "reads side, which its manifest does not declare",
        ),
        (
            plugin("", &reader.replace("\"get\"", "\"open\"")),
            "no such import",
        ),
        (b"text".to_vec(), "not WebAssembly"),
    ] {
        assert_has(format!("{:?}", examine(&plugin)), expected);
    }
}

#[test]
fn a_comparison_is_forgotten_after_many_others() {
    let is_proved = |others| {
        let test = format!("(br_if 1 (i32.ge_u {} (local.get $n)))", add("$i", 1));
        let others = "(br_if 1 (i32.lt_u (call $host) (i32.const 9)))".repeat(others);
        verdict(&format!("(block (loop {test} {others} br 0))")) == Termination::Proved
    };
    assert!(is_proved(10) && !is_proved(24));
}
