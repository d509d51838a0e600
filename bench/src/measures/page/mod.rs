//! A web page over HTTP/3, in memory: what its responses cost the client.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Plan;
use crate::cores::pair::UDP_PAYLOAD;
use crate::payload::Payload;
use crate::stack::Setup;
use crate::stack::Stack::{self, *};
use crate::table::{Better, Table};
use crate::targets::{Outcome, Target};

mod ours;
#[cfg(feature = "rivals")]
mod quiche;

const TARGETS: &[Target] = &[Target::new(Reverso, 1.6, &[Quiche])];
const RESOURCES: u32 = 80;
const RESOURCE_BYTES: u64 = 2_500_000 / RESOURCES as u64;
/// The packets that the client is given at a time: what Linux's default socket buffer holds.
const FLIGHT: usize = 157;
const WARM_UP_PAGES: u32 = 5;
const PAGES: u32 = 15;
/// HTTP/3's control and QPACK streams, and one that only greases.
const UNI_STREAMS: u32 = 4;
const IDLE_STEP: Duration = Duration::from_micros(200);
const PATIENCE: Duration = Duration::from_secs(10);

/// A connected client and server. Each call runs one of them until it has nothing to do.
trait Site {
    fn request_page(&mut self) -> Result<()>;
    fn serve(&mut self) -> Result<()>;
    /// Returns whether the whole page has been read and checked.
    fn receive(&mut self) -> Result<bool>;
}

/// The client's microseconds for one page, and the shape of what it received.
#[derive(Default)]
struct Cost {
    request: f64,
    receive: f64,
    /// The datagrams that it was given, and how many times it was given some.
    datagrams: usize,
    flights: usize,
}

pub fn compare(plan: &Plan) -> Result<Vec<Outcome>> {
    let stacks = plan.stacks(&[Reverso, V1, Quiche, Quiceh])?;
    let mut table = Table::measure(stacks, plan.rounds, |stack| {
        let (up, down) = (Wire::default(), Wire::default());
        let mut site = site(stack, &up, &down)?;
        load(&mut *site, &down, WARM_UP_PAGES)?;
        load(&mut *site, &down, PAGES)
    })?;
    let title = "HTTP/3, 2.5 MB over 80 streams, the client's µs per page";
    let receive = |cost: &Cost| cost.receive;
    table
        .compare("Receive", 0, Better::Less, receive)
        .median("Send the requests", 0, |cost| cost.request)
        .median("Packets", 0, |cost| {
            cost.datagrams as f64 / f64::from(PAGES)
        })
        .median("Mean batch", 0, |cost| {
            cost.datagrams as f64 / cost.flights as f64
        })
        .print(title);
    let title = format!("{title} (less is better)");
    plan.draw_bars("page", &title, table.medians(receive))?;
    Ok(table.judge("HTTP/3 page", TARGETS, Better::Less, receive))
}

fn site(stack: Stack, up: &Wire, down: &Wire) -> Result<Box<dyn Site>> {
    #[cfg(feature = "rivals")]
    use crate::cores::quiche as libraries;

    let mut setup = Setup::new(stack, UDP_PAYLOAD as u16)?;
    setup.streams = UNI_STREAMS;
    Ok(match stack {
        #[cfg(feature = "rivals")]
        Quiche => Box::new(quiche::Ends::<libraries::Quiche>::new(&setup, up, down)?),
        #[cfg(feature = "rivals")]
        Quiceh => Box::new(quiche::Ends::<libraries::Quiceh>::new(&setup, up, down)?),
        _ => Box::new(ours::Ends::new(&setup, up, down)?),
    })
}

fn load(site: &mut dyn Site, down: &Wire, pages: u32) -> Result<Cost> {
    let share = |start: Instant| start.elapsed().as_secs_f64() * 1e6 / f64::from(pages);
    let mut cost = Cost::default();
    for _ in 0..pages {
        let requested = Instant::now();
        down.allow(0);
        site.request_page()?;
        cost.request += share(requested);
        let mut is_loaded = false;
        while !is_loaded {
            ensure!(requested.elapsed() < PATIENCE, "the page stalled");
            site.serve()?;
            if down.lock().batches.is_empty() {
                // One of the two waits for a timer.
                std::thread::sleep(IDLE_STEP);
            }
            down.allow(FLIGHT);
            let start = Instant::now();
            is_loaded = site.receive()?;
            cost.receive += share(start);
            let taken = FLIGHT - down.lock().allowance.unwrap_or(FLIGHT);
            cost.datagrams += taken;
            cost.flights += usize::from(taken > 0);
        }
    }
    Ok(cost)
}

fn resource(index: u32) -> Payload {
    Payload::for_stream(index, RESOURCE_BYTES)
}

/// One direction of a lossless link. Like a socket, it copies datagrams in and out.
#[derive(Clone, Debug, Default)]
struct Wire(Arc<Mutex<Queue>>);

#[derive(Debug, Default)]
struct Queue {
    data: Vec<u8>,
    read: usize,
    /// The length and the stride of each.
    batches: VecDeque<(usize, usize)>,
    /// How many more datagrams may be taken, if there is a limit.
    allowance: Option<usize>,
    reader: Option<Waker>,
}

impl Wire {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send(&self, datagrams: &[u8], stride: usize) {
        let mut queue = self.lock();
        if queue.batches.is_empty() {
            queue.data.clear();
            queue.read = 0;
        }
        queue.data.extend_from_slice(datagrams);
        queue.batches.push_back((datagrams.len(), stride));
        queue.reader.take().into_iter().for_each(Waker::wake);
    }

    fn allow(&self, datagrams: usize) {
        let mut queue = self.lock();
        queue.allowance = Some(datagrams);
        if datagrams > 0 {
            queue.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    /// Copies out a batch, and returns its length and stride.
    fn receive(&self, buffer: &mut [u8]) -> Option<(usize, usize)> {
        let queue = &mut *self.lock();
        let (waiting, stride) = *queue.batches.front()?;
        let count = (waiting.div_ceil(stride)).min(queue.allowance.unwrap_or(usize::MAX));
        let len = Some(waiting.min(count * stride)).filter(|len| *len > 0)?;
        buffer[..len].copy_from_slice(&queue.data[queue.read..][..len]);
        queue.read += len;
        queue.allowance = queue.allowance.map(|allowance| allowance - count);
        queue.batches[0].0 -= len;
        if len == waiting {
            queue.batches.pop_front();
        }
        Some((len, stride))
    }
}
