//! The floor in memory: AES-128-GCM in place, and nothing else on the clock.

use std::time::Instant;

use anyhow::{Result, anyhow};

use crate::cores::pair::{Cost, UDP_PAYLOAD};
use crate::payload::Payload;

/// The first byte, a connection ID and a packet number.
const HEADER: usize = 1 + 8 + 2;
const TAG: usize = 16;

macro_rules! bare {
    ($name:ident, $library:ident) => {
        pub fn $name(packets: u64, flight: usize) -> Result<Cost> {
            use $library::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
            let failed = |_| anyhow!("the cipher failed");
            let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &[7; 16]).map_err(failed)?);
            let nonce = |bytes| Nonce::assume_unique_for_key(bytes);
            let seal = |number, header: &[u8], body: &mut [u8]| {
                let (data, room) = body.split_at_mut(body.len() - TAG);
                let tag = key.seal_in_place_separate_tag(nonce(number), Aad::from(header), data);
                room.copy_from_slice(tag.map_err(failed)?.as_ref());
                Ok(())
            };
            let open = |number, header: &[u8], body: &mut [u8]| {
                let opened = key.open_in_place(nonce(number), Aad::from(header), body);
                opened.map(drop).map_err(failed)
            };
            run(packets, flight, seal, open)
        }
    };
}
bare!(with_aws_lc, aws_lc_rs);
bare!(with_ring, ring);

fn run(
    packets: u64,
    flight: usize,
    seal: impl Fn([u8; 12], &[u8], &mut [u8]) -> Result<()>,
    open: impl Fn([u8; 12], &[u8], &mut [u8]) -> Result<()>,
) -> Result<Cost> {
    let mut cost = Cost::default();
    let len = (UDP_PAYLOAD - TAG) as u64;
    let mut packet: Vec<u8> = Payload::new(len).flatten().collect();
    packet.resize(UDP_PAYLOAD, 0);
    let mut buffer = packet.repeat(flight);
    for first in (0..packets).step_by(flight) {
        let start = Instant::now();
        each_packet(&mut buffer, first, &seal)?;
        let sealed = Instant::now();
        each_packet(&mut buffer, first, &open)?;
        cost.receive += sealed.elapsed();
        cost.send += sealed - start;
        cost.packets += flight as f64;
        cost.flights += 1;
    }
    for packet in buffer.chunks(UDP_PAYLOAD) {
        Payload::new(len).check(&packet[..len as usize])?;
    }
    Ok(cost)
}

fn each_packet(
    buffer: &mut [u8],
    first: u64,
    apply: impl Fn([u8; 12], &[u8], &mut [u8]) -> Result<()>,
) -> Result<()> {
    for (packet, number) in buffer.chunks_mut(UDP_PAYLOAD).zip(first..) {
        let mut nonce = [0; 12];
        nonce[4..].copy_from_slice(&number.to_be_bytes());
        let (header, body) = packet.split_at_mut(HEADER);
        apply(nonce, header, body)?;
    }
    Ok(())
}
