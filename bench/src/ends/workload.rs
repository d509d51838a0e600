//! The work that Ebbtide and quinn do, written once so that it is the same for both.

use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use tokio::task::JoinSet;

use super::{Job, Report, Stopwatch, TICK, TICK_BYTES, Work};
use crate::payload::Payload;
use crate::summary::Median;

/// The size of a request, and of its response.
const MESSAGE: u64 = 100;
/// What each of many streams is given in its turn, so that all are busy throughout.
const TURN: usize = 16 << 10;
/// Enough to keep both ends busy.
const HANDSHAKES_AT_ONCE: usize = 4;

pub trait Connection: Clone + Send + Sync + 'static {
    type Writer: Send;
    type Reader: Send;

    fn open_uni(&self) -> impl Future<Output = Result<Self::Writer>> + Send;
    fn accept_uni(&self) -> impl Future<Output = Result<Self::Reader>> + Send;
    fn open_bi(&self) -> impl Future<Output = Result<(Self::Writer, Self::Reader)>> + Send;
    fn accept_bi(&self) -> impl Future<Output = Result<(Self::Writer, Self::Reader)>> + Send;
    fn write(stream: &mut Self::Writer, chunk: Bytes) -> impl Future<Output = Result<()>> + Send;
    fn finish(stream: Self::Writer) -> Result<()>;
    /// Reads and checks a stream to its end.
    fn read(stream: Self::Reader, payload: Payload) -> impl Future<Output = Result<()>> + Send;
    fn close(&self);
    fn closed(&self) -> impl Future<Output = ()> + Send;
    fn bytes_copied(&self) -> Option<u64>;
}

/// Awaits `handshake` once for each of the job's connections.
pub async fn establish<C: Connection, F>(job: &Job, handshake: impl Fn() -> F) -> Result<Vec<C>>
where
    F: Future<Output = Result<C>> + Send + 'static,
{
    let (mut connections, mut pending) = (Vec::new(), JoinSet::new());
    for _ in 0..job.connections {
        if pending.len() == HANDSHAKES_AT_ONCE {
            connections.extend(pending.join_next().await.transpose()?.transpose()?);
        }
        pending.spawn(handshake());
    }
    connections.extend(join(pending).await?);
    Ok(connections)
}

pub async fn run<C: Connection>(job: &Job, connections: &[C]) -> Result<Report> {
    let stopwatch = Stopwatch::start();
    let report = match job.work {
        Work::Requests { at_once, each } if job.server.is_some() => {
            let tasks = (0..at_once).map(|_| ask(connections[0].clone(), each));
            let latencies = all(tasks).await?;
            let mut report = stopwatch.report();
            report.latency = Some(Median::of(latencies.concat()).value);
            report
        }
        Work::Requests { at_once, each } => {
            for _ in 0..at_once * each {
                // A failure here fails the client's check.
                tokio::spawn(answer::<C>(connections[0].accept_bi().await?));
            }
            connections[0].closed().await;
            stopwatch.report()
        }
        Work::Bulk { .. } | Work::Throttled { .. } => {
            let ((sends, bytes), streams) = (job.bulk()?, job.setup.streams);
            let each = connections.iter().cloned();
            if sends && job.is_throttled() {
                all(each.map(|connection| throttle(connection, bytes))).await?;
            } else if sends {
                all(each.map(|connection| send(connection, streams, bytes))).await?;
            } else {
                all(each.map(|connection| receive(connection, streams, bytes))).await?;
            }
            let mut report = stopwatch.report();
            report.bytes_copied = connections.iter().map(C::bytes_copied).sum();
            report
        }
    };
    connections.iter().for_each(C::close);
    Ok(report)
}

/// Runs each as a task.
async fn all<T: Send + 'static>(
    tasks: impl Iterator<Item = impl Future<Output = Result<T>> + Send + 'static>,
) -> Result<Vec<T>> {
    join(tasks.collect()).await
}

async fn join<T: 'static>(mut tasks: JoinSet<Result<T>>) -> Result<Vec<T>> {
    let mut results = Vec::new();
    while let Some(result) = tasks.join_next().await {
        results.push(result??);
    }
    Ok(results)
}

async fn send<C: Connection>(connection: C, count: u32, bytes: u64) -> Result<()> {
    let mut streams = Vec::new();
    for index in 0..count {
        let stream = connection.open_uni().await?;
        streams.push((stream, Payload::for_stream(index, bytes)));
    }
    let turn = if count == 1 { usize::MAX } else { TURN };
    while streams.iter().any(|(_, payload)| payload.remaining() > 0) {
        for (stream, payload) in &mut streams {
            if let Some(chunk) = payload.take_chunk(turn) {
                C::write(stream, chunk).await?;
            }
        }
    }
    for (stream, _) in streams {
        C::finish(stream)?;
    }
    connection.closed().await;
    Ok(())
}

async fn throttle<C: Connection>(connection: C, bytes: u64) -> Result<()> {
    let (mut stream, mut payload) = (connection.open_uni().await?, Payload::new(bytes));
    let mut ticks = tokio::time::interval(TICK);
    while payload.remaining() > 0 {
        ticks.tick().await;
        let mut due = TICK_BYTES as usize;
        while let Some(chunk) = payload.take_chunk(due) {
            due -= chunk.len();
            C::write(&mut stream, chunk).await?;
        }
    }
    C::finish(stream)?;
    connection.closed().await;
    Ok(())
}

async fn receive<C: Connection>(connection: C, count: u32, bytes: u64) -> Result<()> {
    let mut readers = JoinSet::new();
    for index in 0..count {
        let stream = connection.accept_uni().await?;
        readers.spawn(C::read(stream, Payload::for_stream(index, bytes)));
    }
    join(readers).await.map(drop)
}

/// Returns how long each request took, in seconds.
async fn ask<C: Connection>(connection: C, count: u32) -> Result<Vec<f64>> {
    let mut latencies = Vec::with_capacity(count as usize);
    for _ in 0..count {
        let start = Instant::now();
        let (writer, reader) = connection.open_bi().await?;
        say::<C>(writer).await?;
        C::read(reader, Payload::new(MESSAGE)).await?;
        latencies.push(start.elapsed().as_secs_f64());
    }
    Ok(latencies)
}

async fn answer<C: Connection>((writer, reader): (C::Writer, C::Reader)) -> Result<()> {
    C::read(reader, Payload::new(MESSAGE)).await?;
    say::<C>(writer).await
}

async fn say<C: Connection>(mut stream: C::Writer) -> Result<()> {
    for chunk in Payload::new(MESSAGE) {
        C::write(&mut stream, chunk).await?;
    }
    C::finish(stream)
}

/// The calls of [`Connection`] that the two APIs spell alike.
macro_rules! shared_calls {
    () => {
        type Writer = SendStream;
        type Reader = RecvStream;

        async fn open_uni(&self) -> Result<SendStream> {
            Ok(self.open_uni().await?)
        }

        async fn accept_uni(&self) -> Result<RecvStream> {
            Ok(self.accept_uni().await?)
        }

        async fn open_bi(&self) -> Result<(SendStream, RecvStream)> {
            Ok(self.open_bi().await?)
        }

        async fn accept_bi(&self) -> Result<(SendStream, RecvStream)> {
            Ok(self.accept_bi().await?)
        }

        async fn write(stream: &mut SendStream, chunk: bytes::Bytes) -> Result<()> {
            Ok(stream.write_chunk(chunk).await?)
        }

        fn finish(mut stream: SendStream) -> Result<()> {
            Ok(stream.finish()?)
        }

        fn close(&self) {
            self.close(0u32.into(), b"");
        }

        async fn closed(&self) {
            self.closed().await;
        }
    };
}
pub(super) use shared_calls;
