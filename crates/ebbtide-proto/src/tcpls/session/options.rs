//! TCP options in encrypted records, echoes, and what the two ends' kernels say of a connection.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Session;
use crate::crypto::channel::sha256;
use crate::error::{Code, TransportError};
use crate::limits::{
    CLOSE_REASON_BYTES, CONTROLLER_NAME_BYTES, MESSAGE_BACKLOG, MESSAGE_BYTES, PROGRAM_BYTES,
    QUEUED_NOTICES,
};
use crate::tcpls::config::bounded_user_timeout;
use crate::tcpls::frame::Report;
use crate::tcpls::message::Message;
use crate::tcpls::pipe::{Echo, Link, Path};
use crate::tcpls::{
    Action, Middlebox, Notice, OptionError, OptionId, PathDetails, SocketId, TcpInfo, TcpOption,
};
use crate::tuning::CLOCK_TOLERANCE;
use crate::{Addresses, Event, PathError, PathId};

#[derive(Debug, Default)]
pub(super) struct Options {
    last_id: u64,
    /// The peer's answers to ours, newest last.
    answers: VecDeque<(OptionId, Result<(), OptionError>)>,
    /// The peer's option that the owner of the sockets is applying.
    applying: Option<(OptionId, TcpOption)>,
    /// The part of a program that has arrived, if any can be trusted, and its length.
    code: Vec<u8>,
    code_len: usize,
}

impl Session {
    /// Sends an option. [`Event::Tcpls`] follows when [`take_answer`](Self::take_answer) has the result.
    pub fn send_option(
        &mut self,
        now: Instant,
        option: &TcpOption,
    ) -> Result<OptionId, OptionError> {
        if self.is_handshaking() || self.plain.is_some() || self.close_reason.is_some() {
            return Err(OptionError::Unavailable);
        } else if self.mailbox.backlog() > MESSAGE_BACKLOG / 4 {
            return Err(OptionError::Busy);
        }
        self.options.last_id += 1;
        let id = OptionId(self.options.last_id);
        match option {
            TcpOption::UserTimeout(timeout) => {
                let timeout = self.set_user_timeout(now, *timeout);
                self.mailbox.post(&Message::UserTimeout(id, timeout));
            }
            TcpOption::Congestion(name) if name.len() <= CONTROLLER_NAME_BYTES => {
                self.mailbox.post(&Message::Congestion(id, name));
            }
            TcpOption::Program(code) if code.len() <= PROGRAM_BYTES => {
                for part in code.chunks(MESSAGE_BYTES - 1) {
                    self.mailbox.post(&Message::Code(part));
                }
                self.mailbox.post(&Message::Program(id));
            }
            _ => return Err(OptionError::TooLarge),
        }
        Ok(id)
    }

    /// What the peer made of an option, once. The newest 64 answers are kept.
    pub fn take_answer(&mut self, id: OptionId) -> Option<Result<(), OptionError>> {
        let answers = &mut self.options.answers;
        let at = answers.iter().position(|(answered, _)| *answered == id)?;
        answers.remove(at).map(|(_, answer)| answer)
    }

    /// Reports whether an option that an [`Action`] named was applied, and if not, why.
    pub fn answer_option(&mut self, id: OptionId, outcome: Result<(), String>) {
        if let Some((id, option)) = self
            .options
            .applying
            .take_if(|(applying, _)| *applying == id)
        {
            self.answer(id, option, outcome);
        }
    }

    /// Has the peer answer on a path, with its kernel's view. [`Event::Tcpls`] follows when
    /// [`path_details`](Self::path_details) has the result.
    pub fn echo(&mut self, id: PathId) -> Result<(), PathError> {
        let at = self.known_path(id)?;
        if self.plain.is_some() {
            return Err(PathError::NotNegotiated);
        }
        let path = &mut self.paths[at];
        let is_usable = path.is_usable();
        let pipe = path
            .pipe_mut()
            .filter(|_| is_usable)
            .ok_or(PathError::NotReady)?;
        if pipe.echo == Echo::Idle {
            pipe.echo = Echo::Due;
            self.actions.push_back(Action::Measure(pipe.socket));
        }
        Ok(())
    }

    /// Whether an echo is under way on a path. It is not once its connection is lost.
    pub fn awaits_echo(&self, id: PathId) -> bool {
        let pipe = self.find_path(id).and_then(|at| self.paths[at].pipe());
        pipe.is_some_and(|pipe| pipe.echo != Echo::Idle)
    }

    /// What is known of a path's TCP connection, while it has one.
    pub fn path_details(&self, id: PathId) -> Option<PathDetails> {
        let path = &self.paths[self.find_path(id)?];
        path.open_pipe().map(|_| path.details)
    }

    /// Answers [`Action::Measure`].
    pub fn on_tcp_info(&mut self, socket: SocketId, info: TcpInfo) {
        let Some(at) = self.find(socket) else {
            return;
        };
        self.paths[at].details.tcp = info;
        let windows = self.paths.iter().filter(|path| path.is_usable());
        self.streams
            .set_congestion_window(windows.map(|path| path.details.tcp.congestion_window).sum());
        if let Some(pipe) = self.paths[at].pipe_mut() {
            pipe.has_own_view = true;
        }
        self.inspect(at);
    }

    /// Whether the peer has left so many messages unacknowledged that it may cause no more.
    pub(super) fn is_backlogged(&self) -> bool {
        self.mailbox.backlog() >= MESSAGE_BACKLOG
    }

    /// Each end tells the other how it sees a connection: at its start, and for each echo.
    pub(super) fn queue_report(&mut self, now: Instant, at: usize, answers_echo: bool) {
        if let Some(pipe) = self.paths[at].pipe_mut()
            && pipe.report_due.replace(answers_echo).is_none()
        {
            pipe.measured = Some(now);
            self.actions.push_back(Action::Measure(pipe.socket));
        }
    }

    pub(super) fn on_report(&mut self, now: Instant, at: usize, report: &Report) {
        let Path {
            link: Link::Up(pipe),
            details,
            ..
        } = &mut self.paths[at]
        else {
            return;
        };
        (details.peer_tcp, details.peer_addresses) = (Some(report.tcp), Some(report.addresses));
        if let (true, Echo::Sent(sent)) = (report.answers_echo, pipe.echo) {
            pipe.echo = Echo::Idle;
            details.echo_time = Some(now.saturating_duration_since(sent));
            details.echoes += 1;
            self.notify(Event::Tcpls);
        }
        self.inspect(at);
    }

    /// Compares the two ends' first views of a connection.
    fn inspect(&mut self, at: usize) {
        let Path {
            id,
            link: Link::Up(pipe),
            details,
            addresses,
            ..
        } = &mut self.paths[at]
        else {
            return;
        };
        if let (Some(tcp), Some(seen)) = (details.peer_tcp, details.peer_addresses)
            && pipe.has_own_view
            && !std::mem::replace(&mut pipe.inspected, true)
        {
            details.middlebox = middlebox((&details.tcp, *addresses), (&tcp, seen));
            if let Some(notice) = details
                .middlebox
                .map(|middlebox| Notice::Middlebox(*id, middlebox))
            {
                self.post_notice(notice);
            }
        }
    }

    fn set_user_timeout(&mut self, now: Instant, timeout: Duration) -> Duration {
        self.restart_silence(now);
        *self.user_timeout.insert(bounded_user_timeout(timeout))
    }

    pub(super) fn on_user_timeout(&mut self, now: Instant, id: OptionId, timeout: Duration) {
        let ceiling = self.config.tcpls.user_timeout.unwrap_or(Duration::MAX);
        let timeout = self.set_user_timeout(now, timeout.min(ceiling));
        self.answer(id, TcpOption::UserTimeout(timeout), Ok(()));
    }

    pub(super) fn on_congestion(&mut self, id: OptionId, name: &str) {
        let is_accepted = self
            .config
            .tcpls
            .accepted_congestion
            .iter()
            .any(|accepted| accepted == name);
        let action = match is_accepted {
            true => Ok(Action::UseCongestion(name.into(), Some(id))),
            false => Err("that congestion controller is not among those accepted".into()),
        };
        self.apply(id, TcpOption::Congestion(name.into()), action);
    }

    pub(super) fn on_code(&mut self, part: &[u8]) -> Result<(), TransportError> {
        self.options.code_len += part.len();
        if self.options.code_len > PROGRAM_BYTES {
            return Err(Code::PROTOCOL_VIOLATION.because("a program is too long"));
        }
        if !self.config.tcpls.trusted_programs.is_empty() {
            self.options.code.extend_from_slice(part);
        }
        Ok(())
    }

    pub(super) fn on_program(&mut self, id: OptionId) {
        let code = bytes::Bytes::from(std::mem::take(&mut self.options.code));
        self.options.code_len = 0;
        if self.config.tcpls.trusted_programs.contains(&sha256(&code)) {
            return self.apply(
                id,
                TcpOption::Program(code.clone()),
                Ok(Action::UseProgram(code, id)),
            );
        }
        // The notice does not keep a stranger's code.
        let refusal = Err("the program's hash is not trusted".into());
        self.answer(id, TcpOption::Program(bytes::Bytes::new()), refusal);
    }

    fn apply(&mut self, id: OptionId, option: TcpOption, action: Result<Action, String>) {
        match action {
            Ok(_) if self.options.applying.is_some() => {
                self.answer(
                    id,
                    option,
                    Err("an earlier option is still being applied".into()),
                );
            }
            Ok(action) => {
                self.options.applying = Some((id, option));
                self.actions.push_back(action);
            }
            Err(reason) => self.answer(id, option, Err(reason)),
        }
    }

    fn answer(&mut self, id: OptionId, option: TcpOption, outcome: Result<(), String>) {
        let refusal = outcome
            .as_ref()
            .err()
            .map(|text| &text[..text.floor_char_boundary(CLOSE_REASON_BYTES)]);
        self.mailbox.post(&Message::Answer(id, refusal));
        self.post_notice(Notice::OptionReceived(
            option,
            outcome.map_err(OptionError::Declined),
        ));
    }

    pub(super) fn on_answer(&mut self, id: OptionId, refusal: Option<&str>) {
        let answers = &mut self.options.answers;
        if answers.len() == QUEUED_NOTICES {
            answers.pop_front();
        }
        answers.push_back((
            id,
            refusal.map_or(Ok(()), |text| Err(OptionError::Declined(text.into()))),
        ));
        self.notify(Event::Tcpls);
    }
}

/// A NAT changes addresses but passes TCP's options on. A proxy makes its own.
fn middlebox(
    (ours, here): (&TcpInfo, Addresses),
    (theirs, there): (&TcpInfo, Addresses),
) -> Option<Middlebox> {
    let scales_differ = ours
        .window_scales
        .zip(theirs.window_scales)
        .is_some_and(|(a, b)| a != b);
    let clocks = ours.client_clock.zip(theirs.client_clock);
    let clocks_differ =
        clocks.is_some_and(|(a, b)| (a.wrapping_sub(b) as i32).unsigned_abs() > CLOCK_TOLERANCE);
    let same =
        |a: std::net::SocketAddr, b: std::net::SocketAddr| (a.ip(), a.port()) == (b.ip(), b.port());
    if scales_differ || clocks_differ {
        Some(Middlebox::Proxy)
    } else {
        (!same(here.local, there.remote) || !same(here.remote, there.local))
            .then_some(Middlebox::Translator)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_syn_from_another_address_means_a_translator() {
        let view = |local: &str, remote: &str| Addresses {
            local: local.parse().unwrap(),
            remote: remote.parse().unwrap(),
        };
        let (tcp, client) = (TcpInfo::default(), view("10.0.0.2:5000", "192.0.2.1:443"));
        for (seen, expected) in [
            ("10.0.0.2:5000", None),
            ("10.0.0.2:5001", Some(Middlebox::Translator)),
            ("198.51.100.7:5000", Some(Middlebox::Translator)),
        ] {
            let server = view("192.0.2.1:443", seen);
            assert_eq!(middlebox((&tcp, client), (&tcp, server)), expected);
            assert_eq!(middlebox((&tcp, server), (&tcp, client)), expected);
        }
    }
}
