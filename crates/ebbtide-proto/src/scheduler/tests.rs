use super::*;

/// Paths with these round trips in milliseconds, each with room in a window of 100 kB.
fn paths<const N: usize>(rtts: [u64; N]) -> [PathView; N] {
    std::array::from_fn(|at| PathView {
        rtt: Duration::from_millis(rtts[at]),
        window: 100_000,
        room: 50_000,
        ..PathView::new(PathId(at as u32))
    })
}

fn picked(scheduler: &mut dyn Scheduler, paths: &[PathView]) -> Option<u32> {
    scheduler.pick(paths, 1 << 30).map(|burst| burst.path.0)
}

#[test]
fn a_slow_path_gets_only_what_the_fast_one_could_not_deliver_as_soon() {
    let (mut scheduler, mut paths) = (Policy::LowestRtt.build(), paths([40, 10]));
    assert_eq!(picked(&mut *scheduler, &paths), Some(1));
    paths[1].room = 0;
    assert_eq!(scheduler.pick(&paths, 250_000), None);
    let burst = scheduler.pick(&paths, 260_000);
    assert_eq!(burst, Some(Burst::new(PathId(0), 10_000)));
}

#[test]
fn nothing_waits_for_a_full_path_that_is_barely_faster() {
    let mut paths = paths([44, 41]);
    paths[1].room = 0;
    let burst = Policy::LowestRtt.build().pick(&paths, 1);
    assert_eq!(burst, Some(Burst::new(PathId(0), 1)));
}

#[test]
fn only_a_much_slower_path_has_its_data_repeated() {
    let (mut scheduler, paths) = (Policy::LowestRtt.build(), paths([100, 20, 30]));
    let hedges = paths.map(|slow| scheduler.hedge(&paths, &slow));
    assert_eq!(hedges, [Some(PathId(1)), None, None]);
}

#[test]
fn round_robin_passes_over_paths_with_no_room() {
    let (mut scheduler, mut paths) = (Policy::RoundRobin.build(), paths([30, 20, 10]));
    paths[1].room = 0;
    let turns = [(); 4].map(|()| picked(&mut *scheduler, &paths));
    assert_eq!(turns, [0, 2, 0, 2].map(Some));
}

#[test]
fn backup_waits_for_the_oldest_path_until_it_fails() {
    let (mut scheduler, mut paths) = (Policy::Backup.build(), paths([30, 10]));
    paths[0].room = 0;
    assert_eq!(picked(&mut *scheduler, &paths), None);
    paths[0].health = PathHealth::Failing;
    assert_eq!(picked(&mut *scheduler, &paths), Some(1));
}

#[test]
fn every_policy_keeps_off_backups_and_unproven_paths() {
    for &policy in Policy::ALL {
        let (mut scheduler, mut paths) = (policy.build(), paths([0, 0, 30]));
        (paths[0].health, paths[1].status) = (PathHealth::Validating, PathStatus::Backup);
        assert_eq!(picked(&mut *scheduler, &paths), Some(2), "{policy}");
        paths[2].room = 0;
        assert_eq!(picked(&mut *scheduler, &paths), None, "{policy}");
        paths[2].health = PathHealth::Failing;
        assert_eq!(picked(&mut *scheduler, &paths), Some(1), "{policy}");
        assert_eq!(picked(&mut *scheduler, &[]), None, "{policy}");
        assert_eq!(policy.to_string().parse(), Ok(policy));
    }
}

#[test]
fn a_path_that_falls_behind_keeps_only_the_newest_copies() {
    let (id, len, fin) = (crate::StreamId(4), 1, false);
    let mut pending = VecDeque::new();
    for offsets in [0..1000, 1000..3000] {
        add_copies(
            &mut pending,
            offsets.map(|offset| Chunk {
                id,
                offset,
                len,
                fin,
            }),
        );
    }
    assert!(
        pending
            .iter()
            .map(|chunk| chunk.offset)
            .eq(3000 - 1024..3000)
    );
}
