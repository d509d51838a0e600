//! A server that offers whatever a test tells it to, written from docs/plugin-formats.md.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::task::Poll;

use bytes::Bytes;
use ebbtide::extension::{Anchor, Call, Context, Definition, Extension, Fault, Operation};
use ebbtide::{Endpoint, ServerConfig, TransportConfig};
use ebbtide_plugin::internal::Attestation;
use ebbtide_plugin::trust::Digest;
use http::{Request, Response};
use http_body_util::Full;
use tokio::sync::oneshot;

const SUPPORTED_PLUGINS: u64 = 0xebb7_1df0;
const PLUGINS_TO_INJECT: u64 = 0xebb7_1df1;
const PLUGIN_VALIDATE: u64 = 0xebb7_1df2;
const PLUGIN_PROOF: u64 = 0xebb7_1df3;
const PLUGIN: u64 = 0xebb7_1df4;

/// What the server serves at every path.
pub(super) const CONTENT: &str = "the download";

#[derive(Clone)]
pub(super) struct Offer {
    pub(super) name: String,
    pub(super) hash: Digest,
    pub(super) size: u32,
    pub(super) proofs: Vec<Attestation>,
    /// Before compression. Without it, the server promises the code and never sends it.
    pub(super) code: Option<Vec<u8>>,
}

pub(super) struct Mock {
    pub(super) address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl Mock {
    pub(super) fn start(offer: Offer) -> Self {
        let rcgen::CertifiedKey { cert, signing_key } =
            rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let key = signing_key.serialize_der().try_into().unwrap();
        let mut config = ServerConfig::with_single_cert(vec![cert.into()], key).unwrap();
        let mut transport = TransportConfig::default();
        transport.extension(definition(offer)).unwrap();
        config
            .alpn(&[ebbtide_h3::ALPN])
            .transport_config(Arc::new(transport));

        let ((tell, address), (_stop, stopped)) = (mpsc::channel(), oneshot::channel());
        let serve = async move {
            let endpoint = Endpoint::server(config, "127.0.0.1:0".parse().unwrap()).unwrap();
            tell.send(endpoint.local_addr().unwrap()).unwrap();
            let server = ebbtide_h3::Server::default();
            tokio::select! {
                () = server.serve(&endpoint, Download) => {}
                _ = stopped => endpoint.close(ebbtide_h3::Code::NO_ERROR.into(), b""),
            }
            endpoint.wait_idle().await;
        };
        std::thread::spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            runtime.unwrap().block_on(serve);
        });
        Self {
            address: address.recv().unwrap(),
            _stop,
        }
    }
}

fn binary(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).unwrap()
}

fn definition(offer: Offer) -> Definition {
    let proofs: Vec<_> = offer.proofs.iter().map(Attestation::to_bytes).collect();
    let compressed = offer.code.map(|code| {
        let mut room = vec![0; zlib_rs::compress_bound(code.len())];
        zlib_rs::compress_slice(&mut room, &code, Default::default())
            .0
            .to_vec()
    });
    let frames = |message: Vec<u8>| {
        let frame = |(data, index): (&[u8], u32)| {
            [&binary(&(0u8, message.len() as u32, index)), data].concat()
        };
        message.chunks(1024).zip(0..).map(frame).collect()
    };
    let sender = Sender {
        list: binary(&(1u32, vec![(offer.name, offer.hash)])),
        frames: BTreeMap::from([
            (PLUGIN_PROOF, frames(binary(&(offer.size, true, proofs)))),
            (PLUGIN, frames(compressed.unwrap_or_default())),
        ]),
        waiting: Vec::new(),
    };
    let parameters = [SUPPORTED_PLUGINS, PLUGINS_TO_INJECT].map(Operation::WriteParameter);
    let frames =
        [PLUGIN_PROOF, PLUGIN].map(|t| [Operation::WriteFrame(t), Operation::FrameLost(t)]);
    let hooks = parameters.into_iter().chain(frames.into_iter().flatten());
    hooks
        .chain([Operation::ProcessFrame(PLUGIN_VALIDATE)])
        .fold(
            Definition::new("mock", move || Ok(Box::new(sender.clone()))),
            |definition, operation| definition.hook(operation, Anchor::Replace),
        )
}

#[derive(Clone)]
struct Sender {
    list: Vec<u8>,
    frames: BTreeMap<u64, Vec<Vec<u8>>>,
    /// The type and index of each frame that has room reserved.
    waiting: Vec<(u64, usize)>,
}

impl Extension for Sender {
    fn run(&mut self, cx: &mut Context<'_>, call: Call<'_>) -> Result<u64, Fault> {
        let due: Vec<_> = match *call.operation {
            Operation::WriteParameter(id) => {
                call.output.extend(if id == PLUGINS_TO_INJECT {
                    &self.list[..]
                } else {
                    &[1, 0]
                });
                return Ok(1);
            }
            Operation::WriteFrame(kind) => {
                let at = self
                    .waiting
                    .iter()
                    .position(|frame| frame.0 == kind)
                    .unwrap();
                let (_, index) = self.waiting.remove(at);
                call.output.extend(&self.frames[&kind][index]);
                return Ok(index as u64);
            }
            Operation::FrameLost(kind) => vec![(kind, call.arguments[0] as usize)],
            _ => (self.frames.iter())
                .flat_map(|(kind, all)| (0..all.len()).map(|i| (*kind, i)))
                .collect(),
        };
        for (kind, index) in due {
            cx.reserve_frame(kind, self.frames[&kind][index].len())?;
            self.waiting.push((kind, index));
        }
        Ok(0)
    }
}

#[derive(Clone)]
struct Download;

impl<B> tower_service::Service<Request<B>> for Download {
    type Response = Response<Full<Bytes>>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<B>) -> Self::Future {
        ready(Ok(Response::new(CONTENT.into())))
    }
}
