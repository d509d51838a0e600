//! How long a session waits, on a paused clock, and how far it follows.

use std::future::pending;
use std::task::{Context, Poll};

use clap::Parser;
use http::Response;
use tokio::time::Instant;

use super::*;
use crate::args::{Cli, Command};
use crate::{protocol, testing};

/// A session with the default patience, and a URL whose server never answers.
fn session() -> (Session, Url, std::net::UdpSocket) {
    let silent = std::net::UdpSocket::bind(testing::LOOPBACK).unwrap();
    let line = format!(
        "ebbtide get {}/ --insecure --transport v1",
        silent.local_addr().unwrap()
    );
    let Command::Get(mut args) = Cli::parse_from(line.split(' ')).command else {
        panic!("another command");
    };
    let session = Session::new(&args.client, &args.common).unwrap();
    (session, args.urls.remove(0), silent)
}

/// The outcome, and the whole seconds that it took.
async fn timed<T>(work: impl Future<Output = T>) -> (T, u64) {
    let start = Instant::now();
    (work.await, start.elapsed().as_secs())
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_answers_is_given_up_within_ten_seconds() {
    let (session, url, _silent) = session();
    let (listed, seconds) = timed(session.list(&url)).await;
    assert_eq!(listed.err().unwrap().kind, Kind::Connect);
    assert!((9..=10).contains(&seconds), "{seconds}");
}

#[tokio::test(start_paused = true)]
async fn a_stall_ends_a_transfer_after_ten_minutes_or_later_if_a_disk_is_at_work() {
    let (session, url, _silent) = session();
    let (stalled, seconds) =
        timed(session.persist(async || pending::<Result<(), Fault>>().await)).await;
    assert_eq!((stalled.unwrap_err().kind, seconds), (Kind::Timeout, 600));
    let (overdue, seconds) = timed(session.overdue(&url, 10 << 30)).await;
    assert_eq!(
        (overdue.into_error().kind, seconds),
        (Kind::Timeout, 600 + 1024)
    );
}

#[test]
fn pauses_double_up_to_two_seconds() {
    let pauses = [1, 2, 6, 7, u32::MAX].map(|failures| backoff(failures).as_millis());
    assert_eq!(pauses, [50, 100, 1600, 2000, 2000]);
}

#[tokio::test(start_paused = true)]
async fn only_the_start_of_a_refusals_reason_is_read_and_only_if_it_is_prompt() {
    for (body, quoted, waited) in [
        (protocol::full("~".repeat(5000)), 200, 0),
        (testing::silence(), 0, 1),
    ] {
        let response = Response::builder()
            .status(404)
            .header(header::CONTENT_TYPE, "text/plain");
        let reply = Reply::new("localhost/".parse().unwrap(), response.body(body).unwrap());
        let (refusal, seconds) = timed(reply.refusal()).await;
        assert_eq!(
            (refusal.into_error().message.matches('~').count(), seconds),
            (quoted, waited)
        );
    }
}

/// Redirects to itself, under another name.
#[derive(Clone)]
struct Redirect(u16);

impl<B> tower_service::Service<http::Request<B>> for Redirect {
    type Response = Response<String>;
    type Error = http::Error;
    type Future = std::future::Ready<http::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<http::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: http::Request<B>) -> Self::Future {
        let location = format!("https://localhost:{}/", self.0);
        let response = Response::builder()
            .status(302)
            .header(header::LOCATION, location);
        std::future::ready(response.body(String::new()))
    }
}

#[tokio::test]
async fn redirects_lead_to_only_so_many_servers() {
    let ((session, ..), (server, _)) = (session(), testing::server(testing::patient()));
    let address = server.local_addr().unwrap();
    let (host, url) = (
        ebbtide_h3::Server::default(),
        address.to_string().parse().unwrap(),
    );
    tokio::spawn(async move { host.serve(&server, Redirect(address.port())).await });
    let others = (1..256).map(|port| Origin {
        host: "localhost".into(),
        port,
    });
    (session.peers.borrow_mut()).extend(others.map(|origin| (origin, Rc::default())));
    let refusal = session.list(&url).await.err().unwrap();
    assert!(
        refusal.message.contains("after 256 other servers"),
        "{refusal}"
    );
}
