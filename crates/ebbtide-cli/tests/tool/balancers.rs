//! Two servers behind a load balancer.

use std::collections::HashMap;
use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ebbtide::{ConnectionError, Endpoint, QuicLb};
use rustix::process::Signal;
use tokio::net::UdpSocket;

use crate::support::fleet::{Monitored, Visitor, block_on, get};
use crate::support::*;

const ACCEPTED: &str = "connections_accepted_total";
const LB_KEY: [u8; 16] = *b"sixteen byte key";

/// Starts nginx with the manual's configuration. `EBBTIDE_NGINX` is where its packages are unpacked.
fn start_nginx(home: &Home, servers: &[Monitored; 2]) -> (Process, SocketAddr) {
    let root = std::env::var("EBBTIDE_NGINX").unwrap_or_default();
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operations.md");
    let manual = std::fs::read_to_string(manual).unwrap();
    let front = wait_for("a port", || {
        let address = TcpListener::bind("127.0.0.1:0").ok()?.local_addr().ok()?;
        std::net::UdpSocket::bind(address).ok().map(|_| address)
    });
    let stream = manual.split("```nginx").nth(1).unwrap().split("```").next();
    let stream = (stream
        .unwrap()
        .replace("127.0.0.1:4433", &front.to_string()))
    .replace("127.0.0.1:4441", &servers[0].address.to_string())
    .replace("127.0.0.1:4442", &servers[1].address.to_string());
    let rest = "daemon off; master_process off; pid nginx.pid; events {}";
    let module = format!("load_module {root}/usr/lib/nginx/modules/ngx_stream_module.so;");
    home.write("nginx.conf", format!("{module} {rest} {stream}"));
    let mut command = home.program(&format!("{root}/usr/sbin/nginx"));
    let mut nginx = home.spawn(command.args(["-p", ".", "-c", "nginx.conf", "-e", "stderr"]));
    wait_for("nginx", || {
        assert!(!nginx.has_ended(), "{}", nginx.stderr());
        TcpStream::connect(front).ok()
    });
    (nginx, front)
}

#[test]
#[ignore = "needs Debian's nginx and libnginx-mod-stream"]
fn behind_nginx_servers_share_clients_and_sessions_and_drain_without_loss() {
    let home = Home::new();
    let (small, large) = (random(1, 50_000), random(2, 12 * MIB));
    home.write("www/file", &small);
    home.write("www/large", &large);
    home.ok("token keys");
    let flags = "--ticket-key keys --drain-timeout 0 --threads 2";
    let servers = [(); 2].map(|()| Monitored::start(&home, flags));
    let (_nginx, front) = start_nginx(&home, &servers);
    let pin = servers[0].pin.clone();
    let line = |path: &str, client: usize| {
        let transport = ["reverso", "v1", "reverso", "v2", "tcpls"][client % 5];
        format!("get https://{front}{path} -o - --pin {pin} --transport {transport} --timeout 120")
    };
    let ten_downloads = || {
        let clients: Vec<_> = (0..10).map(|at| home.start(&line("/file", at))).collect();
        for outcome in clients.into_iter().map(Process::wait) {
            assert!(outcome.status.success(), "{}", outcome.stderr);
            assert!(outcome.stdout == small);
        }
    };
    let figures = |name| servers.each_ref().map(|server| server.figure(name));

    (0..10).for_each(|_| ten_downloads());
    let shares = figures(ACCEPTED);
    assert!(
        shares[0] + shares[1] >= 100 && shares[0].min(shares[1]) >= 30,
        "{shares:?}"
    );

    wait_for("a session to cross over", || {
        let (visitor, before) = (Visitor::new(&home), figures(ACCEPTED));
        assert!(!block_on(visitor.visit(front)).resumed);
        let other = usize::from(figures(ACCEPTED)[0] > before[0]);
        let before = servers[other].figure("connections_resumed_total");
        assert!(block_on(visitor.visit(front)).resumed);
        (servers[other].figure("connections_resumed_total") > before).then_some(())
    });

    // Nobody reads these pipes yet, so the downloads stay under way.
    let before = figures(ACCEPTED);
    let hold = |client| {
        let mut command = home.command(&line("/large", client));
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut first = vec![0];
        child
            .stdout
            .as_mut()
            .unwrap()
            .read_exact(&mut first)
            .unwrap();
        (child, first)
    };
    let held: Vec<_> = (0..10).map(hold).collect();
    assert!(figures(ACCEPTED)[0] > before[0]);
    let [mut leaving, staying] = servers;
    leaving.process.signal(Signal::TERM);
    leaving.await_figure("draining", 1);
    assert_has(&leaving.page("/ready"), "503");
    ten_downloads();
    assert!(leaving.figure("refusals_total") > 0 && !leaving.server.process.has_ended());
    for (child, first) in held {
        let outcome = child.wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&outcome.stderr);
        assert!(
            outcome.status.success() && !said.contains("reconnecting"),
            "{said}"
        );
        assert!([first, outcome.stdout].concat() == large);
    }
    leaving.server.process.wait().ok();
    ten_downloads();
    assert_has(&staying.page("/ready"), "200");
}

/// Routes by connection ID. For one that names no server, new addresses take the servers in turn.
#[derive(Default)]
struct Balancer {
    /// Datagrams that would have gone elsewhere by their address.
    rescued: AtomicUsize,
    /// Sends all that is for one server to the other.
    has_failed_over: AtomicBool,
}

impl Balancer {
    async fn run(self: Arc<Self>, front: Arc<UdpSocket>, servers: [SocketAddr; 2]) {
        let ids = QuicLb::new(2, &[0, 0], 6).unwrap().with_key(&LB_KEY);
        let (mut flows, mut buffer) = (HashMap::new(), vec![0; 1 << 16]);
        while let Ok((len, client)) = front.recv_from(&mut buffer).await {
            if !flows.contains_key(&client) {
                let back = Arc::new(UdpSocket::bind("127.0.0.1:0").await.unwrap());
                tokio::spawn(relay_answers(back.clone(), front.clone(), client));
                flows.insert(client, (back, flows.len() % 2));
            }
            let (back, by_address) = &flows[&client];
            let id = &buffer[if buffer[0] & 0x80 == 0 { 1 } else { 6 }..len];
            let server = match ids.server_id_of(id).as_deref() {
                Some(&[0xa0, server @ (0 | 1)]) => server.into(),
                _ => *by_address,
            };
            self.rescued
                .fetch_add((server != *by_address).into(), Relaxed);
            let server = server ^ usize::from(self.has_failed_over.load(Relaxed));
            _ = back.send_to(&buffer[..len], servers[server]).await;
        }
    }
}

async fn relay_answers(back: Arc<UdpSocket>, front: Arc<UdpSocket>, client: SocketAddr) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(len) = back.recv(&mut buffer).await {
        _ = front.send_to(&buffer[..len], client).await;
    }
}

#[test]
fn under_quic_lb_a_download_keeps_its_server_as_the_client_moves() {
    let home = Home::new();
    let content = random(3, 6 * MIB);
    home.write("www/file", &content);
    home.write("lb.key", hex::encode(LB_KEY));
    home.ok("token keys");
    let servers = [0, 1].map(|id| {
        let lb = format!("--lb-server-id a00{id} --lb-key lb.key --lb-config 2 --lb-nonce 6");
        Monitored::start(
            &home,
            &format!("{lb} --ticket-key keys --share-resets --threads 2"),
        )
    });
    block_on(async {
        let socket = Arc::new(UdpSocket::bind("127.0.0.1:0").await.unwrap());
        let (front, balancer) = (socket.local_addr().unwrap(), Arc::<Balancer>::default());
        tokio::spawn((balancer.clone()).run(socket, servers.each_ref().map(|it| it.address)));
        let endpoint = Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
        let client = Visitor::new(&home).connect_from(&endpoint, front).await;
        let (mut body, mut got, mut moves) = (get(&client, "/file").await, Vec::new(), 0);
        while let Some(chunk) = body.chunk().await.unwrap() {
            got.extend(chunk);
            if moves < 3 && got.len() > (moves + 1) * MIB {
                let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
                client.connection().migrate(socket).await.unwrap();
                moves += 1;
            }
        }
        assert!(got == content && balancer.rescued.load(Relaxed) > 0);
        assert!(servers[0].figure("migrations_total") > 0);
        assert_eq!(servers.each_ref().map(|it| it.figure(ACCEPTED)), [1, 0]);

        // The other server has the same keys, and so can say at once that the connection is gone.
        balancer.has_failed_over.store(true, Relaxed);
        let asking = async {
            loop {
                let request = http::Request::get("https://localhost/none").body(String::new());
                _ = client.send(request.unwrap()).await;
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::select! {
            reason = client.connection().closed() => assert_eq!(reason, ConnectionError::Reset),
            () = asking => {}
        }
    });
}
