//! A UDP relay between one client and one server. It lets a test stop a transfer at a chosen byte
//! however fast or slow the machine is, and gives a restarted server its old address.

use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use super::{Server, wait_for};

pub(crate) struct Relay {
    pub(crate) address: SocketAddr,
    pin: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The last is the current one.
    servers: Vec<SocketAddr>,
    /// Bytes that may still pass, if that is limited.
    allowance: Option<usize>,
    /// The flights so far, if packets are held until both ends have fallen silent.
    flights: Option<usize>,
}

impl Relay {
    pub(crate) fn to(server: &Server) -> Self {
        Self::at_host("127.0.0.1", server)
    }

    pub(crate) fn at_host(ip: &str, server: &Server) -> Self {
        let socket = UdpSocket::bind((ip, 0)).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_millis(5)))
            .unwrap();
        let _ = socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20);
        let state = Arc::new(Mutex::new(State {
            servers: vec![server.address],
            ..State::default()
        }));
        let (address, shared) = (socket.local_addr().unwrap(), Arc::downgrade(&state));
        std::thread::spawn(move || forward(&socket, &shared));
        Self {
            address,
            pin: server.pin.clone(),
            state,
        }
    }

    /// A URL through the relay, and the flags to reach it.
    pub(crate) fn at(&self, path: &str) -> String {
        format!(
            "https://{}{path} --pin {} --transport reverso",
            self.address, self.pin
        )
    }

    pub(crate) fn switch_to(&self, server: &Server) {
        self.state().servers.push(server.address);
    }

    /// Drops everything once that many more bytes have passed.
    pub(crate) fn cut_after(&self, bytes: usize) {
        self.state().allowance = Some(bytes);
    }

    pub(crate) fn is_cut(&self) -> bool {
        self.state().allowance == Some(0)
    }

    pub(crate) fn await_cut(&self) {
        wait_for("the relay to be cut", || self.is_cut().then_some(()));
    }

    pub(crate) fn mend(&self) {
        self.state().allowance = None;
    }

    /// From now on a round trip takes two flights, whatever time it takes.
    pub(crate) fn count_flights(&self) {
        self.state().flights = Some(0);
    }

    pub(crate) fn flights(&self) -> usize {
        self.state().flights.unwrap()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn forward(socket: &UdpSocket, shared: &Weak<Mutex<State>>) {
    let (mut buffer, mut client, mut held) = (vec![0; 1 << 16], None, Vec::new());
    while let Some(state) = shared.upgrade() {
        let received = socket.recv_from(&mut buffer);
        let mut state = state.lock().unwrap();
        if let Ok((length, from)) = received {
            let to = match state.servers.contains(&from) {
                true => client,
                false => {
                    client = Some(from);
                    state.servers.last().copied()
                }
            };
            if state.allowance != Some(0) {
                held.extend(to.map(|to| (buffer[..length].to_vec(), to)));
                state.allowance = state.allowance.map(|bytes| bytes.saturating_sub(length));
            }
        }
        match &mut state.flights {
            Some(_) if received.is_ok() || held.is_empty() => continue,
            Some(flights) => *flights += 1,
            None => {}
        }
        for (packet, to) in held.drain(..) {
            // Its end may have been killed.
            let _ = socket.send_to(&packet, to);
        }
    }
}
