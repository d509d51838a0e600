//! What can stand between a client and a server's TCP port. None of them passes UDP.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::Home;

/// Passes TCP on as it is.
#[derive(Clone, Copy)]
pub(crate) struct Proxy {
    /// The largest piece in which it writes.
    pub(crate) piece: usize,
    /// What it passes in one direction before it closes a connection.
    pub(crate) share: usize,
    /// Whether it hangs up on a ClientHello that asks for TCPLS.
    pub(crate) censors: bool,
}

impl Default for Proxy {
    fn default() -> Self {
        Self {
            piece: 1 << 16,
            share: usize::MAX,
            censors: false,
        }
    }
}

impl Proxy {
    pub(crate) fn to(self, server: SocketAddr) -> SocketAddr {
        self.serve(TcpListener::bind("127.0.0.1:0").unwrap(), server)
    }

    pub(crate) fn serve(self, listener: TcpListener, server: SocketAddr) -> SocketAddr {
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            for near in listener.incoming().map(Result::unwrap) {
                let far = TcpStream::connect(server).unwrap();
                for (from, to) in [
                    (near.try_clone().unwrap(), far.try_clone().unwrap()),
                    (far, near),
                ] {
                    std::thread::spawn(move || self.forward(from, to));
                }
            }
        });
        address
    }

    fn forward(mut self, mut from: TcpStream, mut to: TcpStream) {
        let (mut rng, mut buffer) = (fastrand::Rng::with_seed(1), vec![0; 1 << 16]);
        let _ = to.set_nodelay(true);
        'passing: while let Ok(len @ 1..) = from.read(&mut buffer[..self.share.min(1 << 16)]) {
            if std::mem::take(&mut self.censors)
                && buffer[..len].windows(5).any(|word| word == b"tcpls")
            {
                break;
            }
            self.share -= len;
            let mut rest = &buffer[..len];
            while let Some(piece @ [_, ..]) =
                rest.split_off(..rng.usize(1..=self.piece).min(rest.len()))
            {
                if to.write_all(piece).is_err() {
                    break 'passing;
                }
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}

/// Ends TLS with the identity in `pem`, speaks it again to the server, and knows only `alpn`.
pub(crate) fn terminating(home: &Home, pem: &str, alpn: &str, server: SocketAddr) -> SocketAddr {
    let certificate = CertificateDer::from_pem_file(home.path(pem)).unwrap();
    let key = PrivateKeyDer::from_pem_file(home.path(pem)).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate.clone()).unwrap();
    let provider = Arc::new(default_provider());
    let front = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions();
    let mut front = front
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)
        .unwrap();
    let back =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let mut back = back
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    (front.alpn_protocols, back.alpn_protocols) = (vec![alpn.into()], vec![alpn.into()]);
    let (front, back) = (
        TlsAcceptor::from(Arc::new(front)),
        TlsConnector::from(Arc::new(back)),
    );

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let listener = runtime
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let address = listener.local_addr().unwrap();
    let serving = async move {
        while let Ok((near, _)) = listener.accept().await {
            let (front, back) = (front.clone(), back.clone());
            tokio::spawn(async move {
                let mut near = front.accept(near).await?;
                let far = tokio::net::TcpStream::connect(server).await?;
                let mut far = back.connect("localhost".try_into().unwrap(), far).await?;
                tokio::io::copy_bidirectional(&mut near, &mut far).await
            });
        }
    };
    std::thread::spawn(move || runtime.block_on(serving));
    address
}
