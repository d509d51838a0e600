//! Options, echoes and the detection of middleboxes.

use aws_lc_rs::digest::{SHA256, digest};
use ebbtide_proto::internal::tcpls::Action;
use ebbtide_proto::tcpls::{Middlebox, Notice, OptionError, TcpOption};
use ebbtide_proto::{PathId, Side};

use crate::net::{Fault, Net, Setup, ms};
use crate::traffic::noise;

/// Has the server send an option, and the client's kernel give `outcome` if it is asked.
pub(crate) fn send(
    net: &mut Net,
    option: &TcpOption,
    outcome: Result<(), &str>,
) -> Result<(), OptionError> {
    let (now, mut answer) = (net.now, None);
    let id = net.server().send_option(now, option)?;
    net.until("the answer", |net| {
        if let Some(Action::UseCongestion(_, Some(id)) | Action::UseProgram(_, id)) =
            net.requests[0].last().cloned()
        {
            net.client()
                .answer_option(id, outcome.map_err(str::to_owned));
        }
        answer = net.server().take_answer(id);
        answer.is_some()
    });
    answer.unwrap()
}

#[test]
fn a_user_timeout_from_the_peer_applies() {
    let mut net = Setup::new().connect(1);
    let option = TcpOption::UserTimeout(ms(250));
    assert_eq!(send(&mut net, &option, Ok(())), Ok(()));
    assert_eq!(net.notices[0], [Notice::OptionReceived(option, Ok(()))]);
    net.wires[0].fault = Some((Side::Client, 0, Fault::Silence));
    assert!(net.until("a new connection", |net| net.wires.len() == 2) < ms(260));
}

#[test]
fn each_end_asks_its_kernel_for_its_own_controller() {
    let net = Setup::new()
        .tcpls(|config| config.congestion(Some("reno")))
        .connect(2);
    for requests in &net.requests {
        assert_eq!(requests[..], [Action::UseCongestion("reno".into(), None)]);
    }
}

#[test]
fn only_accepted_controllers_reach_the_kernel() {
    let mut net = Setup::new().connect(2);
    let refused = send(&mut net, &TcpOption::Congestion("vegas".into()), Ok(()));
    assert!(matches!(refused, Err(OptionError::Declined(_))) && net.requests[0].is_empty());
    let bbr = TcpOption::Congestion("bbr".into());
    assert_eq!(send(&mut net, &bbr, Ok(())), Ok(()));
    assert_eq!(
        send(&mut net, &bbr, Err("no such module")),
        Err(OptionError::Declined("no such module".into()))
    );
}

#[test]
fn only_a_trusted_program_reaches_the_kernel_even_across_a_cut() {
    let code = noise(100_000);
    let hash = digest(&SHA256, &code).as_ref().try_into().unwrap();
    let mut net = Setup::new()
        .tcpls(|config| config.trust_program(hash))
        .connect(3);
    let refused = send(&mut net, &TcpOption::Program(code.slice(1..)), Ok(())).unwrap_err();
    assert!(refused.to_string().contains("is not trusted") && net.requests[0].is_empty());

    net.wires[0].fault = Some((Side::Client, 50_000, Fault::Reset));
    assert_eq!(
        send(&mut net, &TcpOption::Program(code.clone()), Ok(())),
        Ok(())
    );
    assert!(matches!(&net.requests[0][..], [Action::UseProgram(loaded, _)] if *loaded == code));
    assert_eq!(
        send(&mut net, &TcpOption::Program(noise(1 << 20)), Ok(())),
        Err(OptionError::TooLarge)
    );
}

#[test]
fn an_echo_brings_the_peers_view() {
    let mut net = Setup::new().connect(4);
    net.tcp[1].congestion_window = 123_456;
    net.client().echo(PathId::INITIAL).unwrap();
    let took = net.until("the echo", |net| {
        net.client().path_details(PathId::INITIAL).unwrap().echoes == 1
    });
    let details = net.client().path_details(PathId::INITIAL).unwrap();
    assert_eq!(
        (details.peer_tcp, details.middlebox),
        (Some(net.tcp[1]), None)
    );
    assert!(
        details
            .echo_time
            .is_some_and(|time| time > ms(0) && time <= took)
    );
}

#[test]
fn ends_that_saw_different_syns_report_a_proxy() {
    for (clocks, scale, proxied) in [
        ([5, u32::MAX - 90], 7, false),
        ([5, 1 << 20], 7, true),
        ([5, 5], 9, true),
    ] {
        let mut net = Setup::new().start(5);
        for (tcp, (clock, scale)) in net.tcp.iter_mut().zip(clocks.into_iter().zip([7, scale])) {
            (tcp.client_clock, tcp.window_scales) = (Some(clock), Some([scale, 10]));
        }
        net.wait(ms(100));
        let expected =
            Vec::from_iter(proxied.then_some(Notice::Middlebox(PathId::INITIAL, Middlebox::Proxy)));
        assert_eq!(net.notices, [expected.clone(), expected]);
    }
}

#[test]
fn a_refusal_is_shown_with_its_control_characters_escaped_but_not_its_quotes() {
    let refusal = OptionError::Declined("it's \x1b[2J".into());
    assert_eq!(
        refusal.to_string(),
        r"the option was declined: it's \u{1b}[2J"
    );
}
