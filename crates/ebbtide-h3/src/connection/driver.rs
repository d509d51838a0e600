//! The task that looks after everything on a connection that is not a request stream.

use std::{
    convert::Infallible,
    future::{pending, poll_fn},
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
    task::Poll,
};

use bytes::{Buf, Bytes, BytesMut};
use ebbtide::{ConnectionError, ReadError, RecvStream, Side};
use tokio::{
    sync::Semaphore,
    task::{JoinSet, coop},
};

use super::{
    CONTROL_STREAM, DECODER_STREAM, ENCODER_STREAM, PUSH_STREAM, Shared, control::ControlReader,
};
use crate::{
    error::{Code, Violation},
    frame, limits, lock,
    stream::Exchange,
};

/// Datagrams handed out at a time: more than the transport reads in a turn at Ethernet's size.
const DATAGRAM_BATCH: usize = limits::TUNNEL_DATAGRAMS / 2;

const CLOSED_CRITICAL_STREAM: Violation = Violation::new(
    Code::CLOSED_CRITICAL_STREAM,
    "control or QPACK stream closed",
);

pub(super) async fn run(shared: Arc<Shared>) {
    let mut readers = JoinSet::new();
    let error = tokio::select! {
        biased;
        never = forever(write_streams(&shared)) => match never {},
        never = forever(receive_datagrams(&shared)) => match never {},
        never = forever(refuse_server_streams(&shared)) => match never {},
        never = forever(close_when_drained(&shared)) => match never {},
        error = accept_streams(&shared, &mut readers) => error,
    };
    // What came before the close may hold a GOAWAY, or table entries that a response waits for.
    while readers.join_next().await.is_some() {}
    shared.ended.get_or_init(|| shared.lost(error));
    lock(&shared.decompressor).decoder.wake_blocked();
    shared.changed.notify_waiters();
}

/// Runs a job whose end, or failure on a closed connection, does not end the driver.
async fn forever(job: impl Future) -> Infallible {
    job.await;
    pending().await
}

async fn write_streams(shared: &Shared) -> Result<(), ConnectionError> {
    let open = async {
        let stream = shared.quic.open_uni().await?;
        lock(&shared.control).attach(stream);
        let stream = shared.quic.open_uni().await?;
        lock(&shared.compressor).outbox.attach(stream);
        let stream = shared.quic.open_uni().await?;
        lock(&shared.decompressor).outbox.attach(stream);
        if shared.config.grease {
            let mut stream_type = BytesMut::new();
            frame::put_varint(&mut stream_type, frame::reserved_identifier());
            let mut stream = shared.quic.open_uni().await?;
            // The peer is free to stop this stream.
            if stream.write_chunk(stream_type.freeze()).await.is_ok() {
                stream.finish().ok();
            }
        }
        pending().await
    };
    let refused = poll_fn(|cx| {
        let control = lock(&shared.control).poll_refused(cx);
        let encoder = lock(&shared.compressor).outbox.poll_refused(cx);
        let decoder = lock(&shared.decompressor).outbox.poll_refused(cx);
        [control, encoder, decoder]
            .into_iter()
            .find(Poll::is_ready)
            .unwrap_or(Poll::Pending)
    });
    // In this order, a stream is flushed by the same poll that opens it.
    tokio::select! {
        biased;
        result = open => return result,
        () = refused => shared.fail(CLOSED_CRITICAL_STREAM),
    };
    Ok(())
}

async fn accept_streams(shared: &Arc<Shared>, readers: &mut JoinSet<()>) -> ConnectionError {
    let seen_types = Arc::new(AtomicU8::new(0));
    loop {
        let stream = match shared.quic.accept_uni().await {
            Ok(stream) => stream,
            Err(error) => return error,
        };
        while readers.try_join_next().is_some() {}
        let (shared, seen_types) = (shared.clone(), seen_types.clone());
        readers.spawn(async move {
            // The stream outlives the close, or dropping it would be a violation of our own.
            let mut stream = stream;
            if let Err(violation) = read_stream(&shared, &mut stream, &seen_types).await {
                shared.fail(violation);
            }
        });
    }
}

async fn read_stream(
    shared: &Shared,
    stream: &mut RecvStream,
    seen_types: &AtomicU8,
) -> Result<(), Violation> {
    // A stream may end before its type (RFC 9114 section 6.2).
    let Some(stream_type) = read_stream_type(stream).await else {
        return Ok(());
    };
    match (stream_type, shared.side) {
        (CONTROL_STREAM | ENCODER_STREAM | DECODER_STREAM, _) => {}
        (PUSH_STREAM, Side::Client) => {
            return Err(Violation::new(
                Code::ID_ERROR,
                "push that was never allowed",
            ));
        }
        (PUSH_STREAM, Side::Server) => {
            return Err(Violation::new(
                Code::STREAM_CREATION_ERROR,
                "push from a client",
            ));
        }
        _ => {
            stream.stop(Code::STREAM_CREATION_ERROR.into()).ok();
            return Ok(());
        }
    }
    let bit = 1 << stream_type;
    if seen_types.fetch_or(bit, Ordering::Relaxed) & bit != 0 {
        return Err(Violation::new(
            Code::STREAM_CREATION_ERROR,
            "second control or QPACK stream",
        ));
    }

    let mut control = ControlReader::default();
    loop {
        let chunk = match stream.read_chunk(crate::stream::HEAD_READ).await {
            Ok(Some(chunk)) => chunk,
            Err(ReadError::ConnectionLost(_)) => return Ok(()),
            Ok(None) | Err(_) => return Err(CLOSED_CRITICAL_STREAM),
        };
        match stream_type {
            CONTROL_STREAM => control.on_chunk(shared, chunk)?,
            ENCODER_STREAM => shared
                .with_decoder(|decoder, feedback| decoder.on_instructions(&chunk, feedback))?,
            _ => lock(&shared.compressor).encoder.on_feedback(&chunk)?,
        }
        coop::consume_budget().await;
    }
}

async fn read_stream_type(stream: &mut RecvStream) -> Option<u64> {
    let mut bytes = [0; 8];
    for len in 1..=bytes.len() {
        stream.read_exact(&mut bytes[len - 1..len]).await.ok()?;
        if let Some(stream_type) = frame::take_varint(&mut &bytes[..len]) {
            return Some(stream_type);
        }
    }
    None
}

async fn refuse_server_streams(shared: &Shared) {
    if shared.side == Side::Client
        && let Ok(_streams) = shared.quic.accept_bi().await
    {
        shared.fail(Violation::new(
            Code::STREAM_CREATION_ERROR,
            "bidirectional stream from the server",
        ));
    }
}

/// Hands each datagram to its request (RFC 9297 section 2.1).
async fn receive_datagrams(shared: &Shared) {
    let budget = Arc::new(Semaphore::new(limits::CONNECTION_DATAGRAM_BYTES));
    let (quic, mut batch) = (&shared.quic, Vec::new());
    while let Ok(()) = quic.read_datagrams(&mut batch, DATAGRAM_BATCH).await {
        let is_full = batch.len() == DATAGRAM_BATCH;
        let mut last: Option<Arc<Exchange>> = None;
        for datagram in batch.drain(..) {
            let Some((id, payload)) = split_datagram(datagram) else {
                shared.fail(Violation::new(
                    Code::DATAGRAM_ERROR,
                    "datagram without a valid stream ID",
                ));
                return;
            };
            last = last
                .filter(|last| last.id == id)
                .or_else(|| shared.exchange(id));
            if let Some(exchange) = &last {
                exchange.on_datagram(payload, &budget);
            }
        }
        drop(last);
        if is_full {
            // The tunnels get to empty their queues first.
            tokio::task::yield_now().await;
        }
    }
}

fn split_datagram(mut datagram: Bytes) -> Option<(u64, Bytes)> {
    let mut payload = &datagram[..];
    let quarter_id = frame::take_varint(&mut payload).filter(|&id| id <= frame::MAX_VARINT / 4)?;
    datagram.advance(datagram.len() - payload.len());
    Some((quarter_id * 4, datagram))
}

async fn close_when_drained(shared: &Shared) -> Result<(), ConnectionError> {
    let drained = || {
        let requests = lock(&shared.requests);
        (requests.draining && requests.active.is_empty()).then_some(())
    };
    shared.wait_for(drained).await;
    let code = Code::NO_ERROR.into();
    // A client that only fetched has nothing in flight worth a round trip.
    if shared.side == Side::Client && !shared.sent_content.load(Ordering::Relaxed) {
        shared.quic.close(code, b"");
        return Ok(());
    }
    shared
        .quic
        .close_gracefully(code, b"", limits::FINAL_DELIVERY)
        .await
}
