//! Adds a TCP connection to a session. Each end proves, under a secret of the first connection,
//! that it is also an end of the new one.

use std::time::Instant;

use super::opening::Hello;
use super::{Role, Session};
use crate::crypto::channel::failure;
use crate::crypto::constant_time_eq;
use crate::limits::JOIN_TOKENS;
use crate::tcpls::attempt::First;
use crate::tcpls::config::application_protocol;
use crate::tcpls::frame::{Frame, Join};
use crate::tcpls::message::Message;
use crate::tcpls::pipe::{Link, Path, Pipe, Stage};
use crate::tcpls::token::Token;
use crate::tcpls::{Action, Attempt, Notice, PathDetails, SocketId, trace};
use crate::{Addresses, Event, PathClosure, PathStatus, Side};

impl Session {
    pub(super) fn dial(&mut self, now: Instant, at: usize) {
        let socket = self.new_socket();
        let path = &mut self.paths[at];
        path.link = Link::Dialing(socket, now);
        self.actions.push_back(Action::Connect {
            socket,
            path: path.id,
            addresses: path.route,
            fast_open: self.config.tcpls.fast_open,
        });
    }

    /// Reports that a socket has connected. The first may have done so to another of the server's
    /// addresses than was asked.
    pub fn on_connected(&mut self, now: Instant, socket: SocketId, addresses: Addresses) {
        let (Some(at), Role::Client(client)) = (self.find(socket), &self.role) else {
            return;
        };
        let path = &mut self.paths[at];
        (path.addresses, path.route.remote) = (addresses, addresses.remote);
        if let Some(first) = path.pipe_mut() {
            first.blocked = false;
            return;
        }
        let application: Vec<_> = self
            .info
            .iter()
            .filter_map(|info| info.alpn.clone())
            .collect();
        let protocols = self.config.tcpls.protocols(&application, false);
        match client.start_tls(Hello {
            protocols,
            early_data: false,
        }) {
            Ok((tls, _)) => {
                let pipe = Pipe::new(
                    now,
                    socket,
                    tls,
                    Stage::Joining(None),
                    self.config.initial_rtt,
                );
                path.link = Link::Up(pipe);
            }
            Err(error) => self.lose(now, at, failure(error)),
        }
    }

    pub(super) fn issue_tokens(&mut self, now: Instant) {
        if let (Role::Server(_, issuer), None) = (&mut self.role, &self.plain) {
            while let Some((number, token)) = issuer.issue(now) {
                self.mailbox.post(&Message::Token(number, token));
            }
        }
    }

    pub(super) fn on_token(&mut self, now: Instant, number: u64, token: Token) {
        if let Some(client) = self.client_mut() {
            if client.tokens.len() == JOIN_TOKENS {
                client.tokens.pop_front();
            }
            client.tokens.push_back((number, token));
        }
        let waits = |path: &Path| {
            path.pipe()
                .is_some_and(|pipe| pipe.stage == Stage::Joining(None) && pipe.tls.is_established())
        };
        if let Some(at) = self.paths.iter().position(waits) {
            self.send_join(now, at);
        }
    }

    /// A token is taken only now, so that a connection which gets nowhere costs none.
    pub(super) fn send_join(&mut self, now: Instant, at: usize) {
        if !self.paths[at]
            .pipe()
            .is_some_and(|pipe| self.has_same_protocol(pipe))
        {
            return self.refuse_join(
                now,
                at,
                "the server on the new path does not speak this protocol over TCPLS",
            );
        }
        let Some((number, token)) = self
            .client_mut()
            .and_then(|client| client.tokens.pop_back())
        else {
            return;
        };
        let path = &self.paths[at];
        let mut join = Join {
            token,
            path: path.id,
            status: path.status,
            proof: [0; 32],
        };
        let proof = path
            .pipe()
            .and_then(|pipe| self.proof(pipe, &join, Side::Client));
        if let (Some(pipe), Some(proof)) = (self.paths[at].pipe_mut(), proof) {
            join.proof = proof;
            pipe.say(&Frame::Join(join));
            (pipe.number, pipe.stage) = (Some(number), Stage::Joining(Some(join)));
        }
    }

    pub(super) fn on_joined(&mut self, now: Instant, at: usize, claim: &Join, proof: &[u8; 32]) {
        let expected = self.paths[at]
            .pipe()
            .and_then(|pipe| self.proof(pipe, claim, Side::Server));
        match expected.is_some_and(|expected| constant_time_eq(&expected, proof)) {
            true => self.on_path_up(now, at),
            false => self.refuse_join(now, at, "the server on the new path is not the session's"),
        }
    }

    fn refuse_join(&mut self, now: Instant, at: usize, reason: &'static str) {
        if let Some(pipe) = self.paths[at].pipe_mut() {
            let error = pipe
                .tls
                .fail(rustls::AlertDescription::AccessDenied, reason);
            self.lose(now, at, error);
        }
    }

    /// Takes on a connection whose [`Purpose`](crate::tcpls::attempt::Purpose) is to join this session, and
    /// names its socket. A refusal changes nothing, and holds what to write before closing it.
    pub fn join(&mut self, now: Instant, attempt: Attempt) -> Result<SocketId, Vec<u8>> {
        let Some((join, number, proof)) = self.admit(now, &attempt) else {
            return Err(attempt.refuse());
        };
        if let Some(at) = self.find_path(join.path) {
            self.lose(now, at, super::failover::abandoned());
        }
        if self.close_reason.is_some() || !self.make_room_for(now, join.path) {
            return Err(attempt.refuse());
        }
        let Attempt {
            addresses,
            mut pipe,
            ..
        } = attempt;
        let socket = self.new_socket();
        (pipe.socket, pipe.number, pipe.received.records) = (socket, Some(number), 1);
        pipe.tls.certificates = None;
        pipe.say(&Frame::Joined(proof));
        let at = self.find_path(join.path).unwrap_or_else(|| {
            let at = self.paths.partition_point(|path| path.id < join.path);
            self.paths
                .insert(at, Path::new(join.path, addresses, Link::Down(None)));
            at
        });
        let path = &mut self.paths[at];
        (path.link, path.addresses, path.peer_status) = (Link::Up(pipe), addresses, join.status);
        self.spend_token(now, number);
        self.on_path_up(now, at);
        Ok(socket)
    }

    /// The claim, the connection's number and our own proof, if everything is in order.
    fn admit(&self, now: Instant, attempt: &Attempt) -> Option<(Join, u64, [u8; 32])> {
        let (Some(First::Join(join)), Role::Server(_, issuer)) = (&attempt.first, &self.role)
        else {
            return None;
        };
        let (pipe, number) = (&attempt.pipe, issuer.find(now, &join.token)?);
        let in_order = constant_time_eq(&self.proof(pipe, join, Side::Client)?, &join.proof)
            && self.has_same_protocol(pipe)
            && pipe.tls.certificates == self.certificates
            && !self.is_backlogged();
        in_order.then_some((*join, number, self.proof(pipe, join, Side::Server)?))
    }

    /// A path that has no connection gives way to a new one.
    fn make_room_for(&mut self, now: Instant, id: crate::PathId) -> bool {
        let open = self
            .paths
            .iter()
            .filter(|path| path.closure.is_none())
            .count();
        let limit = self.config.max_paths as usize;
        if self.find_path(id).is_some() || (open < limit && self.paths.len() < 2 * limit) {
            return true;
        }
        let unserved = self.paths.iter().position(|path| path.pipe().is_none());
        let unserved = unserved.filter(|_| self.paths.len() > 1);
        unserved
            .inspect(|at| self.remove_path(now, *at, PathClosure::Unreachable))
            .is_some()
    }

    pub(super) fn spend_token(&mut self, now: Instant, number: u64) {
        if let Role::Server(_, issuer) = &mut self.role {
            issuer.spend(number);
            self.issue_tokens(now);
        }
    }

    fn proof(&self, pipe: &Pipe, join: &Join, prover: Side) -> Option<[u8; 32]> {
        let claim = [&join.token.0[..], &u32::from(join.path).to_be_bytes()].concat();
        let (first, joining) = (self.exporter.as_ref()?, pipe.tls.exporter.as_ref()?);
        Some(first.join_proof(joining, prover, &claim))
    }

    fn has_same_protocol(&self, pipe: &Pipe) -> bool {
        let [ours, theirs] =
            [&self.info, &pipe.tls.info].map(|info| info.as_ref()?.alpn.as_deref());
        theirs.and_then(application_protocol) == Some(ours.unwrap_or_default())
    }

    fn on_path_up(&mut self, now: Instant, at: usize) {
        let is_client = self.client().is_some();
        let path = &mut self.paths[at];
        let (id, status) = (path.id, path.status);
        let is_new = !std::mem::replace(&mut path.validated, true);
        (path.failures, path.refusals) = (0, 0);
        path.details = PathDetails {
            echoes: path.details.echoes,
            ..PathDetails::default()
        };
        if let Some(pipe) = path.pipe_mut() {
            (pipe.stage, pipe.heard) = (Stage::Open, now);
            if let Some(qlog) = &mut self.qlog {
                trace::connection(qlog, now, "connection_joined", id, pipe.number.unwrap_or(0));
            }
        }
        // A change made while the join was under way may have found the peer without this path.
        if is_client || status == PathStatus::Backup {
            self.mailbox.post(&Message::Status(id, status));
        }
        if is_new {
            self.streams.expect_several_paths();
            self.restart_silence(now);
        }
        self.clock.orphaned = None;
        self.queue_report(now, at, false);
        self.on_paths_changed();
        self.notify(if is_new {
            Event::PathOpened(id)
        } else {
            Event::PathChanged(id)
        });
        self.post_notice(Notice::Joined(id));
        self.on_handover_target_up(now, id);
    }
}
