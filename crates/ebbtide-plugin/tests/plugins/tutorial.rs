//! The two plugins that the tutorial builds.

use std::time::Duration;

use ebbtide_proto::Side::Server;
use ebbtide_proto::Version;
use ebbtide_sim::Transfer;

use crate::support::*;

#[test]
fn an_echo_returns_even_if_its_frame_is_lost() {
    let echo = try_load(include_bytes!("modules/echo.wasm")).unwrap();
    for version in VERSIONS {
        let (mut sim, pair) = connect(1, version, &[&echo]);
        let mut ask = |mut lose: bool| {
            sim.down.tap(move |_| !std::mem::take(&mut lose));
            call(&mut sim, (pair, Server), "echo.ask", &[]);
            sim.run_for(Duration::from_secs(1));
            let answers = messages(&mut sim, (pair, Server), "echo");
            u64::from_le_bytes(answers[0][..].try_into().unwrap())
        };
        assert_eq!(ask(false), 20_000);
        assert!(ask(true) > 40_000);
    }
}

#[test]
fn a_tail_probe_repairs_a_lost_tail_before_the_probe_timeout() {
    let probe = try_load(include_bytes!("modules/tail_probe.wasm")).unwrap();
    let time = |plugins: &[_]| {
        let (mut sim, pair) = connect(1, Version::Reverso, plugins);
        drop_large(&mut sim, &[0]);
        let (start, timeouts) = (sim.now, sim.end(pair, Server).stats().probe_timeouts);
        Transfer::new(pair, Server, &[1000]).run(&mut sim);
        (
            sim.now - start,
            sim.end(pair, Server).stats().probe_timeouts - timeouts,
        )
    };
    let (plain, probed) = (time(&[]), time(&[&probe]));
    assert_eq!((plain.1, probed.1), (1, 0));
    assert!(
        probed.0 + Duration::from_millis(15) < plain.0,
        "{probed:?} {plain:?}"
    );
}
