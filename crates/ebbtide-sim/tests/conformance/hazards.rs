//! Packets are decrypted into stream buffers before they are authenticated. No packet, forged or
//! merely odd, may thereby change a byte that the application reads or holds.

use std::ops::Range;

use bytes::Bytes;
use ebbtide_proto::{Dir, ReadError, Side, StreamId, Version};

use crate::peer::frame::{Frame, content};
use crate::peer::{Kind, Packet, Rig, VERSIONS};

/// A server that is receiving two streams. Tests mostly use the first.
struct Receiver {
    rig: Rig,
    id: u64,
    other: u64,
    streams: [StreamId; 2],
    read: u64,
}

impl Receiver {
    /// The first 1000 bytes of each stream have arrived, so each has a block with room to spare.
    fn new(version: Version) -> Self {
        let mut rig = Rig::new(version, Side::Server).bare();
        let [id, other] = [0, 1].map(|n| rig.peer_stream(Dir::Uni, n));
        rig.send(&[Frame::stream(other, 0..1000)]);
        rig.send(&[Frame::stream(id, 0..1000)]);
        let streams = [(); 2].map(|()| rig.target().streams().accept(Dir::Uni).unwrap());
        Self {
            rig,
            id,
            other,
            streams,
            read: 0,
        }
    }

    /// A VReverso stream that holds 0..2000 and 3000..4000, the later bytes uncopied.
    fn with_a_gap() -> Self {
        let mut receiver = Self::new(Version::Reverso);
        receiver.lands(1000..2000);
        receiver.lands(3000..4000);
        receiver
    }

    fn data(&self, range: Range<u64>) -> Frame {
        Frame::stream(self.id, range)
    }

    fn packet(&mut self, range: Range<u64>) -> Packet {
        self.rig.packet(Kind::OneRtt, &[self.data(range)])
    }

    fn send(&mut self, range: Range<u64>) {
        self.rig.send(&[self.data(range)]);
    }

    /// Sends data that must not be copied, which shows that the path under test is in use.
    #[track_caller]
    fn lands(&mut self, range: Range<u64>) {
        let before = self.rig.target().stats().bytes_copied;
        self.send(range);
        assert_eq!(self.rig.target().stats().bytes_copied, before);
    }

    /// Delivers `packet` with a wrong tag.
    #[track_caller]
    fn forge(&mut self, packet: &Packet) {
        let mut datagram = self.rig.seal(packet);
        *datagram.last_mut().unwrap() ^= 1;
        let before = self.rig.target().stats().packets_dropped;
        self.rig.inject(datagram);
        self.rig.wait(1);
        assert_eq!(self.rig.target().stats().packets_dropped, before + 1);
    }

    /// Takes the next `len` bytes on loan.
    fn borrow(&mut self, len: u64) -> Bytes {
        self.read += len;
        let streams = self.rig.target().streams();
        let chunk = streams.read_chunk(self.streams[0], len as usize);
        chunk.unwrap().unwrap()
    }

    /// Reads all there is, and returns it with whether the stream has ended.
    fn drain(&mut self, stream: usize) -> (Vec<u8>, bool) {
        let (streams, mut read) = (self.rig.target().streams(), Vec::new());
        loop {
            match streams.read_chunk(self.streams[stream], usize::MAX) {
                Ok(Some(chunk)) => read.extend(chunk),
                Ok(None) => return (read, true),
                Err(ReadError::Blocked) => return (read, false),
                Err(error) => panic!("{error}"),
            }
        }
    }

    /// Checks that the streams hold their content up to `ends`, and no more.
    #[track_caller]
    fn assert_holds(mut self, ends: [u64; 2]) {
        assert_eq!(self.rig.target().close_reason(), None);
        let expected = [(self.id, self.read..ends[0]), (self.other, 0..ends[1])];
        for (stream, (id, range)) in expected.into_iter().enumerate() {
            let (read, expected) = (self.drain(stream).0, content(id, range));
            let first_wrong = read.iter().zip(&expected).position(|(a, b)| a != b);
            assert_eq!((first_wrong, read.len()), (None, expected.len()), "{id}");
        }
    }
}

#[test]
fn a_damaged_header_cannot_aim_at_stored_bytes() {
    const OFFSET_AT: usize = 1 + 8 + 4 + 4;
    let mut receiver = Receiver::with_a_gap();
    let loan = receiver.borrow(500);
    for range in [3000..4000, 4000..5000] {
        let packet = receiver.packet(range.clone());
        let intact = receiver.rig.seal(&packet);
        for bit in 0..8 * (OFFSET_AT + 4) {
            let mut datagram = intact.clone();
            datagram[bit / 8] ^= 1 << (bit % 8);
            receiver.rig.inject(datagram);
        }
        // Header protection is an XOR, so whoever guesses the offset can replace it.
        for aim in (0..5000).step_by(7) {
            let (mut datagram, change) = (intact.clone(), (range.start ^ aim) as u32);
            for (byte, change) in datagram[OFFSET_AT..].iter_mut().zip(change.to_be_bytes()) {
                *byte ^= change;
            }
            receiver.rig.inject(datagram);
        }
        receiver.rig.wait(1);
    }
    assert!(receiver.rig.target().stats().packets_dropped > 1400);
    receiver.send(2000..3000);
    assert_eq!(loan, content(receiver.id, 0..500));
    receiver.assert_holds([4000, 1000]);
}

#[test]
fn a_footer_never_spills_onto_stored_bytes() {
    // The frame's own fields take six bytes, so 494 more just fit in the gap.
    for padding in [1, 493, 494, 495, 496, 1400] {
        let mut receiver = Receiver::with_a_gap();
        let frames = [Frame::padding(padding), receiver.data(2000..2500)];
        receiver.rig.send(&frames);
        receiver.send(2500..3000);
        receiver.assert_holds([4000, 1000]);
    }
}

#[test]
fn an_intact_duplicate_leaves_what_follows_it_alone() {
    let mut receiver = Receiver::new(Version::Reverso);
    let packet = receiver.packet(2000..3000);
    receiver.rig.deliver(&packet);
    receiver.lands(3000..4000);
    receiver.rig.deliver(&packet);
    receiver.send(2000..3000);
    receiver.send(1000..2000);
    receiver.assert_holds([4000, 1000]);
}

#[test]
fn a_failed_tag_wipes_only_free_bytes() {
    // Each payload ends just short of the stored bytes, at them, or within them.
    for range in [2000..2993, 2000..2994, 2000..2995, 1999..2500, 3999..4500] {
        let mut receiver = Receiver::with_a_gap();
        let loan = receiver.borrow(1999);
        let packet = receiver.packet(range);
        receiver.forge(&packet);
        assert_eq!(loan, content(receiver.id, 0..1999));
        receiver.send(2000..3000);
        receiver.lands(4000..5000);
        receiver.assert_holds([5000, 1000]);
    }
}

#[test]
fn the_place_of_a_forged_packet_never_counts_as_received() {
    let mut receiver = Receiver::with_a_gap();
    for range in [2000..2500, 4000..5000] {
        let packet = receiver.packet(range);
        receiver.forge(&packet);
    }
    receiver.send(2500..3000);
    receiver.assert_holds([2000, 1000]);
}

/// A large packet that its stream has no room for lands in the connection's spare block.
#[test]
fn a_forged_or_misdirected_packet_in_the_spare_block_harms_nothing() {
    let mut receiver = Receiver::new(Version::Reverso);
    let (id, other) = (receiver.id, receiver.other);
    receiver.rig.send(&[Frame::stream(other, 1000..7000)]);
    let packet = receiver.packet(1000..21_000);
    receiver.forge(&packet);
    receiver.lands(1000..21_000);
    // The second loan is from the block that was the spare.
    let loans = [receiver.borrow(1000), receiver.borrow(9000)];

    let memory = receiver.rig.target().stats().receive_memory;
    let unopened = receiver.rig.peer_stream(Dir::Uni, 2);
    for (stream, start) in [(id, 0), (id, 15_000), (other, 7000), (unopened, 0)] {
        let frames = [Frame::stream(stream, start..start + 20_000)];
        let packet = receiver.rig.packet(Kind::OneRtt, &frames);
        receiver.forge(&packet);
    }
    assert_eq!(receiver.rig.target().stats().receive_memory, memory);

    receiver.send(15_000..35_000);
    for (start, stream, offset) in [(35_000, other, 7000), (55_000, unopened, 0)] {
        let mut packet = receiver.packet(start..start + 20_000);
        (packet.stream, packet.offset) = (stream, offset);
        receiver.rig.deliver(&packet);
    }
    assert_eq!(receiver.rig.target().streams().accept(Dir::Uni), None);
    assert!(loans.concat() == content(id, 0..10_000));
    receiver.assert_holds([75_000, 7000]);
}

#[test]
fn a_header_alone_opens_no_stream() {
    let mut receiver = Receiver::new(Version::Reverso);
    let before = receiver.rig.target().stats();
    for ordinal in [2, 255, 256, 1 << 20] {
        let id = receiver.rig.peer_stream(Dir::Uni, ordinal);
        let mut packet = receiver
            .rig
            .packet(Kind::OneRtt, &[Frame::stream(id, 0..900)]);
        receiver.forge(&packet);
        packet.payload = Packet::new(Version::Reverso, Kind::OneRtt, 0, &[Frame::ping()]).payload;
        receiver.rig.deliver(&packet);
    }
    let target = receiver.rig.target();
    let after = target.stats();
    assert_eq!(target.streams().accept(Dir::Uni), None);
    assert_eq!(after.packets_received, before.packets_received + 4);
    assert_eq!(after.receive_memory, before.receive_memory);
    assert_eq!(after.stream_bytes_received, before.stream_bytes_received);
    receiver.assert_holds([1000, 1000]);
}

#[test]
fn a_packet_that_starts_with_old_bytes_is_processed_whole() {
    for version in VERSIONS {
        let mut receiver = Receiver::new(version);
        let packets = [
            vec![receiver.data(500..1500)],
            vec![Frame::datagram(b"rider"), receiver.data(0..1000)],
            vec![
                Frame::stream(receiver.other, 1000..1100),
                receiver.data(0..9),
            ],
            vec![receiver.data(1000..1500).fin()],
        ];
        let numbers = packets.map(|frames| receiver.rig.send(&frames));
        let acked = receiver.rig.acked(Kind::OneRtt);
        assert!(numbers.iter().all(|number| acked.contains(number)));
        assert_eq!(receiver.rig.target().read_datagram().unwrap(), "rider");
        assert_eq!(receiver.drain(0), (content(receiver.id, 0..1500), true));
        assert_eq!(receiver.drain(1), (content(receiver.other, 0..1100), false));
    }
}

#[test]
fn the_frame_overrules_the_header() {
    type Change = fn(&mut Packet);
    let changes: [Change; 8] = [
        |packet| packet.offset -= 1,
        |packet| packet.offset += 1,
        |packet| packet.offset = 2000,
        |packet| packet.offset = 0,
        // An honest offset, but too short to expand rightly.
        |packet| packet.offset_len = 1,
        |packet| packet.stream += 4,
        |packet| packet.stream = 0,
        // Padding, where the data should start.
        |packet| packet.payload.insert(0, 0),
    ];
    for change in changes {
        let mut receiver = Receiver::with_a_gap();
        let mut packet = receiver.packet(4100..4600);
        change(&mut packet);
        receiver.rig.deliver(&packet);
        receiver.send(2000..3000);
        receiver.send(4000..4100);
        receiver.assert_holds([4600, 1000]);
    }
}

#[test]
fn a_header_that_names_data_which_is_not_there_delivers_nothing() {
    let mut receiver = Receiver::new(Version::Reverso);
    for frame in [Frame::padding(900), Frame::datagram(&[7; 900])] {
        let mut packet = receiver.rig.packet(Kind::OneRtt, &[frame]);
        (packet.stream, packet.offset) = (receiver.id, 1000);
        receiver.rig.deliver(&packet);
    }
    assert_eq!(receiver.rig.target().read_datagram().unwrap(), [7; 900][..]);
    receiver.assert_holds([1000, 1000]);
}

#[test]
fn several_frames_of_one_stream_share_a_packet() {
    // After the first of these has landed, the others lie in the very place where they belong.
    let layouts = [
        [3000..3400, 3400..3800, 3800..4000],
        [3000..3400, 3200..4000, 3000..3400],
        [3000..3100, 3500..4000, 3100..3500],
        [3000..4000, 2500..3500, 3000..3000],
    ];
    for version in VERSIONS {
        for (layout, turn) in layouts.iter().flat_map(|l| (0..3).map(move |t| (l, t))) {
            let mut receiver = Receiver::new(version);
            receiver.send(1000..2000);
            receiver.lands(2000..3000);
            let mut frames = layout.clone().map(|range| receiver.data(range)).to_vec();
            frames.rotate_left(turn);
            frames.insert(1, Frame::stream(receiver.other, 1000..1200));
            receiver.rig.send(&frames);
            receiver.assert_holds([4000, 1200]);
        }
    }
}

#[test]
fn a_reset_beside_landed_data_frees_nothing_that_is_still_needed() {
    for version in VERSIONS {
        let mut receiver = Receiver::new(version);
        receiver.send(1000..2000);
        let mut frames = [
            receiver.data(2000..3000),
            Frame::new(crate::peer::frame::RESET_STREAM, &[receiver.id, 9, 5000]),
            Frame::stream(receiver.rig.peer_stream(Dir::Uni, 2), 0..2000),
            Frame::stream(receiver.other, 1000..1200),
        ];
        if version == Version::Reverso {
            frames.rotate_left(1);
        }
        receiver.rig.send(&frames);
        let streams = receiver.rig.target().streams();
        let reset = Err(ReadError::Reset(9u32.into()));
        assert_eq!(streams.fill(receiver.streams[0]), reset);
        assert_eq!(receiver.drain(1).0, content(receiver.other, 0..1200));
    }
}

/// A forward packet is decrypted so that its frame's six bytes of fields cover the end of the
/// previous one's data, unless those are lent.
#[test]
fn a_guess_in_v1_and_v2_spares_lent_and_unread_bytes() {
    type Arrival = fn(&mut Receiver) -> [u64; 2];
    let arrivals: [Arrival; 6] = [
        |receiver| {
            receiver.send(3000..4000);
            [4000, 1000]
        },
        |receiver| {
            let packet = receiver.packet(3000..4000);
            receiver.forge(&packet);
            [3000, 1000]
        },
        |receiver| {
            receiver
                .rig
                .send(&[Frame::stream(receiver.other, 1000..2000)]);
            [3000, 2000]
        },
        |receiver| {
            receiver
                .rig
                .send(&[Frame::ping(), receiver.data(3000..4000)]);
            [4000, 1000]
        },
        |receiver| {
            receiver.send(2900..3900);
            [3900, 1000]
        },
        |receiver| {
            receiver.rig.send(&[Frame::datagram(&[7; 900])]);
            [3000, 1000]
        },
    ];
    for version in [Version::V1, Version::V2] {
        for unread in [0, 1, 5, 6, 7, 500] {
            for arrival in arrivals {
                let mut receiver = Receiver::new(version);
                receiver.send(1000..2000);
                receiver.lands(2000..3000);
                let loan = receiver.borrow(3000 - unread);
                let ends = arrival(&mut receiver);
                assert!(loan == content(receiver.id, 0..3000 - unread));
                receiver.assert_holds(ends);
            }
        }
    }
}

#[test]
fn a_guess_lands_after_lent_bytes_without_a_copy() {
    let mut receiver = Receiver::new(Version::V1);
    receiver.send(1000..2000);
    let first = receiver.borrow(2000);
    receiver.lands(2000..3000);
    let second = receiver.borrow(1000);
    // The fields of the frame fell between the two loans.
    assert_eq!(second.as_ptr().addr() - first.as_ptr().addr(), 2006);
    assert!([first, second].concat() == content(receiver.id, 0..3000));
}
