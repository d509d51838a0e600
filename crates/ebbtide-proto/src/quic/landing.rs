//! Decrypts a 1-RTT packet straight into a stream's buffer where that is possible.
//!
//! Before the tag verifies, nothing is allocated, no state changes, and the only bytes written are
//! a [`Vacancy`]. Where the data belongs is only ever a hint: the authenticated frame decides, and
//! a packet that landed in the wrong place is moved back and handled like any other.

use crate::crypto::aead::{OutOfPlace, PacketKey, Serial};
use crate::quic::run::MIN_PACKET;
use crate::quic::run::incoming::Run;
use crate::stream::{Arrival, StreamId, Streams, Vacancy};
use crate::wire::frame::{Chunk, Frame, Frames, sole_stream_frame};
use crate::wire::header::TAG_LEN;
use crate::wire::protected::Truncated;

/// The longest STREAM frame fields: a type and three varints.
pub(crate) const MAX_LEAD: usize = 25;

/// Where a packet's data is expected to belong.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Hint {
    None,
    /// What VReverso's header says.
    Header(StreamId, Truncated),
    /// A forward packet continues this stream, after this many bytes of frame fields.
    Guess(StreamId, usize),
}

/// Predicts forward packets from those before them, which were authenticated.
#[derive(Debug, Default)]
pub(crate) struct Predictor {
    last: Option<Chunk>,
    lead: usize,
    /// Whether the last frame continued the one before. A peer that alternates between streams
    /// would make every guess wrong, and a wrong guess costs a copy.
    in_a_run: bool,
}

impl Predictor {
    /// `lead` is known if the frame was alone in its packet.
    #[inline]
    pub(crate) fn observe(&mut self, chunk: Chunk, lead: Option<usize>) {
        self.in_a_run = self
            .last
            .is_some_and(|last| (last.id, last.end()) == (chunk.id, chunk.offset));
        self.lead = lead.filter(|lead| *lead <= MAX_LEAD).unwrap_or(self.lead);
        self.last = Some(chunk);
    }

    #[inline]
    pub(crate) fn observe_run(&mut self, run: &Run) {
        self.observe(run.chunk, Some(run.lead));
        self.in_a_run |= run.packets() > 1;
    }

    #[inline]
    pub(crate) fn hint(&self, body_len: usize) -> Hint {
        match self.last {
            Some(last) if self.in_a_run && self.lead > 0 && body_len >= MIN_PACKET => {
                Hint::Guess(last.id, self.lead)
            }
            _ => Hint::None,
        }
    }
}

/// A STREAM frame whose data is in its place in the stream's buffer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Landed {
    pub(crate) chunk: Chunk,
    /// Where in the payload the data was. The payload's own bytes there are not plaintext.
    pub(crate) at: usize,
    /// Whether the packet holds nothing else, in which case none of the payload is plaintext.
    pub(crate) alone: bool,
    pub(crate) arrival: Arrival<'static>,
}

/// Where an authenticated packet's plaintext is.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Landing {
    /// In the packet, but for one frame's data.
    Landed(Landed),
    /// All in the packet, to which this many stream bytes had to be moved back.
    InPacket(u64),
}

pub(crate) struct Forged;

/// A packet with its header protection removed.
pub(crate) struct Sealed<'a> {
    pub(crate) number: Serial,
    pub(crate) header: &'a [u8],
    /// The payload and its tag.
    pub(crate) body: &'a mut [u8],
}

/// Runs exactly one AEAD operation. `keep_fields` asks for the fields of even a lone frame in the
/// payload.
#[inline]
pub(crate) fn open(
    key: &PacketKey,
    sealed: Sealed<'_>,
    hint: Hint,
    streams: &mut Streams,
    keep_fields: bool,
) -> Result<Landing, Forged> {
    let len = sealed.body.len() - TAG_LEN;
    let target = key.out_of_place().and_then(|key| match hint {
        Hint::None => None,
        Hint::Header(id, offset) => Some((key, id, streams.vacancy(id, offset, len)?, true)),
        Hint::Guess(id, lead) => Some((key, id, streams.guessed_vacancy(id, lead, len)?, false)),
    });
    let Some((key, id, vacancy, reversed)) = target else {
        let opened = key.open_in_place(sealed.number, sealed.header, sealed.body);
        return opened.then_some(Landing::InPacket(0)).ok_or(Forged);
    };
    let borrowed = vacancy.borrowed;
    let landing = open_into(&key, sealed, vacancy, id, reversed, keep_fields)?;
    if let Landing::Landed(landed) = landing
        && landed.at != borrowed
    {
        streams.skip_lead(id, landed.at);
    }
    Ok(landing)
}

/// Decrypts into `vacancy`, which is as long as the payload, and puts back what that borrows.
#[inline(always)]
pub(crate) fn open_into(
    key: &OutOfPlace<'_>,
    sealed: Sealed<'_>,
    vacancy: Vacancy<'_>,
    id: StreamId,
    reversed: bool,
    keep_fields: bool,
) -> Result<Landing, Forged> {
    let Sealed {
        number,
        header,
        body,
    } = sealed;
    let mut saved = [0; MAX_LEAD];
    if vacancy.borrowed > 0 {
        saved.copy_from_slice(&vacancy.bytes[..MAX_LEAD]);
    }
    let landing = match key.open(number, header, body, vacancy.bytes) {
        true => {
            let payload = &mut body[..vacancy.bytes.len()];
            Ok(sort_out(&vacancy, id, reversed, keep_fields, payload))
        }
        false => Err(Forged),
    };
    let Vacancy {
        bytes, borrowed, ..
    } = vacancy;
    if borrowed > 0 {
        bytes[..borrowed].copy_from_slice(&saved[..borrowed]);
    }
    landing
}

/// Finds the frame that is in its place, and copies all else to `payload`: handling the other
/// frames may overwrite or free the vacancy.
#[inline(always)]
pub(crate) fn sort_out(
    vacancy: &Vacancy<'_>,
    id: StreamId,
    reversed: bool,
    keep_fields: bool,
    payload: &mut [u8],
) -> Landing {
    let sole = sole_stream_frame(vacancy.bytes, reversed).filter(|_| !keep_fields);
    match sole.and_then(|(chunk, data)| placed(vacancy, id, reversed, chunk, data)) {
        Some(landed) => Landing::Landed(landed),
        None => sort_out_frames(vacancy, id, reversed, payload),
    }
}

fn sort_out_frames(
    vacancy: &Vacancy<'_>,
    id: StreamId,
    reversed: bool,
    payload: &mut [u8],
) -> Landing {
    let plaintext = &*vacancy.bytes;
    let mut stream_bytes = 0;
    for frame in Frames::new(plaintext, reversed) {
        let Ok(Frame::Stream(chunk, data)) = frame else {
            continue;
        };
        if let Some(landed) = placed(vacancy, id, reversed, chunk, data) {
            let after = landed.at + data.len();
            payload[..landed.at].copy_from_slice(&plaintext[..landed.at]);
            payload[after..].copy_from_slice(&plaintext[after..]);
            return Landing::Landed(Landed {
                alone: false,
                ..landed
            });
        }
        stream_bytes += u64::from(chunk.len);
    }
    payload.copy_from_slice(plaintext);
    Landing::InPacket(stream_bytes)
}

/// A frame that was decrypted into `vacancy`, if its data belongs where it is.
#[inline(always)]
fn placed(
    vacancy: &Vacancy<'_>,
    id: StreamId,
    reversed: bool,
    chunk: Chunk,
    data: &[u8],
) -> Option<Landed> {
    let at = position(vacancy.bytes, data);
    // With nothing borrowed, a forward packet's block is empty and can start anywhere.
    let in_place = at == vacancy.borrowed || (!reversed && vacancy.borrowed == 0);
    (in_place && (chunk.id, chunk.offset) == (id, vacancy.offset) && chunk.len > 0).then_some(
        Landed {
            chunk,
            at,
            alone: true,
            arrival: vacancy.arrival,
        },
    )
}

/// Where `part` starts within `whole`.
#[inline]
pub(crate) fn position(whole: &[u8], part: &[u8]) -> usize {
    part.as_ptr().addr().wrapping_sub(whole.as_ptr().addr())
}
