//! Races QUIC against the carriers over TCP.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use ebbtide::{Carrier, Connection};
use tokio::time::{Instant, sleep, timeout};

use super::Dialer;
use crate::args::TransportChoice;
use crate::client::Origin;
use crate::client::fault::Fault;
use crate::client::link::Link;
use crate::client::tcp;
use crate::error::{Kind, Result};
use crate::tuning;

/// What a contest of carriers ends with.
enum Winner {
    /// QUIC or TCPLS.
    Streams(Connection),
    Http(tcp::Link),
}

impl Dialer {
    /// One attempt at HTTP.
    pub(in crate::client) async fn race(
        &self,
        server: &Origin,
        addresses: &[SocketAddr],
    ) -> Result<Link, Fault> {
        Ok(match self.contest(server, addresses).await? {
            Winner::Streams(connection) => Link::http3(connection),
            Winner::Http(link) => Link::Tcp(link),
        })
    }

    /// One attempt at a protocol that needs streams.
    pub(crate) async fn connection(
        &self,
        server: &Origin,
        addresses: &[SocketAddr],
    ) -> Result<Connection, Fault> {
        match self.contest(server, addresses).await? {
            Winner::Streams(connection) => Ok(connection),
            Winner::Http(_) => unreachable!("only HTTP falls back to plain TLS"),
        }
    }

    /// Over QUIC if that works, and else over TCP.
    async fn contest(&self, server: &Origin, addresses: &[SocketAddr]) -> Result<Winner, Fault> {
        let over = async |carrier| {
            self.connect(carrier, server, addresses)
                .await
                .map(Winner::Streams)
        };
        match self.transport {
            TransportChoice::Auto => {}
            TransportChoice::Tcpls => return over(Carrier::Tcpls).await,
            _ => return over(Carrier::Quic).await,
        }
        let mut quic = pin!(over(Carrier::Quic));
        let (over_tcp, chance) = tokio::select! {
            biased;
            outcome = &mut quic => return match outcome {
                // Something else may hold the UDP port.
                Err(Fault::Final(error)) if error.kind == Kind::Connect => {
                    let over_tcp = self.over_tcp(server, addresses).await;
                    over_tcp.and_then(|(outcome, _)| outcome.ok()).ok_or(error.into())
                }
                outcome => outcome,
            },
            answer = self.await_tcp(server, addresses) => answer,
        };
        // The server is up, so QUIC is worth a fresh try: its first packet may have been lost, or
        // sent while the server was still starting.
        let winner = tokio::select! {
            Ok(winner) = quic => winner,
            Ok(winner) = over(Carrier::Quic) => winner,
            () = sleep(chance) => return over_tcp,
        };
        if let Ok(Winner::Streams(loser)) = over_tcp {
            loser.close(0u32.into(), b"");
        }
        Ok(winner)
    }

    /// Knocks until something answers over TCP.
    async fn await_tcp(
        &self,
        server: &Origin,
        addresses: &[SocketAddr],
    ) -> (Result<Winner, Fault>, Duration) {
        loop {
            sleep(tuning::QUIC_HEAD_START).await;
            if let Some(answer) = self.over_tcp(server, addresses).await {
                return answer;
            }
        }
    }

    /// Tries TCPLS and then plain TLS. If anything answers, also says how long QUIC may still take.
    async fn over_tcp(
        &self,
        server: &Origin,
        addresses: &[SocketAddr],
    ) -> Option<(Result<Winner, Fault>, Duration)> {
        let tcpls = timeout(
            tuning::TCPLS_PATIENCE,
            self.connect(Carrier::Tcpls, server, addresses),
        );
        let connector = match (tcpls.await, &self.tcp) {
            (Ok(Ok(connection)), _) => {
                return Some((
                    Ok(Winner::Streams(connection)),
                    tuning::QUIC_CHANCE_AFTER_TCPLS,
                ));
            }
            (_, Some(connector)) => connector,
            // Another program may hold the TCP port, so only QUIC's failure would be conclusive.
            (Ok(Err(Fault::Final(error))), None) => {
                self.note_clue("TCP", &error);
                return None;
            }
            (_, None) => return None,
        };
        let started = Instant::now();
        let stream = connector.open(addresses).await;
        let stream = stream
            .inspect_err(|error| self.note_clue("TCP", error))
            .ok()?;
        let link = connector.secure(server, stream, started.elapsed()).await;
        Some((
            link.map(Winner::Http),
            started.elapsed().max(tuning::QUIC_SECOND_CHANCE),
        ))
    }
}
